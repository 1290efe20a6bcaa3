"""What becomes a step, and what is told of it."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from hosts import eventually, run
from steps.states import newest, story

from hutch.contract import (
    ComputerFileNotFoundError,
    EditNoMatchError,
    InvalidRequestError,
    NotFoundError,
    mint_request_id,
)


@pytest.fixture
def computer(client):
    with client.computer(steps=True) as made:
        yield made


def test_every_kind_of_request_is_a_step_that_says_what_was_asked(computer, folder):
    (folder / "up").write_text("up\n")
    computer.files.write("a", "one\n")
    saved = computer.snapshots.create()
    computer.files.patch("*** Begin Patch\n*** Add File: b\n+two\n*** End Patch\n")
    computer.files.upload(folder / "up", "up")
    computer.files.move("up", "down")
    computer.files.remove("b")
    computer.code.run("echo x > cell", language="bash")
    computer.code.run("open('cell', 'w').write('y')")
    computer.snapshots.restore(saved)
    assert story(computer) == [
        ("write", "+a"), ("patch", "+b"), ("upload", "+up"), ("move", "+down", "-up"), ("remove", "-b"),
        ("cell", "+cell"), ("cell", "~cell"), ("restore", "-cell", "-down"),
    ]  # fmt: skip
    assert [computer.steps.get(n).asked for n in (1, -2, -1)] == [
        "/workspace/a",
        "open('cell', 'w').write('y')",
        saved.id,
    ]
    assert [step.number for step in computer.steps.list("cell").steps] == [6, 7, 8]
    assert not any(step.overlaps for step in computer.steps.list().steps)
    computer.steps.rewind(7)
    assert run(computer, "cat cell down") == "yup\n"


def test_a_failure_is_a_step_and_a_replay_is_none(computer):
    key, edit_key = mint_request_id(), mint_request_id()
    for _ in range(2):
        computer.bash("echo a >> f; exit 3", request_id=key)
        computer.call("files.edit", {"path": "/workspace/f", "oldText": "a", "newText": "b"}, request_id=edit_key)
    with pytest.raises(EditNoMatchError):
        computer.files.edit("f", "nowhere", "x")
    command, edit, refused = computer.steps.list(after=0).steps
    assert (command.status, command.exit_code, command.request_id) == ("failed", 3, key)
    assert (edit.status, refused.status, refused.changed) == ("succeeded", "failed", [])
    assert refused.error


def test_steps_that_overlap_say_so(computer):
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(run, computer, "touch /tmp/began; until [ -e quick ]; do sleep 0.01; done")
        eventually(lambda: computer.files.glob("/tmp", "began").matches)
        computer.files.write("quick", "")
        slow.result()
    computer.files.write("alone", "")
    assert [step.overlaps for step in computer.steps.list(after=0).steps] == [True, True, False]


def test_steps_are_followed_live_and_a_terminals_change_is_its_own(computer):
    following = computer.steps.follow()
    assert next(following).kind == "start"
    computer.files.write("a", "")
    assert next(following).added == ["/workspace/a"]
    computer.terminals.open("mkdir made")
    assert (step := next(following)).kind == "background"
    assert step.added == ["/workspace/made"]
    following.close()


def test_what_git_ignores_is_folded_away_and_nothing_is_woken(computer):
    run(computer, "git init -q; printf '*.pyc\\nvenv/\\n*.env\\n' > .gitignore; echo 1 | tee a b c.env; git add -f .")
    run(computer, "mkdir venv; touch venv/{1,2} a.pyc; echo 2 | tee a c.env new; rm b; git add -u")
    computer.sleep()
    assert story(computer, after=1) == [("command", "+new", "~a", "~c.env", "-b")]
    assert [change.path for change in computer.steps.changes(2)] == [
        f"/workspace/{name}" for name in ("a", "b", "c.env", "new")
    ]
    everything = computer.steps.changes(2, ignored=True)
    assert {"/workspace/a.pyc", "/workspace/venv/1", "/workspace/.git/index"} < {
        c.path for c in everything if c.ignored
    }
    assert computer.steps.get(2).ignored == len(everything) - 4
    assert computer.steps.read(1, "b") == b"1\n"
    assert computer.info().state == "asleep"


def test_git_applies_the_patch_of_a_range(computer, folder):
    run(computer, r"printf 'a\r\nb' > 'é x'; echo gone > gone; echo f > kind; printf '\0\1' > bin; ln -s gone link")
    run(computer, r"printf 'a\r\nc' > 'é x'; rm gone kind; ln -s bin kind; printf '\0\2' > bin; ln -sf bin link")
    run(computer, r"chmod +x bin; touch empty; echo odd > $'\xff'")
    for patch in computer.steps.patch(1), computer.steps.patch(3, since=1):
        subprocess.run(["git", "apply"], input=patch, cwd=folder, check=True)
    listing = "find . -mindepth 1 -printf '%p %y %l\\n' -executable -print | sort | md5sum; cat ./* | md5sum"
    there = subprocess.run(["bash", "-c", f"export LC_ALL=C; {listing}"], cwd=folder, capture_output=True, text=True)
    assert there.stdout == run(computer, f"export LC_ALL=C; {listing}")
    (odd,) = [change for change in computer.steps.changes(3) if change.raw_path]
    assert computer.steps.read(3, odd.raw_path) == b"odd\n"


def test_a_change_that_keeps_size_and_time_or_goes_through_mmap_is_caught(each_host):
    mapping = "f = open('f', 'r+b'); m = __import__('mmap').mmap(f.fileno(), 0); f.close(); m[0] = 51"
    with each_host.client.computer(steps=True) as computer:
        run(computer, "printf 1 > f; touch -d 2001-01-01 f")
        run(computer, "printf 2 > f; touch -d 2001-01-01 f")
        for code in (mapping, "m[0] = 52", "m[0] = 53", "m[0] = 54; m.close()"):
            assert computer.code.run(code).status == "succeeded"
        assert [computer.steps.read(number, "f") for number in range(1, 7)] == [b"1", b"2", b"3", b"4", b"5", b"6"]


def test_more_changes_than_the_kernel_queues_are_all_found(computer):
    run(computer, "mkdir d; touch d/{a,b} first")
    flood = "import os; [os.utime(f'd/{name}') for name in 'ab' * int(open('%s').read())]"
    run(computer, f'''python3 -c "{flood % "/proc/sys/fs/inotify/max_queued_events"}"; mv d e; echo 1 > first''')
    run(computer, "echo 1 > e/a")
    assert story(computer, after=1) == [("command", "+e/a", "+e/b", "~first", "-d/a", "-d/b"), ("command", "~e/a")]


def _stored_mib(host, computer):
    computer.sleep()
    ((number,),) = host.query("SELECT id FROM computers WHERE name = ?", computer.name)
    (folder,) = host.home.glob(f"store/steps/{number}-*")
    return folder, sum(path.stat().st_size for path in folder.iterdir()) / 2**20


def test_contents_are_stored_once_and_the_oldest_steps_go_first(host):
    with host.client.computer(steps={"keep": 4, "keep_mib": 5}) as computer:
        run(computer, "head -c 3M /dev/urandom > a; cp a b")
        run(computer, "cp a c; echo more >> c")
        assert 3 < _stored_mib(host, computer)[1] < 4
        for text in "xyz":
            computer.files.write("small", text)
        assert [step.number for step in computer.steps.list().steps] == [2, 3, 4, 5]
        with pytest.raises(NotFoundError, match="2 to 5"):
            computer.steps.rewind(0)
        computer.steps.rewind(1)
        assert run(computer, "cmp a b; ls") == "a\nb\n"
        for _ in range(4):
            run(computer, "rm -f b; head -c 3M /dev/urandom > a")
        assert len(computer.steps.list().steps) == 1
        folder, mib = _stored_mib(host, computer)
        assert mib < 8
    assert not folder.exists()


def test_bad_input_is_refused_with_its_cause(client, computer):
    with client.computer() as plain, pytest.raises(InvalidRequestError, match="steps=True"):
        plain.steps.list()
    with pytest.raises(InvalidRequestError, match="/tmp"):
        client.computer(steps={"paths": ["/tmp/x"]})
    for call in (computer.steps.get, computer.steps.changes, computer.steps.rewind, computer.steps.fork):
        with pytest.raises(NotFoundError, match="no step 7"):
            call(7)
    with pytest.raises(InvalidRequestError, match="start"):
        computer.steps.revert(0)
    with pytest.raises(ComputerFileNotFoundError):
        computer.steps.read(0, "nothing")
    assert newest(computer) == 0


def test_http_and_the_command_line(host, computer):
    run(computer, "echo one > a")
    run(computer, "echo two > a")
    status, listed = host.http("POST", f"/v1/computers/{computer.name}/steps.list", {"limit": 2})
    assert (status, listed["nextAfter"], listed["steps"][1]["added"]) == (200, 1, ["/workspace/a"])
    assert "-one\n+two\n" in host.cli("steps", "diff", computer.name, "-1", "--patch").stdout
    assert host.cli("steps", "rewind", computer.name, "-2").stdout == "Step 3: ~a\n"
    assert json.loads(host.cli("steps", computer.name, "--json").stdout)[-1]["input"] == {"step": 1}
    run(computer, "touch $(seq 200) && mkdir z && touch z/wanted")
    assert host.cli("steps", computer.name, "--path", "z").stdout.endswith("  +z/wanted\n")


def test_a_fork_has_the_present_labels(client):
    with client.computer(steps=True, labels={"stage": "old"}) as computer:
        computer.set_labels({"stage": "new"})
        with computer.steps.fork(0) as fork:
            assert fork.info().labels == {"stage": "new"}

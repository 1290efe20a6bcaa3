"""Rewinds, reverts and forks."""

import contextlib
import itertools
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hosts import Host, eventually, run
from steps.states import describing, newest, state, story

from hutch.contract import ComputerFileConflict, InvalidRequestError

_NAMES = ("a", "b", "'c d'", r"$'\xff\n'", "a/a", "a/b", "a/.git", "b/a", "a/a/é", "a/a/a")
_CHANGES = (
    "echo {n} > {p}", "echo {n} >> {p}", "mkdir -p {p}", "mkdir -p {p} && echo {n} > {p}/a", "rm -rf {p}",
    "ln -fT {p} {q}", "ln -sfT nowhere{n} {p}", "ln -sfT /tmp/out {p}", "cp -aT {p} {q}", "chmod {mode} {p}",
    "mv -T {p} {q}", "mkfifo {p}",
    "touch -hd @{n} {p}", "truncate -s {n}k {p}", "head -c {n}k /dev/urandom > {p}", "chown -h {n}:{n} {p}",
    "touch -r {p} /tmp/t && printf {n} 1<> {p} && touch -r /tmp/t {p}",
    """python3 -SEc 'import os, sys; os.setxattr(sys.argv[1], "user.n", b"{n}")' {p}""",
)  # fmt: skip


def _some_changes(chance):
    def change():
        p, q = chance.sample(_NAMES, 2)
        mode = chance.choice(["0", "444", "555", "755", "755", "4711", "1777"])
        return f"[ -p {p} -o -p {q} ] && rm -f {p} {q}; " + chance.choice(_CHANGES).format(
            p=p, q=q, n=chance.randrange(1, 600), mode=mode
        )

    return "; ".join(change() for _ in range(chance.randint(2, 9)))


@pytest.mark.parametrize("seed", range(int(os.environ.get("STEP_SEEDS", "2"))))
def test_any_changes_and_then_any_rewinds_give_back_each_state(each_host, seed):
    """With an odd seed it starts in a fork, whose first files are under an overlay."""
    chance, states = random.Random(seed), {}
    with each_host.client.computer(steps=True) as first, contextlib.ExitStack() as stack:
        run(first, "mkdir -p a/a b; echo 1 | tee a/b a/a/a b/a; ln -s b 'c d'")
        computer = stack.enter_context(first.snapshots.fork()) if seed % 2 else first
        states[newest(computer)] = state(computer)
        for turn in range(24):
            if turn == 15:
                computer.sleep()
            if turn > 8 and chance.random() < 0.6:
                made = computer.steps.rewind(target := chance.choice(list(states)))
                assert state(computer) == states[target], f"a rewind to step {target}"
                states[made.number] = states[target]
            else:
                seen = run(computer, f"({_some_changes(chance)}) >/dev/null 2>&1\n{describing()}")
                states[newest(computer)] = seen.splitlines()
        with computer.steps.fork(target := chance.choice(list(states))) as fork:
            assert state(fork) == states[target]


def test_a_revert_takes_back_one_step_and_a_conflict_changes_nothing(client):
    with client.computer(steps=True) as computer:
        run(computer, "seq 9 > a; echo old > gone; echo 1 > b")
        run(computer, "sed -i s/2/two/ a; rm gone; mkdir d; touch d/made; chmod +x b")
        run(computer, "sed -i s/8/eight/ a; touch d/later; echo 2 > b")
        undone = computer.steps.revert(2, by="me")
        assert (undone.kind, undone.asked, undone.by) == ("revert", "2", "me")
        assert run(computer, "echo $(cat a b gone; ls d; stat -c %a b)") == "1 2 3 4 5 6 7 eight 9 2 old later 644\n"
        run(computer, "sed -i s/eight/acht/ a")
        before = state(computer)
        with pytest.raises(ComputerFileConflict) as raised:
            computer.steps.revert(3)
        assert raised.value.details["paths"] == ["/workspace/a"]
        assert state(computer) == before


def test_a_revert_takes_back_attributes_and_keeps_a_later_edit(client):
    with client.computer(steps=True) as computer:
        run(computer, "echo 1 > a")
        computer.call("files.setAttributes", {"path": "/workspace/a", "mode": 0o600, "attributes": {"n": "1"}})
        run(computer, "echo 2 >> a")
        computer.steps.revert(2)
        assert story(computer, after=1)[0] == ("edit", "~a")
        listed = "python3 -SEc 'import os; print(*os.listxattr(\"a\"))'"
        assert run(computer, f"echo $(cat a; stat -c %a a; {listed})") == "1 2 644\n"


def test_a_revert_leaves_a_repository_that_has_moved_on(client):
    commit = "git add .; git -c user.name=a -c user.email=a@example.com commit -qm more"
    with client.computer(steps=True) as computer:
        for text in ("git init -q; touch a", "touch b", "touch c"):
            run(computer, f"{text}; {commit}")
        assert computer.steps.revert(2).skipped == ["/workspace/.git"]
        assert run(computer, "git fsck; git status -s") == " D b\n"


def test_a_server_stays_up_and_what_it_wrote_can_be_had_back(client):
    with client.computer(steps=True) as computer:
        run(computer, "mkdir site; echo one > site/page; echo '*.o' > .gitignore; touch -d @5 site/page x.o")
        server = computer.processes.start("cd site; while read -r; do cat page; done", open_stdin=True)
        run(computer, "echo two | tee site/page x.o")
        writer = computer.processes.start("echo mine > unsaved")
        computer.processes.wait(writer.id)
        rewind = computer.steps.rewind(1, touch=True)
        computer.processes.write(server.id, "\n")
        assert eventually(lambda: computer.processes.logs(server.id).text) == "one\n"
        assert story(computer, after=2) == [("background", "+unsaved"), ("rewind", "~site/page", "-unsaved")]
        assert run(computer, "find x.o site/page -newermt @6") == "site/page\n"
        computer.steps.rewind(rewind.number - 1)
        assert run(computer, "cat unsaved site/page") == "mine\ntwo\n"


@pytest.mark.parametrize("paths", [["/root/new/deep", "/etc/hosts.allow"], ["/"]])
def test_other_paths_are_covered_by_choice(each_host, paths):
    with each_host.client.computer(steps={"paths": paths}) as computer:
        run(computer, "mkdir -p /root/new/deep; echo 1 | tee /root/new/deep/a /etc/hosts.allow /root/other /tmp/t")
        run(computer, "rm -r /root/new; echo 2 | tee /etc/hosts.allow /root/other /tmp/t")
        computer.steps.rewind(1)
        found = run(computer, "echo $(cat /root/new/deep/a /etc/hosts.allow /root/other /tmp/t)")
        assert found == ("1 1 1 2\n" if paths == ["/"] else "1 1 2 2\n")


def test_a_users_files_stay_theirs(each_host):
    with each_host.client.computer(steps=True, user="agent", sudo=True) as computer:
        run(computer, "mkdir d; echo 1 > d/mine; sudo sh -c 'echo 1 > roots'")
        run(computer, "rm -rf d roots")
        computer.steps.rewind(1)
        assert run(computer, "echo 2 >> d/mine; stat -c %U d d/mine roots") == "agent\nagent\nroot\n"


def test_a_mounted_workspace_is_rewound_and_a_mount_inside_is_not(each_host):
    client = each_host.client
    volumes = [client.volumes.create(name).name for name in ("steps-outer", "steps-inner")]
    mounts = [{"volume": volumes[0], "target": "/workspace"}, {"volume": volumes[1], "target": "/workspace/data"}]
    with client.computer(steps=True, mounts=mounts) as computer:
        run(computer, "echo 1 | tee a data/a")
        run(computer, "echo 2 | tee a data/a")
        computer.steps.rewind(1)
        assert run(computer, "cat a data/a; ls -A") == "1\n2\na\ndata\n"
        with pytest.raises(InvalidRequestError, match="is a mount"):
            computer.steps.fork(1)
    for name in volumes:
        client.volumes.delete(name)


def test_a_kill_at_any_stage_leaves_no_half_of_a_rewind(own_host):
    computer, listing = own_host.client.computer("dev", steps=True), "find . | sort | md5sum; cat */* | md5sum"
    states = {}
    for number in (1, 2):
        states[number] = run(computer, f"rm -rf ./*; mkdir {number}; seq 400 | split -l 1 - {number}/; {listing}")
    kills = own_host.restart, lambda: own_host.kill_guest("dev")
    with ThreadPoolExecutor(1) as pool:
        for turn, (decided, kill) in enumerate(itertools.product((0, 1), kills)):
            rewinding = pool.submit(computer.steps.rewind, target := turn % 2 + 1)
            while not (rewinding.done() or own_host.query("SELECT 1 FROM rewinds WHERE decided >= ?", decided)):
                time.sleep(0.001)
            kill()
            assert rewinding.result().status == "succeeded"
            assert run(computer, listing) == states[target]
    assert [kind for kind, *files in story(computer, after=2) if files] == ["rewind"] * 4
    assert run(computer, "test -e /.hutch-rewind; echo $?") == "1\n"


@pytest.mark.parametrize("killed", ["guest", "host"])
def test_the_newest_step_stays_the_same_one_when_a_revert_is_tried_again(own_host, killed):
    computer = own_host.client.computer("dev", steps=True)
    run(computer, "seq 400 | split -l 1")
    run(computer, "rm x*")
    computer.processes.wait(computer.processes.start("touch unsaved").id)
    with ThreadPoolExecutor(1) as pool:
        reverting = pool.submit(computer.steps.revert, -1)
        while not (reverting.done() or own_host.query("SELECT 1 FROM rewinds")):
            time.sleep(0.001)
        own_host.kill_guest("dev") if killed == "guest" else own_host.restart()
        assert reverting.result().asked == "2"
    assert run(computer, "ls | wc -l") == "401\n"


def test_steps_outlast_a_killed_host_a_killed_guest_and_a_backup(own_host, folder):
    computer = own_host.client.computer("dev", steps=True)
    run(computer, "echo 1 > a")
    own_host.restart()
    run(computer, "echo 2 > b")
    own_host.kill_guest("dev")
    computer.files.edit("a", "1", "3")
    told = [("command", "+a"), ("command", "+b"), ("edit", "~a")]
    assert story(computer) == told
    own_host.client.backup(folder / "backup")
    copy = Host()
    assert copy.cli("backup", "--restore", folder / "backup").returncode == 0
    with copy:
        restored = copy.client.get("dev")
        assert story(restored) == told
        restored.steps.rewind(1)
        assert run(restored, "cat ./*") == "1\n"

"""One workspace, between a container and a real attached folder."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from hosts import eventually, run
from local.attached import Attached

from hutch.contract import BackendUnavailableError
from hutch.guest.workspace.tree import Tree

TREE = "find . -mindepth 1 -printf '%p %y %m %l\\n' | sort | cat -v; find . -type f -exec cat {} + | sort | cksum"
FILL = r"""
mkdir -p src/deep/er empty locked becomes-a-file; echo a > src/a; echo b > 'src/deep/er/é b'; : > nothing
echo c > $'not utf-8 \xe9'; echo d > $'new\nline'; echo e > locked/e; echo f > becomes-a-file/f
echo g > becomes-a-folder
printf '#!/bin/sh\n' > tool; chmod 755 tool; chmod 700 src/deep; chmod 444 locked/e; chmod 555 locked
ln -s src/a link; ln -s /nowhere dangling; ln -s src folder-link; head -c 700000 /dev/urandom > random
for n in $(seq 50); do echo $n > src/$n; done; touch -d 2001-02-03 src/a
"""
CHANGE = r"""
rm -r src/deep becomes-a-file becomes-a-folder link nothing; echo now > becomes-a-file; mkdir -p becomes-a-folder/x
ln -sfn tool dangling; ln -s tool nothing; echo plain > link; chmod 600 tool; chmod 750 empty; mv random src/moved
chmod u+w locked; rm -f locked/e; echo h > locked/h; chmod u-w locked; echo A > src/a
"""


def test_every_kind_of_change_goes_both_ways(each_host):
    with each_host.client.computer() as computer, Attached(each_host, computer) as attached:
        filled = run(computer, FILL + TREE)
        assert attached.run(TREE) == filled
        assert attached.run("date -r src/a +%F") == "2001-02-03\n"
        changed = attached.run(CHANGE + TREE)
        assert run(computer, TREE) == changed != filled
        run(computer, "chmod -R u+w .; find . -mindepth 1 -delete")
        assert attached.run(f"ls -A; {FILL} {TREE}") == run(computer, TREE)
        assert run(computer, CHANGE + TREE) == attached.run(TREE)
        attached.run("chmod -R u+w .; find . -mindepth 1 -delete")
        assert run(computer, "ls -A") == ""


def test_only_what_changed_moves(computer, remote, line):
    run(computer, "head -c 3000000 /dev/urandom > big; for n in $(seq 500); do echo $n > $n; done")
    remote.run("true")
    assert line.carried > 3_000_000
    before = line.carried
    run(computer, "chmod +x big; echo new > 7")
    assert remote.run("test -x big && cat 7; echo back > 8") == "new\n"
    assert computer.files.read("8").content == "back\n"
    assert line.carried - before < 100_000


def test_a_change_that_keeps_the_size_and_the_time_is_seen(computer, attached):
    for number in range(10):
        attached.run(f"echo {number} > same; touch -d 2001-02-03 same")
        assert computer.files.read("same").content == f"{number}\n"


def test_a_file_that_changed_on_both_sides_is_kept_in_both_versions(computer, attached):
    run(computer, "echo old | tee notes.txt deleted alike")
    attached.run("true")
    run(computer, "echo mine > notes.txt; rm deleted; echo new > alike")
    for name, text in {"notes.txt": "theirs\n", "deleted": "edited\n", "alike": "new\n"}.items():
        (attached.folder / name).write_text(text)
    output = attached.bash("cat notes.txt notes.conflict-*.txt deleted").output
    assert output.stdout == run(computer, "cat notes.txt notes.conflict-*.txt deleted") == "mine\ntheirs\nedited\n"
    deleted, both = output.stderr.splitlines()
    assert "conflict: /workspace/deleted changed on container and local-" in deleted
    assert re.search(rf"conflict: /workspace/notes.txt .* is /workspace/notes.conflict-{attached.id}-\w+.txt]", both)
    assert attached.run("ls | wc -l") == "4\n"


def test_a_process_is_synced_once_its_changes_are_in_the_computer(computer, attached):
    computer.files.write("result", "old\n")
    process = computer.processes.start("until [ -e go ]; do sleep 0.02; done; echo new > result", backend=attached.id)
    computer.files.write("result", "meanwhile\n")
    (attached.folder / "go").touch()
    ended = computer.processes.wait(process.id, timeout_ms=60_000).process
    assert (ended.exit_code, ended.sync) == (0, "synced")
    assert run(computer, "cat result result.conflict-*") == "meanwhile\nnew\n"
    assert computer.processes.logs(process.id).text.startswith("[hutch: conflict: /workspace/result changed on")


def test_nothing_is_written_through_a_symlink(computer, attached):
    run(computer, "mkdir ~/outside d; echo safe > ~/outside/f")
    attached.run("true")
    run(computer, "rmdir d; ln -s ~/outside d")
    (attached.folder / "d/f").write_text("overwritten\n")
    assert "conflict: /workspace/d " in attached.bash("true").output.stderr
    assert run(computer, "cat ~/outside/f d.conflict-*/f") == "safe\noverwritten\n"


def test_what_cannot_be_read_is_reported_and_not_deleted(computer, attached):
    run(computer, "mkdir d; echo kept > d/f")
    said = attached.bash("chmod 0 d; mkfifo pipe; echo other > other; chmod u+s other").output.stderr
    assert "its file changes are still on local-" in said and "/workspace/d (it cannot be read" in said
    assert run(computer, "cat d/f other; ls; stat -c %a other") == "kept\nother\nd\nother\n644\n"
    attached.run("chmod 755 d; echo more >> d/f")
    assert run(computer, "cat d/f") == "kept\nmore\n"


def test_a_folder_that_was_tidied_while_detached_or_was_removed_deletes_nothing(computer, attached):
    run(computer, "echo a > a; echo b > b; touch .hidden")
    attached.run("true")
    assert attached.stop() == 0
    for path in attached.folder.glob("[!.]*"):  # As `rm *` would.
        path.unlink()
    attached.start()
    assert attached.run("ls") == run(computer, "ls") == "a\nb\n"

    shutil.rmtree(attached.folder)
    with pytest.raises(BackendUnavailableError, match="gone"):
        attached.bash("true")
    assert attached.stop() == 1 and "may be only in the folder" in attached.said()
    attached.start()
    (attached.folder / "c").write_text("c\n")
    assert attached.run("cat a b c") == run(computer, "cat a b c") == "a\nb\nc\n"


def test_what_was_agreed_outlasts_a_sleep_and_follows_a_restore(computer, attached):
    attached.run("echo 1 > a; echo 1 > b; (until [ -e go ]; do sleep 0.02; done; echo late > c) &")
    snapshot = computer.snapshots.create()
    (attached.folder / "go").touch()
    eventually(lambda: (attached.folder / "c").exists() and (attached.folder / "c").read_text())
    computer.sleep()
    assert attached.state() == "asleep"
    assert run(computer, "cat c; rm a go; echo 2 > b") == "late\n"
    assert attached.run("ls; cat b") == "b\nc\n2\n"
    computer.snapshots.restore(snapshot.id)
    assert attached.run("ls; cat b") == "a\nb\n1\n"
    computer.snapshots.delete(snapshot.id)


def test_a_large_file_that_is_remembered_across_a_sleep_is_still_seen_to_change(host, computer, attached):
    def remembered():
        return host.query("SELECT known FROM large_files JOIN computers ON id = computer WHERE name = ?", computer.name)

    run(computer, "head -c 2000000 /dev/zero > large")
    eventually(lambda: attached.run("true") == "" and sum(b"large" in known for (known,) in remembered()) == 2)
    computer.sleep()
    run(computer, "printf x | dd of=large conv=notrunc status=none")
    assert attached.run("head -c 1 large") == "x"


def test_a_later_boot_takes_a_remembered_digest_without_reading_the_file(folder):
    (folder / "large").write_bytes(bytes(2_000_000))
    root, earlier, later = os.open(folder, os.O_RDONLY), Tree(), Tree()
    known = eventually(lambda: earlier.scan(root, "") and earlier.large_files())
    made_up = b"f" * 64
    later.recall(re.sub(rb"[0-9a-f]{64}", made_up, known))
    assert made_up in later.scan(root, "")[0]
    os.close(root)


def test_two_attached_backends_share_the_one_workspace(host, computer, attached):
    with Attached(host, computer) as other:
        attached.run("echo 1 > a; echo 1 > b")
        other.run("echo 2 >> a; rm b")
        assert attached.run("ls; cat a") == "a\n1\n2\n"

        def churn(side):
            for number in range(8):
                side.run(f"mkdir -p {side.id}; rm -f {side.id}/*; echo {number} > {side.id}/{number}")

        with ThreadPoolExecutor() as pool:
            list(pool.map(churn, (attached, other)))
        assert attached.run("cat */*") == other.run("cat */*") == run(computer, "cat */*") == "7\n7\n"


def test_a_conflict_in_the_pull_before_a_sleep_is_told_after_it(computer, attached):
    attached.run("echo old > notes")
    computer.files.write("notes", "mine\n")
    (attached.folder / "notes").write_text("theirs\n")
    computer.sleep()
    assert "conflict: /workspace/notes " in attached.bash("true").output.stderr

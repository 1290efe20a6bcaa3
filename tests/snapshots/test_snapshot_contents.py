"""What a snapshot holds, and what it costs."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from hosts import eventually, run
from images import samples
from snapshots.trees import is_reclaimed, listing, sh, stored

from hutch.contract import ComputerFileNotFoundError, ConflictError

_ODD_FILES = r"""
mkdir -p empty 'caf é/a b' closed; echo x > $'caf é/a b/\xff\n'; echo secret > closed/file; chmod 0 closed/file closed
echo linked > one; ln one two; ln -s /nowhere dangling; ln -s / out; mkfifo fifo; install -m 4751 /bin/true program
truncate -s 2G sparse; echo middle | dd of=sparse bs=1 seek=1G conv=notrunc status=none; touch -d 2001-02-03 one
chmod 710 . ~
python3 -c "import os, socket; os.setxattr('one', 'user.tag', b'v'); socket.socket(socket.AF_UNIX).bind('socket')"
"""
_LOOK = r"""
chmod 700 closed && stat -c %a closed/file && chmod 600 closed/file && cat closed/file $'caf é/a b/\xff\n'
stat -c '%N %F %a' . ~ empty dangling out fifo program; date -r one +%F
[ one -ef two ] && [ ! -e socket ] && echo linked
stat -c %s sparse; [ $(stat -c %b sparse) -lt 1000 ] && dd if=sparse bs=1 skip=1G count=7 status=none
python3 -c "import os; print(os.getxattr('one', 'user.tag'))"
"""


def test_every_kind_of_file_survives_a_snapshot_and_an_export(each_host, folder):
    client = each_host.client
    with client.computer() as computer:
        run(computer, _ODD_FILES)
        snapshot = computer.snapshots.create()
        expected = run(computer, f"rm socket\n{_LOOK}")
    assert "secret\nx\n" in expected and "linked\n2147483648\nmiddle\nb'v'" in expected
    with client.computer(snapshot=snapshot.id) as fork:
        assert run(fork, _LOOK) == expected
    digest = client.snapshots.export(snapshot, folder / "saved")
    client.snapshots.delete(snapshot)
    with client.computer(snapshot=client.snapshots.import_(folder / "saved").id) as fork:
        assert run(fork, _LOOK) == expected
    assert client.snapshots.export(digest, folder / "again") == digest


def _random_change(choose, top):
    a, b = (f"{top}/" + "/".join(choose.choices("abc", k=choose.randint(1, 3))) for _ in range(2))
    return choose.choice([
        f"mkdir -p {a}", f"rm -rf {a}", f"rm -rf {a}; mkdir -p {a}", f"rm -rf {a}; echo {choose.random()} > {a}",
        f"[ -f {a} ] && echo more >> {a}", f"[ -L {a} ] || chmod 750 {a}", f"rm -rf {a}; ln -s nowhere {a}",
        f"mv {a} {b}", f"mkdir -p {a} && echo new > {a}/b",
    ])  # fmt: skip


@pytest.mark.parametrize("top", ["/workspace", "/data"])
def test_each_fork_of_a_long_chain_has_the_files_of_its_parent(each_host, folder, top):
    """/data comes from an image, so deletions there have to go on hiding it."""
    client, choose, plan = each_host.client, random.Random(5), {}
    if top == "/data":
        leaves = [samples.entry(f"data/{a}/{b}/{c}", b"image") for a in "abc" for b in "abc" for c in "abc"]
        (folder / "root.tar").write_bytes(samples.tar(*samples.busybox(), *leaves))
        plan = {"image": client.images.import_(folder / "root.tar").digest}
    computer = client.computer(**plan)
    for _ in range(8):
        for _ in range(2):  # The second snapshot shares files with the first.
            sh(computer, "exec 2> /dev/null\n" + "\n".join(_random_change(choose, top) for _ in range(4)) + "\ntrue")
            snapshot = computer.snapshots.create()
        fork = client.computer(snapshot=snapshot.id)
        expected = listing(computer, top)
        for each in computer.snapshots.list():
            client.snapshots.delete(each)
        computer.delete()
        assert listing(fork, top) == expected
        computer = fork
    computer.delete()


def test_a_second_snapshot_copies_only_what_changed_and_misses_nothing(host, computer):
    def inodes(snapshot):
        files = host.home / "store/snapshots" / snapshot.id / "disk/files/workspace"
        return {path.name: path.stat().st_ino for path in files.iterdir()}

    mapper = (
        "import mmap, os, time; file = open('mapped', 'r+b'); memory = mmap.mmap(file.fileno(), 0); memory[:1] = b'1'\n"
        "open('/tmp/ready', 'w')\nwhile not os.path.exists('/tmp/go'): time.sleep(0.01)\n"
        "memory[:1] = b'2'; os.remove('/tmp/go'); time.sleep(600)"
    )
    computer.files.write("/tmp/mapper.py", mapper)
    run(computer, "echo 0 | tee same sly mapped; touch -d 2001-01-01 sly; python3 /tmp/mapper.py > /dev/null 2>&1 &")
    run(computer, "until [ -e /tmp/ready ]; do sleep 0.01; done")
    first = computer.snapshots.create()
    run(computer, "echo 3 > sly; touch -d 2001-01-01 sly; touch /tmp/go; while [ -e /tmp/go ]; do sleep 0.01; done")
    second = computer.snapshots.create()
    assert [name for name, inode in inodes(second).items() if inodes(first)[name] == inode] == ["same"]
    for snapshot, expected in ((first, "0\n0\n1\n"), (second, "0\n3\n2\n")):
        with computer.snapshots.fork(snapshot=snapshot.id) as fork:
            assert run(fork, "cat same sly mapped") == expected


def test_forks_of_the_present_files_share_them(computer):
    run(computer, "echo 0 > file")
    with computer.snapshots.fork() as first, computer.snapshots.fork() as second:
        assert run(second, "stat -c %h file; echo 2 > file") == "2\n"
        assert run(first, "cat file; echo 1 > file") + run(computer, "cat file") == "0\n0\n"


def test_a_snapshot_is_of_one_moment_and_its_processes_go_on(each_host):
    writer = "while :; do i=$((i + 1)); echo $i >> a-first; echo $i >> z-second; done"
    with each_host.client.computer() as computer, ThreadPoolExecutor(1) as pool:
        run(computer, "mkdir middle; cd middle; seq 1000 | xargs touch")
        run(computer, "sleep 600 > /dev/null 2>&1 & kill -STOP $!; echo $! > /tmp/stopped")
        # With job control, a shell that saw its job stop would go on to its next line.
        running = pool.submit(run, computer, f"set -m; sh -c 'echo $$ > /tmp/writer; {writer}'; echo $?")
        run(computer, "until [ -s z-second ]; do sleep 0.01; done")
        for _ in range(3):
            with computer.snapshots.fork() as fork:
                first, second = map(int, run(fork, "tail -qn1 a-first z-second").split())
            assert first - second in (0, 1)
        eventually(lambda: int(run(computer, "tail -n1 z-second")) > second)
        assert run(computer, "kill $(cat /tmp/writer); ps -o state= -p $(cat /tmp/stopped)") == "T\n"
        assert running.result() == "143\n"


def test_a_snapshot_never_catches_half_of_a_patch(computer):
    names = [f"file-{number}" for number in range(20)]

    def patch_all():
        for turn in range(15):
            hunks = "".join(f"*** Update File: {name}\n-{turn}\n+{turn + 1}\n" for name in names)
            assert computer.files.patch(f"*** Begin Patch\n{hunks}*** End Patch\n").exit_code == 0

    run(computer, f"echo 0 | tee {' '.join(names)}")
    with ThreadPoolExecutor(1) as pool:
        patching = pool.submit(patch_all)
        for _ in range(3):
            with computer.snapshots.fork() as fork:
                assert len(set(run(fork, "cat file-*").split())) == 1
        patching.result()


def test_a_computer_that_is_asleep_or_was_never_started_is_saved_as_it_is(client, computer):
    with computer.snapshots.fork() as empty:
        assert run(empty, "ls -A . ~; echo kept > file") == ".:\n\n/root:\n.local\n"
        empty.sleep()
        with empty.snapshots.fork() as unstarted, unstarted.snapshots.fork() as last:
            assert run(last, "cat file") == "kept\n"
            assert [each.info().state for each in (computer, empty, unstarted)] == ["asleep"] * 3


def test_folders_nested_too_deep_are_refused_and_nothing_is_left_paused(computer):
    run(computer, "mkdir -p $(printf 'd/%.0s' $(seq 600)); sleep 600 > /dev/null 2>&1 & echo $! > /tmp/pid")
    with pytest.raises(ConflictError, match="nested more than 500 deep"):
        computer.snapshots.create()
    assert computer.snapshots.list() == []
    eventually(lambda: run(computer, "ps -o state= -p $(cat /tmp/pid)") == "S\n")
    run(computer, "rm -r $(printf 'd/%.0s' $(seq 490))")
    assert computer.snapshots.changes(computer.snapshots.create()) == []


def test_the_patch_turns_the_snapshot_into_the_computer(computer):
    run(
        computer,
        "git init -q; mkdir old; echo a | tee x old/file tool turns 'sp ace' > /dev/null; echo b > y; ln -s x link",
    )
    run(computer, "head -c 99 /dev/zero | tee changed.bin gone.bin emptied.bin > /dev/null; mkdir private")
    snapshot = computer.snapshots.create()
    run(computer, "cat /bin/true | tee -a changed.bin > new.bin; chmod +x changed.bin; rm gone.bin; : > emptied.bin")
    run(computer, "chmod 700 private; printf 'a\\nBinary files a and b differ\\n' > words")
    run(computer, r"mv y x; chmod +x tool; ln -sfn tool link; rm -r old turns; mkdir turns; printf 'é\r\n' > turns/é")
    run(computer, "printf 'no end' >> 'sp ace'; ln -s x new-link; touch empty; git add -A; echo elsewhere > ~/note")
    patch = computer.snapshots.patch(snapshot)
    look = "git add -A; git write-tree"
    with computer.snapshots.fork(snapshot=snapshot.id) as fork:
        assert run(fork, f"git apply 2> /dev/null; {look}", stdin=patch) == run(computer, look)

    def changes(path):
        return [(change.change, change.type, change.path) for change in computer.snapshots.changes(snapshot, path)]

    assert changes("turns") == [
        ("deleted", "file", "/workspace/turns"),
        ("added", "directory", "/workspace/turns"),
        ("added", "file", "/workspace/turns/é"),
    ]
    assert changes("private") == [("modified", "directory", "/workspace/private")]
    with pytest.raises(ComputerFileNotFoundError, match="/workspace/mistyped"):
        changes("mistyped")
    assert changes("/") == [("added", "file", "/root/note"), *changes("/workspace")]
    run(computer, "head -c 9M /dev/zero | tr '\\0' a > large")
    assert computer.snapshots.patch(snapshot, "large").endswith(b"Binary files /dev/null and b/large differ\n")


def test_the_host_image_has_python_by_that_name(computer):
    assert run(computer, "python -m venv --without-pip v && v/bin/python -c 'import json; print(1)'") == "1\n"


def test_space_is_reclaimed_once_nothing_needs_it(own_host):
    with own_host.client.computer() as computer:
        run(computer, "echo kept > file")
        snapshot = computer.snapshots.create()
        assert computer.snapshots.changes(snapshot) == []
    with own_host.client.computer(snapshot=snapshot.id) as fork:
        own_host.client.snapshots.delete(snapshot)
        own_host.restart()
        assert (own_host.client.snapshots.list(), stored(own_host, "snapshots")) == ([], [snapshot.id])
        assert run(fork, "cat file") == "kept\n"
    assert is_reclaimed(own_host, "snapshots", "disks")

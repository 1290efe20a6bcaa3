"""Steps, on every backend."""

import pytest
from hosts import eventually, run
from steps.states import newest, story


def _files(computer):
    listing = "find . -printf '%p %y %m %l\\n' | sort; find . -type f -printf '%p %T@ %n\\n' -exec md5sum {} + | sort"
    return run(computer, listing)


def test_each_request_is_a_step_and_can_be_rewound(place):
    with place.computer(steps=True) as computer:
        computer.files.write("a.txt", "one\n")
        computer.bash("mkdir d; echo two > d/b; ln -s a.txt link; exit 3")
        computer.files.edit("a.txt", "one", "uno")
        assert story(computer, after=-1) == [
            ("start",), ("write", "+a.txt"), ("command", "+d/b", "+link"), ("edit", "~a.txt"),
        ]  # fmt: skip
        assert b"-one\n+uno\n" in computer.steps.patch(3)
        assert computer.steps.rewind(1).deleted == ["/workspace/d/b", "/workspace/link"]
        assert run(computer, "ls; cat a.txt") == "a.txt\none\n"


@pytest.mark.places("container", "vm")
def test_a_rewind_and_a_fork_give_back_the_files_exactly_and_processes_go_on(place):
    with place.computer(steps=True) as computer:
        run(computer, r"""
            mkdir -p .git/objects empty 'a b/é'; echo ref > .git/HEAD; echo '*.o' > .gitignore; echo built > x.o
            printf odd > $'\xff\n'; ln x.o hard; ln -s nowhere dangling; mkfifo pipe; chmod 4751 hard; chmod 555 'a b'
            head -c 700000 /dev/urandom > large; truncate -s 20M sparse""")  # fmt: skip
        before, good = _files(computer), newest(computer)
        server = computer.processes.start("sleep 1000")
        run(computer, "chmod 755 'a b'; find . -mindepth 1 -delete; mkdir large; echo new > large/new; echo > empty")
        after, bad = _files(computer), newest(computer)
        with computer.steps.fork(good) as fork:
            assert _files(fork) == before
        computer.steps.rewind(good)
        assert _files(computer) == before
        assert run(computer, "stat -c %b sparse") == "0\n"
        assert computer.processes.get(server.id).state == "running"
        computer.steps.rewind(bad)
        assert _files(computer) == after


@pytest.mark.places("container", "vm")
def test_what_a_process_changes_is_put_down_to_no_request(place):
    with place.computer(steps=True) as computer:
        run(computer, "head -c 5M /dev/zero > a; touch out")
        writer = computer.processes.start("echo built > out")
        eventually(lambda: computer.processes.get(writer.id).state == "exited")
        run(computer, "echo mine > mine")
        assert story(computer) == [("command", "+a", "+out"), ("background", "~out"), ("command", "+mine")]

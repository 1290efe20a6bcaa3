"""Memory is bounded for the whole Computer on a host that has no cgroup."""

import shlex
import time
from pathlib import Path

import pytest
from hosts import eventually, run
from needs import needs

HOLD = "import mmap, os, subprocess, time\nMIB = 2**20\n{}\ntime.sleep({})"


@pytest.fixture
def small(ordinary_host):
    with ordinary_host.client.computer(limits={"memory_mib": 128}) as computer:
        if computer.limits.usage().limits.memory_mib.enforced_by != "watch":
            pytest.skip("this user has a cgroup")
        yield computer


def python(code, seconds=600):
    return f"python3 -c {shlex.quote(HOLD.format(code, seconds))}"


def is_killed(computer, command):
    result = computer.bash(command, timeout_ms=120_000)
    return (
        "ran out of memory" in result.output.stderr and computer.commands.list().commands[0].reason == "out_of_memory"
    )


def test_programs_that_reserve_address_space_run(small):
    needs("gcc")
    small.files.write("a.c", '#include <stdio.h>\nint main() { puts("fine"); }\n')
    assert run(small, "gcc -fsanitize=address a.c && ASAN_OPTIONS=detect_leaks=0 ./a.out") == "fine\n"
    run(small, python("kept = mmap.mmap(-1, 1024 * MIB, mmap.MAP_PRIVATE)", 0.2))


def test_the_sum_counts_and_only_the_largest_is_killed(small):
    modest = small.processes.start(python("kept = b'x' * 35 * MIB; open('/tmp/ready', 'w')"))
    run(small, "until [ -e /tmp/ready ]; do sleep 0.05; done")
    assert is_killed(small, python("kept = b'x' * 100 * MIB"))
    assert small.processes.get(modest.id).state == "running"


@pytest.mark.parametrize(
    "code",
    [
        "kept = mmap.mmap(-1, 200 * MIB)\nfor _ in range(200): kept.write(b'x' * MIB)",
        "fd = os.memfd_create('kept')\nfor _ in range(200): os.write(fd, b'x' * MIB)",
        "for folder in '/dev/shm', '/run': open(folder + '/kept', 'wb').write(b'x' * 30 * MIB)\nkept = b'x' * 80 * MIB",
        "import ctypes as c; libc = c.CDLL(None); libc.shmat.restype = c.c_void_p\n"
        "for _ in range(20):\n"
        "    at = c.c_void_p(libc.shmat(libc.shmget(0, 10 * MIB, 0o600), None, 0))\n"
        "    c.memset(at, 1, 10 * MIB); libc.shmdt(at)",
        "import threading, ctypes\n"
        "def hold(): time.sleep(0.2); kept = b'x' * 200 * MIB; time.sleep(600)\n"
        "threading.Thread(target=hold).start(); ctypes.CDLL(None).pthread_exit(None)",
        "import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0); kept = b'x' * 200 * MIB",
    ],
    ids=["shared", "memfd", "tmpfs", "system-v", "dead-leader", "not-dumpable"],
)
def test_memory_of_every_kind_counts_and_the_computer_goes_on(small, code):
    assert is_killed(small, python(code))
    assert run(small, "sleep 0.2; echo fine") == "fine\n"


@pytest.mark.parametrize(
    "code",
    [
        "kept = b'x' * 70 * MIB; os.fork(); os.fork()",
        "kept = mmap.mmap(-1, 70 * MIB); os.fork(); os.fork()\nfor _ in range(70): kept.write(b'x' * MIB)",
        "fd = os.memfd_create('kept'); os.ftruncate(fd, 70 * MIB); kept = mmap.mmap(fd, 0)\n"
        "for _ in range(70): kept.write(b'x' * MIB)",
        "kept = b'x' * 70 * MIB\nfor _ in range(300): subprocess.run('true')",
    ],
    ids=["forked", "shared", "mapped-memfd", "vfork"],
)
def test_memory_that_is_shared_counts_once(small, code):
    run(small, python(code + "\ntime.sleep(1.2)\ntry:\n    while 1: assert not os.wait()[1]\nexcept OSError: pass", 0))


def test_a_computer_with_no_process_is_not_looked_at(ordinary_host, small):
    run(small, "true")
    (guest,) = ordinary_host.guest_pids(small.name)

    def rests():
        before = Path(f"/proc/{guest}/status").read_text().splitlines()
        time.sleep(1.5)
        after = Path(f"/proc/{guest}/status").read_text().splitlines()
        return [line for line in before if "ctxt" in line] == [line for line in after if "ctxt" in line]

    eventually(rests)


def test_the_first_releases_sdk_is_given_a_name_that_it_knows(ordinary_host, small):
    status, usage = ordinary_host.http("POST", f"/v1/computers/{small.name}/limits.usage", {})  # With no User-Agent.
    assert (status, usage["limits"]["memoryMiB"]) == (200, {"value": 128, "enforcedBy": "rlimit"})


def test_endless_empty_files_are_stopped_and_can_be_removed(ordinary_host):
    with ordinary_host.client.computer(limits={"memory_mib": 64}) as computer:
        assert is_killed(computer, python("for n in range(200_000): os.mknod(f'/dev/shm/{n}')"))
        run(computer, "cd /dev/shm && seq 1000 | xargs rm && sleep 0.2")

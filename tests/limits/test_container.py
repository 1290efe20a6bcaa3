"""What the container backend holds besides its guests: their cgroups, and the spare."""

import json
import os
import signal
import subprocess
from pathlib import Path

from hosts import Host, descendants, eventually, run
from needs import needs_root


def spare_of(host):
    """The pid of the guest that no Computer has, once the host has launched it. A forked one has its name sooner."""

    def noted():
        return b"".join(note.read_bytes() for note in host.home.glob("store/spares/*.json"))

    def find():
        taken = [pid for computer in host.client.computers() for pid in host.guest_pids(computer.name)]
        try:
            pids = [pid for pid in descendants(host.process.pid) if pid not in taken and b"/%d/" % pid in noted()]
            return next((pid for pid in pids if Path(f"/proc/{pid}/comm").read_text() == "hutch-guest\n"), None)
        except (FileNotFoundError, ProcessLookupError):
            return None

    return eventually(find)


def is_running(pid):
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    except (FileNotFoundError, ProcessLookupError):
        return False


def takes_the_spare(host):
    run(host.client.computer("first"), "touch first /tmp/first")
    spare = spare_of(host)
    second = host.client.computer("second", env={"WORD": "kept"})
    assert run(second, "echo $WORD > file; ls . /tmp") == ".:\nfile\n\n/tmp:\n"
    assert host.guest_pids("second") == [spare]
    second.sleep()
    assert run(second, "cat file") == "kept\n"


def test_a_new_computer_takes_the_spare_unless_it_is_of_another_kind_or_dead():
    with Host(ordinary_user=True) as host:
        takes_the_spare(host)
        spare = spare_of(host)
        small = host.client.computer("small", limits={"memory_mib": 64})
        assert run(small, "df --output=size -m /run").split()[-1] == "16"
        eventually(lambda: not is_running(spare))

        os.kill(spare := spare_of(host), signal.SIGKILL)
        eventually(lambda: not is_running(spare))
        assert run(host.client.computer("next", limits={"memory_mib": 64}), "echo fine") == "fine\n"
        spare = spare_of(host)
    assert not is_running(spare)


def test_a_spare_that_is_still_dying_is_not_taken(own_host):
    needs_root("to enter a guest's PID namespace")
    run(own_host.client.computer("first"), "true")
    argv = ["nsenter", f"--target={(spare := spare_of(own_host))}", "--pid", "sh", "-c", "echo; exec sleep 600"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        parent.send_signal(signal.SIGSTOP)  # The first process of a namespace cannot end until all others are reaped.
        try:
            os.waitid(os.P_PID, parent.pid, os.WSTOPPED | os.WNOWAIT)
            os.kill(spare, signal.SIGKILL)
            eventually(lambda: not is_running(spare))
            assert run(own_host.client.computer("next"), "echo fine") == "fine\n"
        finally:
            parent.send_signal(signal.SIGCONT)


def test_nothing_is_left_of_a_killed_hosts_spare_or_of_a_sleeping_guest(own_host):
    takes_the_spare(own_host)
    computer = own_host.client.get("first")
    own_host.client.get("second").sleep()
    assert run(computer, "ls /proc/self/fd | xargs") == "0 1 2 3\n"
    limits, spare, killed = computer.limits.usage().limits, spare_of(own_host), own_host.process.pid
    group = json.loads(own_host.query("SELECT identity FROM guests")[0][0])["cgroup"]
    own_host.kill()
    eventually(lambda: not os.path.exists(f"/proc/{spare}/ns/pid"))
    own_host.start()
    assert computer.limits.usage().limits == limits
    assert all(map(os.path.isdir, group.values()))
    computer.sleep()
    parents = [Path(folder).parent for folder in group.values()]
    eventually(lambda: not [path for parent in parents for path in parent.glob(f"hutch-{killed}-*")])
    eventually(lambda: not any(own_host.home.glob("store/run/*")))


def test_watching_usage_does_not_keep_a_computer_awake(each_host):
    with each_host.client.computer(idle_seconds=1) as computer:
        computer.wake()
        eventually(lambda: computer.limits.usage().state == "asleep")


def test_even_a_shells_first_child_is_killed_for_memory_before_the_guest(computer):
    scores = {computer.exec("cat /proc/self/oom_score_adj /proc/1/oom_score_adj; :").output.stdout for _ in range(40)}
    assert [score.split()[0] for score in scores] == ["1000"] and int(scores.pop().split()[1]) < 1000


def test_the_largest_limits_can_be_set(client):
    with client.computer(limits={"memory_mib": 2**24, "processes": 2**22}) as computer:
        assert run(computer, "echo fine") == "fine\n"

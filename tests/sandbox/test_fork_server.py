"""A forked guest has the sandbox that bubblewrap would build, and nothing of its server's or of another guest's."""

import json
import os
import re
import resource
import signal
import subprocess
from pathlib import Path

import pytest
from hosts import Host, denying, eventually, run
from images import samples

from hutch.backends import processes
from hutch.backends.container import cgroups
from hutch.contract import BackendUnavailableError

_LOOK = """
grep -E '^(Umask|Uid|Gid|Groups|Cap|NoNewPrivs|Seccomp|SigIgn)' /proc/1/status /proc/self/status
grep SigBlk /proc/self/status; grep -Ev 'file locks|resident set' /proc/self/limits
cat /proc/1/comm /proc/self/setgroups /proc/sys/kernel/hostname /proc/net/if_inet6
cat /proc/sys/net/ipv4/ip_unprivileged_port_start /proc/sys/net/ipv4/ping_group_range
ls /proc/sys/net/ipv4/conf /proc/self/fd; cut -d' ' -f1,4-7 /proc/1/stat
awk '{ print $1, $3 }' /proc/self/uid_map /proc/self/gid_map; sed 's/hutch-.*//' /proc/self/cgroup
grep -v ' /shared ' /proc/self/mountinfo | sed 's/lowerdir=.*//' | awk '{ print $5, $6, $7, $(NF - 2), $NF }' | sort
find /dev /sys /run /tmp -path /sys/devices/system/cpu/\\* -prune -o -exec stat -c '%N %F %a %u %g' {} + | sort
stat -c '%n %a %u' / /proc/net/dev /proc/1/mem /proc/sys/net/ipv4/ip_forward
"""


@pytest.fixture
def sharing(each_host):
    """A part of a plan, with which a guest is not forked."""
    (source := each_host.folder / "shared").mkdir(exist_ok=True)
    return {"mounts": [{"source": source, "target": "/shared", "readOnly": True}]}


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def server_of(host, computer):
    """None unless its guest was forked."""
    computer.wake()
    (guest,) = host.guest_pids(computer.name)
    return parent if Path(f"/proc/{(parent := parent_of(guest))}/comm").read_text() == "hutch-forks\n" else None


def starts_check(host):
    return next(check for check in json.loads(host.cli("doctor", "--json").stdout) if check["name"] == "starts")


def descriptors(pid):
    """But for stdin, and each without what tells it from another of its kind."""
    listed = subprocess.run(f"readlink /proc/{pid}/fd/[1-9]*", shell=True, capture_output=True, text=True).stdout
    return sorted(re.sub(r"\[\d+\]|[0-9a-f]{12,}", "", listed).splitlines())


def private_memory(pid):
    """All that it can write, of which none may be shared."""
    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(lambda: "State:\tT" in Path(f"/proc/{pid}/status").read_text())
        rows = [row for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "w" in (row := line.split())[1]]
        assert {row[1] for row in rows} == {"rw-p"}
        spans = [[int(edge, 16) for edge in row[0].split("-")] for row in rows]
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as file:
            return b"".join(os.pread(file.fileno(), end - start, start) for start, end in spans)
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize("kind", ["plain", "user", "limits", "image"])
def test_its_sandbox_is_the_one_that_bubblewrap_builds(each_host, sharing, folder, kind):
    plan = {"user": {"user": "agent"}, "limits": {"limits": {"memoryMiB": 256, "processes": 50}}}.get(kind, {})
    if kind == "limits" and cgroups.find().get("cpu") and not each_host.prefix:
        plan["limits"]["cpus"] = 1
    if kind == "image":
        (folder / "root.tar").write_bytes(samples.tar(*samples.busybox(), samples.entry("tmp/file")))
        plan = {"image": each_host.client.images.import_(folder / "root.tar").digest}
    with each_host.client.computer(**plan) as forked, each_host.client.computer(**plan, **sharing) as other:
        assert server_of(each_host, forked) and not server_of(each_host, other)
        ours, theirs = (computer.exec(_LOOK, user="root") for computer in (forked, other))
        assert ours.output.stdout.splitlines() == theirs.output.stdout.splitlines() and not ours.output.stderr
        assert "NoNewPrivs:\t1" in ours.output.stdout and "/.hutch ro," in ours.output.stdout

        (guest,), (others,) = (each_host.guest_pids(computer.name) for computer in (forked, other))
        for name in ("user", "pid", "net", "ipc", "uts", "mnt", "cgroup"):
            own, *around = (os.readlink(f"/proc/{pid}/ns/{name}") for pid in (guest, parent_of(guest), "self"))
            assert own not in around
        assert os.readlink(f"/proc/{guest}/fd/0") == "/dev/null" and "socket:" in descriptors(guest)
        eventually(lambda: descriptors(guest) == descriptors(others))


def test_a_service_is_not_forked(host, folder):
    (folder / "compose.yaml").write_text("services: {one: {image: host, command: sleep 100}}")
    with host.client.compose.up(folder / "compose.yaml") as project:
        assert not server_of(host, project.services["one"])


def test_a_computer_that_has_had_a_network_is_not_forked(host):
    with host.client.computer(network={"allow": ["example.com"]}) as listed, host.client.computer() as computer:
        assert server_of(host, computer) and not server_of(host, listed)
        computer.network.set(["example.com"])
        computer.network.set([])
        computer.sleep()
        assert not server_of(host, computer)


def test_the_home_remembers_that_forking_is_off(own_host):
    for value, is_forked in (("off", False), ("", False), ("on", True), ("", True)):
        own_host.stop()
        own_host.env["HUTCH_FORK_SERVER"] = value
        own_host.start()
        assert bool(server_of(own_host, own_host.client.computer("dev"))) == is_forked
        assert ("set to off" in starts_check(own_host)["detail"]) != is_forked


def test_no_host_starts_with_a_setting_that_it_does_not_know():
    host = Host(env={"HUTCH_FORK_SERVER": "0"})
    with host.unstarted():
        done = host.cli("serve")
    assert done.returncode and "on or off" in done.stderr and "Traceback" not in done.stderr


def test_a_guest_has_the_limits_that_its_host_has_now(own_host):
    (computer := own_host.client.computer("dev")).wake()
    resource.prlimit(own_host.process.pid, resource.RLIMIT_MSGQUEUE, (4321, 4321))
    computer.sleep()
    assert run(computer, "ulimit -q") == "4321\n" and server_of(own_host, computer)


def test_one_damaged_computer_does_not_stop_the_others_being_forked(own_host):
    (damaged := own_host.client.computer("damaged")).wake()
    damaged.sleep()
    (work,) = own_host.home.glob("store/disks/*/container/work")
    own_host.restart()
    work.rename(work.with_name("elsewhere"))
    work.touch()
    with pytest.raises(BackendUnavailableError, match="overlay"):
        damaged.wake()
    assert server_of(own_host, own_host.client.computer("sound"))


def test_a_guest_has_no_trace_of_another_and_no_way_to_change_what_they_share(each_host):
    with each_host.client.computer(env={"MINE": "only-the-first-has-this"}) as first:
        run(first, "true")
        ((disk,),) = each_host.query("SELECT disk FROM computers WHERE name = ?", first.name)
        with each_host.client.computer() as second:
            assert server_of(each_host, first) == server_of(each_host, second)
            second.sleep()
            run(second, "true")
            (guest,) = each_host.guest_pids(second.name)
            memory = private_memory(guest)
            assert second.name.encode() in memory
            assert not [text for text in (first.name, disk, "only-the-first-has-this") if text.encode() in memory]

            assert os.statvfs(f"/proc/{guest}/exe").f_flag & os.ST_RDONLY  # A guest can open its own program.


def test_the_server_is_started_again_and_ends_with_its_host_but_its_guests_do_not(own_host):
    computer, other = own_host.client.computer("dev"), own_host.client.computer("other")
    first = processes.name_of(server_of(own_host, computer))
    run(computer, "sleep 600 &")
    processes.kill(first)
    other.wake()
    other.sleep()
    second = processes.name_of(server_of(own_host, other))
    own_host.kill()
    eventually(lambda: not processes.is_alive(second))
    own_host.start()
    assert run(computer, "pgrep -c sleep") == "1\n"


def test_a_start_whose_server_dies_under_it_goes_on_with_bubblewrap(own_host):
    computer = own_host.client.computer("dev")
    server = server_of(own_host, computer)
    run(computer, "echo kept > file")
    computer.sleep()
    ((disk,),) = own_host.query("SELECT disk FROM computers")
    os.kill(server, signal.SIGSTOP)
    with subprocess.Popen(own_host.command("run", "-c", "dev", "cat file"), env=own_host.env, stdout=-1) as waking:
        try:
            eventually((own_host.home / "store/disks" / disk / "container/scratch").exists)
        finally:
            os.kill(server, signal.SIGKILL)
        assert waking.communicate()[0] == b"kept\n"
    assert not server_of(own_host, computer) and "bubblewrap starts a guest" in own_host.log.read_text()
    computer.sleep()
    assert server_of(own_host, computer)


@pytest.mark.parametrize("denied", [{"clone3": "ENOSYS"}, {"mount_setattr": "ENOSYS"}, {"mknodat": "EPERM"}])
def test_where_no_guest_can_be_forked_bubblewrap_starts_it_and_doctor_says_so(denied):
    unstarted = Host(ordinary_user=True)
    unstarted.prefix += denying(**denied)
    with unstarted as host, host.client.computer() as computer:
        assert run(computer, "echo up") == "up\n" and not server_of(host, computer)
        assert subprocess.run(["pgrep", "-fP", str(host.process.pid), "fork_server"]).returncode == 1
        check = starts_check(host)
        assert not check["works"] and re.search("not implemented|not permitted", check["detail"])


def test_an_old_bubblewrap_can_hold_the_server(old_bubblewrap_env):
    with Host(ordinary_user=True, env=old_bubblewrap_env) as host, host.client.computer() as computer:
        assert server_of(host, computer) and run(computer, "echo up") == "up\n"


def test_every_user_can_count_the_processors(each_host, sharing):
    for plan in ({}, sharing):
        with each_host.client.computer(user="agent", **plan) as computer:
            assert run(computer, "stat -c %a /sys/devices /sys/devices/system") == "755\n755\n"

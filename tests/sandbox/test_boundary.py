"""What a container Computer cannot see or do, for root and for an ordinary user."""

import os
import socket
from pathlib import Path

import pytest
from hosts import Host, run


@pytest.fixture
def computer(each_host):
    with each_host.client.computer() as made:
        yield made


def test_it_has_its_own_namespaces_and_no_privileges(each_host, computer):
    for kind in ("user", "pid", "net", "ipc", "uts", "mnt"):
        assert run(computer, f"readlink /proc/self/ns/{kind}").strip() != os.readlink(f"/proc/self/ns/{kind}")
    status = dict(line.split(":\t") for line in run(computer, "cat /proc/self/status").splitlines())
    assert (int(status["CapEff"], 16), status["NoNewPrivs"], status["Seccomp"]) == (0, "1", "2")
    (pid,) = each_host.guest_pids(computer.name)
    assert Path(f"/proc/{pid}/status").read_text().partition("Uid:")[2].split()[0] != "0"
    for denied in (
        "unshare -U true",
        "mount -t tmpfs none /tmp",
        "touch /usr/x",
        "prlimit -p 1 -n=1",
        "ls /proc/1/fd/0",
    ):
        assert computer.bash(denied).status == "failed", denied


def test_it_sees_nothing_of_the_host_or_of_another_computer(each_host, computer):
    with each_host.client.computer() as other, socket.create_server(("127.0.0.1", 0)) as server:
        run(other, "touch secret /tmp/secret ~/secret; sleep 100 &")
        assert run(computer, "ls -A /workspace /tmp /root | grep -c secret; pgrep -c sleep; true") == "0\n0\n"
        assert computer.bash(f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}").status == "failed"
    hidden = f"{each_host.home} {Path(__file__).parent} /etc/shadow /etc/ssh/*key* /etc/machine-id /home/* /sys/kernel"
    assert computer.bash(f"ls -d {hidden}").output.stdout == ""
    assert run(computer, "ls /proc/self/fd") == "0\n1\n2\n3\n"


def test_it_gets_none_of_the_hosts_environment():
    with Host(env={"CLOUD_KEY": "from-the-host"}) as host, host.client.computer() as computer:
        assert "from-the-host" not in run(computer, "env; cat /proc/[0-9]*/environ; true")


def test_real_work(computer):
    computer.files.write(
        "test_it.py", "import unittest\nclass T(unittest.TestCase):\n  def test(self): assert 1 + 1 == 2\n"
    )
    assert (
        run(computer, "git init -q && git add . && git commit -qm one && python3 -m unittest -q && git log --format=%s")
        == "one\n"
    )

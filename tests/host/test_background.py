"""The host that clients start."""

import json
import os
import subprocess
import sys

import pytest
from hosts import Host, eventually

import hutch
from hutch.contract import HostUnavailableError


@pytest.fixture
def no_host():
    """A home on which none has been started. Its path is longer than a unix socket's may be."""
    place = Host()
    place.home = place.folder / ("a long name é " * 9)
    place.env["HUTCH_HOME"] = str(place.home)
    with place.unstarted():
        yield place
        assert place.cli("stop").returncode == 0


def test_clients_that_start_at_once_share_one_host(no_host):
    command = [
        sys.executable,
        "-c",
        "import hutch; c = hutch.connect(); c.computer('dev').bash('echo >> log'); print(c.info().pid)",
    ]
    clients = [subprocess.Popen(command, env=no_host.env, stdout=subprocess.PIPE) for _ in range(6)]
    (pid,) = {int(client.communicate()[0]) for client in clients}
    assert no_host.cli("run", "-c", "dev", "wc -l < log").stdout == "6\n"
    os.kill(pid, 9)
    assert json.loads(no_host.cli("ls", "--json").stdout)[0]["state"] == "awake"
    (guest,) = no_host.guest_pids("dev")
    assert no_host.cli("stop").returncode == 0
    assert not (no_host.home / "host.sock").exists() and not os.path.exists(f"/proc/{guest}/fd/0")


def test_a_host_exits_once_unused():
    with Host("--exit-after", "10") as host:
        host.client.computer("dev", idle_seconds=1).wake()
        assert host.process.wait(60) == 0
        assert host.query("SELECT * FROM guests") == []


def test_a_second_host_is_refused(host):
    second = host.cli("serve")
    assert second.returncode == 3 and f"Another host (pid {host.process.pid})" in second.stderr
    with pytest.raises(HostUnavailableError, match="Another host"):
        hutch.Host(host.home)
    assert host.client.info().pid == host.process.pid


def test_a_stopped_serve_leaves_its_guests_to_the_next(own_host):
    computer = own_host.client.computer("dev")
    process = computer.processes.start("sleep 100")
    url = own_host.url
    own_host.kill(15)
    own_host.start()
    assert own_host.process.returncode is None and own_host.url == url
    assert computer.processes.get(process.id).state == "running"


def test_a_home_that_cannot_be_made_is_named(folder):
    (folder / "file").touch()
    with pytest.raises(HostUnavailableError, match="cannot be a home"):
        hutch.connect(home=folder / "file" / "home").computers()


def test_deleting_frees_the_disk(own_host):
    computer = own_host.client.computer("dev")
    computer.bash("mkdir -p a/b; touch a/b/c; chmod 0 a/b a")
    computer.delete()
    eventually(lambda: not [*(own_host.home / "store").glob("disks/*"), *(own_host.home / "store").glob("trash/*")])
    assert own_host.client.computer("dev").bash("ls").output.stdout == ""

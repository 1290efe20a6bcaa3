"""`hutch service`: the unit's real main process, and a stand-in for the systemd that would start it."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from hosts import Host, eventually, run

import hutch
from hutch import _service, _systemd
from hutch.backends import processes
from hutch.contract import HostUnavailableError


class Supervised(Host):
    def command(self, *arguments):
        return super().command(*(("service", "run", "--", *arguments[1:]) if arguments[0] == "serve" else arguments))


def test_guests_outlive_a_crash_and_a_reload_and_sleep_when_the_unit_stops():
    with Supervised() as host:
        computer = host.client.computer("dev")
        run(computer, "echo kept > /tmp/note")
        (guest,) = map(processes.name_of, host.guest_pids("dev"))
        for target, number in ((None, signal.SIGKILL), (None, signal.SIGTERM), (host.process.pid, signal.SIGHUP)):
            before = host.client.info().pid
            os.kill(target or before, number)
            eventually(lambda: host.client.info().pid != before, 90)  # noqa: B023
            assert run(computer, "cat /tmp/note") == "kept\n"
        host.process.terminate()
        assert host.process.wait(90) == 0
        assert not host.guest_pids("dev") and guest and not processes.is_alive(guest)


def test_a_host_that_cannot_start_fails_the_unit():
    host = Host()
    with host.unstarted():
        done = host.cli("service", "run", "--", "--no-such-option")
    assert done.returncode == 2 and done.stderr.count("Starting another") == 2


def test_paths_and_settings_stay_text_in_the_unit():
    env = {"PATH": "/a b:/100%", "https_proxy": 'http://u:"$x\\@example.com', "OTHER_SECRET": "no"}
    lines = _service.unit_text("/é\nExecStop=x", ["--preview-domain", "$a%h"], env).splitlines()
    assert [line for line in lines if line.startswith("Environment")] == [
        'Environment="PATH=/a b:/100%%"',
        'Environment="https_proxy=http://u:\\x22$x\\x5c@example.com"',
        'Environment="HUTCH_HOME=/\\xc3\\xa9\\x0aExecStop=x"',
    ]
    assert any(line.endswith('"run" "--" "--preview-domain" "$$a%%h"') for line in lines)


@pytest.fixture
def broken_systemd(folder, monkeypatch):
    """One whose units all fail. Gives the list of what it was asked."""
    asked = []

    def systemctl(*arguments):
        asked.append(arguments[0])
        return subprocess.CompletedProcess(arguments, 0, "failed\n", "")

    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder / "config"))
    monkeypatch.setattr(_systemd, "systemctl", systemctl)
    monkeypatch.setattr(_systemd, "is_running", lambda: True)
    return asked


def test_a_client_starts_the_unit_and_no_host_of_its_own(folder, broken_systemd):
    unit = Path(_systemd.unit_path(str(folder / "home")))
    unit.parent.mkdir(parents=True)
    unit.touch()
    with hutch.connect(home=folder / "home") as client, pytest.raises(HostUnavailableError, match="journalctl"):
        client.info()
    assert broken_systemd.count("start") == 1 and not (folder / "home").exists()


def test_an_install_that_fails_leaves_no_unit(folder, broken_systemd):
    with pytest.raises(HostUnavailableError, match="did not start"):
        _service.install(str(folder / "home"), [])
    assert "disable" in broken_systemd and not list(folder.rglob("*.service"))

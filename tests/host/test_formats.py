"""A backup of a home opens whole: at another path, under another user, and however old it has become.

`format_N.tar.gz` is one that a host of that format made and stopped. `tests/release/` has every kind of record.
"""

import os
import subprocess
from pathlib import Path

import pytest
import unprivileged
from hosts import Host, run

REQUEST_ID = "01a2aef0-f696-76fe-a42b-4d48a8a1a16d"
TOKEN = "hutch_5GdMcSb0XQR2cUPUZ8tCYT5MfKZxfOPDfBSuOSN7gcc"
"""It opens nothing but the homes in these archives."""


@pytest.mark.parametrize("archive", sorted(Path(__file__).parent.glob("format_*.tar.gz")), ids=lambda path: path.name)
def test_a_released_home_opens_whole(archive):
    host = Host(ordinary_user=True)
    os.mkdir(host.home)
    subprocess.run(["tar", "--xattrs", "--no-same-owner", "-xpf", archive, "-C", host.home], check=True)
    unprivileged.give(host.home)
    with host:
        computer = host.client.get("kept")
        assert computer.info().plan.labels == {"made": "in format 1"}
        assert computer.commands.status(REQUEST_ID).output.stdout == "é\n"
        (process,) = computer.processes.list().processes
        assert (process.exit_code, computer.processes.logs(process.id).text) == (42, "log\n")
        assert (computer.ports.list().ports, list(computer.network.get().allow)) == ([3000], ["example.com"])
        assert host.http("GET", "/v1/computers/kept", token=TOKEN)[0] == 200
        assert run(computer, "cat file ~/home; stat -c %a file; readlink link") == "after\nhome\n750\nfile\n"
        assert run(host.client.get("fork"), "cat file own") == "before\nown\n"
        computer.snapshots.restore("saved")
        assert computer.files.read("file").content == "before\n"

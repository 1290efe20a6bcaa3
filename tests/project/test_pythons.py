"""Hutch runs on the newest Python, and with none of CPython's private modules."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hosts import Host, run
from needs import lacking

from hutch.backends import runtime
from hutch.channel import shortcuts

ROOT = Path(__file__).parents[2]
NEWEST = Path("/var/tmp/hutch-test-python-{}.{}-{}".format(*shortcuts.NEWEST_TESTED, os.geteuid()))
PUBLIC_MODULES = {"ctypes", "datetime", "json", "signal", "socket"}


def work(host):
    """Uses each thing that has a shortcut: JSON, hashes, times, signals, sockets and the C library."""
    with host, host.client.computer(network={"allow": ["example.com"]}) as computer:
        computer.files.write("é.txt", "héllo\n" * 10_000)
        computer.files.edit("é.txt", "héllo\n" * 10_000, "bye\n")
        assert computer.files.grep("/workspace", "bye").matches
        assert computer.bash("sleep 60", timeout_ms=100).output.exit_code == 124
        computer.processes.start("python3 -m http.server 3000 --bind 127.0.0.1", port=3000)
        refused = computer.bash("curl -sS -o /dev/null -w '%{http_code}' http://example.invalid", timeout_ms=60_000)
        assert refused.output.stdout == "403"
        computer.files.download("/workspace", host.folder / "copy")
        computer.files.upload(host.folder / "copy", "/workspace/again")
        with host.client.computer(snapshot=computer.snapshots.create().id) as fork:
            assert run(fork, "cat é.txt; find again -name é.txt | wc -l") == "bye\n1\n"
        listing = "import sys, hutch.guest.main, hutch.guest.network.relay; print(*sys.modules)"
        return set(run(computer, shlex.join([*runtime.command("agent"), "-ISB", "-c", listing])).split())


def test_a_python_newer_than_any_tested_runs_on_public_modules(folder):
    being_written = shutil.ignore_patterns("*.pyc.*")  # By other tests' interpreters, which then rename them.
    shutil.copytree(ROOT / "src/hutch", folder / "hutch", ignore=being_written)
    with open(folder / "hutch/channel/shortcuts.py", "a") as source:
        source.write("NEWEST_TESTED = (3, 0)\n")
    assert work(Host(env={"PYTHONPATH": str(folder)})) >= PUBLIC_MODULES


def test_a_shortcut_that_has_changed_gives_way_to_the_public_module():
    assert shortcuts.module("_gone_in_this_release", "os") is os
    assert shortcuts.shortcut(lambda: os.renamed, lambda: "public") == "public"


@pytest.mark.timeout(600)
def test_the_newest_python_runs_a_computer_and_takes_every_shortcut(folder):
    if not (NEWEST / "installed").exists():
        lacking("scripts/test installs the newest Python, with micromamba")
    uv, python = [sys.executable, "-m", "uv", "--quiet"], folder / "bin/python"
    subprocess.run([*uv, "venv", "--python", NEWEST / "bin/python", folder], check=True)
    pinned = ["--constraint", ROOT / "requirements-dev.txt"]
    subprocess.run([*uv, "pip", "install", "--python", python, *pinned, ROOT], check=True)
    host = Host()
    host.command = lambda *arguments: [python, "-m", "hutch", *arguments]
    assert not work(host) & PUBLIC_MODULES

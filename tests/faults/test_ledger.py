"""A full disk and a damaged ledger."""

import contextlib
import functools
import os
import sqlite3
import subprocess
import sys

import pytest
from hosts import Host, eventually, run
from needs import needs_root

from hutch.contract import DiskFullError, LedgerDamagedError, mint_request_id
from hutch.host.ledger import FORMAT_VERSION


@pytest.fixture
def small_disk(folder):
    """A host whose home is on a small tmpfs, and that disk's folder as this process can reach it."""
    needs_root("to mount a tmpfs")
    script = 'mount -t tmpfs -o size=200m,mode=755 tmpfs "$0" && echo && read _'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", script, folder], **pipes) as holder:
        holder.stdout.readline()
        disk = f"/proc/{holder.pid}/root{folder}"
        host = Host(
            prefix=["nsenter", f"--mount=/proc/{holder.pid}/ns/mnt"], env={"HUTCH_TOKEN": "t"}, home=f"{folder}/home"
        )
        remote = host.client._inner._transport
        remote._address = remote._address._replace(host=f"{disk}/home/host.sock")
        with host:
            yield host, disk


def fill(disk):
    with contextlib.suppress(OSError), open(f"{disk}/filler", "ab", buffering=0) as filler:
        while True:
            filler.write(bytes(2**20))


def attempt(work):
    """Its reply, or None if it was refused for want of space."""
    with contextlib.suppress(DiskFullError):
        return work()
    return None


def test_a_full_disk_is_named_and_loses_nothing(small_disk):
    host, disk = small_disk
    computer = host.client.computer("dev")
    computer.files.write("kept", "old")
    first = computer.bash("echo first")
    told = {}

    def ask(n, request_id):
        return attempt(lambda: computer.bash(f"echo {n} >> /run/ran; printf %060000d {n}", request_id=request_id))

    while list(told.values()).count(None) < 3:  # The ledger has a reserve, which this uses up.
        fill(disk)
        told[request_id] = ask(len(told), request_id := mint_request_id())
        assert len(told) < 1000
    with pytest.raises(DiskFullError):
        computer.files.write("kept", "new" * 40_000)
    host.restart()
    assert computer.files.read("kept").content == "old" and computer.commands.status(first.request_id) == first
    os.unlink(f"{disk}/filler")
    for n, (request_id, result) in enumerate(told.items()):
        again = eventually(functools.partial(ask, n, request_id))
        assert int(again.output.stdout.lstrip("0") or 0) == n and result in (None, again)
    assert sorted(map(int, run(computer, "cat /run/ran").split())) == list(range(len(told)))


@pytest.mark.parametrize("damage", ["header", "pages", "truncated", "emptied", "removed", "newer"])
def test_a_damaged_ledger_is_named_and_nothing_is_touched(own_host, damage):
    computer = own_host.client.computer("dev")
    computer.files.write("kept", "acknowledged")
    result = computer.bash("echo done")
    own_host.stop()
    ledger = own_host.home / "ledger.db"
    whole = ledger.read_bytes()
    if damage == "newer":
        with contextlib.closing(sqlite3.connect(ledger)) as db:
            db.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    elif damage == "removed":
        ledger.unlink()
    else:
        forms = {"header": b"x" * 100 + whole[100:], "pages": whole[:8192] + b"\xff" * (len(whole) - 8192)}
        ledger.write_bytes({**forms, "truncated": whole[:8192], "emptied": b""}[damage])
    damaged = ledger.exists() and ledger.read_bytes()
    refused = own_host.cli("run", "-c", "dev", "true")
    assert refused.returncode == 125 and "Traceback" not in refused.stderr
    assert ("Upgrade Hutch" if damage == "newer" else "Restore the ledger") in refused.stderr
    assert (ledger.exists() and ledger.read_bytes()) == damaged
    ledger.write_bytes(whole)
    own_host.start()
    assert (
        computer.files.read("kept").content == "acknowledged" and computer.commands.status(result.request_id) == result
    )


def test_damage_under_a_running_host_runs_nothing(own_host):
    computer = own_host.client.computer("dev")
    computer.files.write("kept", "acknowledged")
    own_host.stop()
    own_host.start()
    ledger = own_host.home / "ledger.db"
    whole = ledger.read_bytes()
    own_host.client.computer("other")  # The host's next read must come from the disk.
    script = "import sys; f = open(sys.argv[1], 'r+b'); f.seek(4096); f.write(b'\\xff' * int(sys.argv[2]))"
    subprocess.run([sys.executable, "-c", script, ledger, str(len(whole) - 4096)], check=True)
    with pytest.raises(LedgerDamagedError, match="Restore the ledger"):
        computer.bash("touch ran")
    own_host.kill()
    ledger.write_bytes(whole)
    own_host.start()
    assert run(computer, "ls") == "kept\n"

"""The floor of free disk, on a small file system of its own."""

import errno
import os
import subprocess
from pathlib import Path

import pytest
from hosts import Host, eventually, run
from needs import needs, needs_root

from hutch.contract import DiskFullError, mint_request_id

MIB = 2**20


@pytest.fixture(params=["tmpfs", "ext4"])
def small(request, folder):
    """A host whose home is 128 MiB, so that its floor is 16."""
    needs_root("to mount a small disk")
    (disk := folder / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=128m,nr_inodes=4096", "tmpfs", disk]
    if request.param == "ext4":
        needs("mke2fs")
        subprocess.run(["mke2fs", "-qt", "ext4", "-m0", "-b4096", "-N4096", folder / "image", "128M"], check=True)
        mount = ["mount", "-o", "loop", folder / "image", disk]
    if subprocess.run(mount).returncode:
        pytest.skip(f"{request.param} cannot be mounted here")
    try:
        with Host(home=disk / "home") as host:
            yield host
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def fill(path: Path):
    """As another program on the machine would."""
    with open(path, "wb", buffering=0) as file:
        for size in (MIB, 4096):
            with pytest.raises(OSError, match=f"Errno {errno.ENOSPC}"):  # noqa: PT012
                while True:
                    file.write(bytes(size))


def test_a_command_that_fills_the_disk_is_killed_and_a_full_disk_still_records_results(small):
    writer, bystander = small.client.computer("writer"), small.client.computer("bystander")
    run(bystander, "(while sleep 0.05; do echo tick >> log; done) > /dev/null 2>&1 & echo $! > pid")
    room = writer.limits.usage().disk_free_bytes
    run(writer, f"fallocate -l {room - MIB} most")
    endless = writer.bash("while :; do printf '%0200000d' 0; sleep 0.1; done > rest", timeout_ms=120_000)
    assert endless.output.exit_code == 137 and "the disk was nearly full" in endless.output.stderr
    run(bystander, "kill -0 $(cat pid)")

    assert writer.limits.usage().disk_free_bytes == 0
    with pytest.raises(DiskFullError, match="nearly full"):
        writer.files.write("more", "text")
    run(writer, "rm most")
    writer.files.write("more", "text")
    bystander.sleep()

    fill(small.home.parent / "filler")
    results = [writer.bash(f"echo {n}") for n in range(60)]
    small.restart()
    for n, result in enumerate(results):
        assert writer.commands.status(result.request_id).output.stdout == f"{n}\n"
    writer.delete()
    assert [computer.name for computer in small.client.computers()] == ["bystander"]


def test_below_the_floor_nothing_is_changed_and_a_finished_request_still_gets_its_reply(small):
    computer = small.client.computer("dev")
    computer.files.write("text", "one\n")
    edit = "POST", "/v1/computers/dev/files.edit", {"path": "/workspace/text", "oldText": "one", "newText": "two"}
    key = {"Idempotency-Key": mint_request_id()}
    status, reply = small.http(*edit, key)
    assert status == 200
    with open(small.home.parent / "filler", "wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, computer.limits.usage().disk_free_bytes + 4 * MIB)
    assert small.http(*edit, key) == (200, reply)
    for change in (
        lambda: computer.files.edit("text", "two", "three"),
        lambda: computer.files.replace("text", "two\n", "three\n"),
        lambda: computer.files.patch("*** Begin Patch\n*** Add File: new\n+line\n*** End Patch\n"),
        lambda: computer.files.mkdir("new"),
    ):
        with pytest.raises(DiskFullError, match="nearly full"):
            change()
    assert run(computer, "ls; cat text") == "text\ntwo\n"


def test_a_computer_that_takes_every_inode_can_wake_to_free_them_and_so_can_its_neighbours(small):
    hog, neighbour = small.client.computer("hog"), small.client.computer("neighbour")
    neighbour.files.write("kept", "text")
    neighbour.sleep()
    take_all = "mkdir -p many; while : > many/$$-$((++n)); do :; done 2>&1"
    assert "No space left" in hog.bash(take_all, timeout_ms=120_000).output.stdout
    with pytest.raises(DiskFullError, match="out of inodes"):
        hog.files.write("more", "text")
    assert neighbour.files.read("kept").content == "text"
    hog.sleep()
    neighbour.sleep()
    run(neighbour, take_all + " || :")  # What the sleeps have freed.
    assert hog.files.remove("many", recursive=True).removed
    eventually(lambda: os.statvfs(small.home).f_favail > 1024)
    neighbour.files.write("more", "text")

"""Uploads and downloads."""

import os
import random

import pytest
from files.refusals import refused
from hosts import eventually, run

pytestmark = pytest.mark.places("container", "vm")

DATA = random.Random(0).randbytes(3_000_001)


def described(root):
    found = {}
    for path in root.rglob("*"):
        content = os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
        time = None if path.is_symlink() else int(path.stat().st_mtime)
        found[str(path.relative_to(root))] = content, path.lstat().st_mode, time
    return found


def test_a_folder_goes_in_and_comes_out_the_same(computer, folder):
    source = folder / "my project"
    for name in ["empty", "locked", "long" * 50 + "/" + "deep" * 50]:
        (source / name).mkdir(parents=True)
    for name, content in {
        "big": DATA,
        "nothing": b"",
        "locked/é f": b"1",
        "caf\udce9\n": b"2",
        "run": b"3" * 512,
    }.items():
        (source / name).write_bytes(content)
    for name, target in {"link": "run", "absolute": "/usr", "dangling": "gone" * 50}.items():
        (source / name).symlink_to(target)
    (source / "run").chmod(0o751)
    (source / "locked").chmod(0o500)
    os.utime(source / "nothing", (86_400, 86_400))
    before, progress = described(source), []
    os.mkfifo(source / "pipe")

    sent = computer.files.upload(source, "new/place", on_progress=lambda *both: progress.append(both))
    assert (sent.path, sent.entries, sent.bytes) == ("/workspace/new/place", len(before), len(DATA) + 514)
    assert progress[-1] == (sent.bytes, sent.bytes)
    assert run(computer, "cd new/place; stat -c %a run; readlink link; mkfifo pipe; ls -A ..") == "751\nrun\nplace\n"
    got = computer.files.download("new/place", folder / "out" / "copy")
    assert (got.entries, got.bytes) == (sent.entries, sent.bytes)
    assert described(folder / "out" / "copy") == before
    assert os.listdir(folder / "out") == ["copy"]


def test_a_file_goes_in_and_comes_out_with_its_mode(computer, folder):
    (folder / "in").write_bytes(DATA)
    (folder / "in").chmod(0o750)
    assert computer.files.upload(folder / "in", "a/file").bytes == len(DATA)
    assert computer.files.download("a/file", folder / "out").bytes == len(DATA)
    assert described(folder)["out"][:2] == described(folder)["in"][:2]
    refused("file_not_found", computer.files.download, "nothing", folder / "none")
    refused("invalid_request", computer.files.upload, folder / "in", "a")
    assert sorted(os.listdir(folder)) == ["in", "out"]


def test_folders_merge_and_a_clash_changes_nothing(computer, folder):
    (folder / "d").mkdir()
    for name in ("d/both", "d/local", "z"):
        (folder / name).write_text("local ")
    run(computer, "mkdir d z; printf 'remote ' | tee d/both d/remote")
    assert "/workspace/z is a folder" in refused("file_conflict", computer.files.upload, folder, ".").message
    with pytest.raises(FileExistsError, match="/z"):
        computer.files.download(".", folder)
    assert run(computer, "cat d/*; ls -A; rmdir z") == "remote remote d\nz\n"
    assert sorted(described(folder)) == ["d", "d/both", "d/local", "z"]
    computer.files.upload(folder, ".")
    assert run(computer, "cat d/*; ls -A; printf new > d/both") == "local local remote d\nz\n"
    computer.files.download(".", folder)
    assert [(folder / "d" / name).read_text() for name in ("both", "local", "remote")] == ["new", "local ", "remote "]


@pytest.mark.parametrize("name", ["project", "project/big"])
def test_an_interrupted_transfer_leaves_nothing(computer, folder, name):
    def interrupt(done, _):
        if done > len(DATA) // 2:
            raise InterruptedError

    (folder / "project").mkdir()
    (folder / "project/big").write_bytes(DATA)
    computer.files.write("project/big", "old")
    with pytest.raises(InterruptedError):
        computer.files.upload(folder / name, name, on_progress=interrupt)
    eventually(
        lambda: computer.files.glob(".", "**/{*,*/}").matches == ["/workspace/project", "/workspace/project/big"]
    )
    assert computer.files.read("project/big").content == "old"

    run(computer, f"truncate -s {len(DATA)} project/big")
    before = described(folder)["project/big"]
    with pytest.raises(InterruptedError):
        computer.files.download(name, folder / name, on_progress=interrupt)
    assert described(folder).keys() == {"project", "project/big"}
    assert described(folder)["project/big"] == before

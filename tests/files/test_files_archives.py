"""Archives that other programs made, and archives that are wrong."""

import gzip
import io
import os
import tarfile

import pytest
from hosts import run

from hutch import HutchError
from hutch.client.files_receiving import FolderSink


def archive(*entries, format=tarfile.GNU_FORMAT):
    """An entry is a name, a type, and a file's content or a link's target."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=format) as tar:
        for name, kind, content in entries:
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode = kind, 0o6755
            entry.size, entry.linkname = (len(content), "") if kind == FILE else (0, content)
            tar.addfile(entry, io.BytesIO(content.encode()))
    return data.getvalue()


FILE, FOLDER, SYMLINK, LINK = tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE
GOOD = ("good", FILE, "text")


def wrong_archives(outside):
    """Each would, if it were unpacked carelessly in a sibling of `outside`, change that folder or leave half."""
    return {
        "dots": archive(GOOD, ("../outside/f", FILE, "x")),
        "absolute": archive(GOOD, (f"{outside}/f", FILE, "x")),
        "file through a link": archive(("l", SYMLINK, outside), ("l/f", FILE, "x")),
        "folder over a link": archive(("l", SYMLINK, outside), ("l", FOLDER, ""), ("l/f", FILE, "x")),
        "link through a link": archive(("l", SYMLINK, outside), ("l/f", SYMLINK, "x")),
        "file over a link": archive(("l", SYMLINK, f"{outside}/f"), ("l", FILE, "x")),
        "root as a link": archive((".", SYMLINK, outside), GOOD),
        "root as a file": archive((".", FILE, "x")),
        "hard link": archive(("l", LINK, f"{outside}/kept")),
        "device": archive(GOOD, ("d", tarfile.CHRTYPE, "")),
        "endless name": archive(("n" * 100_000, FILE, "x")),
        "cut in a file": archive(GOOD)[:514],
        "cut between files": archive(GOOD, ("next", FILE, "x"))[:1024],
        "damaged": archive(GOOD)[:1024] + b"?" * 2048,
        "nothing": b"",
    }


def receive(data, path):
    sink = FolderSink(str(path))
    try:
        for start in range(0, len(data), 700):
            sink.feed(data[start : start + 700])
        sink.finish()
    finally:
        sink.close()


@pytest.mark.parametrize("case", wrong_archives(""))
def test_a_download_never_writes_outside_its_destination(tmp_path, case):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/kept").touch()
    with pytest.raises(HutchError, match="nothing was written"):
        receive(wrong_archives(str(tmp_path / "outside"))[case], tmp_path / "inside")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["kept", "outside"]


def test_a_download_does_not_follow_a_link_that_an_earlier_one_left(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    receive(archive(("d", SYMLINK, str(outside)), ("f", SYMLINK, f"{outside}/f")), tmp_path / "inside")
    with pytest.raises(FileExistsError):
        receive(archive(("d", FOLDER, ""), ("d/f", FILE, "x")), tmp_path / "inside")
    receive(archive(("f", FILE, "x")), tmp_path / "inside")
    assert os.listdir(outside) == []
    assert (tmp_path / "inside/f").lstat().st_mode == 0o100755  # No setuid, either.


def test_an_upload_of_a_wrong_archive_changes_nothing(host, computer):
    run(computer, "mkdir outside; touch outside/kept")
    route = f"/v1/computers/{computer.name}/files.upload?path=/workspace/inside&archive=true"
    assert "compressed" in host.http("POST", route, gzip.compress(archive()))[1]["error"]["message"]
    for case, data in wrong_archives("/workspace/outside").items():
        status, reply = host.http("POST", route, data)
        assert (status, reply["error"]["code"]) == (400, "invalid_request"), case
    assert run(computer, "find . -mindepth 1") == "./outside\n./outside/kept\n"


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_any_tar_goes_in_and_a_plain_one_comes_out(host, computer, format):
    long, route = "no/entry/for/these/" + "é" * 100, f"/v1/computers/{computer.name}"
    data = archive((long, FILE, "text"), ("same", LINK, long), format=format)
    reply = host.http("POST", f"{route}/files.upload?path=/workspace/in&archive=true", data)
    assert reply == (200, {"path": "/workspace/in", "entries": 2, "bytes": 4})
    _, data = host.http("POST", f"{route}/files.download", {"path": "/workspace/in", "archive": True})
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        files = {entry.name: tar.extractfile(entry).read() for entry in tar if entry.isreg()}
    assert files == {f"./{long}": b"text", "./same": b"text"}


def test_an_unreadable_file_is_named_before_a_download_begins(computer, folder):
    run(computer, "head -c 2000000 /dev/zero > a; touch z; chmod 0 z")
    with pytest.raises(HutchError, match="/workspace/z cannot be used: permission denied"):
        computer.files.download(".", folder)
    assert os.listdir(folder) == []

"""Reading, writing, listing, moving and removing."""

import time

import pytest
from files.refusals import refused
from hosts import run

pytestmark = pytest.mark.places("container", "vm")

LIMIT = 131_072


def test_text_comes_back_exactly_up_to_the_limit(computer):
    files = computer.files
    for text in ["", "no newline", "\ufeffBOM\r\nCRLF\rCR\n", "nul\0é😀\u2028", "é" * (LIMIT // 2)]:
        assert files.write("new folder/résumé.txt", text).bytes == len(text.encode())
        read = files.read("new folder/résumé.txt")
        assert (read.path, read.content) == ("/workspace/new folder/résumé.txt", text)
    refused("file_too_large", files.write, "big", "é" * (LIMIT // 2) + "x")
    files.write_bytes("big", b"x" * (LIMIT + 1))
    error = refused("file_too_large", files.read, "big")
    assert error.details["size"] == LIMIT + 1
    assert str(LIMIT + 1) in error.message and "readBytes" in error.message
    files.write_bytes("latin", b"one\ncaf\xe9")
    assert "line 2" in refused("not_text", files.read, "latin").message


def test_byte_windows(computer):
    files, data = computer.files, bytes(range(256)) * 1200
    assert files.write_bytes("a b&c=d#?%20+é", data).bytes == len(data)
    files.move("a b&c=d#?%20+é", "data")
    for offset, length in [(0, LIMIT), (5, 1), (len(data) - 3, 3), (len(data) - 3, 2), (len(data), 10)]:
        window = files.read_bytes("data", offset, length)
        assert (window.byte_offset, window.content) == (offset, data[offset : offset + length])
        assert window.truncated == (offset + length < len(data))
    assert refused("file_range", files.read_bytes, "data", len(data) + 1).size == len(data)
    assert files.read_all("data") == b"".join(files.stream("data")) == data
    files.write_bytes("empty", b"")
    assert files.read_all("empty") == files.read_bytes("empty").content == b""
    assert refused("file_range", files.read_bytes, "empty", 1).size == 0
    assert files.read("/proc/version").content.encode()[6:13] == files.read_bytes("/proc/version", 6, 7).content


def test_a_write_keeps_the_mode_and_goes_through_symlinks(computer):
    files = computer.files
    run(computer, "echo old > real; chmod 451 real; ln -s real link; ln -s made/later dangling; ln -s loop loop")
    files.write("link", "new")
    files.write("dangling", "there")
    files.write_bytes("script", b"", mode=0o700)
    said = run(computer, "cat real made/later; stat -c ' %a' real made/later script; readlink link dangling; ls -A")
    assert said == "newthere 451\n 644\n 700\nreal\nmade/later\ndangling\nlink\nloop\nmade\nreal\nscript\n"
    assert "loop" in refused("invalid_request", files.write, "loop", "").message


def test_what_is_not_a_file_gets_a_prompt_and_clear_error(computer):
    files = computer.files
    run(computer, "mkfifo pipe; mkdir folder; echo text > file")
    for path, word in [("pipe", "FIFO"), ("/dev/zero", "device"), ("folder", "folder")]:
        for call, *rest in [
            [files.read],
            [files.read_bytes],
            [files.read_all],
            [files.write, ""],
            [files.edit, "a", ""],
        ]:
            assert word in refused("invalid_request", call, path, *rest).message
    for call in (files.read, files.read_bytes, files.read_all, files.stat, files.list):
        assert "/workspace/nothing" in refused("file_not_found", call, "nothing").message
    refused("file_not_found", files.read, "file/inside")
    refused("invalid_request", files.list, "file")
    assert refused("invalid_request", files.read_all, "folder").details == {"errno": "EISDIR"}
    refused("invalid_request", files.write, "slash/", "")
    assert "/workspace/file is not a folder" in refused("file_conflict", files.write, "file/a/b", "").message
    assert "too long" in refused("invalid_request", files.write, "new/" + "n" * 256, "").message
    assert "permission" in refused("invalid_request", files.read_bytes, "/proc/self/mem").message
    assert run(computer, "ls -A; cat file") == "file\nfolder\npipe\ntext\n"


def test_replace_swaps_only_what_is_expected(computer):
    files = computer.files
    refused("file_not_found", files.replace, "f", "", "one")
    files.write("f", "one\r\n")
    refused("file_conflict", files.replace, "f", "one\n", "two")
    assert files.replace("f", "one\r\n", "twö").bytes == 4
    refused("file_conflict", files.replace, "f", "one\r\n", "three")
    assert files.read("f").content == "twö"


def test_listing_pages_by_name(computer):
    run(computer, r"printf abc > b; mkdir a; ln -s a c; touch .hidden Z $'d\xe9'; mkfifo e")
    first = computer.files.list(".", limit=4)
    assert [(entry.name, entry.type) for entry in first.entries] == [
        (".hidden", "file"), ("Z", "file"), ("a", "directory"), ("b", "file"),
    ]  # fmt: skip
    assert first.entries[3].size == 3
    assert abs(first.entries[3].modified_at / 1000 - time.time()) < 600
    last = computer.files.list(".", limit=3, offset=first.next_offset)
    assert [(entry.name, entry.type) for entry in last.entries] == [("c", "symlink"), (r"d\xe9", "file"), ("e", "file")]
    assert last.next_offset is None
    assert computer.files.list(".", offset=99).entries == []
    assert "not UTF-8" in refused("file_not_found", computer.files.read, r"d\xe9").message


def test_mkdir_and_stat(computer):
    files = computer.files
    refused("file_not_found", files.mkdir, "a/b", recursive=False)
    assert files.mkdir("a/b").path == files.mkdir("a/b").path == "/workspace/a/b"
    refused("file_conflict", files.mkdir, "a/b", recursive=False)
    run(computer, "printf abc > f; chmod 640 f; ln -s f link; mkfifo pipe")
    refused("file_conflict", files.mkdir, "f")
    refused("file_conflict", files.mkdir, "f/g")
    assert [files.stat(path).type for path in ("a/b", "f", "link", "pipe")] == ["directory", "file", "symlink", "other"]
    assert files.stat("link").target == "f"
    followed = files.stat("link", follow_symlinks=True)
    assert (followed.type, followed.size, followed.mode, followed.target) == ("file", 3, 0o640, None)


def test_move(computer):
    files = computer.files
    run(computer, "echo 1 > one; echo 2 > two; mkdir -p d/empty; echo 3 > d/x; chmod 700 d/x; ln -s x d/link")
    refused("file_not_found", files.move, "nothing", "else")
    refused("file_conflict", files.move, "one", "two")
    refused("file_conflict", files.move, "one", "d", overwrite=True)
    refused("invalid_request", files.move, "d", "d/empty/d")
    refused("invalid_request", files.move, "one", "folder/")
    refused("file_conflict", files.move, "d/link", "d/x", overwrite=True)
    files.move("one", "two", overwrite=True)
    assert files.move("two", "new/place").path == "/workspace/new/place"
    files.move("d", "/tmp/elsewhere/d")  # Another file system.
    files.move("/tmp/elsewhere/d", "back")
    said = run(
        computer, "find . /tmp/elsewhere -mindepth 1 | sort; cat new/place; stat -c %a back/x; readlink back/link"
    )
    assert said.split() == "./back ./back/empty ./back/link ./back/x ./new ./new/place 1 700 x".split()  # noqa: SIM905


def test_remove_never_follows_a_link(computer):
    files = computer.files
    run(computer, "mkdir -p kept tree/locked; touch kept/f tree/locked/f; ln -s ../kept tree/link; ln -s kept link")
    run(computer, "chmod 500 tree/locked")
    refused("file_conflict", files.remove, "tree")
    refused("invalid_request", files.remove, "/workspace", recursive=True)
    assert files.remove("tree", recursive=True).removed
    assert files.remove("link/", recursive=True).removed
    assert not files.remove("tree").removed
    assert run(computer, "find . -mindepth 1") == "./kept\n./kept/f\n"

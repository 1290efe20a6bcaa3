"""Files by way of HTTP, the async client and the command line."""

import contextlib
import os
import pty
import subprocess

from files.refusals import refused
from hosts import run

import hutch


def test_replies_have_exactly_the_keys_of_the_contract(host, computer):
    def post(operation, body):
        return host.http("POST", f"/v1/computers/{computer.name}/{operation}", body)

    path = "/workspace/f"
    assert post(f"files.writeBytes?path={path}", b"a\nb\n") == (200, {"path": path, "bytes": 4})
    window = {"path": path, "byteOffset": 2, "content": "Yg==", "encoding": "base64", "truncated": True}
    assert post("files.readBytes", {"path": path, "byteOffset": 2, "byteLength": 1}) == (200, window)
    status, reply = post("files.readBytes", {"path": path, "byteOffset": 5})
    assert (status, reply["error"]["code"], reply["error"]["size"]) == (416, "file_range", 4)
    patch = {"patch": "--- a/f\n+++ b/f\n@@ -1 +1 @@\n-a\n+A\n"}
    output = {"status": "completed", "exitCode": 0, "stdout": f"M {path}\n", "stderr": "", "truncated": False}
    assert post("files.patch", patch) == (200, output)
    status, reply = post("files.patch", patch)
    assert (status, reply.pop("error"), reply.keys()) == (200, {"kind": "mismatch"}, output.keys())
    status, reply = post("files.list", {})
    assert (reply["path"], reply["nextOffset"]) == ("/", None)
    assert reply["entries"][0].keys() == {"name", "size", "modifiedAt", "type"}
    for operation, body in [("files.read", {"path": "f"}), ("files.list", {"limit": 257}), ("files.writeBytes", b"")]:
        assert post(operation, body)[0] == 400


def test_more_than_one_write_holds_goes_by_upload(host, computer):
    def post(operation, size):
        route = f"/v1/computers/{computer.name}/files.{operation}?path=/workspace/f"
        return host.http("POST", route, bytes(size))[0], computer.files.stat("f").size

    assert post("writeBytes", 131_072) == post("upload", 131_072) == (200, 131_072)
    assert post("writeBytes", 131_073) == post("writeBytes", 3_000_000) == (413, 131_072)
    assert post("upload", 3_000_000) == (200, 3_000_000)


def test_bytes_are_never_written_as_their_base64(computer):
    files = computer.files
    files.write("f", "text")
    refused("invalid_request", files.write, "f", b"new")
    refused("invalid_request", files.replace, "f", "text", b"new")
    refused("invalid_request", files.edit, "f", "text", b"new")
    refused("invalid_request", files.patch, b"--- a/f\n+++ b/f\n@@\n+new\n")
    assert files.read("f").content == "text"


async def test_the_async_client_transfers_too(host, folder):
    (folder / "in").mkdir()
    (folder / "in/f").write_bytes(data := os.urandom(2_000_000))
    async with hutch.connect_async(home=host.home) as client, client.computer() as computer:
        await computer.files.upload(folder / "in", "d")
        assert b"".join([piece async for piece in computer.files.stream("d/f")]) == data
        await computer.files.download("d", folder / "out")
    assert (folder / "out/f").read_bytes() == data


def test_a_large_download_replaces_a_file(computer, folder):
    computer.files.write_bytes("f", data := os.urandom(20_000_000))
    (folder / "f").write_text("old")
    computer.files.download("f", folder / "f")
    assert (folder / "f").read_bytes() == data


def test_cp_names_things_as_cp_does(host, computer, folder):
    def cp(*arguments):
        done = host.cli("cp", *[argument.replace("@", f"{computer.name}:") for argument in arguments], cwd=folder)
        assert (done.returncode, done.stdout, done.stderr) == (0, "", "")

    (folder / "src").mkdir()
    (folder / "src/a").write_text("a")
    (folder / "b:1").write_text("b")
    cp("src", "./b:1", "@")
    cp("src", "@renamed")
    cp("src/.", "./b:1", "@new/")
    assert run(computer, "find . -type f | sort | xargs") == "./b:1 ./new/a ./new/b:1 ./renamed/a ./src/a\n"
    cp("@new", "@/workspace/b:1", "out/")
    cp("@src/a", "out/c")
    assert sorted(str(path.relative_to(folder / "out")) for path in folder.glob("out/**/*")) == [
        "b:1", "c", "new", "new/a", "new/b:1",
    ]  # fmt: skip


def test_cp_says_what_is_wrong(host, computer, folder):
    remote = f"{computer.name}:"
    computer.files.write("d/f", "")
    (folder / "elsewhere").mkdir()
    (folder / "d").symlink_to("elsewhere")
    os.mkfifo(folder / "pipe")
    for arguments, words in [
        (["a", "b"], "Exactly one side"),
        (["missing", remote], "missing: No such file"),
        ([f"{remote}missing", "."], "/workspace/missing does not exist"),
        (["nobody:f", "."], "no Computer named 'nobody'"),
        ([f"{remote}d/f", "pipe"], "pipe: Not a regular file"),
        ([f"{remote}d", "."], "d is a symlink"),
    ]:
        done = host.cli("cp", *arguments, cwd=folder)
        assert done.returncode and words in done.stderr, done.stderr


def test_cp_shows_progress_on_a_terminal(host, computer, folder):
    (folder / "[data]").write_bytes(bytes(2 * 1024 * 1024))
    screen, terminal = pty.openpty()
    command = host.command("cp", folder / "[data]", f"{computer.name}:")
    with subprocess.Popen(command, env=host.env | {"TERM": "xterm", "COLUMNS": "100"}, stderr=terminal):
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):
            while True:
                shown += os.read(screen, 4096)
    os.close(screen)
    assert b"[data]" in shown and b"2.0/2.0 MiB" in shown


def test_run_with_works_on_a_copy(host, folder):
    (folder / "tool").write_text("#!/bin/sh\necho ran; rm tool\n")
    (folder / "tool").chmod(0o755)
    assert host.cli("run", "--with", folder, "./tool").stdout == "ran\n"
    assert (folder / "tool").exists()


def test_a_download_into_a_read_only_folder_changes_nothing(ordinary_host):
    host = ordinary_host
    with host.client.computer() as computer:
        run(computer, "mkdir fixed; echo old | tee a fixed/f z; chmod 555 fixed")
        assert host.cli("cp", f"{computer.name}:.", computer.name).returncode == 0
        run(computer, "echo new | tee a fixed/f z")
        assert "fixed: The folder is read-only" in host.cli("cp", f"{computer.name}:.", computer.name).stderr
    assert {(host.folder / computer.name / name).read_text() for name in ("a", "fixed/f", "z")} == {"old\n"}

"""The blocking client has the kernel send most of a file that it uploads."""

import errno
import os
import signal
import subprocess
import sys

import pytest


@pytest.fixture
def source(folder):
    (folder / "f").write_bytes(os.urandom(3_000_000))
    return folder / "f"


def test_what_the_kernel_will_not_send_is_read(computer, source, monkeypatch):
    sendfile, asked = os.sendfile, []

    def fitful(out, fd, offset, size):
        asked.append(size)
        if len(asked) % 2 == 0:
            raise OSError(errno.EINVAL, "not on this file system")
        return sendfile(out, fd, offset, 1000)

    monkeypatch.setattr(os, "sendfile", fitful)
    computer.files.upload(source, "f")
    assert asked and b"".join(computer.files.stream("f")) == source.read_bytes()


@pytest.mark.parametrize("size", [1_000_000, 5_000_000])
def test_a_file_that_changes_size_is_sent_to_its_end(computer, source, size):
    sent = computer.files.upload(source, "f", on_progress=lambda *_: os.truncate(source, size))
    assert sent.bytes == size and b"".join(computer.files.stream("f")) == source.read_bytes()


def test_a_file_that_shrinks_within_a_span_changes_nothing(computer, source, monkeypatch):
    sendfile = os.sendfile

    def late(*arguments):
        os.truncate(source, 1000)
        return sendfile(*arguments)

    computer.files.write("f", "old")
    monkeypatch.setattr(os, "sendfile", late)
    with pytest.raises(OSError, match="shrank"):
        computer.files.upload(source, "f")
    assert computer.files.read("f").content == "old"


def test_a_file_that_loses_what_was_sent_changes_nothing(computer, source):
    with pytest.raises(OSError, match="shrank"):
        computer.files.upload(source, "f", on_progress=lambda *_: os.truncate(source, 500_000))
    assert computer.bash("ls").output.stdout == ""


@pytest.mark.parametrize("action", [signal.SIG_DFL, signal.SIG_IGN])
def test_a_closed_connection_kills_no_client_with_sigpipe(source, action):
    program = f"""
import os, signal, socket
from hutch.client.wire import BlockingWire
signal.signal(signal.SIGPIPE, signal.{action.name})
near, far = socket.socketpair()
far.close()
assert BlockingWire(near).send_from(os.open({str(source)!r}, os.O_RDONLY), 1000) == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)

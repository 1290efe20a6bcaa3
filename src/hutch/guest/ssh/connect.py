"""`connect HOST PORT` or `connect PATH`: joins stdin and stdout to a socket, as any program of the user's could.

It prints one byte once it is connected. A pipe's end cannot be told while a command runs, so it exits when its peer has
finished.
"""

from __future__ import annotations

import _thread
import os
import sys

from hutch.guest.stdlib import socket

_BYTES = 65_536


def _connect(words: list[str]) -> socket.socket:
    places: list[tuple[int, object]] = [(socket.AF_UNIX, words[0])]
    if words[1:]:
        found = socket.getaddrinfo(os.fsencode(words[0]), int(words[1]), 0, socket.SOCK_STREAM)
        places = [(family, address) for family, *_, address in found]
    failure = OSError()
    for family, address in places:
        try:
            connection = socket.socket(family, socket.SOCK_STREAM)
            connection.connect(address)  # type: ignore[arg-type]
            return connection
        except OSError as error:
            failure = error
    raise failure


def _send(connection: socket.socket) -> None:
    try:
        while data := os.read(0, _BYTES):
            connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
    except OSError:  # What the peer has sent is still to be read.
        pass


def main() -> None:
    try:
        connection, data = _connect(sys.argv[1:]), b"\0"
        _thread.start_new_thread(_send, (connection,))
        while data:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
            data = connection.recv(_BYTES)
    except OSError as error:
        raise SystemExit(f"{':'.join(sys.argv[1:])}: {error.strerror or error}") from None
    os._exit(0)

"""Accepting connections, but never so many that the host has no descriptors left for its own work."""

import asyncio
import contextlib
import socket

import msgspec
from aiohttp import web

from hutch.contract.errors import HostUnavailableError
from hutch.host.core import descriptors

_ALWAYS_ADMITTED = 16
"""Connections on each listener. Someone must be able to put Computers to sleep, if it is they that hold so many."""
_MOST_LINGERING = 16
_BACKLOG = 4096


def _refusal(limit: int) -> bytes:
    error = HostUnavailableError(
        f"The host has too many connections for its limit of {limit} file descriptors, so this one was refused and "
        "nothing was done. Close some, or raise `ulimit -n` where the host starts."
    )
    body = msgspec.json.encode({"error": error.to_json()})
    head = "HTTP/1.1 503 Service Unavailable", "Content-Type: application/json", "Retry-After: 1", "Connection: close"
    return "\r\n".join([*head, f"Content-Length: {len(body)}", "", ""]).encode() + body


class Acceptor:
    """Owns a bound socket, and hands the connections that it admits to `http`."""

    def __init__(self, listener: socket.socket, http: web.Server) -> None:
        self._listener, self._http = listener, http
        self._loop = asyncio.get_running_loop()
        self._arriving: set[asyncio.Task[None]] = set()
        self._lingering: dict[socket.socket, asyncio.TimerHandle] = {}
        self._pause: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._watch()

    def _watch(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            stream, _ = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:  # Something has run out. Clients wait in the backlog meanwhile.
            self._loop.remove_reader(self._listener.fileno())
            self._pause = self._loop.call_later(0.1, self._watch)
            return
        stream.setblocking(False)
        in_reserve = descriptors.in_reserve(stream.fileno())
        if in_reserve and len(self._http.connections) + len(self._arriving) >= _ALWAYS_ADMITTED:
            self._refuse(stream, descriptors.limit())
        else:
            self._arriving.add(task := self._loop.create_task(self._admit(stream)))
            task.add_done_callback(self._arriving.discard)

    async def _admit(self, stream: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._http, stream)
        except OSError:
            stream.close()

    def _refuse(self, stream: socket.socket, limit: int) -> None:
        """It stays open for a moment, because a client that cannot send its request may never read the answer."""
        with contextlib.suppress(OSError):
            stream.send(_refusal(limit), socket.MSG_NOSIGNAL)
            stream.shutdown(socket.SHUT_WR)
        self._lingering[stream] = self._loop.call_later(1, self._hang_up, stream)
        if len(self._lingering) > _MOST_LINGERING:
            self._hang_up(next(iter(self._lingering)))

    def _hang_up(self, stream: socket.socket) -> None:
        self._lingering.pop(stream).cancel()
        stream.close()

    async def close(self) -> None:
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        for stream in list(self._lingering):
            self._hang_up(stream)
        await asyncio.gather(*self._arriving)

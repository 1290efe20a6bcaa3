"""Accepting connections, but never so many that the host has no descriptors left for its own work."""

import asyncio
import contextlib
import socket

import msgspec
from aiohttp import web

from hutch._home import SOCKET_BUFFER_BYTES
from hutch.contract.errors import HostUnavailableError, HutchError, InvalidRequestError
from hutch.host.core import descriptors
from hutch.server.tls import Certificates

_ALWAYS_ADMITTED = 16
"""Connections on each listener. Someone must be able to put Computers to sleep, if it is they that hold so many."""
_MOST_LINGERING = 16
_BACKLOG = 4096
_HANDSHAKE_SECONDS = 30
_TLS_HANDSHAKE = b"\x16"
"""The first byte from a client that speaks TLS."""


def _too_many(limit: int) -> bytes:
    error = HostUnavailableError(
        f"The host has too many connections for its limit of {limit} file descriptors, so this one was refused and "
        "nothing was done. Close some, or raise `ulimit -n` where the host starts."
    )
    return _response(error, "HTTP/1.1 503 Service Unavailable", "Retry-After: 1")


def _not_tls() -> bytes:
    error = InvalidRequestError("This host speaks only TLS, so nothing was done. Start its URL with https://.")
    return _response(error, "HTTP/1.1 400 Bad Request")


def _response(error: HutchError, *head: str) -> bytes:
    body = msgspec.json.encode({"error": error.to_json()})
    head += "Content-Type: application/json", "Connection: close"
    return "\r\n".join([*head, f"Content-Length: {len(body)}", "", ""]).encode() + body


class Acceptor:
    """Owns a bound socket, and hands the connections that it admits to `http`."""

    def __init__(
        self, listener: socket.socket, http: web.Server, certificates: Certificates | None, plain_too: bool = False
    ) -> None:
        """With `plain_too`, a client may do without TLS although there are certificates."""
        self._plain_too = plain_too
        self._listener, self._http, self._certificates = listener, http, certificates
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
        if stream.family == socket.AF_UNIX:
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)
        in_reserve = descriptors.in_reserve(stream.fileno())
        if in_reserve and len(self._http.connections) + len(self._arriving) >= _ALWAYS_ADMITTED:
            # A handshake would hold the descriptor for too long, so with TLS no reason is given.
            self._refuse(stream, b"" if self._certificates else _too_many(descriptors.limit()))
        else:
            self._arriving.add(task := self._loop.create_task(self._admit(stream)))
            task.add_done_callback(self._arriving.discard)

    async def _admit(self, stream: socket.socket) -> None:
        try:
            if not self._certificates:
                await self._loop.connect_accepted_socket(self._http, stream)
            elif await self._first_byte(stream) == _TLS_HANDSHAKE:
                await self._loop.connect_accepted_socket(
                    self._http, stream, ssl=self._certificates.context(stream), ssl_handshake_timeout=_HANDSHAKE_SECONDS
                )
            elif self._plain_too:
                await self._loop.connect_accepted_socket(self._http, stream)
            else:
                self._refuse(stream, _not_tls())
        except (OSError, asyncio.CancelledError):
            stream.close()

    async def _first_byte(self, stream: socket.socket) -> bytes:
        """It is left unread."""
        readable = asyncio.Event()
        self._loop.add_reader(stream.fileno(), readable.set)
        try:
            await asyncio.wait_for(readable.wait(), _HANDSHAKE_SECONDS)
        finally:
            self._loop.remove_reader(stream.fileno())
        return stream.recv(1, socket.MSG_PEEK)

    def _refuse(self, stream: socket.socket, answer: bytes) -> None:
        """It stays open for a moment, because a client that cannot send its request may never read the answer."""
        with contextlib.suppress(OSError):
            stream.send(answer, socket.MSG_NOSIGNAL)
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
        await asyncio.sleep(0)  # Each of those that are arriving has then begun, and will close its own socket.
        for task in self._arriving if self._certificates else ():
            task.cancel()
        await asyncio.gather(*self._arriving)
        for stream in list(self._lingering):
            self._hang_up(stream)

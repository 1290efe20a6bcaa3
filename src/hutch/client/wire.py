"""A byte stream to a host, blocking or on asyncio."""

import contextlib
import os
import socket
from typing import TYPE_CHECKING, NamedTuple, Protocol

from hutch._home import SOCKET_BUFFER_BYTES, socket_address

if TYPE_CHECKING:
    import asyncio
    import ssl

_CONNECT_SECONDS = 10
READ_BYTES = 120 * 1024  # Below the size at which malloc would map fresh pages each time.


class Address(NamedTuple):
    host: str
    """A unix socket's path if `port` is 0."""
    port: int = 0
    tls: "ssl.SSLContext | None" = None


class Wire(Protocol):
    """Its methods raise OSError."""

    async def send(self, data: bytes) -> None: ...

    async def receive(self, wanted: int = ...) -> bytes:
        """Empty at the end. TLS may give more than is wanted."""

    def close(self) -> None: ...


def dial(address: Address) -> socket.socket:
    if address.port:
        stream = socket.create_connection((address.host, address.port), _CONNECT_SECONDS)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A reply may take hours, so it is the kernel's probes that tell a dead connection from a long command.
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in ((socket.TCP_KEEPIDLE, 15), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 3)):
            stream.setsockopt(socket.IPPROTO_TCP, option, value)
        return stream
    stream = socket.socket(socket.AF_UNIX)
    try:
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)
        with socket_address(address.host) as path:
            stream.connect(path)
    except OSError:
        stream.close()
        raise
    return stream


class BlockingWire:
    def __init__(self, stream: socket.socket) -> None:
        self._stream = stream

    @classmethod
    async def open(cls, address: Address) -> Wire:
        wire: Wire = cls(stream := dial(address))
        if address.tls:
            from hutch.client import tls

            wire = tls.TlsWire(wire, address.tls, address.host)
            try:
                with tls.explained():
                    await wire.shake_hands()
            except BaseException:
                wire.close()
                raise
        stream.settimeout(None)
        return wire

    async def send(self, data: bytes) -> None:
        self._stream.sendall(data, socket.MSG_NOSIGNAL)

    def send_from(self, fd: int, size: int) -> int:
        """Send a file's next bytes without reading them, and return how many. `read` and `send` explain a shortfall."""
        import signal

        sent = 0
        if signal.getsignal(signal.SIGPIPE) == signal.SIG_IGN:  # `sendfile` has no MSG_NOSIGNAL.
            try:
                while sent < size and (more := os.sendfile(self._stream.fileno(), fd, None, size - sent)):
                    sent += more
            except OSError:
                pass
        return sent

    async def receive(self, wanted: int = READ_BYTES) -> bytes:
        return self._stream.recv(wanted)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.shutdown(socket.SHUT_RDWR)  # Wakes another thread that waits on it.
        self._stream.close()


class AsyncWire:
    def __init__(self, reader: "asyncio.StreamReader", writer: "asyncio.StreamWriter") -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, address: Address) -> Wire:
        import asyncio

        stream = await asyncio.to_thread(dial, address) if address.port else dial(address)
        if not address.tls:
            return cls(*await asyncio.open_connection(sock=stream, limit=2**20))
        from hutch.client import tls

        with tls.explained():
            opened = await asyncio.open_connection(
                sock=stream, limit=2**20, ssl=address.tls, server_hostname=address.host,
                ssl_handshake_timeout=_CONNECT_SECONDS,
            )  # fmt: skip
        return cls(*opened)

    async def send(self, data: bytes) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError("the connection is closed")
        self._writer.write(data)
        await self._writer.drain()

    async def receive(self, wanted: int = 2**20) -> bytes:
        return await self._reader.read(wanted)

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # Its loop has closed.
            self._writer.transport.abort()

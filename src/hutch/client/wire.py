"""A byte stream to a host, blocking or on asyncio."""

import contextlib
import socket
from typing import TYPE_CHECKING, NamedTuple, Protocol

from hutch._home import socket_address

if TYPE_CHECKING:
    import asyncio

_CONNECT_SECONDS = 10
_READ_BYTES = 120 * 1024  # Below the size at which malloc would map fresh pages each time.


class Address(NamedTuple):
    host: str
    """A unix socket's path if `port` is 0."""
    port: int = 0
    tls: bool = False


class Wire(Protocol):
    """Its methods raise OSError."""

    async def send(self, data: bytes) -> None: ...

    async def receive(self) -> bytes:
        """Empty at the end."""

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
        stream = dial(address)
        if address.tls:
            import ssl

            stream = ssl.create_default_context().wrap_socket(stream, server_hostname=address.host)
        stream.settimeout(None)
        return cls(stream)

    async def send(self, data: bytes) -> None:
        self._stream.sendall(data, 0 if type(self._stream) is not socket.socket else socket.MSG_NOSIGNAL)

    async def receive(self) -> bytes:
        return self._stream.recv(_READ_BYTES)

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
        name = address.host if address.tls else None
        return cls(
            *await asyncio.open_connection(sock=stream, ssl=address.tls or None, server_hostname=name, limit=2**20)
        )

    async def send(self, data: bytes) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError("the connection is closed")
        self._writer.write(data)
        await self._writer.drain()

    async def receive(self) -> bytes:
        return await self._reader.read(2**20)

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # Its loop has closed.
            self._writer.transport.abort()

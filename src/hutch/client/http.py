"""A minimal HTTP/1.1 client, for talking to a host.

It is written out because one piece of code must serve the blocking and the async client, and because importing
`http.client` or aiohttp would take most of the time of `hutch run`.
"""

import contextlib
import errno
import os
from collections.abc import AsyncGenerator

from hutch.client.transport import Body, FileBody, Span
from hutch.client.wire import READ_BYTES, BlockingWire, Wire

_MAX_LINE_BYTES = 65_536
_MAX_PIECE_BYTES = 256 * 1024
_FRAMING_READ_BYTES = 4096
"""Small, since whatever of a chunk's data comes with its length is copied several times."""
_MAX_JOINED_BYTES = 65_536
"""Copying a larger piece into its chunk costs more than sending the three parts one by one."""


class Connection:
    """Its methods raise OSError if the connection is cut, or if what answers does not speak HTTP."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.reusable = False
        """The last response was read to its end."""
        self.headers: dict[bytes, bytes] = {}
        self._buffer = b""
        self._sent_whole = True

    async def request(self, head: str, body: Body) -> int:
        """Send a request whose `head` lacks only the body's length. Returns the response's status."""
        self.reusable, self._sent_whole = False, True
        if isinstance(body, bytes):
            await self._send(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        else:
            await self._send(f"{head}Transfer-Encoding: chunked\r\n\r\n".encode())
            await self._send_chunks(body)
        status, *lines = (await self._until(b"\r\n\r\n", READ_BYTES)).split(b"\r\n")
        self.headers = {name.lower(): value.strip() for name, _, value in (line.partition(b":") for line in lines)}
        return _number(status[9:12])

    async def _send(self, data: bytes) -> None:
        try:
            await self.wire.send(data)
        except OSError:  # A host that refuses a request may hang up before it has all of it. Its answer says why.
            self._sent_whole = False

    async def _send_chunks(self, body: Body) -> None:
        assert callable(body)
        pieces = body.with_spans() if isinstance(body, FileBody) and isinstance(self.wire, BlockingWire) else body()
        try:
            async for piece in pieces:
                if isinstance(piece, Span):
                    await self._send_span(piece)
                elif len(piece) > _MAX_JOINED_BYTES:
                    for part in (b"%x\r\n" % len(piece), piece, b"\r\n"):
                        await self._send(part)
                elif piece:
                    await self._send(b"%x\r\n%b\r\n" % (len(piece), piece))
                if not self._sent_whole:
                    return
        except OSError as error:
            raise BodyFailed from error
        await self._send(b"0\r\n\r\n")

    async def _send_span(self, span: Span) -> None:
        assert isinstance(self.wire, BlockingWire)
        await self._send(b"%x\r\n" % span.size)
        left = span.size - self.wire.send_from(span.fd, span.size)
        while left:
            if not (data := os.read(span.fd, left)):
                raise OSError(errno.EBUSY, "It shrank while it was read", span.path)
            await self._send(data)
            left -= len(data)
        await self._send(b"\r\n")

    async def read(self) -> bytes:
        """The whole body of the response."""
        if b"transfer-encoding" not in self.headers and len(self._buffer) == self._length():  # It came with its head.
            whole, self._buffer = self._buffer, b""
            self._end_response()
            return whole
        return b"".join([piece async for piece in self.pieces()])

    async def pieces(self) -> AsyncGenerator[bytes, None]:
        chunked = self.headers.get(b"transfer-encoding") == b"chunked"
        while size := _number(await self._until(b"\r\n"), 16) if chunked else self._length():
            while size:
                data = self._buffer or await self._more(min(size, _MAX_PIECE_BYTES))
                piece, self._buffer = data[:size], data[size:]
                size -= len(piece)
                yield piece
            if not chunked:
                break
            await self._until(b"\r\n")
        if chunked:
            await self._until(b"\r\n")
        self._end_response()

    def _end_response(self) -> None:
        self.reusable = self._sent_whole and self.headers.get(b"connection") != b"close"

    async def lines(self) -> AsyncGenerator[bytes, None]:
        rest = b""
        async with contextlib.aclosing(self.pieces()) as pieces:
            async for piece in pieces:
                *lines, rest = (rest + piece).split(b"\n")
                for line in lines:
                    yield line

    def unread(self) -> bytes:
        """What arrived after the head of a response that switches protocols."""
        return self._buffer

    def _length(self) -> int:
        return _number(self.headers.get(b"content-length", b"0"))

    async def _until(self, mark: bytes, read_bytes: int = _FRAMING_READ_BYTES) -> bytes:
        while (end := self._buffer.find(mark)) < 0:
            if len(self._buffer) > _MAX_LINE_BYTES:
                raise ConnectionError("the answer is not HTTP")
            self._buffer += await self._more(read_bytes)
        found, self._buffer = self._buffer[:end], self._buffer[end + len(mark) :]
        return found

    async def _more(self, wanted: int) -> bytes:
        if data := await self.wire.receive(wanted):
            return data
        raise ConnectionResetError("the connection was closed")


class BodyFailed(Exception):
    """The caller's own source of an upload raised the OSError that is this one's cause. A retry would not help."""


def _number(text: bytes, base: int = 10) -> int:
    try:
        return abs(int(text, base))
    except ValueError:
        raise ConnectionError("the answer is not HTTP") from None

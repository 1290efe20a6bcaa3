"""HTTP/1.1 with a server in a Computer, over the guest's relay.

aiohttp's client wants a socket, and a hop through one would cost a preview more than all the rest. So h11 parses the
head of a response, and the body is counted off here. h11 would copy a body three times. Nothing is passed on as it
came: aiohttp frames it anew.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from typing import NamedTuple, cast

import h11
from multidict import CIMultiDict

from hutch.host.computers.link import Link
from hutch.host.network import ports
from hutch.host.network.parsing import ANY_CONTROL, MAX_HEAD_BYTES, guarded_connection

_IDLE_SECONDS = 4  # Less than the five after which Node closes a connection.
_IDLE_CONNECTIONS = 32

_HEAD_END = re.compile(rb"\r?\n\r?\n")
_LINE_END = re.compile(rb"\r?\n")
_CHUNK = re.compile(rb"([0-9A-Fa-f]{1,15})[ \t]*(?:;.*)?")
_ANY_REQUEST = h11.Request(method="GET", target="/", headers=[("Host", "localhost"), ("Upgrade", "websocket")])


class BadResponse(Exception):
    """Completes the sentence "The server ..."."""


class Head(NamedTuple):
    status: int
    reason: str
    headers: CIMultiDict[str]
    length: int | None
    """Of the body, if that is known beforehand."""
    chunked: bool
    keeps_alive: bool
    is_ascii: bool


def _parse(parser: h11.Connection, raw: bytes) -> h11.Response | h11.InformationalResponse:
    if not raw.startswith((b"HTTP/1.0 ", b"HTTP/1.1 ")):
        raise BadResponse("did not answer in HTTP/1")
    if raw.startswith(b"1", len("HTTP/1.1 ")):  # h11 takes a 1xx only after a request, which is slow to send it.
        parser.send(_ANY_REQUEST)
    parser.receive_data(raw + b"\r\n\r\n")
    try:
        return cast("h11.Response | h11.InformationalResponse", parser.next_event())
    except h11.RemoteProtocolError as error:
        if "Content-Length" in str(error) or "Transfer-Encoding" in str(error):
            raise BadResponse("did not say clearly how long its answer is") from None
        raise BadResponse("did not answer in HTTP/1" if "status" in str(error) else "sent a malformed header") from None


def _parse_head(parser: h11.Connection, raw: bytes, method: str) -> Head:
    """`raw` is the status line and the headers of an answer to `method`, without the blank line."""
    parsed = _parse(parser, raw)
    status, fields = parsed.status_code, parsed.headers.raw_items()
    headers = CIMultiDict([(name.decode(), value.decode(errors="surrogateescape")) for name, value in fields])
    if chunked := "Transfer-Encoding" in headers:  # h11 refuses any other coding.
        headers.popall("Content-Length", None)
    length = int(headers["Content-Length"]) if "Content-Length" in headers else None
    if method == "HEAD" or status in (204, 304) or status < 200:
        length, chunked = 0, False
    options = ",".join(headers.getall("Connection", ())).lower()
    keeps_alive = "keep-alive" in options if parsed.http_version == b"1.0" else "close" not in options
    reason = parsed.reason.decode(errors="surrogateescape")
    return Head(status, reason, headers, length, chunked, keeps_alive, raw.isascii())


class Upstream:
    """One connection. Reads raise BadResponse, GuestLost, or `not_found` if nothing listens."""

    def __init__(self, link: Link, port: int, first: bytes) -> None:
        self.link, self.port = link, port
        self.exchange = ports.connect(link, port, first)
        self._buffer = b""
        self._at = 0

    @property
    def buffered(self) -> int:
        return len(self._buffer) - self._at

    async def read(self, limit: int = 2**62) -> bytes:
        """Some bytes; none at the end."""
        if not self.buffered:
            self._buffer, self._at = await self.exchange.receive(), 0
        data = self._buffer[self._at : self._at + limit]
        self._at += len(data)
        return data

    async def _until(self, end: re.Pattern[bytes]) -> bytes:
        searched = 0
        while not (found := end.search(self._buffer, self._at + searched, self._at + MAX_HEAD_BYTES)):
            if self.buffered >= MAX_HEAD_BYTES:
                raise BadResponse(f"sent more than {MAX_HEAD_BYTES // 1024} KiB of headers")
            searched = max(0, self.buffered - 3)
            if not (more := await self.exchange.receive()):
                raise BadResponse("closed the connection before it had answered")
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        text, self._at = self._buffer[self._at : found.start()], found.end()
        return text

    async def head(self, method: str) -> Head:
        """The head of the final response, or of a switch of protocols."""
        for _ in range(16):
            # Made while the app works, so that the visitor does not wait for it.
            parser = guarded_connection(h11.CLIENT, ANY_CONTROL)
            head = _parse_head(parser, await self._until(_HEAD_END), method)
            if head.status >= 200 or head.status == 101:
                return head
        raise BadResponse("sent only interim answers")

    async def body(self, head: Head) -> AsyncIterator[bytes]:
        """The body as it arrives. Trailers are dropped."""
        if head.length is None and not head.chunked:
            while data := await self.read():
                yield data
            return
        while left := head.length if head.length is not None else await self._chunk_size():
            while left:
                if not (data := await self.read(left)):
                    raise BadResponse("closed the connection in the middle of its answer")
                left -= len(data)
                yield data
            if not head.chunked:
                return
            if await self._until(_LINE_END):
                raise BadResponse("sent a chunk that is longer than it said")
        if head.chunked:
            for _ in range(256):
                if not await self._until(_LINE_END):
                    return
            raise BadResponse("sent too many trailers")

    async def _chunk_size(self) -> int:
        if not (size := _CHUNK.fullmatch(await self._until(_LINE_END))):
            raise BadResponse("sent a malformed chunk")
        return int(size[1], 16)


class Pool:
    """A Computer's connections that are between requests."""

    def __init__(self) -> None:
        self._idle: dict[Upstream, asyncio.TimerHandle] = {}

    def take(self, link: Link, port: int) -> Upstream | None:
        for upstream in reversed(self._idle):
            if upstream.link is link and upstream.port == port:
                self._idle.pop(upstream).cancel()
                return upstream
        return None

    def put(self, upstream: Upstream) -> None:
        if len(self._idle) == _IDLE_CONNECTIONS:
            self._drop(next(iter(self._idle)))
        self._idle[upstream] = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._drop, upstream)

    def _drop(self, upstream: Upstream) -> None:
        self._idle.pop(upstream).cancel()
        upstream.exchange.close()

"""TLS on top of a Peer, which may be a guest's channel or another proxy's tunnel, and so has no socket to wrap."""

import asyncio
import contextlib
import ssl
from typing import Any, NamedTuple

from hutch.host.network.peer import Peer

_RECORD_BYTES = 16_384
_SERVER_NAME, _PROTOCOLS = b"\0\0", b"\0\x10"


class Hello(NamedTuple):
    name: bytes | None
    protocols: list[bytes]


def _split(data: bytes, width: int) -> tuple[bytes, bytes]:
    """A field that is led by its length in `width` bytes, and what follows it."""
    end = width + int.from_bytes(data[:width])
    if end > len(data):
        raise ValueError
    return data[width:end], data[end:]


def _parse_hello(message: bytes) -> Hello:
    rest = _split(message[1:], 3)[0][34:]  # Past the version and the random bytes.
    for width in (1, 2, 1):  # The session's id, the ciphers and the kinds of compression.
        rest = _split(rest, width)[1]
    name, protocols, rest = None, [], _split(rest, 2)[0] if rest else b""
    while rest:
        kind, (body, rest) = rest[:2], _split(rest[2:], 2)
        if kind == _SERVER_NAME:
            name = _split(body[3:], 2)[0]
        listed = body[2:] if kind == _PROTOCOLS else b""
        while listed:
            protocol, listed = _split(listed, 1)
            protocols.append(protocol)
    return Hello(name, protocols)


async def peek_at_hello(client: Peer) -> Hello | None:
    """None unless the client begins with a ClientHello. `ssl` would tell of one only after it had answered it."""
    if (await client.peek(1))[:1] == b"\x16" and (head := await client.peek(6))[5:6] == b"\x01":
        with contextlib.suppress(ValueError):
            return _parse_hello(_split((await client.peek(5 + int.from_bytes(head[3:5])))[3:], 2)[0])
    return None


class Tls:
    """With no `name`, it is the server's side."""

    def __init__(self, beneath: Peer, context: ssl.SSLContext, name: str | None = None) -> None:
        self._beneath, self._incoming, self._outgoing = beneath, ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, name is None, name)
        self._sending = asyncio.Lock()
        self._heard_goodbye = False
        self.was_cut = False
        """The connection beneath has ended, and the peer had not said goodbye."""

    async def shake_hands(self, role: Any) -> Peer:
        while True:
            try:
                self._ssl.do_handshake()
                break
            except ssl.SSLWantReadError:
                await self._send()
                if not await self._receive():
                    raise ConnectionResetError from None
        await self._send()
        return Peer(role, self._read, self._write, self._beneath.end)

    async def _send(self) -> None:
        if self._outgoing.pending:
            async with self._sending:
                await self._beneath.write(self._outgoing.read())

    async def _receive(self) -> int:
        return self._incoming.write(await self._beneath.read())

    async def _read(self) -> bytes:
        pieces: list[bytes] = []
        while True:
            try:
                while not self._heard_goodbye and (self._incoming.pending or self._ssl.pending()):
                    pieces.append(piece := self._ssl.read(_RECORD_BYTES))
                    self._heard_goodbye = not piece
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLZeroReturnError:
                self._heard_goodbye = True
            if pieces or self._heard_goodbye:  # The peer may keep the connection until it has heard our own.
                return b"".join(pieces)
            await self._send()
            if not await self._receive():
                self.was_cut = True
                return b""

    async def _write(self, data: bytes) -> None:
        if data:
            self._ssl.write(data)
            await self._send()

    async def say_goodbye(self) -> None:
        """So that the peer can tell an end from a cut."""
        with contextlib.suppress(ssl.SSLError):
            self._ssl.unwrap()
        with contextlib.suppress(ConnectionError):  # It need not have waited for this.
            await self._send()

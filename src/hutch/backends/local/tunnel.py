"""Either end of the WebSocket between a host and an attached machine, which carries one guest's stream at a time.

Streams are numbered, so that what is still in flight from an old one never reaches its successor.
"""

import asyncio
import collections
import contextlib
import socket

from hutch.backends.local.messages import ALIVE_SECONDS, SILENCE_SECONDS, Alive, Closed, Message

_MESSAGE_BYTES = 128 * 1024
_QUEUED_MESSAGES = 8


class Tunnel:
    def __init__(self) -> None:
        self.closed = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._outgoing: collections.deque[bytes | str] = collections.deque()
        self._queued, self._taken = asyncio.Event(), asyncio.Event()
        self._number = -1
        self._writer: asyncio.StreamWriter | None = None
        self._pump: asyncio.Task[None] | None = None
        self._silence = self._loop.call_later(SILENCE_SECONDS, self.close)

    def say(self, message: Message) -> None:
        self._queue(message.text())

    def _queue(self, message: bytes | str) -> None:
        if not self.closed.is_set():
            self._outgoing.append(message)
            self._queued.set()

    @property
    def backlog(self) -> int:
        return len(self._outgoing)

    async def next(self) -> bytes | str | None:
        """The next message for the other end; None once this is closed and all are sent."""
        if not self._outgoing and not self.closed.is_set():
            self._queued.clear()
            keepalive = self._loop.call_later(ALIVE_SECONDS, self.say, Alive())
            try:
                await self._queued.wait()
            finally:
                keepalive.cancel()
        self._taken.set()
        return self._outgoing.popleft() if self._outgoing else None

    def heard(self) -> None:
        """Call this for every message from the other end."""
        self._silence.cancel()
        if not self.closed.is_set():
            self._silence = self._loop.call_later(SILENCE_SECONDS, self.close)

    async def carry(self, number: int, stream: socket.socket) -> None:
        """Take ownership of `stream`, in place of the one before."""
        reader, writer = await asyncio.open_connection(sock=stream, limit=_MESSAGE_BYTES)
        if self.closed.is_set() or number < self._number:
            writer.close()
            return
        self._drop()
        self._number, self._writer = number, writer
        self._pump = asyncio.create_task(self._read(number, reader))

    async def _read(self, number: int, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError):
            while data := await reader.read(_MESSAGE_BYTES):
                self._queue(number.to_bytes(4) + data)
                while self.backlog >= _QUEUED_MESSAGES:
                    self._taken.clear()
                    await self._taken.wait()
        self.say(Closed(number))
        self.hang_up(number)

    async def deliver(self, message: bytes) -> None:
        """A binary message from the other end. This waits while the stream's reader is behind."""
        if self._writer and not self._writer.is_closing() and int.from_bytes(message[:4]) == self._number:
            with contextlib.suppress(OSError):
                self._writer.write(message[4:])
                await self._writer.drain()

    def hang_up(self, number: int) -> None:
        """End a stream after what has been delivered to it."""
        if self._writer and number == self._number:
            self._writer.close()

    def _drop(self) -> None:
        if self._writer and self._pump:
            self._writer.transport.abort()
            self._pump.cancel()

    def close(self) -> None:
        self.closed.set()
        self._queued.set()
        self._silence.cancel()
        self._drop()

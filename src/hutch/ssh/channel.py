"""One SSH channel as a pair of byte streams, each of which slows its sender to the pace of its reader."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

import asyncssh

Work = Coroutine[Any, Any, None]
Spawn = Callable[[Work], "asyncio.Task[None]"]
_BUFFER_BYTES = 512 * 1024
"""As much as one `commands.input` takes."""


class Channel(asyncssh.SSHServerSession[bytes], asyncssh.SSHTCPSession[bytes], asyncssh.SSHUNIXSession[bytes]):
    """A subclass's `serve` runs from the channel's start, and is cancelled if ssh closes it."""

    def __init__(self, spawn: Spawn) -> None:
        self._spawn = spawn
        self._unread = bytearray()
        self._ended = False
        self._readable, self._writable = asyncio.Event(), asyncio.Event()
        self._writable.set()
        self._serving: asyncio.Task[None] | None = None

    async def serve(self) -> None:
        raise NotImplementedError

    async def read(self) -> bytes:
        """Empty at the end."""
        while not (self._unread or self._ended):
            self._readable.clear()
            await self._readable.wait()
        data = bytes(self._unread[:_BUFFER_BYTES])
        del self._unread[:_BUFFER_BYTES]
        if len(self._unread) < _BUFFER_BYTES:
            self.ssh.resume_reading()
        return data

    async def write(self, data: bytes, *, stderr: bool = False) -> None:
        """Raises BrokenPipeError once the channel is closed."""
        self.ssh.write(data, asyncssh.EXTENDED_DATA_STDERR if stderr else None)
        await self._writable.wait()

    def connection_made(self, chan: Any) -> None:
        self.ssh = chan

    def session_started(self) -> None:
        self._serving = self._spawn(self.serve())

    def data_received(self, data: bytes, datatype: int | None) -> None:
        self._unread += data
        self._readable.set()
        if len(self._unread) >= _BUFFER_BYTES:
            self.ssh.pause_reading()

    def eof_received(self) -> bool:
        self._ended = True
        self._readable.set()
        return True

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._serving and not self._serving.cancelling():  # A second cancel would break off its tidying.
            self._serving.cancel()


@contextlib.contextmanager
def alongside(work: Work) -> Iterator[None]:
    """`work` runs until the block ends. It handles its own errors."""
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()

"""A fleet's part in Dask's scheduler, which holds images and snapshots on their way, and counts tries.

Dask's own ways would keep them in memory: scattered data is also lost with its workers, and a plugin is one message.
"""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import Callable
from typing import IO, Any, Literal

from distributed import SchedulerPlugin

Kind = Literal["images", "snapshots"]

Sent = tuple[Kind, str]
"""A file in the store, by its digest."""
Ask = Callable[..., Any]
"""Calls a method of the FileStore by its name, and waits for the answer."""

PIECE_BYTES = 8 * 1024 * 1024


class FileStore(SchedulerPlugin):
    """Answers `<name>-write`, `<name>-read` and so on. Its files are unlinked, so a crash leaks none."""

    def __init__(self, name: str, owner: str) -> None:
        self.name, self._owner = name, owner
        self._files: dict[str, IO[bytes]] = {}
        self._tries: dict[int, tuple[int, str]] = {}
        """By an item's number, how often it has begun, and where last."""

    async def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        methods = self.write, self.read, self.remove, self.begin, self.end, self.close
        self._handlers = {f"{self.name}-{it.__name__}": it for it in methods}
        scheduler.handlers.update(self._handlers)

    async def write(self, digest: str, offset: int, data: bytes) -> None:
        if digest not in self._files:
            self._files[digest] = tempfile.TemporaryFile()  # noqa: SIM115
        if await asyncio.to_thread(os.pwrite, self._files[digest].fileno(), data, offset) < len(data):
            raise OSError(f"The scheduler's {tempfile.gettempdir()} is full. Start it with another TMPDIR.")

    async def read(self, digest: str, offset: int) -> bytes:
        return await asyncio.to_thread(os.pread, self._files[digest].fileno(), PIECE_BYTES, offset)

    async def remove(self, digest: str) -> None:
        self._files.pop(digest).close()

    async def begin(self, number: int, worker: str) -> int:
        self._tries[number] = self._tries.get(number, (0, ""))[0] + 1, worker
        return self._tries[number][0]

    async def end(self, numbers: list[int]) -> list[tuple[int, str | None]]:
        return [self._tries.pop(number, (0, None)) for number in numbers]

    async def close(self) -> None:
        if not self._scheduler.plugins.pop(self.name, None):
            return
        try:
            with contextlib.suppress(ValueError, OSError):  # It was never registered, or a worker has just died.
                await self._scheduler.unregister_worker_plugin(None, self.name)
        finally:
            for name in self._handlers:
                del self._scheduler.handlers[name]
            for file in self._files.values():
                file.close()

    def remove_client(self, scheduler: Any, client: str) -> None:
        if client == self._owner:  # Its program ended without closing the fleet.
            scheduler.loop.add_callback(self.close)


def upload(ask: Ask, digest: str, path: str) -> None:
    with open(path, "rb") as file:
        while piece := file.read(PIECE_BYTES):
            ask("write", digest=digest, offset=file.tell() - len(piece), data=piece)


def download(ask: Ask, digest: str, path: str) -> None:
    with open(path, "wb") as file:
        while piece := ask("read", digest=digest, offset=file.tell()):
            file.write(piece)

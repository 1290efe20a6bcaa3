"""What passes between one build and all who have asked for it: its events one way, and files the other."""

import asyncio
import collections
import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hutch.backends.store import Store
from hutch.contract.builds import BuildEvent, ContextFile
from hutch.host.builds import context

_KEPT_CHARACTERS = 4 << 20
_QUIET_SECONDS = 15
"""Less than proxies let a connection lie idle."""


@dataclass
class _Wanted:
    files: Sequence[ContextFile]
    folder: Path
    id: str = field(default_factory=lambda: os.urandom(12).hex())
    arrived: asyncio.Event = field(default_factory=asyncio.Event)


def _weight(event: BuildEvent) -> int:
    return len(event.text) + 256


class Progress:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._events: collections.deque[BuildEvent] = collections.deque()
        self._dropped = self._kept = 0
        self._changed = asyncio.Event()
        self._watchers: list[object] = []
        self._ended = False
        self.wanted: _Wanted | None = None

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def tell(self, event: BuildEvent) -> None:
        """A watcher that is late, or slow, misses all but the last few megabytes."""
        self._events.append(event)
        self._kept += _weight(event)
        while self._kept > _KEPT_CHARACTERS:
            self._kept -= _weight(self._events.popleft())
            self._dropped += 1
        self._wake()

    def end(self) -> None:
        self._ended = True
        self._wake()

    async def watch(self) -> AsyncGenerator[BuildEvent, None]:
        """Every event until the end. Only the earliest of the watchers is asked for files."""
        self._watchers.append(me := object())
        position, asked = 0, None
        try:
            while True:
                position = max(position, self._dropped)
                if position < self._dropped + len(self._events):
                    position += 1
                    yield self._events[position - 1 - self._dropped]
                elif self._ended:
                    return
                elif (wanted := self.wanted) and wanted is not asked and self._watchers[0] is me:
                    asked = wanted
                    yield BuildEvent(
                        "wanted", upload=wanted.id, paths=[file.path for file in wanted.files if file.size]
                    )
                elif not await self._until_changed():
                    yield BuildEvent("waiting")
        finally:
            self._watchers.remove(me)
            self._wake()

    async def _until_changed(self) -> bool:
        changed = self._changed
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_QUIET_SECONDS):
                await changed.wait()
        return changed.is_set()

    @contextlib.asynccontextmanager
    async def fetched(self, files: Sequence[ContextFile]) -> AsyncIterator[Path]:
        """A folder with these files of the context."""
        with self._store.scratch_folder() as folder:
            wanted = self.wanted = _Wanted(files, folder)
            try:
                if any(file.size for file in files):
                    self._wake()
                    await wanted.arrived.wait()
                else:
                    await self.receive(None)
            finally:
                self.wanted = None
            yield folder / "files"

    async def receive(self, body: AsyncIterator[bytes] | None) -> None:
        """What is `wanted`. If this fails, it is wanted still."""
        wanted = self.wanted
        assert wanted
        with self._store.scratch_folder() as folder:
            await context.receive(folder, wanted.files, body)
            if self.wanted is wanted and not wanted.arrived.is_set():
                folder.rename(wanted.folder / "files")
                wanted.arrived.set()

"""Which image each step of a build gave.

A step is recorded only once its files are on the disk. The next step does not wait for that.
"""

import asyncio
import contextlib
from collections.abc import Iterable

from hutch.backends.store import Store
from hutch.host.core.clock import Clock
from hutch.host.core.locks import Locks
from hutch.host.core.tasks import Tasks
from hutch.host.ledger import Ledger
from hutch.host.storage import writing
from hutch.host.storage.sources import Sources

_DAY_MS = 24 * 3600 * 1000
KEPT_DAYS = 30


class StepCache:
    def __init__(self, ledger: Ledger, store: Store, tasks: Tasks, clock: Clock, sources: Sources) -> None:
        self._ledger, self._store, self._tasks, self._clock, self._sources = ledger, store, tasks, clock, sources
        self._unrecorded: dict[str, tuple[str, asyncio.Task[None]]] = {}
        self.keys = Locks()
        """Hold a step's from `find` to `add`, so that builds which share it run it once."""

    def find(self, key: str) -> str | None:
        if key in self._unrecorded:
            return self._unrecorded[key][0]
        if not (row := self._ledger.one("SELECT digest, used_at FROM build_steps WHERE key = ?", key)):
            return None
        if row["used_at"] < (now := self._clock.now_ms()) - _DAY_MS:
            self._tasks.spawn(self._ledger.write(("UPDATE build_steps SET used_at = ? WHERE key = ?", (now, key))))
        return str(row["digest"])

    def add(self, key: str, digest: str) -> None:
        """For a holder of the image."""
        held = contextlib.ExitStack()
        held.enter_context(self._sources.holding(digest))
        mine = self._unrecorded[key] = digest, self._tasks.spawn(self._record(key, digest))

        def end(_: object) -> None:
            held.close()
            if self._unrecorded.get(key) is mine:
                del self._unrecorded[key]

        mine[1].add_done_callback(end)

    async def _record(self, key: str, digest: str) -> None:
        await writing.flush(self._store)
        row = key, digest, self._clock.now_ms()
        await self._ledger.write(("INSERT OR REPLACE INTO build_steps VALUES (?, ?, ?)", row))

    async def settle(self, keys: Iterable[str]) -> None:
        """Wait until these steps are recorded."""
        await asyncio.gather(*[asyncio.shield(self._unrecorded[key][1]) for key in keys if key in self._unrecorded])

    async def forget_all(self) -> int:
        await self.settle(list(self._unrecorded))
        return await self._ledger.transact(lambda db: db.execute("DELETE FROM build_steps").rowcount)

    async def forget_unused(self) -> None:
        before = self._clock.now_ms() - KEPT_DAYS * _DAY_MS
        if self._ledger.one("SELECT 1 FROM build_steps WHERE used_at < ?", before):
            await self._ledger.write(("DELETE FROM build_steps WHERE used_at < ?", (before,)))

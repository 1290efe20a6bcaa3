"""Deleting what a client owned, once the client has gone. These are not the `leases` of hooks."""

import asyncio
import collections
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from hutch import _lease_locks
from hutch.contract.errors import ConflictError, HutchError
from hutch.contract.leases import (
    HOLD_SECONDS,
    HUNG_UP_SECONDS,
    OWN_BITS,
    RENEW_SECONDS,
    UNRENEWED_SECONDS,
    Lease,
    LeaseIds,
    LeaseReference,
)
from hutch.contract.shape import Empty
from hutch.contract.table import OPERATIONS
from hutch.host.core.clock import Clock
from hutch.host.core.handlers import Handler, handles
from hutch.host.core.locks import Locks
from hutch.host.core.request import Request
from hutch.host.core.tasks import Tasks
from hutch.host.ledger import Ledger, Statement

Kind = Literal["computer", "snapshot", "token", "project"]
_LOOK_SECONDS = 0.5
_GRACE_SECONDS = 5 * RENEW_SECONDS
"""However late it is, this host must itself have gone without a renewal for this long. It may have been away."""
_REMEMBERED_ENDS = 10_000


def own(lease: Lease | None, kind: Kind, key: int | str) -> list[Statement]:
    """Commit these with the thing's creation."""
    sql = f"INSERT OR REPLACE INTO owned (lease, locked, {kind}) VALUES (?, ?, ?)"
    return [(sql, (lease.id, lease.locked, key))] if lease else []


class Leases:
    def __init__(
        self, home: Path, ledger: Ledger, tasks: Tasks, clock: Clock,
        deleters: Mapping[Kind, Callable[[Any], Awaitable[object]]],
    ) -> None:  # fmt: skip
        self._ledger, self._tasks, self._clock, self._deleters = ledger, tasks, clock, deleters
        self._folder = _lease_locks.open_folder(home)
        self._locks = Locks()
        self._ended: collections.deque[int] = collections.deque(maxlen=_REMEMBERED_ENDS)
        self._overdue_since: dict[int, float] = {}
        self._holds: dict[int, object] = {}
        self._hung_up: dict[int, float] = {}
        """When each process did, by the bits that its leases' ids share."""
        self._collecting: dict[int, asyncio.Task[None]] = {}

    def guard_creations(self, handlers: dict[str, Handler]) -> None:
        """Make `leases.end` wait for a creation that is under way, and refuse one that comes after it."""
        for name in [name for name, operation in OPERATIONS.items() if operation.leased]:
            handlers[name] = handlers[name]._replace(function=self._guarded(handlers[name].function))

    def _guarded(self, create: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        async def guarded(request: Request, *arguments: Any) -> Any:
            if request.lease is None:
                return await create(request, *arguments)
            async with self._locks[str(request.lease.id)]:
                if request.lease.id in self._ended:
                    raise ConflictError("That lease has ended, so nothing was made. Choose a new id.")
                return await create(request, *arguments)

        return guarded

    @handles("leases.renew")
    async def renew(self, request: Request, asked: LeaseIds) -> Empty:
        rows = [(self._clock.now_ms(), lease_id) for lease_id in asked.ids]
        for lease_id in asked.ids:
            self._overdue_since.pop(lease_id, None)
            self._hung_up.pop(lease_id >> OWN_BITS, None)
        await self._ledger.transact(
            lambda db: db.executemany("UPDATE owned SET renewed_at = ? WHERE lease = ?", rows).rowcount
        )
        return Empty()

    @handles("leases.hold")
    async def hold(self, request: Request, asked: LeaseReference) -> AsyncIterator[Empty]:
        """Nothing is sent meanwhile, so only the far kernel can close it: a suspended machine just stays silent."""
        process = asked.id >> OWN_BITS
        self._hung_up.pop(process, None)
        self._holds[process] = mine = object()
        try:
            yield Empty()
            await self._clock.sleep(HOLD_SECONDS)
        except (asyncio.CancelledError, GeneratorExit):
            if self._holds.get(process) is mine:  # Otherwise it has come back already.
                self._hung_up[process] = self._clock.monotonic()
            raise
        finally:
            if self._holds.get(process) is mine:
                del self._holds[process]

    @handles("leases.end")
    async def end(self, request: Request, asked: LeaseReference) -> Empty:
        self._ended.append(asked.id)
        await self._collect(asked.id)
        return Empty()

    async def start(self) -> None:
        """The first look comes before any request, so that a dead client's token opens nothing."""
        self._look()
        if self._collecting:
            await asyncio.wait(self._collecting.values(), timeout=1)
        self._tasks.spawn_until_done(self._watch)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            self._look()

    def _look(self) -> None:
        """What fails here is tried again at the next look."""
        self._collecting = {lease_id: task for lease_id, task in self._collecting.items() if not task.done()}
        with contextlib.suppress(HutchError, OSError):
            rows = self._ledger.read("SELECT lease, locked, max(renewed_at) FROM owned GROUP BY lease")
            now, late = self._clock.monotonic(), self._clock.now_ms() - UNRENEWED_SECONDS * 1000
            overdue = [lease_id for lease_id, locked, renewed_at in rows if not locked and (renewed_at or late) < late]
            self._overdue_since = {lease_id: self._overdue_since.get(lease_id, now) for lease_id in overdue}
            lapsed = {lease_id for lease_id, since in self._overdue_since.items() if now - since > _GRACE_SECONDS}
            lapsed |= {row[0] for row in rows if row["locked"] and not _lease_locks.is_locked(self._folder, row[0])}
            processes = {row[0] >> OWN_BITS for row in rows}
            self._hung_up = {process: at for process, at in self._hung_up.items() if process in processes}
            dead = {process for process, at in self._hung_up.items() if now - at > HUNG_UP_SECONDS}
            lapsed |= {row[0] for row in rows if not row["locked"] and row[0] >> OWN_BITS in dead}
            lapsed |= {row[0] for row in rows}.intersection(self._ended if rows else ())
            for lease_id in lapsed - self._collecting.keys():
                self._collecting[lease_id] = self._tasks.spawn(self._collect(lease_id))
            if any(not locked and renewed_at is None for _, locked, renewed_at in rows):
                first = "UPDATE owned SET renewed_at = ? WHERE renewed_at IS NULL", (self._clock.now_ms(),)
                self._tasks.spawn(self._ledger.write(first))

    async def _collect(self, lease_id: int) -> None:
        async with self._locks[str(lease_id)]:
            if rows := self._ledger.read("SELECT * FROM owned WHERE lease = ?", lease_id):
                for row in rows:
                    for kind, delete in self._deleters.items():
                        if row[kind] is not None:
                            await delete(row[kind])
                await self._ledger.write(("DELETE FROM owned WHERE lease = ?", (lease_id,)))

    def close(self) -> None:
        os.close(self._folder)

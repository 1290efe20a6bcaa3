"""Taking, restoring, listing and deleting snapshots."""

import contextlib
import os
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import msgspec

from hutch.backends import snapshot_file
from hutch.backends.store import Store
from hutch.channel import actions, headers
from hutch.contract.errors import BackendUnavailableError, ConflictError, ForbiddenError, InvalidRequestError
from hutch.contract.ids import mint_request_id
from hutch.contract.shape import Reply
from hutch.contract.snapshots import (
    SNAPSHOT_ID_PREFIX,
    CreateSnapshot,
    ListSnapshots,
    Snapshot,
    SnapshotList,
    SnapshotReference,
)
from hutch.host.computers import restarts
from hutch.host.computers.backends import Backends
from hutch.host.computers.computer import DISCARD_GRACE_SECONDS, Computer
from hutch.host.computers.link import Link
from hutch.host.computers.registry import Computers, mark_for_discard
from hutch.host.core.clock import Clock
from hutch.host.core.errors import GuestLost
from hutch.host.core.handlers import handles
from hutch.host.core.leases import own
from hutch.host.core.locks import Locks
from hutch.host.core.receipts import Receipts
from hutch.host.core.request import Request
from hutch.host.core.tasks import Tasks
from hutch.host.files.commits import Commits
from hutch.host.ledger import Ledger, Statement, execute
from hutch.host.storage import writing
from hutch.host.storage.free_space import FreeSpace
from hutch.host.storage.sources import Sources

_Paused = Callable[[Link], Awaitable[None]]
_TRIES = 4
# The newest snapshot whose files are whole. That includes a deleted one with a fork, which is all that `fork` leaves.
_LAST = (
    "SELECT id FROM snapshots WHERE owner = ? AND (listed OR id IN (SELECT base FROM computers)) "
    "ORDER BY id DESC LIMIT 1"
)


class _Resumed(Reply, frozen=True):
    disturbed: bool


def describe(row: sqlite3.Row) -> Snapshot:
    return Snapshot(*[row[key] for key in Snapshot.__struct_fields__])


def mint_id() -> str:
    return SNAPSHOT_ID_PREFIX + mint_request_id().replace("-", "")


def check_may_name(request: Request, name: str | None) -> None:
    if name and request.principal.computers is not None:
        raise ForbiddenError("A limited token may not name a snapshot, since all of a home share names. Use its id.")


def listing(snapshot: Snapshot) -> Statement:
    sql = "UPDATE snapshots SET listed = 1, name = ?, digest = ? WHERE id = ?"
    return sql, (snapshot.name, snapshot.digest, snapshot.id)


class Snapshots:
    def __init__(
        self, ledger: Ledger, store: Store, tasks: Tasks, clock: Clock, receipts: Receipts, backends: Backends,
        computers: Computers, commits: Commits, sources: Sources, free_space: FreeSpace,
    ) -> None:  # fmt: skip
        self._ledger, self._store, self._tasks, self._clock, self._receipts = ledger, store, tasks, clock, receipts
        self._backends, self._computers, self._commits = backends, computers, commits
        self._sources, self._free_space = sources, free_space
        self._names = Locks()

    @contextlib.asynccontextmanager
    async def reserving(self, name: str | None) -> AsyncIterator[None]:
        """Keep a name free for the length of the block."""
        async with self._names[name] if name else contextlib.nullcontext():
            if name and (row := self._ledger.one("SELECT computer, owner FROM snapshots WHERE name = ?", name)):
                of = row["computer"] if row["owner"] else f"a deleted Computer, {row['computer']}"
                origin = f"taken of {of}" if row["computer"] else "which was imported"
                raise ConflictError(
                    f"There is a snapshot named {name} already, {origin}. Delete it, or choose another name."
                )
            yield

    @contextlib.asynccontextmanager
    async def making(self, snapshot: Snapshot, owner: int | None) -> AsyncIterator[Path]:
        """The path of a new snapshot's folder. Unless the block writes its `listing`, nothing of it is left."""
        row = snapshot.id, owner, snapshot.computer, snapshot.backend, snapshot.image, snapshot.created_at
        sql = "INSERT INTO snapshots (id, owner, computer, backend, image, created_at) VALUES (?, ?, ?, ?, ?, ?)"
        try:
            with self._sources.holding(snapshot.id):
                await self._ledger.write((sql, row))
                yield self._store.snapshots / snapshot.id
        finally:
            self._tasks.spawn(self._sources.reclaim())

    @handles("snapshots.create", accepts_itself=True)
    async def create(self, request: Request, computer: Computer, asked: CreateSnapshot) -> Snapshot:
        check_may_name(request, asked.name)
        receipt = self._receipts.of(request, "snapshots.create", asked)
        async with receipt.lock:
            if replayed := receipt.replay(Snapshot):
                return replayed
            async with self.reserving(asked.name), contextlib.AsyncExitStack() as unfinished:
                await request.accept()
                # In this order, so that the Computer is at work again before the last flush.
                async with writing.flushing(self._store), self._commits.settled(computer):
                    computer.check_exists()
                    backend_id = computer.plan.backends[0]
                    snapshot = Snapshot(
                        mint_id(), asked.name, computer.name, backend_id, computer.image, None, self._clock.now_ms()
                    )
                    folder = await unfinished.enter_async_context(self.making(snapshot, computer.id))
                    self._store.make_folder(folder)
                    snapshot_file.label(folder, snapshot, restarts.of(self._ledger, computer.id))
                    disk = self._store.snapshot_disk(snapshot.id)
                    await self._free_space.stop_at_floor(self.take(computer, backend_id, disk))
                owned = own(request.lease, "snapshot", snapshot.id)
                await self._ledger.write(listing(snapshot), *owned, *receipt.keep(snapshot))
                return snapshot

    async def take(self, computer: Computer, backend_id: str, into: Path, first: _Paused | None = None) -> None:
        """Copy its files on that backend. For a holder of `commits.settled`. `first` sees just the same files."""
        last = self._ledger.one(_LAST, computer.id) if backend_id == computer.plan.backends[0] else None
        previous = self._store.snapshot_disk(last["id"]) if last else None
        with self._sources.holding(last["id"] if last else None):
            for _ in range(_TRIES):
                self._store.make_folder(into)
                try:
                    if await self._try_taking(computer, backend_id, into, previous, first):
                        return
                except GuestLost:
                    raise BackendUnavailableError("The guest was lost, so no snapshot was taken. Try again.") from None
                self._store.discard(into)
        raise ConflictError(f"Commands kept starting in {computer.name}, so no snapshot was taken. Try again.")

    async def _try_taking(
        self, computer: Computer, backend_id: str, into: Path, previous: Path | None, first: _Paused | None
    ) -> bool:
        """False if a command began during the copy. The Computer's lock keeps out those not yet on their way."""
        backend, spec, guest = self._backends[backend_id], computer.spec(backend_id), computer.guests.get(backend_id)
        if guest is None or (backend.freezes_own_disk and not first):
            await backend.snapshot(spec, guest.identity if guest else None, into, previous)
            return True
        with (await guest.link()).open(actions.SNAPSHOTS_PAUSE, headers.Empty()) as paused:
            await paused.receive()
            if first:
                await first(await guest.link())
            await backend.snapshot(spec, guest.identity, into, previous)
            paused.end()
            return not (await paused.result(_Resumed))[0].disturbed

    def check_fit(self, snapshot: sqlite3.Row, computer: Computer) -> None:
        self._sources.check_backend(snapshot, computer.plan.backends[0])
        if snapshot["image"] != computer.image:
            raise InvalidRequestError(
                f"{snapshot['id']} was taken on another image than {computer.name} has. Make a new Computer from it."
            )

    @handles("snapshots.restore", accepts_itself=True)
    async def restore(self, request: Request, computer: Computer, asked: SnapshotReference) -> Snapshot:
        receipt = self._receipts.of(request, "snapshots.restore", asked)
        async with computer.lock:
            if replayed := receipt.replay(Snapshot):
                return replayed
            computer.check_exists()
            self.check_fit(row := self._sources.find_snapshot(request, asked.snapshot), computer)
            snapshot, disk, backend_id = describe(row), os.urandom(12).hex(), computer.plan.backends[0]
            with self._sources.holding(snapshot.id):
                new = {
                    "folder": self._store.disks / disk / backend_id,
                    "snapshot": self._store.snapshot_disk(snapshot.id),
                }
                await self._backends[backend_id].check(msgspec.structs.replace(computer.spec(backend_id), **new))
                await request.accept()
                await computer.stop_guests(DISCARD_GRACE_SECONDS)
                # Nothing is copied or removed before this write, which is the whole of the change.
                await self._record_restore(computer, snapshot, disk, receipt.keep(snapshot))
                computer.disk, computer.base = disk, snapshot.id
        await self._computers.discard_marked_disks()
        await self._sources.reclaim()
        return snapshot

    async def _record_restore(self, computer: Computer, snapshot: Snapshot, disk: str, more: list[Statement]) -> None:
        processes = snapshot_file.processes_of(self._store.snapshots / snapshot.id)

        def record(db: sqlite3.Connection) -> None:
            db.execute("UPDATE computers SET disk = ?, base = ? WHERE id = ?", (disk, snapshot.id, computer.id))
            db.execute("DELETE FROM commits WHERE computer = ?", (computer.id,))
            db.execute("DELETE FROM rewinds WHERE computer = ?", (computer.id,))
            restarts.inherit(db, computer.id, computer.plan.backends[0], processes, self._clock.now_ms())
            execute(db, [mark_for_discard(computer.disk), *more])

        await self._ledger.transact(record)

    @handles("snapshots.get")
    async def get(self, request: Request, asked: SnapshotReference) -> Snapshot:
        return describe(self._sources.find_snapshot(request, asked.snapshot))

    @handles("snapshots.list")
    async def list_snapshots(self, request: Request, asked: ListSnapshots) -> SnapshotList:
        names = request.principal.computers
        rows = self._ledger.read(
            "SELECT * FROM snapshots WHERE listed AND id > ? AND (? OR computer = ?) "
            "AND (? OR owner IS NOT NULL AND computer IN (SELECT value FROM json_each(?))) ORDER BY id LIMIT ?",
            asked.after or "", asked.computer is None, asked.computer,
            names is None, msgspec.json.encode(names).decode(), asked.limit + 1,
        )  # fmt: skip
        page = [describe(row) for row in rows[: asked.limit]]
        return SnapshotList(page, page[-1].id if len(rows) > len(page) else None)

    @handles("snapshots.delete")
    async def delete(self, request: Request, asked: SnapshotReference) -> Snapshot:
        snapshot = describe(self._sources.find_snapshot(request, asked.snapshot))
        await self.delete_by_id(snapshot.id)
        return snapshot

    async def delete_by_id(self, snapshot_id: str) -> None:
        await self._ledger.write(("UPDATE snapshots SET listed = 0, name = NULL WHERE id = ?", (snapshot_id,)))
        await self._sources.reclaim()

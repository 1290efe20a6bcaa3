"""Taking, restoring, listing and deleting snapshots."""

import contextlib
import os
import sqlite3
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from hutch.backends import snapshot_file
from hutch.contract.errors import BackendUnavailableError, ConflictError, ForbiddenError, InvalidRequestError
from hutch.contract.ids import mint_request_id, now_ms
from hutch.contract.shape import Reply
from hutch.contract.snapshots import (
    SNAPSHOT_ID_PREFIX,
    CreateSnapshot,
    ListSnapshots,
    Snapshot,
    SnapshotList,
    SnapshotReference,
)
from hutch.host import origins, space
from hutch.host.computer import Computer, not_found
from hutch.host.computers import discard_marked_disks
from hutch.host.core import Core
from hutch.host.files import commits
from hutch.host.guest import GuestLost
from hutch.host.ledger import Statement
from hutch.host.link import LinkLost
from hutch.host.receipts import Receipt
from hutch.host.registry import handles
from hutch.host.request import Request

_TRIES = 4
# One that is deleted but has a fork is still whole. `fork` leaves only such ones.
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


def listing(snapshot: Snapshot) -> Statement:
    sql = "UPDATE snapshots SET listed = 1, name = ?, digest = ? WHERE id = ?"
    return sql, (snapshot.name, snapshot.digest, snapshot.id)


@contextlib.asynccontextmanager
async def reserving(core: Core, name: str | None) -> AsyncIterator[None]:
    """Keep a name free for the length of the block."""
    async with core.naming(f"snapshot:{name}") if name else contextlib.nullcontext():
        if name and core.ledger.one("SELECT 1 FROM snapshots WHERE name = ?", name):
            raise ConflictError(f"There is a snapshot named {name} already. Delete it, or choose another name.")
        yield


@contextlib.asynccontextmanager
async def making(core: Core, snapshot: Snapshot, owner: int | None) -> AsyncIterator[Path]:
    """The path of a new snapshot's folder. Unless the block writes its `listing`, nothing of it is left."""
    row = snapshot.id, owner, snapshot.computer, snapshot.backend, snapshot.image, snapshot.created_at
    sql = "INSERT INTO snapshots (id, owner, computer, backend, image, created_at) VALUES (?, ?, ?, ?, ?, ?)"
    try:
        with origins.holding(core, snapshot.id):
            await core.ledger.write((sql, row))
            yield core.store.snapshots / snapshot.id
    finally:
        core.spawn(space.reclaim(core))


@handles("snapshots.create", careful=True)
async def create(request: Request, asked: CreateSnapshot) -> Snapshot:
    core, computer = request.core, request.computer
    if asked.name and request.principal.computers is not None:
        raise ForbiddenError("A limited token may not name a snapshot, since all of a home share names. Use its id.")
    receipt = Receipt(request, "snapshots.create", asked)
    async with core.naming(f"key:{request.key or os.urandom(8).hex()}"):
        if replayed := receipt.replay(Snapshot):
            return replayed
        async with reserving(core, asked.name), contextlib.AsyncExitStack() as unfinished:
            await request.accept()
            async with space.syncing(core), commits.settled(computer):  # It is at work again before the last sync.
                if computer.deleted:
                    raise not_found(computer.name)
                backend_id = computer.plan.backends[0]
                snapshot = Snapshot(mint_id(), asked.name, computer.name, backend_id, computer.image, None, now_ms())
                folder = await unfinished.enter_async_context(making(core, snapshot, computer.id))
                core.store.make_folder(folder)
                snapshot_file.label(folder, snapshot)
                await space.above_floor(core, _take(computer, origins.snapshot_disk(core, snapshot.id)))
            await core.ledger.write(listing(snapshot), *receipt.keep(snapshot))
            return snapshot


async def _take(computer: Computer, into: Path) -> None:
    core = computer.core
    last = core.ledger.one(_LAST, computer.id)
    with origins.holding(core, last["id"] if last else None):
        for _ in range(_TRIES):
            core.store.make_folder(into)
            try:
                if await _try_taking(computer, into, origins.snapshot_disk(core, last["id"]) if last else None):
                    return
            except (GuestLost, LinkLost):
                raise BackendUnavailableError("The guest was lost, so no snapshot was taken. Try again.") from None
            core.store.discard(into)
    raise ConflictError(f"Commands kept starting in {computer.name}, so no snapshot was taken. Try again.")


async def _try_taking(computer: Computer, into: Path, previous: Path | None) -> bool:
    """False if a command began during the copy. The Computer's lock keeps out all that were not yet on their way."""
    backend_id = computer.plan.backends[0]
    backend, spec, guest = computer.core.backend(backend_id), computer.spec(backend_id), computer.guests.get(backend_id)
    if guest is None or backend_id != "container":  # A VM freezes its own disk.
        await backend.snapshot(spec, guest.identity if guest else None, into, previous)
        return True
    with (await guest.link()).open("quiesce", "snapshots.pause", {}) as paused:
        await paused.receive()
        await backend.snapshot(spec, guest.identity, into, previous)
        paused.end()
        return not (await paused.result(_Resumed))[0].disturbed


def check_fit(snapshot: sqlite3.Row, computer: Computer) -> None:
    origins.check_backend(snapshot, computer.plan.backends[0])
    if snapshot["image"] != computer.image:
        raise InvalidRequestError(
            f"{snapshot['id']} was taken on another image than {computer.name} has. Make a new Computer from it."
        )


@handles("snapshots.restore", careful=True)
async def restore(request: Request, asked: SnapshotReference) -> Snapshot:
    core, computer = request.core, request.computer
    receipt = Receipt(request, "snapshots.restore", asked)
    async with computer.lock:
        if replayed := receipt.replay(Snapshot):
            return replayed
        if computer.deleted:
            raise not_found(computer.name)
        check_fit(row := origins.find_snapshot(request, asked.snapshot), computer)
        snapshot, disk, backend_id = describe(row), os.urandom(12).hex(), computer.plan.backends[0]
        with origins.holding(core, snapshot.id):
            new = {"folder": core.store.disks / disk / backend_id, "snapshot": origins.snapshot_disk(core, snapshot.id)}
            await core.backend(backend_id).check(msgspec.structs.replace(computer.spec(backend_id), **new))
            await request.accept()
            await computer.stop_guests()
            # Nothing is copied or removed before this write, which is the whole of the change.
            await core.ledger.write(
                ("UPDATE computers SET disk = ?, base = ? WHERE id = ?", (disk, snapshot.id, computer.id)),
                ("INSERT OR REPLACE INTO meta VALUES (?, 'discard')", (f"disk:{computer.disk}",)),
                ("DELETE FROM commits WHERE computer = ?", (computer.id,)),
                *receipt.keep(snapshot),
            )
            computer.disk, computer.base = disk, snapshot.id
    await discard_marked_disks(core)
    await space.reclaim(core)
    return snapshot


@handles("snapshots.get")
async def get(request: Request, asked: SnapshotReference) -> Snapshot:
    return describe(origins.find_snapshot(request, asked.snapshot))


@handles("snapshots.list")
async def list_snapshots(request: Request, asked: ListSnapshots) -> SnapshotList:
    names = request.principal.computers
    rows = request.core.ledger.read(
        "SELECT * FROM snapshots WHERE listed AND id > ? AND (? OR computer = ?) "
        "AND (? OR owner IS NOT NULL AND computer IN (SELECT value FROM json_each(?))) ORDER BY id LIMIT ?",
        asked.after or "", asked.computer is None, asked.computer,
        names is None, msgspec.json.encode(names).decode(), asked.limit + 1,
    )  # fmt: skip
    page = [describe(row) for row in rows[: asked.limit]]
    return SnapshotList(page, page[-1].id if len(rows) > len(page) else None)


@handles("snapshots.delete")
async def delete(request: Request, asked: SnapshotReference) -> Snapshot:
    snapshot = describe(origins.find_snapshot(request, asked.snapshot))
    await request.core.ledger.write(("UPDATE snapshots SET listed = 0, name = NULL WHERE id = ?", (snapshot.id,)))
    await space.reclaim(request.core)
    return snapshot

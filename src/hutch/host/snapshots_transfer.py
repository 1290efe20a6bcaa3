"""Exporting and importing snapshots."""

import contextlib
import hashlib
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from hutch.backends import snapshot_file
from hutch.backends.images import oci
from hutch.contract.errors import ConflictError, InvalidRequestError
from hutch.contract.snapshots import ImportSnapshot, Snapshot, SnapshotReference
from hutch.host import images, origins, snapshots, space
from hutch.host.core import Core
from hutch.host.registry import handles
from hutch.host.request import Request


@handles("snapshots.export")
async def export(request: Request, asked: SnapshotReference) -> AsyncIterator[bytes]:
    core, snapshot = request.core, snapshots.describe(origins.find_snapshot(request, asked.snapshot))
    image = origins.image_folder(core, snapshot.image) if snapshot.image else None
    digest = hashlib.sha256()
    with origins.holding(core, snapshot.id):
        async with contextlib.aclosing(
            snapshot_file.pack(core.store, core.store.snapshots / snapshot.id, image)
        ) as file:
            async for piece in file:
                digest.update(piece)
                yield piece
    if snapshot.digest is None:
        sql = "UPDATE snapshots SET digest = ? WHERE id = ?"
        await core.ledger.write((sql, (f"sha256:{digest.hexdigest()}", snapshot.id)))


@handles("snapshots.import")
async def import_(request: Request, asked: ImportSnapshot) -> Snapshot:
    core = request.core
    with core.store.scratch_folder() as source:
        digest = await space.receive(request, source / "upload")
        if asked.digest not in (None, digest):
            raise InvalidRequestError(f"The file has the digest {digest}, not {asked.digest}, so it was not stored.")
        async with core.naming(f"snapshot:{digest}"):
            if row := core.ledger.one("SELECT * FROM snapshots WHERE listed AND digest = ?", digest):
                return await _named(core, snapshots.describe(row), asked.name)
            async with snapshots.reserving(core, asked.name):
                return await _store(core, source, asked.name, digest)


async def _named(core: Core, known: Snapshot, name: str | None) -> Snapshot:
    if name in (None, known.name):
        return known
    if known.name:
        raise ConflictError(f"This snapshot is here already, as {known.name}. Use that name, or delete it first.")
    async with snapshots.reserving(core, name):
        await core.ledger.write(("UPDATE snapshots SET name = ? WHERE id = ? AND listed", (name, known.id)))
    return msgspec.structs.replace(known, name=name)


async def _store(core: Core, source: Path, name: str | None, digest: str) -> Snapshot:
    async with contextlib.AsyncExitStack() as stack:
        unpacked = stack.enter_context(core.store.scratch_folder())
        label = await space.above_floor(core, snapshot_file.unpack(core.store, source, unpacked))
        core.store.discard(source)
        stack.enter_context(origins.holding(core, label.image))
        if label.image and not origins.image_folder(core, label.image).exists():
            oci.require_tools()
            image = stack.enter_context(core.store.scratch_folder())
            await space.above_floor(core, oci.convert(core.store, "oci", unpacked, "image", image))
            await stack.enter_async_context(images.stored(core, image, label.image))
        snapshot = Snapshot(snapshots.mint_id(), name, None, label.backend, label.image, digest, label.created_at)
        (unpacked / "snapshot").rename(await stack.enter_async_context(snapshots.making(core, snapshot, None)))
        await space.sync(core)
        await core.ledger.write(snapshots.listing(snapshot))
        return snapshot

"""Exporting and importing snapshots."""

import contextlib
import hashlib
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from hutch.backends import snapshot_file
from hutch.backends.images import oci
from hutch.backends.store import Store
from hutch.contract.errors import ConflictError, InvalidRequestError
from hutch.contract.snapshots import ImportSnapshot, Snapshot, SnapshotReference
from hutch.host.core.handlers import handles
from hutch.host.core.locks import Locks
from hutch.host.core.request import Request
from hutch.host.ledger import Ledger
from hutch.host.storage import snapshots, writing
from hutch.host.storage.free_space import FreeSpace
from hutch.host.storage.images import Images
from hutch.host.storage.sources import Sources


class SnapshotExports:
    def __init__(
        self, ledger: Ledger, store: Store, sources: Sources, free_space: FreeSpace, images: Images,
        snapshots: snapshots.Snapshots,
    ) -> None:  # fmt: skip
        self._ledger, self._store, self._sources, self._free_space = ledger, store, sources, free_space
        self._images, self._snapshots = images, snapshots
        self._digests = Locks()

    @handles("snapshots.export")
    async def export(self, request: Request, asked: SnapshotReference) -> AsyncIterator[bytes]:
        snapshot = snapshots.describe(self._sources.find_snapshot(request, asked.snapshot))
        image = self._store.image_folder(snapshot.image) if snapshot.image else None
        digest = hashlib.sha256()
        with self._sources.holding(snapshot.id):
            async with contextlib.aclosing(
                snapshot_file.pack(self._store, self._store.snapshots / snapshot.id, image)
            ) as file:
                async for piece in file:
                    digest.update(piece)
                    yield piece
        if snapshot.digest is None:
            sql = "UPDATE snapshots SET digest = ? WHERE id = ?"
            await self._ledger.write((sql, (f"sha256:{digest.hexdigest()}", snapshot.id)))

    @handles("snapshots.import")
    async def import_(self, request: Request, asked: ImportSnapshot) -> Snapshot:
        with self._store.scratch_folder() as source:
            digest = await writing.receive(request, source / "upload")
            if asked.digest not in (None, digest):
                raise InvalidRequestError(
                    f"The file has the digest {digest}, not {asked.digest}, so it was not stored."
                )
            async with self._digests[digest]:
                if row := self._ledger.one("SELECT * FROM snapshots WHERE listed AND digest = ?", digest):
                    return await self._named(snapshots.describe(row), asked.name)
                async with self._snapshots.reserving(asked.name):
                    return await self._unpack(source, asked.name, digest)

    async def _named(self, known: Snapshot, name: str | None) -> Snapshot:
        if name in (None, known.name):
            return known
        if known.name:
            raise ConflictError(f"This snapshot is here already, as {known.name}. Use that name, or delete it first.")
        async with self._snapshots.reserving(name):
            await self._ledger.write(("UPDATE snapshots SET name = ? WHERE id = ? AND listed", (name, known.id)))
        return msgspec.structs.replace(known, name=name)

    async def _unpack(self, source: Path, name: str | None, digest: str) -> Snapshot:
        async with contextlib.AsyncExitStack() as stack:
            unpacked = stack.enter_context(self._store.scratch_folder())
            label = await self._free_space.stop_at_floor(
                snapshot_file.unpack(self._store, source, unpacked, self._sources.disk_format)
            )
            self._store.discard(source)
            stack.enter_context(self._sources.holding(label.image))
            if label.image and not self._store.image_folder(label.image).exists():
                oci.require_tools()
                image = stack.enter_context(self._store.scratch_folder())
                await self._free_space.stop_at_floor(oci.convert(self._store, "oci", unpacked, "image", image))
                await stack.enter_async_context(self._images.stored(image, label.image))
            snapshot = Snapshot(snapshots.mint_id(), name, None, label.backend, label.image, digest, label.created_at)
            (unpacked / "snapshot").rename(await stack.enter_async_context(self._snapshots.making(snapshot, None)))
            await writing.flush(self._store)
            await self._ledger.write(snapshots.listing(snapshot))
            return snapshot

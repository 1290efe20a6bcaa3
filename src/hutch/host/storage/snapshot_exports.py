"""Exporting and importing snapshots."""

import contextlib
import hashlib
import re
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path

import msgspec

from hutch.backends import partial_snapshots, snapshot_file
from hutch.backends.images import oci
from hutch.backends.store import Store
from hutch.contract.errors import ConflictError, InvalidRequestError, NotFoundError
from hutch.contract.snapshots import SNAPSHOT_ID_PREFIX, ExportSnapshot, ImportSnapshot, Snapshot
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
    async def export(self, request: Request, asked: ExportSnapshot) -> AsyncIterator[bytes]:
        snapshot = snapshots.describe(self._sources.find_snapshot(request, asked.snapshot))
        if asked.base or not asked.with_image:
            async with contextlib.aclosing(self._export_part(request, snapshot, asked.base)) as pieces:
                async for piece in pieces:
                    yield piece
            return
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

    async def _export_part(self, request: Request, snapshot: Snapshot, of: str | None) -> AsyncGenerator[bytes, None]:
        base = snapshots.describe(self._sources.find_snapshot(request, of)) if of else None
        if base and not self._are_alike(base, snapshot):
            raise InvalidRequestError(f"{base.id} has another image or kind of backend, so it cannot be the base.")
        stored, temporary = self._store.snapshots, msgspec.structs.replace(snapshot, id=snapshots.mint_id())
        with self._sources.holding(snapshot.id, base.id if base else None):
            async with self._snapshots.making(temporary, None) as part:
                base_folder = stored / base.id if base else None
                await self._free_space.stop_at_floor(
                    partial_snapshots.split(self._store, stored / snapshot.id, base_folder, part)
                )
                async with contextlib.aclosing(snapshot_file.pack(self._store, part, None)) as file:
                    async for piece in file:
                        yield piece

    def _are_alike(self, base: Snapshot, other: Snapshot | snapshot_file.Label) -> bool:
        disk_format = self._sources.disk_format
        return (base.image, disk_format(base.backend)) == (other.image, disk_format(other.backend))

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
            is_partial = label.version == snapshot_file.PARTIAL
            base = self._base_of(label) if is_partial and label.base else None
            stack.enter_context(self._sources.holding(base.name if base else None))
            if label.image and not self._store.image_folder(label.image).exists():
                if is_partial:
                    raise NotFoundError(f"The file was exported without its image, {label.image}. Import that first.")
                oci.require_tools()
                image = stack.enter_context(self._store.scratch_folder())
                await self._free_space.stop_at_floor(oci.convert(self._store, "oci", unpacked, "image", image))
                await stack.enter_async_context(self._images.stored(image, label.image))
            await stack.enter_async_context(self._digests[f"id {label.id}"])
            snapshot_id = label.id if is_partial and self._is_free(label.id) else snapshots.mint_id()
            snapshot = Snapshot(snapshot_id, name, None, label.backend, label.image, digest, label.created_at)
            folder = await stack.enter_async_context(self._snapshots.making(snapshot, None))
            (unpacked / "snapshot").rename(folder)
            if is_partial:
                await self._free_space.stop_at_floor(partial_snapshots.join(self._store, folder, base, label))
            await writing.flush(self._store)
            await self._ledger.write(snapshots.listing(snapshot))
            return snapshot

    def _is_free(self, snapshot_id: str) -> bool:
        is_id = re.fullmatch(f"{SNAPSHOT_ID_PREFIX}[0-9a-f]{{32}}", snapshot_id)
        return bool(is_id and not self._ledger.one("SELECT 1 FROM snapshots WHERE id = ?", snapshot_id))

    def _base_of(self, label: snapshot_file.Label) -> Path:
        """It was taken here, or imported, and may then have another id than its label gives."""
        sql = "SELECT * FROM snapshots WHERE listed AND (id = ?1 OR computer IS NULL) ORDER BY id != ?1"
        for base in map(snapshots.describe, self._ledger.read(sql, label.base)):
            folder = self._store.snapshots / base.id
            if self._are_alike(base, label) and snapshot_file.read_label(folder).id == label.base:
                return folder
        raise NotFoundError(f"The file holds only what differs from {label.base!r:.100}. Import that first.")

"""Pulling, importing, exporting, listing and removing images."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path

from hutch.backends.images import image_folder, oci, registry
from hutch.backends.images.image_folder import Description
from hutch.backends.store import Store, sync_folder
from hutch.contract.errors import InvalidRequestError
from hutch.contract.images import Image, ImageList, ImageReference, ImportImage, PullEvent, PullImage, short_name
from hutch.contract.shape import Empty
from hutch.host.core.clock import Clock
from hutch.host.core.handlers import handles
from hutch.host.core.locks import Locks
from hutch.host.core.request import Request
from hutch.host.core.tasks import Tasks
from hutch.host.ledger import Ledger
from hutch.host.storage import writing
from hutch.host.storage.free_space import FreeSpace
from hutch.host.storage.sources import Sources

_NAME = re.compile(r"(?!host$|sha256:)[A-Za-z0-9\[][\w.:/@\[\]-]*", re.ASCII)


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(short := short_name(name)):
        raise InvalidRequestError(
            f"{name!r} cannot be an image's name. Use letters, digits and . _ - : / @, and neither `host` nor a digest."
        )
    return short


class Images:
    def __init__(
        self, ledger: Ledger, store: Store, tasks: Tasks, clock: Clock, sources: Sources, free_space: FreeSpace
    ) -> None:
        self._ledger, self._store, self._tasks, self._clock = ledger, store, tasks, clock
        self._sources, self._free_space = sources, free_space
        self._digests = Locks()

    def describe(self, digest: str) -> Image:
        folder = self._store.image_folder(digest)
        known, settings = image_folder.describe(folder), oci.settings_of(folder)
        rows = self._ledger.read(
            "SELECT name FROM image_names WHERE digest = ? AND name != digest ORDER BY name", digest
        )
        (created_at,) = self._ledger.read("SELECT created_at FROM images WHERE digest = ?", digest)[0]
        return Image(
            digest, [name for (name,) in rows], known.size, known.env, known.working_dir, created_at,
            settings.entrypoint, settings.cmd, settings.user or None,
            settings.healthcheck.public() if settings.healthcheck else None,
            sorted(settings.exposed_ports), sorted(settings.volumes), settings.stop_signal or None, settings.labels,
        )  # fmt: skip

    @contextlib.asynccontextmanager
    async def stored(self, folder: Path, expected: str | None) -> AsyncIterator[str]:
        """Store the image whose layout is `folder`/oci, unless it is there already. It is held for the block."""
        description = await asyncio.to_thread(oci.inspect, folder)
        digest = description.digest
        if expected not in (None, digest):
            raise InvalidRequestError(f"The image has the digest {digest}, not {expected}, so it was not stored.")
        with self._sources.holding(digest):
            async with self._digests[digest]:
                if not (place := self._store.image_folder(digest)).exists():
                    await self._record(digest, None)
                    await self._free_space.stop_at_floor(oci.unpack(self._store, folder, description))
                    await writing.flush(self._store)
                    folder.rename(place)
                    await asyncio.to_thread(sync_folder, place.parent)
            yield digest

    async def _record(self, digest: str, parent: str | None) -> None:
        """Before its folder appears, so that a crash leaves none that the ledger does not know."""
        sql = "INSERT INTO images VALUES (?, ?, ?) ON CONFLICT (digest) DO UPDATE SET parent = excluded.parent"
        await self._ledger.write((sql, (digest, self._clock.now_ms(), parent)))

    async def store_derived(self, folder: Path, description: Description, parent: str) -> None:
        """For a holder of both images. Nothing that lasts may refer to the new one until the store is flushed."""
        async with self._digests[description.digest]:
            if not (place := self._store.image_folder(description.digest)).exists():
                await self._record(description.digest, parent if description.layers else None)
                folder.rename(place)

    def is_listed(self, digest: str) -> bool:
        return self._ledger.one("SELECT 1 FROM image_names WHERE digest = ?", digest) is not None

    async def give_name(self, digest: str, name: str | None) -> Image:
        """For a holder of the image. With no name, it is listed all the same."""
        if not self._ledger.one("SELECT 1 FROM image_names WHERE digest = ? AND ifnull(name = ?, 1)", digest, name):
            await self._ledger.write(("INSERT OR REPLACE INTO image_names VALUES (?, ?)", (name or digest, digest)))
            self._tasks.spawn(self._sources.reclaim())  # The one that had the name before.
        return self.describe(digest)

    async def _store_as(self, folder: Path, name: str | None, expected: str | None) -> Image:
        try:
            async with self.stored(folder, expected) as digest:
                return await self.give_name(digest, name)
        finally:
            self._tasks.spawn(self._sources.reclaim())  # If it failed.

    @handles("images.pull")
    async def pull(self, request: Request, asked: PullImage) -> AsyncGenerator[PullEvent, None]:
        reference = registry.checked(asked.reference)
        name = checked_name(asked.name or reference)
        oci.require_tools()
        with self._store.scratch_folder() as folder:
            size = 0
            download = registry.download(self._store, reference, asked.insecure, folder)
            work: asyncio.Task[object] = asyncio.create_task(self._free_space.stop_at_floor(download))
            try:
                while not work.done():
                    yield PullEvent("downloading", size := max(size, registry.downloaded_bytes(folder)))
                    await asyncio.wait([work], timeout=0.2)
                await work
                size = registry.downloaded_bytes(folder)
                storing = work = asyncio.create_task(self._store_as(folder, name, None))
                while not work.done():
                    yield PullEvent("unpacking", size)
                    await asyncio.wait([work], timeout=1)
                yield PullEvent("done", size, await storing)
            finally:
                work.cancel()
                await asyncio.gather(work, return_exceptions=True)

    @handles("images.import")
    async def import_(self, request: Request, asked: ImportImage) -> Image:
        name = checked_name(asked.name) if asked.name else None
        oci.require_tools()
        with self._store.scratch_folder() as source, self._store.scratch_folder() as folder:
            await writing.receive(request, source / "upload")
            await self._free_space.stop_at_floor(oci.convert_archive(self._store, source, folder))
            self._store.discard(source)
            return await self._store_as(folder, name, asked.digest)

    @handles("images.export")
    async def export(self, request: Request, asked: ImageReference) -> AsyncIterator[bytes]:
        digest = self._sources.find_image(asked.image)
        with self._sources.holding(digest):
            async with contextlib.aclosing(oci.archive(self._store, self._store.image_folder(digest))) as pieces:
                async for piece in pieces:
                    yield piece

    @handles("images.list")
    async def list_images(self, request: Request, _: Empty) -> ImageList:
        sql = "SELECT digest FROM images WHERE digest IN (SELECT digest FROM image_names) ORDER BY created_at"
        return ImageList([self.describe(digest) for (digest,) in self._ledger.read(sql)])

    @handles("images.get")
    async def get(self, request: Request, asked: ImageReference) -> Image:
        return self.describe(self._sources.find_image(asked.image))

    @handles("images.delete")
    async def delete(self, request: Request, asked: ImageReference) -> Image:
        name = short_name(asked.image)
        image = self.describe(self._sources.find_image(asked.image))
        if name in image.names and len(image.names) > 1:
            await self._ledger.write(("DELETE FROM image_names WHERE name = ?", (name,)))
        else:
            await self._ledger.write(("DELETE FROM image_names WHERE digest = ?", (image.digest,)))
        await self._sources.reclaim()
        return image

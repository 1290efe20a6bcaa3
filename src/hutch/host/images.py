"""Pulling, importing, exporting, listing and removing images."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator
from pathlib import Path

from hutch.backends.images import image_folder, oci, registry
from hutch.backends.store import sync_folder
from hutch.contract.errors import InvalidRequestError
from hutch.contract.ids import now_ms
from hutch.contract.images import Image, ImageList, ImageReference, ImportImage, PullEvent, PullImage
from hutch.contract.shape import Empty
from hutch.host import origins, space
from hutch.host.core import Core
from hutch.host.registry import handles
from hutch.host.request import Request

_NAME = re.compile(r"(?!host$|sha256:)[A-Za-z0-9\[][\w.:/@\[\]-]*", re.ASCII)


def _checked(name: str) -> str:
    if not _NAME.fullmatch(short := origins.short_name(name)):
        raise InvalidRequestError(
            f"{name!r} cannot be an image's name. Use letters, digits and . _ - : / @, and neither `host` nor a digest."
        )
    return short


def _describe(core: Core, digest: str) -> Image:
    known = image_folder.describe(origins.image_folder(core, digest))
    rows = core.ledger.read("SELECT name FROM image_names WHERE digest = ? AND name != digest ORDER BY name", digest)
    (created_at,) = core.ledger.read("SELECT created_at FROM images WHERE digest = ?", digest)[0]
    return Image(digest, [name for (name,) in rows], known.size, known.env, known.working_dir, created_at)


@contextlib.asynccontextmanager
async def stored(core: Core, folder: Path, expected: str | None) -> AsyncIterator[str]:
    """Store the image whose layout is `folder`/oci, unless it is there already. It is held for the block."""
    description = await asyncio.to_thread(oci.inspect, folder)
    digest = description.digest
    if expected not in (None, digest):
        raise InvalidRequestError(f"The image has the digest {digest}, not {expected}, so it was not stored.")
    with origins.holding(core, digest):
        async with core.naming(f"image:{digest}"):
            await core.ledger.write(("INSERT OR IGNORE INTO images VALUES (?, ?)", (digest, now_ms())))
            if not (place := origins.image_folder(core, digest)).exists():
                await space.above_floor(core, oci.unpack(core.store, folder, description))
                await space.sync(core)
                folder.rename(place)
                await asyncio.to_thread(sync_folder, place.parent)
        yield digest


async def _store_as(core: Core, folder: Path, name: str | None, expected: str | None) -> Image:
    try:
        async with stored(core, folder, expected) as digest:
            if name or not core.ledger.one("SELECT 1 FROM image_names WHERE digest = ?", digest):
                await core.ledger.write(("INSERT OR REPLACE INTO image_names VALUES (?, ?)", (name or digest, digest)))
            return _describe(core, digest)
    finally:
        core.spawn(space.reclaim(core))  # This one if it failed, or the one that had the name before.


@handles("images.pull")
async def pull(request: Request, asked: PullImage) -> AsyncIterator[PullEvent]:
    core, reference = request.core, registry.checked(asked.reference)
    name = _checked(asked.name or reference)
    oci.require_tools()
    with core.store.scratch_folder() as folder:
        size = 0
        download = registry.download(core.store, reference, asked.insecure, folder)
        work: asyncio.Task[object] = asyncio.create_task(space.above_floor(core, download))
        try:
            while not work.done():
                yield PullEvent("downloading", size := max(size, registry.downloaded_bytes(folder)))
                await asyncio.wait([work], timeout=0.2)
            await work
            size = registry.downloaded_bytes(folder)
            storing = work = asyncio.create_task(_store_as(core, folder, name, None))
            while not work.done():
                yield PullEvent("unpacking", size)
                await asyncio.wait([work], timeout=1)
            yield PullEvent("done", size, await storing)
        finally:
            work.cancel()
            await asyncio.gather(work, return_exceptions=True)


@handles("images.import")
async def import_(request: Request, asked: ImportImage) -> Image:
    core, name = request.core, _checked(asked.name) if asked.name else None
    oci.require_tools()
    with core.store.scratch_folder() as source, core.store.scratch_folder() as folder:
        await space.receive(request, source / "upload")
        await space.above_floor(core, oci.convert_archive(core.store, source, folder))
        core.store.discard(source)
        return await _store_as(core, folder, name, asked.digest)


@handles("images.export")
async def export(request: Request, asked: ImageReference) -> AsyncIterator[bytes]:
    core, digest = request.core, origins.find_image(request.core, asked.image)
    with origins.holding(core, digest):
        async with contextlib.aclosing(oci.archive(core.store, origins.image_folder(core, digest))) as pieces:
            async for piece in pieces:
                yield piece


@handles("images.list")
async def list_images(request: Request, _: Empty) -> ImageList:
    sql = "SELECT digest FROM images WHERE digest IN (SELECT digest FROM image_names) ORDER BY created_at"
    return ImageList([_describe(request.core, digest) for (digest,) in request.core.ledger.read(sql)])


@handles("images.get")
async def get(request: Request, asked: ImageReference) -> Image:
    return _describe(request.core, origins.find_image(request.core, asked.image))


@handles("images.delete")
async def delete(request: Request, asked: ImageReference) -> Image:
    core, name = request.core, origins.short_name(asked.image)
    image = _describe(core, origins.find_image(core, asked.image))
    if name in image.names and len(image.names) > 1:
        await core.ledger.write(("DELETE FROM image_names WHERE name = ?", (name,)))
    else:
        await core.ledger.write(("DELETE FROM image_names WHERE digest = ?", (image.digest,)))
    await space.reclaim(core)
    return image

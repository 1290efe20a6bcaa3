"""The disk that images and snapshots take: filling it no further than the floor, and freeing what nothing uses."""

import asyncio
import contextlib
import ctypes
import hashlib
import os
from collections.abc import AsyncIterator, Coroutine
from pathlib import Path
from typing import Any, TypeVar

from hutch.contract.errors import HutchError
from hutch.host import floor, origins
from hutch.host.computer import Computer
from hutch.host.core import Core
from hutch.host.registry import on_delete, on_start, on_tidy
from hutch.host.request import Request

T = TypeVar("T")

_UNUSED_SNAPSHOTS = "SELECT id FROM snapshots WHERE NOT listed EXCEPT SELECT base FROM computers"
_UNUSED_IMAGES = (
    "SELECT digest FROM images EXCEPT SELECT digest FROM image_names EXCEPT SELECT image FROM computers "
    "EXCEPT SELECT image FROM snapshots"
)


async def above_floor(core: Core, work: Coroutine[Any, Any, T]) -> T:
    """Do work that fills the disk, and end it if the floor is reached. A small archive can unpack to any size."""
    task = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([task], timeout=0.05))[0]:
            floor.require(core)
        return task.result()
    finally:
        if task.cancel():
            await asyncio.gather(task, return_exceptions=True)


async def receive(request: Request, path: Path) -> str:
    """Write an upload to a file, and return its digest."""
    assert request.body is not None
    digest = hashlib.sha256()
    with open(path, "wb") as file:
        os.fchmod(file.fileno(), 0o644)

        def take(piece: bytes) -> None:
            digest.update(piece)
            file.write(piece)

        async for piece in request.body:
            await asyncio.to_thread(take, piece)
    return f"sha256:{digest.hexdigest()}"


async def sync(core: Core) -> None:
    """Flush the store's file system. For thousands of new files, that is far quicker than a flush of each."""

    def flush() -> None:
        fd = os.open(core.store.path, os.O_RDONLY)
        try:
            if ctypes.CDLL(None, use_errno=True).syncfs(fd):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        finally:
            os.close(fd)

    await asyncio.to_thread(flush)


@contextlib.asynccontextmanager
async def syncing(core: Core) -> AsyncIterator[None]:
    """`sync` after the block, and all through a long one, so that the disk works while the processor does."""
    ended = asyncio.Event()

    async def meanwhile() -> None:
        while not ended.is_set():
            try:
                await asyncio.wait_for(ended.wait(), 0.2)
            except TimeoutError:
                await sync(core)

    ahead = asyncio.create_task(meanwhile())
    try:
        yield
        ended.set()
        await asyncio.gather(ahead, sync(core))  # The kernel reports a failed write once, to either.
    finally:
        ahead.cancel()
        await asyncio.gather(ahead, return_exceptions=True)


async def reclaim(core: Core) -> None:
    """Snapshots share files by hard links and need no other snapshot, so each can go by itself."""
    with contextlib.suppress(HutchError):  # On a full disk the rows stay until the next time.
        if ids := [key for (key,) in core.ledger.read(_UNUSED_SNAPSHOTS) if key not in origins.held(core)]:
            for key in ids:
                core.store.discard(core.store.snapshots / key)
            await core.ledger.write(*[("DELETE FROM snapshots WHERE id = ?", (key,)) for key in ids])
        if digests := [key for (key,) in core.ledger.read(_UNUSED_IMAGES) if key not in origins.held(core)]:
            for key in digests:
                core.store.discard(origins.image_folder(core, key))
            await core.ledger.write(*[("DELETE FROM images WHERE digest = ?", (key,)) for key in digests])


on_tidy(reclaim)


@on_delete
async def _reclaim_origins(computer: Computer) -> None:
    if computer.image or computer.base:
        await reclaim(computer.core)


@on_start
async def _sweep(core: Core) -> None:
    core.store.sweep(
        "".join(bytes(identity).decode() for (identity,) in core.ledger.read("SELECT identity FROM guests"))
    )

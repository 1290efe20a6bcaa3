"""Writing into the store: taking an upload, and flushing what was written to the disk."""

import asyncio
import contextlib
import ctypes
import hashlib
import os
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hutch.backends.store import Store
from hutch.host.core.request import Request

_flushers = ThreadPoolExecutor(8, "hutch-flush")
"""A flush waits for every program's writes, which can take minutes. Nothing else should wait for its thread."""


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


async def flush(store: Store) -> None:
    """Flush the store's file system. For thousands of new files, that is far quicker than a flush of each."""

    def syncfs() -> None:
        fd = os.open(store.path, os.O_RDONLY)
        try:
            if ctypes.CDLL(None, use_errno=True).syncfs(fd):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        finally:
            os.close(fd)

    await asyncio.get_running_loop().run_in_executor(_flushers, syncfs)


@contextlib.asynccontextmanager
async def flushing(store: Store) -> AsyncIterator[None]:
    """`flush` after the block, and all through a long one, so that the disk works while the processor does."""
    ended = asyncio.Event()

    async def meanwhile() -> None:
        while not ended.is_set():
            try:
                await asyncio.wait_for(ended.wait(), 0.2)
            except TimeoutError:
                await flush(store)

    ahead = asyncio.create_task(meanwhile())
    try:
        yield
        ended.set()
        await asyncio.gather(ahead, flush(store))  # The kernel reports a failed write once, to either.
    finally:
        ahead.cancel()
        await asyncio.gather(ahead, return_exceptions=True)

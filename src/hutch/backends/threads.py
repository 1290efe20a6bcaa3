"""The threads that start and stop guests, and waiting for work that must not be left half done.

The loop's default threads are few, and any slow work can fill them, an embedding program's too.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_threads = ThreadPoolExecutor(8, "hutch-guests")


async def run(work: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
    """Like `asyncio.to_thread`, for a step in the start or the end of a guest."""
    return await asyncio.wrap_future(_threads.submit(work, *arguments, **keywords))


async def uninterrupted(work: Awaitable[T]) -> T:
    """A caller that is cancelled, as when the host closes, still waits for the end of the work."""
    running = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(running)
    finally:
        while not running.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([running])
        if not running.cancelled():
            running.exception()  # Or asyncio would log one that a cancelled caller did not hear of.

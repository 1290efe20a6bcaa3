"""The threads that start and stop guests.

The loop's default threads are few, and any slow work can fill them, an embedding program's too.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_threads = ThreadPoolExecutor(8, "hutch-guests")


async def run(work: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
    """Like `asyncio.to_thread`, for a step in the start or the end of a guest."""
    return await asyncio.wrap_future(_threads.submit(work, *arguments, **keywords))

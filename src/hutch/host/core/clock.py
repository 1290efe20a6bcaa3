"""The time by which records age and Computers fall idle. Tests hand the host one that they can move."""

import asyncio
import time
from collections.abc import Callable

from hutch.contract import ids


class Clock:
    """Short waits for a guest or a disk use the event loop's time instead, since those go on in real time."""

    def now_ms(self) -> int:
        return ids.now_ms()

    def monotonic(self) -> float:
        return time.monotonic()

    def call_later(self, seconds: float, callback: Callable[[], object]) -> asyncio.Handle:
        return asyncio.get_running_loop().call_later(seconds, callback)

    async def sleep(self, seconds: float) -> None:
        due = asyncio.Event()
        timer = self.call_later(seconds, due.set)
        try:
            await due.wait()
        finally:
            timer.cancel()

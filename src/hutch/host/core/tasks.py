"""The tasks that a host owns."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from hutch.contract.errors import HutchError
from hutch.host.core.errors import GuestLost

T = TypeVar("T")
log = logging.getLogger("hutch")


async def survive(step: Callable[[], Awaitable[object]]) -> bool:
    """Run a step of work that nobody waits for, and say whether it succeeded. Its failure is only logged."""
    name = getattr(step, "func", step).__qualname__
    try:
        await step()
    except (HutchError, GuestLost, OSError, MemoryError) as error:
        log.warning("%s failed: %s", name, error)
    except Exception:
        log.exception("%s failed", name)
    else:
        return True
    return False


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Run a task that outlives its caller. It is cancelled when the host closes, and a fault in it is logged."""
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def spawn_until_done(self, work: Callable[[], Awaitable[object]]) -> "asyncio.Task[None]":
        """Like `spawn`, for work that is started again whenever it fails. A loop that must not die goes here."""

        async def persist() -> None:
            pause = 0.1
            while not await survive(work):
                await asyncio.sleep(pause := min(pause * 2, 10))

        return self.spawn(persist())

    def _finished(self, task: "asyncio.Task[Any]") -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, OSError | MemoryError):  # The machine's fault, and no bug.
            log.warning("a task failed: %r", error)
        elif error and not isinstance(error, HutchError | GuestLost):
            log.error("a task failed", exc_info=error)

    async def cancel_all(self, before_each_round: Callable[[], object]) -> None:
        """It takes rounds, because a task may start another while it winds up."""
        while self._running:
            before_each_round()
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running, timeout=1)

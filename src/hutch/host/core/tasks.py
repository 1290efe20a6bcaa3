"""The tasks that a host owns."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from hutch.contract.errors import HutchError
from hutch.host.core.errors import GuestLost

T = TypeVar("T")
log = logging.getLogger("hutch")


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Run a task that outlives its caller. It is cancelled when the host closes, and a fault in it is logged."""
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: "asyncio.Task[Any]") -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, HutchError | GuestLost):
            log.error("a task failed", exc_info=error)

    async def cancel_all(self, before_each_round: Callable[[], object]) -> None:
        """It takes rounds, because a task may start another while it winds up."""
        while self._running:
            before_each_round()
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running, timeout=1)

"""A process that is started again whenever it fails. It stays one job, with one log, and needs no host for that."""

from __future__ import annotations

import time

from hutch.guest.children import kill_tree
from hutch.guest.jobs.job import Job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from hutch.guest.calls import Reply
    from hutch.guest.loop import Timer
    from hutch.guest.state import Guest

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 30
_HEALTHY_SECONDS = 10
"""After a run this long, the pauses start from the shortest again."""


class RestartingJob(Job):
    def __init__(self, guest: Guest, key: str, spawn: Callable[[Job], None]) -> None:
        super().__init__(guest, key, "process")
        self._spawn = spawn
        self._restarts = 0
        self._pause = _FIRST_PAUSE_SECONDS
        self._started_at = time.monotonic()
        self._waiting: tuple[Timer, int] | None = None
        """Between two runs: the timer of the next, and the exit code of the last."""

    def report(self) -> Reply:
        return {**super().report(), "restarts": self._restarts, "restartingAfter": self._waiting and self._waiting[1]}

    def exited(self, code: int) -> None:
        if not code or self.reason != "exit":
            super().exited(code)
            return
        self.pid = None
        if self.stdin:
            self.stdin.close()
        kill_tree(self.processes)  # What it left may hold its port.
        if time.monotonic() - self._started_at > _HEALTHY_SECONDS:
            self._pause = _FIRST_PAUSE_SECONDS
        self.remark(f"it exited with {code}, and starts again in {self._pause:g} s")
        self._waiting = self.guest.loop.later(self._pause, lambda: self._start_again(code)), code
        self._pause = min(self._pause * 2, _LONGEST_PAUSE_SECONDS)

    def _start_again(self, code: int) -> None:
        self._waiting, self._started_at = None, time.monotonic()
        self._restarts += 1
        try:
            self._spawn(self)
        except Exception as error:
            self.remark(f"it cannot be started: {error}")
            self.exited(code)

    def mark_ending(self, reason: str) -> None:
        super().mark_ending(reason)
        if self._waiting:
            (timer, code), self._waiting = self._waiting, None
            timer.cancel()
            self.exited(code)

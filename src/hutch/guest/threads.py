"""Threads for work that blocks. Starting one takes as long as a small read, so one stays a moment for the next work."""

from __future__ import annotations

import _thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_WAIT_SECONDS = 0.1
"""Short, because a thread counts towards the Computer's processes."""

_waiting: list[_Worker] = []
"""Whoever takes one out must give it work."""
_not_reusable: set[int] = set()
_jobs_begun = [0]


class _Worker:
    def __init__(self, work: Callable[[], object]) -> None:
        self._work, self._jobs_before = [work], _jobs_begun[0]
        self._given = _thread.allocate_lock()
        self._given.acquire()

    def give(self, work: Callable[[], object]) -> None:
        self._work.append(work)
        self._jobs_before = _jobs_begun[0]
        self._given.release()

    def serve(self) -> None:
        try:
            self._work.pop()()
            while _thread.get_ident() not in _not_reusable and not _waiting and self._wait_for_work():
                self._work.pop()()
        finally:
            _not_reusable.discard(_thread.get_ident())

    def _wait_for_work(self) -> bool:
        if self._jobs_before != _jobs_begun[0]:  # It was too late for `end_waiting`.
            return False
        _waiting.append(self)
        if self._given.acquire(timeout=_WAIT_SECONDS):
            return True
        try:
            _waiting.remove(self)
        except ValueError:  # It was taken just now.
            return self._given.acquire()
        return False


def _give_to_waiting(work: Callable[[], object]) -> bool:
    try:
        _waiting.pop().give(work)
    except IndexError:
        return False
    return True


def run(work: Callable[[], object]) -> None:
    """Begin `work` on a thread that has no other. Raises RuntimeError if none can be started."""
    if not _give_to_waiting(work):
        _thread.start_new_thread(_Worker(work).serve, ())


def never_reuse() -> None:
    """The calling thread ends with its present work. Call this before changing it for good."""
    _not_reusable.add(_thread.get_ident())


def end_waiting() -> None:
    """Free the place of a waiting thread, which a job may need under the limit on processes."""
    _jobs_begun[0] += 1
    if _waiting:
        ending = _thread.allocate_lock()
        ending.acquire()

        def end() -> None:
            never_reuse()
            ending.release()

        if _give_to_waiting(end):
            ending.acquire()

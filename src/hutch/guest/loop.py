"""A small event loop on epoll. asyncio would double the guest's start and memory."""

from __future__ import annotations

import select
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

READ, WRITE = select.EPOLLIN, select.EPOLLOUT


class Timer:
    def __init__(self, timers: set[Timer], seconds: float, callback: Callable[[], object]) -> None:
        self.due = time.monotonic() + seconds
        self.callback = callback
        self._timers = timers
        timers.add(self)

    def cancel(self) -> None:
        self._timers.discard(self)


class Loop:
    """Callbacks run on the main thread. Only `watch` may be called from another."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._watched: dict[int, tuple[int, Callable[[], object]]] = {}
        self._timers: set[Timer] = set()

    def watch(self, fd: int, events: int, callback: Callable[[], object]) -> None:
        """Call back while `fd` is ready for any of `events`, perhaps spuriously. No events is the same as `forget`."""
        before = self._watched.get(fd)
        if not events:
            self.forget(fd)
            return
        self._watched[fd] = events, callback
        if before is None:
            self._epoll.register(fd, events)
        elif before[0] != events:
            self._epoll.modify(fd, events)

    def forget(self, fd: int) -> None:
        """Call this before closing a watched descriptor."""
        if self._watched.pop(fd, None):
            self._epoll.unregister(fd)

    def later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        return Timer(self._timers, seconds, callback)

    def run(self) -> None:
        while True:
            due = min([timer.due for timer in self._timers], default=None)
            for fd, _ in self._epoll.poll(None if due is None else max(0.0, due - time.monotonic()), 64):
                if watched := self._watched.get(fd):
                    _run_guarded(watched[1])
            now = time.monotonic()
            for timer in [timer for timer in self._timers if timer.due <= now]:
                if timer in self._timers:
                    timer.cancel()
                    _run_guarded(timer.callback)


def _run_guarded(callback: Callable[[], object]) -> None:
    """One failed callback must not take every running command with it."""
    try:
        callback()
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)

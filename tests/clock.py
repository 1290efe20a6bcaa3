"""A clock that a test moves, for an embedded host."""

import asyncio
import time

from hutch.host.core.clock import Clock

HOUR = 3600
DAY = 24 * HOUR


class MovableClock(Clock):
    """It runs as a real one does, and `move` adds to that. The SDK mints its ids by it too."""

    def __init__(self, monkeypatch):
        self._wall = self._elapsed = 0
        self._timers = {}
        monkeypatch.setattr("hutch.embedded.host.Clock", lambda: self)
        monkeypatch.setattr("hutch.contract.ids.now_ms", lambda: int((time.time() + self._wall) * 1000))

    def monotonic(self):
        return time.monotonic() + self._elapsed

    def call_later(self, seconds, callback):
        def fire():
            del self._timers[timer]
            timer.cancel()
            callback()

        timer = super().call_later(seconds, fire)
        self._timers[timer] = self.monotonic() + seconds, fire
        return timer

    def timers(self):
        return [timer for timer in self._timers if not timer.cancelled()]

    async def move(self, seconds):
        """Forwards, which fires the timers that come due, or backwards, as when someone sets the date."""
        self._wall += seconds
        self._elapsed += max(seconds, 0)
        for timer, (due, fire) in list(self._timers.items()):
            if due <= self.monotonic() and not timer.cancelled():
                fire()
        await asyncio.sleep(0)

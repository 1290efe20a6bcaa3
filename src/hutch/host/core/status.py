"""The host as a whole: where it listens, whether it is in use, and whether it is stopping."""

import asyncio
import contextlib
from collections.abc import Iterator

from hutch.contract.errors import HostUnavailableError
from hutch.host.core.clock import Clock


class Status:
    def __init__(self, clock: Clock) -> None:
        self.address: tuple[str, int] | None = None
        """Where its server listens for TCP, if it has one."""
        self.scheme = "http"
        self.name: str | None = None
        """What its certificate calls it, if that is not for its address."""
        self.stopping = False
        self.stays = False
        """A client that cannot start a host counts on this one, so it is never unused."""
        self.stop_asked = asyncio.Event()
        """Set when a client has put everything to sleep, and the host's owner should close it."""
        self._clock = clock
        self._requests = 0
        self._used_at = clock.monotonic()

    def check_open(self) -> None:
        if self.stopping:
            raise HostUnavailableError("The host is stopping. Send the request again once one has started.")

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """A background host exits once it has been unused for a while."""
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            self._used_at = self._clock.monotonic()

    def unused_seconds(self) -> float:
        return 0 if self._requests or self.stays else self._clock.monotonic() - self._used_at

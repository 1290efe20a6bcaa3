"""A job's input."""

from __future__ import annotations

import os

from hutch.guest.calls import Refused
from hutch.guest.loop import WRITE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.guest.calls import Call
    from hutch.guest.state import Guest

_MAX_UNWRITTEN_BYTES = 4 * 1024 * 1024


class Stdin:
    """Feeds a job. A write is answered once it is in the pipe, so a sender gets no further ahead than one write."""

    def __init__(self, guest: Guest, fd: int) -> None:
        os.set_blocking(fd, False)
        self._loop = guest.loop
        self._fd: int | None = fd
        self._unwritten = bytearray()
        self.received = 0
        self._ending = False
        self._waiting: list[Call] = []

    @property
    def open_fd(self) -> int | None:
        """None once it takes no more."""
        return None if self._ending else self._fd

    def write(self, data: bytes, offset: int | None, end: bool, call: Call | None = None) -> None:
        """Bytes before `offset` that have already arrived are skipped, which makes a retry safe."""
        seen = 0 if offset is None else self.received - offset
        if seen < 0:
            raise Refused("invalid_request", f"`offset` is {offset}, but only {self.received} bytes have arrived.")
        if len(self._unwritten) + len(data) - seen > _MAX_UNWRITTEN_BYTES:
            raise Refused("conflict", "The program is not reading its input. Wait until it has.")
        if not self._ending:
            self._unwritten += data[seen:]
            self.received += len(data[seen:])
            self._ending = end
        self._waiting += [call] if call else []
        self._flush()

    def _flush(self) -> None:
        try:
            while self._unwritten and self._fd is not None:
                del self._unwritten[: os.write(self._fd, self._unwritten)]
        except BlockingIOError:
            self._loop.watch(self._fd or 0, WRITE, self._flush)
            return
        except OSError:
            self._ending = True
        if self._fd is not None:
            self._loop.forget(self._fd)
            if self._ending:
                os.close(self._fd)
                self._fd = None
        self._unwritten.clear()
        while self._waiting:
            self._waiting.pop().finish({"open": self._fd is not None})

    def close(self) -> None:
        self._unwritten.clear()
        self._ending = True
        self._flush()

"""Running ripgrep, and reading its output field by field."""

from __future__ import annotations

import _thread
import os
import select
import time

from hutch.guest.calls import Refused
from hutch.guest.children import signal_each
from hutch.guest.stdlib import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Self

    from hutch.channel import headers
    from hutch.guest.calls import Call

_NUMBER_BYTES = 21


class Ripgrep:
    """One run, whose output is read in bounded amounts. A read raises TimeoutError once `deadline` has passed."""

    def __init__(
        self, call: Call[headers.Grep], folder: str, arguments: list[str], deadline: float, stdin: bytes = b""
    ) -> None:
        self._call, self._deadline = call, deadline
        self._buffer, self._at = b"", 0
        self._code: int | None = None
        self._running = _thread.allocate_lock()
        self._running.acquire()
        given, self._in = os.pipe()
        self._unsent = memoryview(stdin)
        self._out, out = os.pipe()
        self._errors, errors = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        argv = [*call.header["rg"], "--no-config", "--no-messages", "--null", *arguments]
        try:
            self._pid = call.guest.children.spawn(argv[0], argv, {}, folder, (given, out, errors), self._exited)
        except OSError as error:
            os.close(self._in)
            os.close(self._out)
            os.close(self._errors)
            if isinstance(error, BlockingIOError):
                raise Refused("process_limit", "The Computer is at its process limit. End something first.") from None
            raise Refused("backend_unavailable", f"ripgrep could not be started: {error.strerror}.") from None
        finally:
            for fd in (given, out, errors):
                os.close(fd)
        self._ready = select.poll()
        self._ready.register(self._out, select.POLLIN)
        self._ready.register(self._in, select.POLLOUT)
        os.set_blocking(self._in, False)

    def _exited(self, code: int) -> None:
        self._code = code
        self._running.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._code is None:
            signal_each([self._pid], signal.SIGKILL)
        if self._in >= 0:
            os.close(self._in)
        os.close(self._out)
        os.close(self._errors)

    def _feed(self) -> None:
        try:
            self._unsent = self._unsent[os.write(self._in, self._unsent) :]
        except BrokenPipeError:  # It has found as many lines as it was asked for.
            self._unsent = self._unsent[:0]
        if not self._unsent:
            self._ready.unregister(self._in)
            os.close(self._in)
            self._in = -1

    def more(self, least: int = 1) -> bool:
        """Whether there are `least` bytes of output left, waiting for them if need be."""
        while len(self._buffer) - self._at < least:
            if self._call.closed or (left := self._deadline - time.monotonic()) <= 0:
                raise TimeoutError
            ready = dict(self._ready.poll(min(left, 0.25) * 1000))
            if self._in in ready:
                self._feed()
            if self._out in ready:
                if not (data := os.read(self._out, 64 * 1024)):
                    return False
                self._buffer, self._at = self._buffer[self._at :] + data, 0
        return True

    def number(self) -> int | None:
        """Consume a field of digits, if one comes next."""
        self.more(_NUMBER_BYTES)
        digits, end, _ = self._buffer[self._at : self._at + _NUMBER_BYTES].partition(b"\0")
        return int(self.until(b"\0")) if end and digits.isdigit() else None

    def until(self, mark: bytes, skip: int = 0, keep: int = 8192) -> bytes:
        """Consume the output up to and with `mark`. Returns `keep` bytes of it, after the first `skip`."""
        kept = b""
        while self.more():
            end = self._buffer.find(mark, self._at)
            part = self._buffer[self._at : end if end >= 0 else None]
            self._at += len(part) + (end >= 0)
            kept += part[skip : skip + keep - len(kept)]
            skip = max(0, skip - len(part))
            if end >= 0:
                return kept
        self.check()
        raise Refused("backend_unavailable", "ripgrep's output ended in the middle of a line. Try again.")

    @property
    def skipped_some(self) -> bool:
        """After `check`."""
        return self._code == 2

    def check(self) -> None:
        """At the output's end: raise if it did not search. Exit code 2 alone means that a file was unreadable."""
        with self._running:
            said = b"" if self._code in (0, 1) else os.read(self._errors, 2000)
        text = said.decode(errors="replace").strip().removeprefix("rg: ")
        if self._code == 2 and text:
            advice = "Correct it, or search for literal text." if self._call.header["regex"] else "Correct it."
            raise Refused("invalid_request", f"The pattern cannot be used. {advice} ripgrep says: {text}")
        if self._code not in (0, 1, 2):
            why = text or "The Computer may be out of memory or processes."
            raise Refused("backend_unavailable", f"ripgrep ended with code {self._code}. {why}")

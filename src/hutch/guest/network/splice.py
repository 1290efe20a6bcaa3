"""Moving bytes between two sockets inside the kernel, which takes a pipe between them."""

from __future__ import annotations

import os

_MOST_BYTES = 1 << 20
_FILLS_IN_A_TURN = 16
"""A larger pipe would do as well, but Linux counts its size against a quota that all of a user's Computers share."""


class Splice:
    """One direction. Neither socket may block."""

    def __init__(self) -> None:
        self._out, self._in = os.pipe()
        self.held = 0
        """Bytes that the target has yet to take."""

    def move(self, source: int, target: int) -> bool:
        """Move what can be moved at once. False at the source's end. Raises BlockingIOError if either makes it wait."""
        for _ in range(_FILLS_IN_A_TURN):
            self.held = self.held or self._fill(source)
            if not self.held:
                return False
            self.held -= os.splice(self._out, target, self.held, flags=os.SPLICE_F_NONBLOCK)
        return True

    def _fill(self, source: int) -> int:
        try:
            taken = os.splice(source, self._in, _MOST_BYTES, flags=os.SPLICE_F_NONBLOCK)
        except BlockingIOError:
            taken = 0
        return taken or os.write(self._in, os.read(source, 4096))  # Only a read gets past TCP's urgent mark.

    def close(self) -> None:
        os.close(self._out)
        os.close(self._in)

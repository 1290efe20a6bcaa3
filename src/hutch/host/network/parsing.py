"""Parsing HTTP/1 from a guest, or from a server that a guest chose, for the proxy and for previews."""

import re
from typing import Any

import h11
from h11._receivebuffer import ReceiveBuffer

MAX_HEAD_BYTES = 128 * 1024

SLOW_TO_REFUSE = re.compile(rb"[\x00\n\x0b\x0c\r]")
"""h11 allows none of these within a line, but after a run of spaces it takes quadratic time to find that out."""
ANY_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
"""Those, and the control characters that h11 lets pass."""


class _CheckedBuffer(ReceiveBuffer):
    """h11 takes heads, trailers and chunks' sizes from its buffer as lines. Nowhere else are they apart from bodies."""

    refused: re.Pattern[bytes]

    def _check(self, text: bytes | bytearray) -> None:
        if self.refused.search(text):
            raise h11.LocalProtocolError("a control character in a header")

    def maybe_extract_lines(self) -> list[bytearray] | None:
        if lines := super().maybe_extract_lines():
            self._check(b"".join(lines))
        return lines

    def maybe_extract_next_line(self) -> bytearray | None:
        if line := super().maybe_extract_next_line():
            self._check(line.removesuffix(b"\r\n"))
        return line


def guarded_connection(role: Any, refused: re.Pattern[bytes] = SLOW_TO_REFUSE) -> h11.Connection:
    """One whose peer cannot stall the host. A line with a `refused` character is a RemoteProtocolError."""
    connection = h11.Connection(role, max_incomplete_event_size=MAX_HEAD_BYTES)
    connection._receive_buffer = buffer = _CheckedBuffer()
    buffer.refused = refused
    return connection

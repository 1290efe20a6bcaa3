"""Hutch's payloads.

A request, result or error holds a JSON header, a newline and a body of raw bytes. Between a request and its result,
both sides may send pieces, in chunk frames. A piece's first byte says what it is. Each direction of each operation has
a window: a sender stops when it has spent it, and the receiver grants more as it consumes. So a slow reader stalls only
its own stream, and no queue outgrows the window.

A long stream of plain bytes can leave the frames for a lane: a socket pair that the host makes for that one operation.
Descriptors go only from the host to a guest. A lane's end says nothing about the stream's, which is still a piece.
"""

DATA = b"d"
END = b"e"
"""No more data in this direction."""
CREDIT = b"c"
"""Four bytes, big-endian: how much more the other side may send."""
ABANDON = b"x"
"""From the host: it no longer wants the result."""
OFFER = b"o"
"""From the host: a lane's descriptor comes with this, and its inode follows in decimal. From the guest: it has it."""
SWITCH = b"l"
"""The data of this direction goes on in the lane, up to the lane's end."""

WINDOW_BYTES = 1024 * 1024
PIECE_BYTES = 256 * 1024 - 1
"""The most data in one piece. With its first byte it fills four chunks."""
GRANT_BYTES = WINDOW_BYTES // 4
"""A receiver grants credit once it has consumed this much."""


def cost(data: bytes) -> int:
    """What a piece takes from the window. The fixed part bounds the number of tiny pieces in a queue."""
    return len(data) + 64


def split(payload: bytes) -> tuple[bytes, bytes]:
    """A payload's header and body."""
    header, _, body = payload.partition(b"\n")
    return header, body

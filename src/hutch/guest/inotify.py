"""inotify's masks, and the form of its events."""

from __future__ import annotations

from hutch.guest.stdlib import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

MODIFY, ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x2, 0x4, 0x8, 0x40, 0x80, 0x100, 0x200
OVERFLOW, IGNORED, _EXCL_UNLINK, ISDIR = 0x4000, 0x8000, 0x4000000, 0x40000000
CHANGES = MODIFY | ATTRIB | MOVED_FROM | MOVED_TO | CREATE | DELETE | _EXCL_UNLINK
_EVENT = struct.Struct("iIII")


def events(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Those of one read: the watch's number, the mask and the name."""
    at = 0
    while at < len(data):
        number, mask, _, length = _EVENT.unpack_from(data, at)
        at += _EVENT.size + length
        yield number, mask, data[at - length : at].rstrip(b"\0")

"""How the two ends of a sync name what is at a path of the workspace.

| version                     | what is there                                |
|-----------------------------|----------------------------------------------|
| `f<mode> <size> <sha256>`   | a file; the mode is three octal digits       |
| `d<mode>`                   | a folder                                     |
| `l<target>`                 | a symlink                                    |
| `?`                         | a socket, a FIFO or a device                 |
| `!`                         | something that cannot be read                |
| empty                       | nothing                                      |

A path is relative to the workspace. Paths and versions are bytes, as names are on Linux, and each ends with a NUL when
it travels.
"""

from __future__ import annotations

ABSENT, SPECIAL, UNREADABLE = b"", b"?", b"!"
STAGED = b".hutch-sync-"
"""Names that start so, at the top of a workspace, hold content on its way in. They are never synced."""

MAX_PATHS = 500_000
MAX_LISTING_BYTES = 128 * 1024 * 1024
MAX_PATH_BYTES = 4000
RESUMABLE_BYTES = 4 * 1024 * 1024
"""A file of this size goes on from where a cut left it. A smaller one is sent again."""
MAX_KNOWN_BYTES = 768 * 1024
"""Of what a guest asks the host to remember for its next boot."""
TIME_BYTES = 8
"""Each file's content is led by its modification time, in nanoseconds."""


def is_file(version: bytes) -> bool:
    return version[:1] == b"f"


def is_folder(version: bytes) -> bool:
    return version[:1] == b"d"


def mode_of(version: bytes) -> int:
    return int(version[1:4], 8)


def size_of(version: bytes) -> int:
    return int(version[5:-65])


def digest_of(version: bytes) -> bytes:
    return version[-64:]


def differ_only_in_mode(one: bytes, other: bytes) -> bool:
    return one[:1] == other[:1] and one[:1] in (b"f", b"d") and one[4:] == other[4:]


def needs_content(old: bytes, new: bytes) -> bool:
    return is_file(new) and not differ_only_in_mode(old, new)


def pack(*fields: bytes) -> bytes:
    return b"\0".join(fields) + b"\0"


def unpack(data: bytes, width: int) -> list[tuple[bytes, ...]]:
    """The records of `width` fields in `data`."""
    return list(zip(*[iter(data.split(b"\0")[:-1])] * width, strict=True))

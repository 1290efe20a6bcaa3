"""What a step records of one path."""

import hashlib
import stat
from typing import Literal, NamedTuple

from hutch.channel.steps import CHUNK_BYTES, DIGEST_BYTES

ZEROS = hashlib.sha256(bytes(CHUNK_BYTES)).digest()
"""Such a chunk is not stored, and becomes a hole."""


class Entry(NamedTuple):
    mode: int
    """With its type. It is 0 for what cannot be recorded, which a rewind leaves alone."""
    user: int
    group: int
    size: int
    content: bytes
    """The SHA-256 of each of a file's chunks, or a symlink's target."""
    attributes: bytes
    modified: int
    """In nanoseconds. A folder's is not kept."""
    link: bytes = b""
    """The first of the names of a file that has several, unless this is that one."""

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def type(self) -> Literal["file", "directory", "symlink"]:
        return "directory" if self.is_folder else "symlink" if stat.S_ISLNK(self.mode) else "file"

    @property
    def digests(self) -> list[bytes]:
        content = self.content if self.is_file else b""
        return [content[at : at + DIGEST_BYTES] for at in range(0, len(content), DIGEST_BYTES)]


class Difference(NamedTuple):
    path: bytes
    old: Entry | None
    new: Entry | None

    @property
    def is_shown(self) -> bool:
        return not alike(self.old, self.new)

    @property
    def is_recorded(self) -> bool:
        return all(entry.mode for entry in (self.old, self.new) if entry)

    @property
    def is_folder(self) -> bool:
        return all(entry.is_folder for entry in (self.old, self.new) if entry)


def alike(one: Entry | None, other: Entry | None) -> bool:
    """They differ at most in their times and their hard links, which a rewind restores and a listing does not show."""
    return (one and one[:6]) == (other and other[:6])


def shown(path: bytes) -> str:
    return path.decode(errors="backslashreplace")

"""The tar archives in which folders travel, for a guest and a client alike. It does no I/O.

Hutch writes files, folders and symlinks, with GNU's long names. A guest also reads the pax format, since any program
may upload. A client does not: it reads what an untrusted guest wrote, so it parses as little as it can.
"""

from __future__ import annotations

import io
import stat
import tarfile

TYPE_CHECKING = False
if TYPE_CHECKING:
    import os
    from collections.abc import Generator
    from typing import TypeVar

    T = TypeVar("T")
    Reading = Generator[int, memoryview, T]
    """Yields the most bytes that it will take next, and is sent at least one."""

END = bytes(2 * tarfile.BLOCKSIZE)
TYPES = {stat.S_IFREG: tarfile.REGTYPE, stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE}
"""What Hutch writes. Sockets, FIFOs and devices hold no data, and are left out."""

_LONG_NAMES = tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK
_PAX = tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE
_MAX_HEADER_BYTES = 64 * 1024
"""Of one entry, with its long names and attributes."""
_NO_HOLES = b"0\n".ljust(tarfile.BLOCKSIZE, b"\0")
"""`tarfile` reads on past a sparse file's header, for its map. This stands in for that: no caller takes such a file."""


class Malformed(Exception):
    """Its message goes on from "The archive"."""


def header(name: str, status: os.stat_result, mode: int, target: str = "") -> bytes:
    """A file's header must be followed by `st_size` bytes of content, and their `padding`."""
    entry = tarfile.TarInfo(name)
    entry.type, entry.linkname = TYPES[stat.S_IFMT(status.st_mode)], target
    entry.mode, entry.mtime = mode, int(status.st_mtime)
    entry.size = status.st_size if entry.isreg() else 0
    return entry.tobuf(tarfile.GNU_FORMAT)


def padding(size: int) -> int:
    """How many zeros follow `size` bytes of content."""
    return -size % tarfile.BLOCKSIZE


def read_exactly(size: int) -> Reading[bytes]:
    data = bytearray()
    while len(data) < size:
        data += yield size - len(data)
    return bytes(data)


def read_header(pax: bool) -> Reading[tarfile.TarInfo | None]:
    """The next entry's header, or None at the archive's end."""
    prefixes = _LONG_NAMES + _PAX if pax else _LONG_NAMES
    data = block = yield from read_exactly(tarfile.BLOCKSIZE)
    if not any(block):
        return None
    try:
        while (entry := tarfile.TarInfo.frombuf(block, tarfile.ENCODING, "surrogateescape")).type in prefixes:
            if not 0 <= entry.size <= _MAX_HEADER_BYTES - len(data) - tarfile.BLOCKSIZE:
                raise Malformed("has an entry with an oversized header")
            data += yield from read_exactly(entry.size + padding(entry.size) + tarfile.BLOCKSIZE)
            block = data[-tarfile.BLOCKSIZE :]
        if len(data) == tarfile.BLOCKSIZE and entry.type != tarfile.GNUTYPE_SPARSE:
            return entry
        if not pax and entry.type in _PAX:
            raise Malformed("has a pax header")
        return tarfile.TarFile(fileobj=io.BytesIO(data + _NO_HOLES)).next()
    except (tarfile.TarError, ValueError, IndexError) as error:
        raise Malformed(f"cannot be read ({error})") from None


def split_name(name: str) -> list[str]:
    """The parts of an entry's name, which must lie inside the archive's folder."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts or "\0" in name:
        raise Malformed(f"names {name[:200]!r}, which is outside its folder")
    return parts

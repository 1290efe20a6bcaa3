"""What stands in for an overlay's marks in a home that cannot mount one, and so may not be able to store them.

| meaning                        | an overlay's mark                     | its stand-in                        |
|--------------------------------|---------------------------------------|-------------------------------------|
| this name was deleted          | a character device numbered 0, 0      | a FIFO with the mode 4000           |
| this folder hides those below  | the attribute `user.overlay.opaque`   | the folder's set-user-id bit        |

That bit means nothing on either kind of file. An exported snapshot always has an overlay's marks: as a program, this
rewrites the headers of a tar archive from stdin to stdout, `in` to stand-ins or `out` of them.
"""

from __future__ import annotations

import os
import stat
import sys

from hutch.guest import tar_headers

_DELETION = stat.S_IFIFO | stat.S_ISUID
_MODE, _DEVICE_NUMBERS = slice(100, 108), slice(329, 345)
_DEVICE, _FOLDER, _FIFO = b"3", b"5", b"6"
_OPAQUE = b"38 SCHILY.xattr.user.overlay.opaque=y\n"


def is_one(mode: int) -> bool:
    return mode == _DELETION or (stat.S_ISDIR(mode) and bool(mode & stat.S_ISUID))


def make_deletion(name: str, folder: int) -> None:
    os.mkfifo(name, 0, dir_fd=folder)
    os.chmod(name, stat.S_IMODE(_DELETION), dir_fd=folder)


def unmark(folder: int) -> None:
    if (mode := os.fstat(folder).st_mode) & stat.S_ISUID:
        os.fchmod(folder, stat.S_IMODE(mode) & ~stat.S_ISUID)


def _translate(header: bytearray, records: list[bytes], inward: bool) -> None:
    kind, mode = bytes(header[tar_headers.KIND]), tar_headers.number(header[_MODE])
    if inward and kind == _DEVICE and not header[_DEVICE_NUMBERS].strip(b"0\0 "):
        kind, mode = _FIFO, stat.S_ISUID
    elif inward and kind == _FOLDER:
        mode = mode & ~stat.S_ISUID | stat.S_ISUID * (_OPAQUE in records)
        records[:] = [record for record in records if record != _OPAQUE]
    elif not inward and kind == _FIFO and mode == stat.S_ISUID:
        kind, mode, header[_DEVICE_NUMBERS] = _DEVICE, 0, b"0000000\0" * 2
    elif not inward and kind == _FOLDER and mode & stat.S_ISUID:
        mode &= ~stat.S_ISUID
        records.append(_OPAQUE)
    header[tar_headers.KIND], header[_MODE] = kind, b"%07o\0" % (mode & 0o7777)


def main() -> None:
    inward = sys.argv[1] == "in"
    tar_headers.rewrite(lambda header, records: _translate(header, records, inward))

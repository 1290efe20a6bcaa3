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

_DELETION = stat.S_IFIFO | stat.S_ISUID
_BLOCK = 512
_MAX_RECORDS_BYTES = 16 << 20
_MODE, _SIZE, _CHECKSUM = slice(100, 108), slice(124, 136), slice(148, 156)
_KIND, _DEVICE_NUMBERS = slice(156, 157), slice(329, 345)
_DEVICE, _FOLDER, _FIFO, _RECORDS = b"3", b"5", b"6", b"x"
_OPAQUE = b"38 SCHILY.xattr.user.overlay.opaque=y\n"


def is_one(mode: int) -> bool:
    return mode == _DELETION or (stat.S_ISDIR(mode) and bool(mode & stat.S_ISUID))


def make_deletion(name: str, folder: int) -> None:
    os.mkfifo(name, 0, dir_fd=folder)
    os.chmod(name, stat.S_IMODE(_DELETION), dir_fd=folder)


def unmark(folder: int) -> None:
    if (mode := os.fstat(folder).st_mode) & stat.S_ISUID:
        os.fchmod(folder, stat.S_IMODE(mode) & ~stat.S_ISUID)


def _number(field: bytes | bytearray) -> int:
    if not (digits := bytes(field).strip(b"\0 ") or b"0").isdigit():
        raise ValueError("a header is damaged")
    return int(digits, 8)


def _checksum(header: bytearray) -> int:
    return sum(header) - sum(header[_CHECKSUM]) + 8 * ord(" ")


def _sealed(header: bytearray) -> bytearray:
    header[_CHECKSUM] = b"%06o\0 " % _checksum(header)
    return header


def _read(size: int) -> bytes:
    if len(data := sys.stdin.buffer.read(size)) < size:
        raise ValueError("the archive is cut short")
    return data


def _split(data: bytes) -> list[bytes]:
    """The records of an extended header, each of which begins with its length."""
    records, start = [], 0
    while start < len(data):
        if (length := int(data[start : data.index(b" ", start)])) <= 0:
            raise ValueError("a header is damaged")
        records.append(data[start : (start := start + length)])
    return records


def _translate(header: bytearray, records: list[bytes], inward: bool) -> None:
    kind, mode = bytes(header[_KIND]), _number(header[_MODE])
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
    header[_KIND], header[_MODE] = kind, b"%07o\0" % (mode & 0o7777)


def _rewrite(inward: bool) -> None:
    write = sys.stdout.buffer.write
    records: list[bytes] = []
    while any(header := bytearray(_read(_BLOCK))):
        if _number(header[_CHECKSUM]) != _checksum(header):
            raise ValueError("a header is damaged")
        sizes = [int(rest[5:]) for record in records if (rest := record.partition(b" ")[2]).startswith(b"size=")]
        size = sizes[-1] if sizes else _number(header[_SIZE])
        if header[_KIND] == _RECORDS:
            if not 0 <= size <= _MAX_RECORDS_BYTES:
                raise ValueError("a header is too long")
            records = _split(_read(size + -size % _BLOCK)[:size])
            continue
        _translate(header, records, inward)
        if body := b"".join(records):
            extended = header.copy()
            extended[_KIND], extended[_SIZE] = _RECORDS, b"%011o\0" % len(body)
            write(_sealed(extended) + body + bytes(-len(body) % _BLOCK))
        write(_sealed(header))
        records, left = [], size + -size % _BLOCK
        while left > 0:
            left -= write(_read(min(left, 1 << 20)))
    write(bytes(2 * _BLOCK))
    while sys.stdin.buffer.read(1 << 20):  # Padding, whose writer must not find the pipe closed.
        pass


def main() -> None:
    try:
        _rewrite(inward=sys.argv[1] == "in")
    except ValueError as error:
        raise SystemExit(str(error)) from None

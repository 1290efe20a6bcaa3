"""Changing the headers of a tar archive on its way from stdin to stdout. All else passes through byte for byte."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    Change = Callable[[bytearray, list[bytes]], None]
    """Edits a member's header, and the records of its extended header, in place."""

KIND = slice(156, 157)
_BLOCK = 512
_MAX_RECORDS_BYTES = 16 << 20
_SIZE, _CHECKSUM = slice(124, 136), slice(148, 156)
_RECORDS = b"x"


def number(field: bytes | bytearray) -> int:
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


def _rewrite(change: Change) -> None:
    write = sys.stdout.buffer.write
    records: list[bytes] = []
    while any(header := bytearray(_read(_BLOCK))):
        if number(header[_CHECKSUM]) != _checksum(header):
            raise ValueError("a header is damaged")
        sizes = [int(rest[5:]) for record in records if (rest := record.partition(b" ")[2]).startswith(b"size=")]
        size = sizes[-1] if sizes else number(header[_SIZE])
        if header[KIND] == _RECORDS:
            if not 0 <= size <= _MAX_RECORDS_BYTES:
                raise ValueError("a header is too long")
            records = _split(_read(size + -size % _BLOCK)[:size])
            continue
        change(header, records)
        if body := b"".join(records):
            extended = header.copy()
            extended[KIND], extended[_SIZE] = _RECORDS, b"%011o\0" % len(body)
            write(_sealed(extended) + body + bytes(-len(body) % _BLOCK))
        write(_sealed(header))
        records, left = [], size + -size % _BLOCK
        while left > 0:
            left -= write(_read(min(left, 1 << 20)))
    write(bytes(2 * _BLOCK))
    while sys.stdin.buffer.read(1 << 20):  # Padding, whose writer must not find the pipe closed.
        pass


def rewrite(change: Change) -> None:
    """Exits with the reason if the archive is damaged."""
    try:
        _rewrite(change)
    except ValueError as error:
        raise SystemExit(str(error)) from None

"""Reading a file of any size by line. Lines are counted as grep and edit count them."""

from __future__ import annotations

import codecs
import os

from hutch.guest.calls import Refused
from hutch.guest.files.paths import on_path, open_regular, read_up_to, shown

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from hutch.channel import headers
    from hutch.guest.calls import Call, Reply

BINARY_PROBE_BYTES = 64 * 1024
CR_FILE_BYTES = 8 * 1024 * 1024
"""The largest file in which CRs may end the lines: no edit works on a larger one."""
UTF16 = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
_COUNTED_BYTES = 16 * 1024 * 1024
"""The largest file whose lines are counted although the request does not need that."""
_PIECE_BYTES = 64 * 1024
_PIECES_PER_HEARTBEAT = 1024


def is_binary(start: bytes) -> bool:
    """By a file's first BINARY_PROBE_BYTES."""
    return b"\0" in start and not start.startswith(UTF16)


def _pieces(call: Call, fd: int, size: int) -> Iterator[bytes]:
    """From the file's start to its `size`, so that a growing log has an end. Files in /proc claim a size of 0."""
    os.lseek(fd, 0, os.SEEK_SET)
    left, count = size or CR_FILE_BYTES, 0
    while piece := read_up_to(fd, min(left, _PIECE_BYTES)):
        if call.closed:
            raise Refused("partial", "The read was cut off.")
        left, count = left - len(piece), count + 1
        if count % _PIECES_PER_HEARTBEAT == 0:
            call.heartbeat()
        yield piece


def _as_utf8(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Without the BOM. What is invalid in UTF-16 comes out as invalid UTF-8."""
    first = next(pieces, b"")
    if not first.startswith(UTF16):
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from pieces
        return
    decode = codecs.utf_16_le_decode if first.startswith(codecs.BOM_UTF16_LE) else codecs.utf_16_be_decode
    rest = first[2:]
    while True:
        rest += (piece := next(pieces, b""))
        text, used = decode(rest, "surrogatepass", False)
        rest = rest[used:]
        yield text.encode(errors="surrogatepass")
        if not piece:
            yield b"\xff" * bool(rest)
            return


def _count(pieces: Iterator[bytes], ending: bytes) -> int:
    count, last = 0, ending
    for piece in pieces:
        count, last = count + piece.count(ending), piece[-1:] or last
    return count + (last != ending)


def _numbered(pieces: Iterator[bytes], ending: bytes, first: int, keep: int) -> Iterator[tuple[int, bytes]]:
    """The lines from number `first` on, each with up to `keep` of its bytes."""
    number, line = 1, b""
    for piece in pieces:
        if number + (count := piece.count(ending)) < first:
            number += count
            continue
        *ended, rest = piece.split(ending)
        for part in ended:
            if number >= first:
                yield number, (line + part).removesuffix(b"\r")[:keep]
            number, line = number + 1, b""
        line = (line + rest)[:keep]
    if line:
        yield number, line.removesuffix(b"\r")


def _window(asked: headers.ReadLines, size: int, text: Callable[[], Iterator[bytes]]) -> Reply:
    ending = b"\r" if size <= CR_FILE_BYTES and not any(b"\n" in piece for piece in text()) else b"\n"
    first, width, room = asked["offset"], asked["width"], asked["room"]
    total = _count(text(), ending) if first < 0 or size <= _COUNTED_BYTES else None
    if first < 0:
        first = max(1, (total or 0) + first + 1)
    lines: list[str] = []
    cut, replaced, following = [], False, None
    for number, data in _numbered(text(), ending, first, 4 * (width + 2)):  # A character takes up to four bytes.
        whole = data.decode(errors="replace")
        line = whole[:width] + "…" * (len(whole) > width)
        room -= len(line.encode()) + 1
        if len(lines) == asked["limit"] or room < 0:
            following = number
            break
        lines.append(line)
        cut += [number] * (len(whole) > width)
        replaced = replaced or not data.startswith(whole[:width].encode())
    if total is None and following is None:
        total = first + len(lines) - 1 if lines else _count(text(), ending)
    reply = {"path": asked["path"], "offset": first, "lines": lines, "nextOffset": following, "totalLines": total}
    return reply | {"cut": cut, "replaced": replaced}


@on_path
def read(call: Call[headers.ReadLines], path: str) -> Reply:
    fd, status = open_regular(path)
    try:
        if is_binary(read_up_to(fd, BINARY_PROBE_BYTES)):
            message = f"{shown(call.header['path'])} is a binary file of {status.st_size} bytes, so it has no lines."
            raise Refused("not_text", f"{message} Look at it with `file` or `od`.", size=status.st_size)
        return _window(call.header, status.st_size, lambda: _as_utf8(_pieces(call, fd, status.st_size)))
    finally:
        os.close(fd)

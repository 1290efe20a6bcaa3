"""Bounding text in UTF-8 bytes, and the marker that says a stream was cut."""

import re

from hutch.contract.errors import ComputerFileTooLargeError
from hutch.contract.limits import MAX_FILE_BYTES, MAX_OUTPUT_BYTES, TRUNCATION_MARKER_BYTES

TRUNCATION_MARKER_PATTERN = re.compile(
    r"\[hutch: (?P<stream>stdout|stderr) truncated: kept (?P<kept>\d+) of (?P<total>\d+) bytes"
    r"(?:; more, with its end, is in (?P<path>[^\]\n]+))?\]"
)


def utf8_prefix(data: bytes, limit: int) -> bytes:
    """The longest prefix of at most `limit` bytes that does not split a character."""
    if len(data) <= limit:
        return data
    for start in range(limit, max(limit - 4, -1), -1):
        if data[start] & 0xC0 != 0x80:
            return data[:start] if data[start] >= 0xC0 else data[:limit]
    return data[:limit]


def bounded_text(text: str, limit: int = MAX_FILE_BYTES) -> bytes:
    """The UTF-8 of `text`, or `file_too_large` if that is more than `limit` bytes."""
    data = text.encode()
    if len(data) > limit:
        raise ComputerFileTooLargeError(
            f"The content is {len(data)} bytes and the limit is {limit}. Write it in parts, or upload it.",
            size=len(data),
        )
    return data


def truncation_marker(stream: str, kept_bytes: int, total_bytes: int, path: str | None = None) -> str:
    more = f"; more, with its end, is in {path}" if path else ""
    return f"[hutch: {stream} truncated: kept {kept_bytes} of {total_bytes} bytes{more}]"


def bounded_stream(stream: str, head: bytes, total: int, path: str | None, note: str = "") -> tuple[str, int | None]:
    """A stream's text for a reply, and how many of its bytes that keeps if it was cut.

    `head` is the stream's start and `total` its size. `note` becomes the last line. The bound holds for the text, in
    which a byte that is not UTF-8 takes the three of a replacement character.
    """
    text = head.decode(errors="replace")
    if note and text and not text.endswith("\n"):
        note = "\n" + note
    if total == len(head) and len((text + note).encode()) <= MAX_OUTPUT_BYTES:
        return text + note, None
    longest = f"\n{truncation_marker(stream, MAX_OUTPUT_BYTES, total, path)}\n{note}"
    room = max(0, MAX_OUTPUT_BYTES - max(TRUNCATION_MARKER_BYTES, len(longest.encode())))
    kept = utf8_prefix(head, room)
    if len(kept.decode(errors="replace").encode()) > room:
        low, high = 0, room
        while low < high:
            middle = (low + high + 1) // 2
            fits = len(utf8_prefix(head, middle).decode(errors="replace").encode()) <= room
            low, high = (middle, high) if fits else (low, middle - 1)
        kept = utf8_prefix(head, low)
    marker = truncation_marker(stream, len(kept), total, path)
    ending = "\n" + note.lstrip("\n") if note else ""
    return f"{kept.decode(errors='replace')}\n{marker}{ending}", len(kept)

"""Lines as bytes. A line keeps its ending, so joining lines gives the file back.

Only LF ends a line, except in `split_at_cr_too`: the second reading of a file in which a change found no place.
"""

import io
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterable, Sequence
from itertools import compress, count, pairwise
from operator import ne

from .errors import BadInput

BOM = b"\xef\xbb\xbf"
SHOWN_BYTES = 200


def encode(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise BadInput(f"Character {error.start} of the text is half of a surrogate pair. Send whole ones.") from None


def split(content: bytes) -> list[bytes]:
    return io.BytesIO(content).readlines()


class _CrLine(bytes):
    """A line whose last byte, a CR, is its ending and not part of its text."""


def has_lone_cr(content: bytes) -> bool:
    return content.count(b"\r") > content.count(b"\r\n")


def split_at_cr_too(content: bytes) -> list[bytes]:
    return [_CrLine(line) if line.endswith(b"\r") else line for line in content.splitlines(keepends=True)]


def kept_apart(lines: list[bytes]) -> list[bytes]:
    """An empty line's LF after a line that ends in CR would make one ending of two, so it becomes a CRLF."""
    return [
        b"\r\n" if line.startswith(b"\n") and isinstance(before, _CrLine) else line
        for before, line in pairwise([b"", *lines])
    ]


def join(lines: Iterable[bytes]) -> bytes:
    """`bytes.join` would hold 80 bytes for each line while it works."""
    buffer = io.BytesIO()
    buffer.writelines(lines)
    return buffer.getvalue()


def ending(line: bytes) -> bytes:
    if line.endswith(b"\r\n"):
        return b"\r\n"
    return b"\n" if line.endswith(b"\n") else b"\r" if isinstance(line, _CrLine) else b""


def with_ending(line: bytes, new: bytes) -> bytes:
    """Swap the line's ending, if it has one."""
    if not (old := ending(line)):
        return line
    swapped = line[: -len(old)] + new
    return _CrLine(swapped) if new == b"\r" else swapped


def local_ending(lines: list[bytes], index: int) -> bytes:
    """The ending that a new line takes at, or next to, `lines[index]`."""
    index = max(0, min(index, len(lines) - 1))
    return next(
        (found for line in lines[index : index + 1] + lines[index - 1 : index] if (found := ending(line))), b"\n"
    )


def ends_lines_with_cr(content: bytes) -> bool:
    """As old Mac programs save text. Swapping its CRs for LFs, and back, then loses nothing."""
    return b"\n" not in content and b"\r" in content


def line_number(content: bytes, at: int) -> int:
    """Of the byte at `at`, as grep counts."""
    return content.count(b"\r" if ends_lines_with_cr(content) else b"\n", 0, at) + 1


def utf16(content: bytes) -> str | None:
    """The encoding of a file that says that it is UTF-16, as Windows tools save text, and is so throughout."""
    encoding = {BOM_UTF16_LE: "utf-16-le", BOM_UTF16_BE: "utf-16-be"}.get(content[:2])
    try:
        return encoding if encoding and "\0" not in content.decode(encoding) else None
    except UnicodeDecodeError:
        return None


def shared(old: Sequence[object], new: Sequence[object]) -> int:
    """How many lines, or bytes, the two start with in common."""
    return next(compress(count(), map(ne, old, new)), min(len(old), len(new)))


def show(line: bytes, column: int = 0) -> str:
    """A line for a message: a short window that includes `column`."""
    line = line.rstrip(b"\r\n")
    start = max(0, min(column - SHOWN_BYTES // 3, len(line) - SHOWN_BYTES))
    end = start + SHOWN_BYTES
    return ("..." if start else "") + line[start:end].decode(errors="replace") + ("..." if end < len(line) else "")

"""Lines as bytes. Only LF ends a line, and a line keeps its ending, so joining lines gives the file back."""

import io
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterable, Sequence
from itertools import compress, count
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


def join(lines: Iterable[bytes]) -> bytes:
    """`bytes.join` would hold 80 bytes for each line while it works."""
    buffer = io.BytesIO()
    buffer.writelines(lines)
    return buffer.getvalue()


def ending(line: bytes) -> bytes:
    if line.endswith(b"\r\n"):
        return b"\r\n"
    return b"\n" if line.endswith(b"\n") else b""


def with_ending(line: bytes, new: bytes) -> bytes:
    """Swap the line's ending, if it has one."""
    old = ending(line)
    return line[: -len(old)] + new if old else line


def local_ending(lines: list[bytes], index: int) -> bytes:
    """The ending that a new line takes at, or next to, `lines[index]`."""
    index = max(0, min(index, len(lines) - 1))
    return next(
        (found for line in lines[index : index + 1] + lines[index - 1 : index] if (found := ending(line))), b"\n"
    )


def ends_lines_with_cr(content: bytes) -> bool:
    """As old Mac programs save text. Swapping its CRs for LFs, and back, then loses nothing."""
    return b"\n" not in content and b"\r" in content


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

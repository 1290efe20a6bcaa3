"""Write unified diffs."""

import base64
import hashlib
import stat
import string
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from .align import Block, align
from .changes import WORKSPACE
from .lines import encode, join, show, split
from .names import NULL, quote

_CONTEXT = 3
_NO_NEWLINE = b"\n\\ No newline at end of file\n"
_LENGTHS = (string.ascii_uppercase + string.ascii_lowercase).encode()
_PREVIEW_BYTES = 16_384
_PREVIEW_LINE_BYTES = 1000


def diff(path: str, old: bytes | None, new: bytes | None, old_mode: int = 0o644, new_mode: int = 0o644) -> bytes:
    """One file's change as git writes it, or nothing if there is none. None stands for an absent file.

    A path under /workspace is written relative to it, and any other absolute path relative to the root. A file with
    a NUL in it is binary, and gets a one-line note instead of hunks.
    """
    was, now = (b"100755" if mode & 0o100 else b"100644" for mode in (old_mode, new_mode))
    if old == new and (old is None or was == now):
        return b""
    a, b = _names(path)
    header = b"diff --git %s %s\n" % (a, b)
    if old is None:
        header, a = header + b"new file mode %s\n" % now, NULL
    elif new is None:
        header, b = header + b"deleted file mode %s\n" % was, NULL
    elif was != now:
        header += b"old mode %s\nnew mode %s\n" % (was, now)
    old, new = old or b"", new or b""
    if old == new:
        return header
    if b"\0" in old or b"\0" in new:
        return header + b"Binary files %s and %s differ\n" % (a, b)
    rows = (line if line.endswith(b"\n") else line + _NO_NEWLINE for line in _hunk_lines(split(old), split(new)))
    return header + _name_lines(a, b) + join(rows)


class Side(NamedTuple):
    """One version of a file or a symlink."""

    mode: int
    content: bytes
    is_large: bool = False
    """It is too large to compare by lines, and `content` only stands for it."""


def git_diff(path: str, was: Side | None, now: Side | None) -> bytes:
    """Like `diff`, for `git apply`: with symlinks, and with the content of a binary file unless it is large."""
    old, new = (b"\0" * side.is_large + side.content if side else None for side in (was, now))
    modes = [side.mode for side in (was, now) if side]
    text = diff(path, old, new, modes[0], modes[-1])
    if stat.S_ISLNK(modes[0]):  # To git, a file that holds its target and has a mode of its own.
        return text.replace(b" file mode 100755\n", b" file mode 120000\n", not (was and now))
    header, is_binary, _ = text.partition(b"\nBinary files ")
    if not is_binary or any(side and side.is_large for side in (was, now)):
        return text
    # git refuses the whole of a patch in which one file, be it only a .pyc, has a note in place of its content.
    packed = zlib.compress(new or b"")
    rows = [packed[start : start + 52] for start in range(0, len(packed), 52)]
    lines = b"".join([b"%c%b\n" % (_LENGTHS[len(row) - 1], base64.b85encode(row, pad=True)) for row in rows])
    ids = _blob_id(old), _blob_id(new)
    return b"%b\nindex %b..%b\nGIT binary patch\nliteral %d\n%b\n" % (header, *ids, len(new or b""), lines)


def _blob_id(content: bytes | None) -> bytes:
    if content is None:
        return b"0" * 40
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest().encode()


def preview(path: str, old: bytes, new: bytes, same_start: int, same_end: int) -> str:
    """A diff for reading, of bounded size, of two texts that share so many bytes at their start and at their end.

    A long changed line is cut to a window around the first change.
    """
    column = same_start - old.rfind(b"\n", 0, same_start) - 1
    # Only the lines around the change are split: a million short ones would take forty times the file's size.
    start, end = same_start - column, len(old) - same_end
    for _ in range(_CONTEXT):
        start = old.rfind(b"\n", 0, max(0, start - 1)) + 1
    for _ in range(_CONTEXT + 1):
        end = old.find(b"\n", end) + 1 or len(old)
    lines = split(old[start:end]), split(new[start : end + len(new) - len(old)])
    rows = [_name_lines(*_names(path)).decode()]
    size = 0
    for line in _hunk_lines(*lines, old.count(b"\n", 0, start)):
        if len(line) > _PREVIEW_LINE_BYTES:
            row = line[:1].decode() + show(line[1:], 0 if line.startswith(b" ") else column) + "\n"
        else:
            row = (line if line.endswith(b"\n") else line + _NO_NEWLINE).decode(errors="replace")
        size += len(row.encode())
        if size > _PREVIEW_BYTES:
            rows.append("[hutch: the rest of the diff is left out]\n")
            break
        rows.append(row)
    return "".join(rows)


def _names(path: str) -> tuple[bytes, bytes]:
    name = encode(path.removeprefix(WORKSPACE + "/").lstrip("/"))
    return quote(b"a/" + name), quote(b"b/" + name)


def _name_lines(a: bytes, b: bytes) -> bytes:
    """A tab marks the end of a name that has a space in it."""
    return b"--- %s\n+++ %s\n" % tuple(name + b"\t" if b" " in name else name for name in (a, b))


def _range(start: int, end: int, above: int) -> bytes:
    start, end = start + above, end + above
    return b"%d" % end if end - start == 1 else b"%d,%d" % (start + (end > start), end - start)


def _hunk_lines(old: list[bytes], new: list[bytes], above: int = 0) -> Iterator[bytes]:
    """`above` is how many lines of the file come before these."""
    groups: list[list[Block]] = []
    for block in align(old, new):
        if not groups or block.old_start - groups[-1][-1].old_end > 2 * _CONTEXT:
            groups.append([])
        groups[-1].append(block)
    for group in groups:
        first, last = group[0], group[-1]
        before, after = min(_CONTEXT, first.old_start), min(_CONTEXT, len(old) - last.old_end)
        done = first.old_start - before
        old_range = _range(done, last.old_end + after, above)
        yield b"@@ -%s +%s @@\n" % (old_range, _range(first.new_start - before, last.new_end + after, above))
        for block in group:
            yield from (b" " + line for line in old[done : block.old_start])
            yield from (b"-" + line for line in old[block.old_start : block.old_end])
            yield from (b"+" + line for line in new[block.new_start : block.new_end])
            done = block.old_end
        yield from (b" " + line for line in old[done : done + after])

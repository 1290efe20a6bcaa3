"""Read the `*** Begin Patch` format."""

import posixpath
import re

from .changes import Around, Change, Hunk, absolute, malformed, open_hunk
from .errors import BadInput
from .lines import encode

BEGIN = b"*** Begin Patch"
END = b"*** End Patch"
_FILE = re.compile(rb"\*\*\* (Add|Delete|Update) File:(.*)")
_MOVE = b"*** Move to:"
_OUTSIDE = "is outside the envelope. Put every change between one '*** Begin Patch' and one '*** End Patch'."


def parse_envelope(lines: list[bytes], cwd: str) -> list[Change]:
    lines = _with_ends_unindented(lines)
    changes: list[Change] = []
    around = Around()
    inside = False
    index = 0
    while index < len(lines):
        line = lines[index].strip()
        if header := _FILE.match(line):
            if not inside:
                raise malformed(lines, index, _OUTSIDE)
            change, index = _read_file(lines, index, header[1], absolute(header[2].strip(), cwd), cwd)
            changes.append(change)
            around.saw_file()
            continue
        if line in (BEGIN, END):
            inside = line == BEGIN
            around.saw_end()
        elif inside and line:
            advice = "should be '*** Add File: PATH', '*** Delete File: PATH', '*** Update File: PATH' or the end."
            raise malformed(lines, index, advice)
        elif not around.skips(lines[index]):
            raise malformed(lines, index, _OUTSIDE)
        index += 1
    if inside:
        raise BadInput("The patch has no '*** End Patch' line, so it may have been cut short. Send all of it.")
    return changes


def _with_ends_unindented(lines: list[bytes]) -> list[bytes]:
    """An indented end reads as a line of context. It is the end if its envelope has no later one."""
    lines, ended = lines.copy(), False
    for index in reversed(range(len(lines))):
        if lines[index].rstrip() == BEGIN:
            ended = False
        elif not ended and lines[index].strip() == END:
            lines[index], ended = END, True
    return lines


def _read_file(lines: list[bytes], header: int, verb: bytes, path: str, cwd: str) -> tuple[Change, int]:
    index = header + 1
    if verb == b"Delete":
        return Change("delete", path, envelope=True), index
    if verb == b"Add":
        hunk = Hunk()
        index += index < len(lines) and lines[index].startswith(b"@@")
        while index < len(lines) and not lines[index].startswith(b"*** "):
            if lines[index].startswith((b" ", b"-")) or not hunk.take(lines[index]):
                raise malformed(lines, index, "is in an added file. Start each of its lines with +.")
            index += 1
        hunk.fill_blanks()
        return Change("add", path, [hunk], envelope=True), index + _ends_file(lines, index)
    change = Change("update", path, envelope=True)
    if index < len(lines) and lines[index].startswith(_MOVE):
        change.kind, change.target = "move", absolute(lines[index].removeprefix(_MOVE).strip(), cwd)
        index += 1
    change.hunks, index = _read_hunks(lines, index + 2 * _names_again(lines[index : index + 2], path))
    if not change.hunks and not change.target:
        raise malformed(lines, header, "has no hunks. Follow it with context, -removed and +added lines.")
    return change, index


def _names_again(pair: list[bytes], path: str) -> bool:
    """Whether these are the --- and +++ lines of a unified diff, which models carry over."""
    name = encode(posixpath.basename(path))
    return [line[:4] for line in pair if line.endswith(name)] == [b"--- ", b"+++ "]


def _ends_file(lines: list[bytes], index: int) -> bool:
    return index < len(lines) and lines[index].rstrip() == b"*** End of File"


def _read_hunks(lines: list[bytes], index: int) -> tuple[list[Hunk], int]:
    hunks = [Hunk()]
    while index < len(lines):
        line, last = lines[index], hunks[-1]
        if line.startswith(b"@@"):
            hunk = open_hunk(line)
            if len(last.lines) == last.padding:  # Stacked anchors narrow the place down: a class, then its method.
                last.anchors += hunk.anchors
                hunk.anchors = hunks.pop().anchors
            hunks.append(hunk)
        elif _ends_file(lines, index):
            last.at_end = True
            hunks.append(Hunk())
        elif line.startswith(b"*** "):
            break
        elif not last.take(line):
            raise malformed(lines, index, "is in a hunk. Start it with a space (context), - (removed) or + (added).")
        index += 1
    return [hunk for hunk in hunks if len(hunk.lines) > hunk.padding], index

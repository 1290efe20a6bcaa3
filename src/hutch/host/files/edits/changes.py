"""What both patch formats are parsed into."""

import posixpath
import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .errors import BadInput
from .lines import show

WORKSPACE = "/workspace"
MAX_PATH = 4096
NUMBERED = re.compile(rb"@@ *-(\d{1,12})(?:,(\d{1,12}))? +\+\d{1,12}(?:,(\d{1,12}))?")
FENCES = b"```", b"~~~"
_PATCH_LINE = re.compile(rb"@@|diff --git |\*\*\* (?:Add File|Delete File|Update File|Move to):")
_PROSE_MARK = re.compile(rb"[-+] \S|-{3,}\s*$")


class File(NamedTuple):
    content: bytes
    mode: int = 0o644


@dataclass
class Hunk:
    lines: list[tuple[bytes, bytes]] = field(default_factory=list)
    """Each is a sign (space, - or +) and a line with its ending, unless the patch says that it has none."""
    anchors: list[bytes] = field(default_factory=list)
    position: int | None = None
    """How many lines of the file come before it, if the patch says."""
    heading: bytes = b""
    """What follows the numbers on its @@ line: as a rule, the function that it is in."""
    at_end: bool = False
    padding: int = 0
    """How many of its last lines were empty in the patch, and so may be either context or mere spacing."""

    @property
    def old(self) -> list[bytes]:
        return [line for sign, line in self.lines if sign != b"+"]

    def take(self, line: bytes) -> bool:
        """Add one line of a patch, given without its LF. False if it cannot be part of a hunk."""
        sign = line[:1]
        if line in (b"", b"\r"):
            self.lines.append((b" ", line + b"\n"))
            self.padding += 1
            return True
        if sign in b" -+":
            self.lines.append((sign, line[1:] + b"\n"))
        elif line.startswith((b"\\ ", b"\\No newline")) and self.lines:
            sign, last = self.lines[-1]
            self.lines[-1] = (sign, last.removesuffix(b"\n"))
        else:
            return False
        self.padding = 0
        return True

    def fill_blanks(self) -> None:
        """For a new file, which has no context: a blank line between its lines is one of them, and has lost its +."""
        inner = self.lines[: len(self.lines) - self.padding]
        self.lines = [(b"+" if sign == b" " and not line.strip() else sign, line) for sign, line in inner]
        self.padding = 0


@dataclass
class Change:
    """What a patch does to one file. Paths are absolute."""

    kind: Literal["add", "delete", "update", "move", "copy"]
    path: str
    hunks: list[Hunk] = field(default_factory=list)
    target: str | None = None
    """Where a move or a copy goes."""
    fallbacks: tuple[str, ...] = ()
    """Other readings of the header, tried in order if `path` is not there: `diff -u` names two files."""
    executable: bool | None = None
    envelope: bool = False
    commit: int = 0
    """Its place in a series of patches. Git copies a file as it was before the commit."""


def open_hunk(header: bytes) -> Hunk:
    """An empty hunk from its @@ line, which holds line numbers, an anchor or nothing."""
    if numbers := NUMBERED.match(header):
        first = int(numbers[1])
        # An empty range is named after the line before it.
        heading = header[numbers.end() :].partition(b"@@ ")[2]
        return Hunk(position=first if numbers[2] == b"0" else max(first - 1, 0), heading=heading)
    anchor = header[2:].removeprefix(b" ").removesuffix(b"@@")
    return Hunk(anchors=[anchor] if anchor.strip(b" \t\r.") else [])


def absolute(name: bytes, cwd: str) -> str:
    text = name.decode(errors="surrogateescape")
    path = "/" + posixpath.normpath(posixpath.join(cwd, text)).lstrip("/")
    if not name or name.endswith(b"/") or b"\0" in name or len(path) > MAX_PATH:
        raise BadInput(f"{show(name)!r} is not a file's path. Give one of 1 to {MAX_PATH} characters, with no NUL.")
    return path


class Around:
    """The text around a patch. It is skipped unless it looks like part of the change, which would then be half made."""

    def __init__(self) -> None:
        self.in_message = True
        """Before the first file of a patch or a commit, where - and + mean nothing."""
        self._fenced = self._ended = False

    def skips(self, line: bytes) -> bool:
        if line.startswith(FENCES):  # One that names a language never closes.
            self._fenced = not self._fenced or bool(line.strip(b"`~ \r"))
            self._ended = not self._fenced
        if line.startswith((b"+", b"-")):
            return self.in_message or (self._ended and bool(_PROSE_MARK.match(line)))
        return not _PATCH_LINE.match(line)

    def saw_file(self) -> None:
        self.in_message = self._ended = False

    def saw_end(self) -> None:
        """A list or a rule may follow from here, as it may a closing fence."""
        self._ended = True


def malformed(lines: list[bytes], index: int, advice: str) -> BadInput:
    return BadInput(f"Line {index + 1} of the patch, {show(lines[index])!r}, {advice}")

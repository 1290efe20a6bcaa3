"""Place one change's hunks in a file, and splice them in.

Every hunk is placed in the file as it was. Context only finds the place: the file's own bytes are what is kept.
"""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from itertools import chain, compress

from .changes import Change, Hunk
from .errors import Mismatch
from .lines import (
    BOM,
    ending,
    ends_lines_with_cr,
    has_lone_cr,
    join,
    kept_apart,
    local_ending,
    show,
    split,
    split_at_cr_too,
    utf16,
    with_ending,
)
from .nearest import nearest
from .search import LINE_WORK, Budget, Search


def apply_hunks(content: bytes, change: Change, path: str, budget: Budget) -> bytes:
    if not change.hunks:
        return content
    if encoding := utf16(content):
        return apply_hunks(content.decode(encoding).encode(), change, path, budget).decode().encode(encoding)
    if ends_lines_with_cr(content) and _typed_with_lf(change):
        return apply_hunks(content.replace(b"\r", b"\n"), change, path, budget).replace(b"\n", b"\r")
    # A BOM is set aside, unless the patch itself has it on the first line.
    named = any(line.startswith(BOM) for hunk in change.hunks for line in hunk.old[:1])
    bom = BOM if content.startswith(BOM) and not named else b""

    def spliced(lines: list[bytes]) -> list[bytes]:
        splice = _Splice(lines, change, path, budget)
        budget.spend(len(content) + len(lines) * LINE_WORK // 4)
        for number, hunk in enumerate(change.hunks, 1):
            splice.add(hunk, number)
        return splice.result()

    try:
        result = join(spliced(split(content[len(bom) :])))
    except Mismatch as mismatch:
        if not has_lone_cr(content):
            raise
        try:
            result = join(kept_apart(spliced(split_at_cr_too(content[len(bom) :]))))
        except Mismatch:
            raise mismatch from None  # Its line numbers are the ones that grep gives.
    return bom + (result if content.startswith(bom * 2) else result.removeprefix(bom))


def _typed_with_lf(change: Change) -> bool:
    """To git a file of CRs is one line, so a diff that git made shows a CR or has no old line at all."""
    lines = [line for hunk in change.hunks for _, line in hunk.lines]
    return not any(b"\r" in line for line in lines) and (change.envelope or any(hunk.old for hunk in change.hunks))


class _Splice:
    def __init__(self, lines: list[bytes], change: Change, path: str, budget: Budget) -> None:
        self.lines = lines
        self._path = path
        self._envelope = change.envelope
        self._shows_cr = any(line.endswith(b"\r\n") for hunk in change.hunks for _, line in hunk.lines)
        self._search = Search(lines, budget)
        self._cursor = 0
        self._anchors: list[bytes] = []
        """Those of the hunk before."""
        self._kept = bytearray(b"\1") * len(lines)
        self._inserted: dict[int, list[bytes]] = defaultdict(list)
        self._stays_open = bool(lines) and not ending(lines[-1])
        """The file has no final newline, and no hunk has said anything about that."""

    def add(self, hunk: Hunk, number: int) -> None:
        trimmed = replace(hunk, lines=hunk.lines[: len(hunk.lines) - hunk.padding])
        start = self._after_anchors(trimmed, number)
        shares_anchors, self._anchors = hunk.anchors == self._anchors, hunk.anchors
        if not trimmed.old:
            self._record(trimmed, self._insertion_point(hunk, number, start))
            return
        # Past the contract's order come three slips: an anchor repeated as context, a diff's hunks out of order, and
        # a second hunk in one function whose anchor, such as `def __init__`, also occurs further on.
        starts = [max(start or 0, self._cursor), max((start or 0) - 1, self._cursor if self._envelope else 0)]
        for first in dict.fromkeys(starts + [self._cursor] * shares_anchors):
            for reading in (hunk, trimmed) if hunk.padding else (hunk,):
                old = reading.old
                index = self._find(reading, first)
                if index is not None and 0 not in self._kept[index : index + len(old)]:
                    self._record(reading, index)
                    self._cursor = index + len(old)
                    return
        if self._search.find(trimmed.old, 0) is None:
            reason = "its context and removed lines are not in the file"
        elif hunk.at_end:
            reason = "its lines are not the last of the file, where '*** End of File' pins them"
        else:
            reason = "its lines are in the file, but not after its anchor and the hunk before it"
        raise self._mismatch(number, reason, trimmed.old)

    def _after_anchors(self, hunk: Hunk, number: int) -> int | None:
        start = None
        for anchor in hunk.anchors:
            if (index := self._find_anchor(anchor, start or 0)) is not None:
                start = index + 1
            elif self._envelope or not self._has_one_place(hunk):  # A diff's @@ line often holds a mere remark.
                raise self._mismatch(number, f"its anchor {show(anchor)!r} is not a line of the file", [anchor])
        return start

    def _find_anchor(self, anchor: bytes, start: int) -> int | None:
        """Ahead, or else behind: two hunks in one function share an anchor, which the first has passed."""
        starts = dict.fromkeys((max(start, self._cursor), start))
        whole = (self._search.find([anchor], first, self._cursor) for first in starts)
        opening = (self._search.find_opening(anchor, first) for first in starts)
        return next((index for index in chain(whole, opening) if index is not None), None)

    def _has_one_place(self, hunk: Hunk) -> bool:
        if not hunk.old:
            return not self.lines
        first = self._search.find(hunk.old, self._cursor)
        return first is None or self._search.find(hunk.old, first + 1) is None

    def _insertion_point(self, hunk: Hunk, number: int, start: int | None) -> int:
        index = start if hunk.position is None else hunk.position
        if index is None or hunk.at_end:
            return len(self.lines)
        if index > len(self.lines):
            raise self._mismatch(number, f"it adds after line {index}, but the file has {len(self.lines)} lines", [])
        self._cursor = max(self._cursor, index)
        return index

    def _find(self, hunk: Hunk, start: int) -> int | None:
        if hunk.at_end or not all(ending(line) for _, line in hunk.lines):
            index = self._search.find_at_end(hunk.old, start)
            if hunk.at_end or index is not None:
                return index
        index = self._search.find(hunk.old, start, hunk.position)
        if index is None or index == hunk.position or not hunk.heading.strip():
            return index
        # Its line number is wrong, and the nearest place may be above the function that its heading names.
        if (heading := self._first_lines.get(hunk.heading.strip(), 0)) <= index:
            return index
        under, size = self._search.find(hunk.old, heading), len(hunk.old)
        same = under is not None and self.lines[under : under + size] == self.lines[index : index + size]
        return under if same else index

    @cached_property
    def _first_lines(self) -> dict[bytes, int]:
        return {self.lines[index].strip(): index for index in reversed(range(len(self.lines)))}

    def _record(self, hunk: Hunk, index: int) -> None:
        old = hunk.old
        there = self.lines[index : index + len(old)]
        agree = [ending(a) == ending(b) for a, b in zip(old, there, strict=True) if ending(a) and ending(b)]
        # A hunk that has the old lines' endings right is believed about the new ones.
        literal = all(agree) if agree else self._shows_cr
        if index + len(old) == len(self.lines) and not all(ending(line) for _, line in hunk.lines):
            self._stays_open = False
        model = index  # The line whose ending the next added line takes: the one it replaces, or else the one before.
        for sign, line in hunk.lines:
            if sign == b"+":
                local = local_ending(self.lines, min(model, index - 1))
                self._inserted[index].append(line if literal else with_ending(line, local))
                model += 1
                continue
            index += 1
            if sign == b"-":
                self._kept[index - 1] = 0
            else:
                model = index

    def result(self) -> list[bytes]:
        lines: list[bytes] = []
        done = 0
        for index in [*sorted(self._inserted), len(self.lines)]:
            kept = list(compress(self.lines[done:index], self._kept[done:index]))
            for run in (kept, *([line] for line in self._inserted.pop(index, ()))):
                if run and lines and not ending(lines[-1]):
                    lines[-1] += local_ending(self.lines, index - 1)
                lines += run
            done = index
        if self._stays_open and lines:
            lines[-1] = lines[-1].removesuffix(b"\n") if self.lines[-1].endswith(b"\r") else with_ending(lines[-1], b"")
        return lines

    def _mismatch(self, number: int, reason: str, wanted: list[bytes]) -> Mismatch:
        hint, numbers = nearest(join(self.lines), wanted) if wanted else ("", [])
        message = f"Hunk {number} of {self._path} does not match: {reason}. No file was changed. "
        message += f"Correct the hunk and send the whole patch again. {hint}"
        return Mismatch(message.rstrip(" "), path=self._path, hunk=number, line_numbers=numbers)

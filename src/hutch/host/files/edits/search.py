"""Find a run of lines in a file, at one of several degrees of strictness.

Each degree reduces a line to a key. The file's keys are joined into one string, so that a search is a `bytes.find`,
which takes linear time however repetitive the file is.
"""

import re
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cached_property
from io import BytesIO
from itertools import accumulate

from .errors import BadInput
from .lines import join

Key = Callable[[bytes], bytes]

_PLAIN = str.maketrans(
    dict.fromkeys([*range(0x2010, 0x2016), 0x2212], "-")
    | dict.fromkeys(range(0x2018, 0x201C), "'")
    | dict.fromkeys(range(0x201C, 0x2020), '"')
    | dict.fromkeys([0xA0, *range(0x2002, 0x200B), 0x202F, 0x205F, 0x3000], " ")
    | {0xFEFF: ""}
)
_SPARE_WORK = 1 << 30
_OPENING_BYTES = 200
LINE_WORK = 256
"""Work is counted in bytes scanned. Handling one line in Python costs about this many."""


def _with_cr(line: bytes) -> bytes:
    return line.removesuffix(b"\n")


def _exact(line: bytes) -> bytes:
    return line.rstrip(b"\r\n")


def _plain(line: bytes) -> bytes:
    if line.isascii():
        return line.strip()
    return line.decode(errors="surrogateescape").translate(_PLAIN).encode(errors="surrogateescape").strip()


class Budget:
    """Stops a patch whose hunks or changes each go through the whole of a large file, which is quadratic."""

    def __init__(self, sizes: int) -> None:
        self._left = _SPARE_WORK + 8 * LINE_WORK * sizes

    def spend(self, work: int) -> None:
        self._left -= work
        if self._left < 0:
            raise BadInput(
                "The patch needs too many passes over its files. Name each file once, with its hunks in order and "
                "their context exact, or send smaller patches."
            )


class _Keys:
    def __init__(self, lines: list[bytes], key: Key, budget: Budget) -> None:
        budget.spend(len(lines) * LINE_WORK)
        self._lines = lines
        self._key = key
        self._budget = budget
        self._known = set(map(key, set(lines)))

    @cached_property
    def _text(self) -> bytes:
        return b"\n" + join(self._key(line) + b"\n" for line in self._lines)

    @cached_property
    def _offsets(self) -> "array[int]":
        """Where the LF before each line is."""
        return array("I", accumulate(map(len, BytesIO(self._text[1:])), initial=0))

    @cached_property
    def _reversed(self) -> bytes:
        """`bytes.rfind` is quadratic at worst, so a backward search runs forward over this."""
        return self._text[::-1]

    def find(self, keys: list[bytes], start: int, near: int) -> int | None:
        if not self._known.issuperset(keys):
            return None
        needle = b"\n" + b"\n".join(keys) + b"\n"
        size = len(self._text)
        found = []
        at = self._text.find(needle, self._offsets[near])
        self._budget.spend((size if at < 0 else at) - self._offsets[near])
        if at >= 0:
            found.append(bisect_left(self._offsets, at))
            start = max(start, 2 * near - found[0])
        if start < near:
            first = max(0, size - self._offsets[near] - len(needle))
            at = self._reversed.find(needle[::-1], first, size - self._offsets[start])
            self._budget.spend((size - self._offsets[start] if at < 0 else at) - first)
            if at >= 0:
                found.append(bisect_left(self._offsets, size - at - len(needle)))
        return min(found, key=lambda index: abs(index - near), default=None)

    def find_opening(self, key: bytes, start: int) -> int | None:
        pattern = re.compile(re.escape(b"\n" + key) + (rb"\b" if re.match(rb"\w", key[-1:]) else b""))
        found = pattern.search(self._text, self._offsets[start])
        self._budget.spend(16 * ((found.start() if found else len(self._text)) - self._offsets[start]))
        return bisect_left(self._offsets, found.start()) if found else None


class Search:
    def __init__(self, lines: list[bytes], budget: Budget) -> None:
        self._lines = lines
        self._budget = budget
        self._keys: dict[Key, _Keys] = {}

    def find(self, wanted: list[bytes], start: int, near: int | None = None) -> int | None:
        """Where `wanted` is, from `start` on: the strictest match, and of those the nearest to `near` or the first."""
        near = min(max(start, near or 0), len(self._lines))
        for key in _degrees(wanted):
            if self._fits(key, wanted, near):
                return near
            if (found := self._keyed(key).find(list(map(key, wanted)), start, near)) is not None:
                return found
        return None

    def find_opening(self, words: bytes, start: int) -> int | None:
        """The first line from `start` on that opens with these whole words, as `def f(x):` does with `def f`."""
        key = _plain(words)
        return self._keyed(_plain).find_opening(key, start) if 0 < len(key) <= _OPENING_BYTES else None

    def _keyed(self, key: Key) -> _Keys:
        if key not in self._keys:
            self._keys[key] = _Keys(self._lines, key, self._budget)
        return self._keys[key]

    def find_at_end(self, wanted: list[bytes], start: int) -> int | None:
        index = len(self._lines) - len(wanted)
        return index if index >= start and self._fits(_plain, wanted, index) else None

    def _fits(self, key: Key, wanted: list[bytes], index: int) -> bool:
        there = self._lines[index : index + len(wanted)]
        self._budget.spend(sum(map(len, there)))
        return list(map(key, there)) == list(map(key, wanted))


def _degrees(wanted: list[bytes]) -> Iterator[Key]:
    # Line endings count only for a writer who has shown that they can see them.
    if any(line.endswith(b"\r\n") for line in wanted):
        yield _with_cr
    yield from (_exact, bytes.rstrip, bytes.strip, _plain)

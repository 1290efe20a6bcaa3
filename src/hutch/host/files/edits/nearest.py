"""Find the lines that a failed edit or hunk most likely meant.

A few pieces of the wanted text vote for where it starts, rare and long pieces the loudest. Only the leading places
are compared closely, and only on a sample, so the cost is a fixed number of scans of the file.
"""

import re
from collections import defaultdict
from difflib import SequenceMatcher

from .lines import BOM, SHOWN_BYTES, shared, show, split

_PIECES = 12
_HITS = 40
_PLACES = 8
_SHOWN_LINES = 10


def nearest(content: bytes, wanted: list[bytes]) -> tuple[str, list[int]]:
    """Sentences for an error message, and the numbers of the lines that they show."""
    content = content.removeprefix(BOM)
    places = _places(content, wanted)
    if not places:
        return ("Nothing in the file is like it." if content else "The file is empty."), []
    lines = split(content)
    sample = _sample(wanted[:4], 0)

    def likeness(place: tuple[float, int, int]) -> float:
        votes, start, column = place
        there = _sample(lines[start : start + min(len(wanted), 4)], column)
        return votes / places[0][0] + 2 * SequenceMatcher(None, there, sample, autojunk=False).ratio()

    _, start, column = max(places, key=likeness)
    there = lines[start : start + len(wanted)]
    pairs = enumerate(zip(there, wanted, strict=False))
    differs = next((index for index, (has, wants) in pairs if has.strip() != wants.strip()), None)
    first = start + max(0, (differs or 0) - _SHOWN_LINES // 2)
    shown = range(first, min(start + len(there), first + _SHOWN_LINES))
    text = "The nearest lines are:\n" + "\n".join(f"{index + 1}: {show(lines[index], column)}" for index in shown)
    if differs is not None:
        same = shared(there[differs], wanted[differs])
        text += f"\nLine {start + differs + 1} was expected to be: {show(wanted[differs], same)}"
    elif len(there) < len(wanted):
        text += "\nThe file ends there, but more lines were expected."
    elif [line.rstrip(b"\r\n") for line in there] != [line.rstrip(b"\r\n") for line in wanted]:
        text += "\nThey differ only in white space."
    if "\ufffd" in text:
        text += "\nNo text matches a byte that is not UTF-8, shown as \ufffd. Name only the text around it."
    return text, [index + 1 for index in shown]


def _sample(lines: list[bytes], column: int) -> bytes:
    cut = (line[max(0, min(column - SHOWN_BYTES // 3, len(line) - SHOWN_BYTES)) :][:SHOWN_BYTES] for line in lines)
    return b"\n".join(line.strip() for line in cut)


def _pieces(wanted: list[bytes]) -> dict[bytes, int]:
    """The longest lines and words, and some fragments of words, each with the index of its line."""
    whole = {line.strip()[:SHOWN_BYTES].lower(): index for index, line in reversed(list(enumerate(wanted[:200])))}
    words = {word: index for line, index in whole.items() for word in re.findall(rb"[\w\x80-\xff]+", line)}
    fragments = {word[at : at + 3]: index for word, index in words.items() for at in range(len(word) - 2)}
    kinds = (fragments, words, whole)
    return {piece: kind[piece] for kind in kinds for piece in sorted(kind, key=len)[-_PIECES:] if piece}


def _places(content: bytes, wanted: list[bytes]) -> list[tuple[float, int, int]]:
    """The likeliest places, best first: votes, the first line's index, and the column of the loudest piece."""
    folded = content.lower()
    hits = []
    for piece, index in _pieces(wanted).items():
        offsets: list[int] = []
        while len(offsets) < _HITS and (at := folded.find(piece, offsets[-1] + len(piece) if offsets else 0)) >= 0:
            offsets.append(at)
        hits += [(at, index, len(piece) / len(offsets)) for at in offsets]
    votes: dict[int, float] = defaultdict(float)
    loudest: dict[int, tuple[float, int]] = {}
    line = line_start = before = 0
    for at, index, weight in sorted(hits):
        line += content.count(b"\n", before, at)
        line_start = max(line_start, content.rfind(b"\n", before, at) + 1)
        before = at
        start = max(0, line - index)
        votes[start] += weight
        loudest[start] = max(loudest.get(start, (0.0, 0)), (weight, at - line_start))
    return [(votes[start], start, loudest[start][1]) for start in sorted(votes, key=lambda s: -votes[s])[:_PLACES]]

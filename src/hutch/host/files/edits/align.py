"""Which lines of two texts differ, in near-linear time.

Lines that occur once on each side pin the texts together, as in patience diff. Myers's search aligns what lies between
the pins, with effort in proportion to its size; past that, the stretch counts as replaced. So the answer is always
right, and nearly always the shortest.
"""

from bisect import bisect_left
from collections import Counter
from typing import NamedTuple

from .lines import shared

_EFFORT_PER_LINE = 4
_SPARE_EFFORT = 500_000


class Block(NamedTuple):
    """`old[old_start:old_end]` becomes `new[new_start:new_end]`."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int


def align(old: list[bytes], new: list[bytes]) -> list[Block]:
    head = shared(old, new)
    old, new = old[head:], new[head:]
    tail = shared(old[::-1], new[::-1])
    old, new = old[: len(old) - tail], new[: len(new) - tail]
    blocks = []
    spare = _SPARE_EFFORT
    x = y = 0
    for next_x, next_y in [*_pins(old, new), (len(old), len(new))]:
        if (a := old[x:next_x]) != (b := new[y:next_y]):
            found, left = _myers(a, b, spare + _EFFORT_PER_LINE * min(len(a), len(b)))
            spare = max(0, min(spare, left))
            i, j = head + x, head + y
            blocks += [Block(i + x0, i + x1, j + y0, j + y1) for x0, x1, y0, y1 in found]
        x, y = next_x + 1, next_y + 1
    return blocks


def _pins(old: list[bytes], new: list[bytes]) -> list[tuple[int, int]]:
    """The longest chain of lines that are unique on both sides and in the same order on both."""
    in_old, in_new = Counter(old), Counter(new)
    where = {line: y for y, line in enumerate(new) if in_new[line] == 1 and in_old.get(line) == 1}
    xs = [x for x, line in enumerate(old) if line in where]
    ys = [where[old[x]] for x in xs]
    ends: list[int] = []
    ranks = []
    for y in ys:
        rank = bisect_left(ends, y)
        ends[rank : rank + 1] = [y]
        ranks.append(rank)
    chain: list[tuple[int, int]] = []
    for x, y, rank in zip(reversed(xs), reversed(ys), reversed(ranks), strict=True):
        if rank == len(ends) - len(chain) - 1:
            chain.append((x, y))
    return chain[::-1]


def _myers(old: list[bytes], new: list[bytes], effort: int) -> tuple[list[Block], int]:
    """The blocks, and the effort left. Each row maps a diagonal, x - y, to the furthest x reached on it."""
    rows = [{1: 0}]
    related = not set(old).isdisjoint(new)
    while related and effort > 0:
        last, row = rows[-1], {}
        for diagonal in range(1 - len(rows), len(rows), 2):
            x = start = max(last.get(diagonal + 1, -1), last.get(diagonal - 1, -2) + 1)
            while x < len(old) and x - diagonal < len(new) and old[x] == new[x - diagonal]:
                x += 1
            row[diagonal] = x
            if (x, x - diagonal) == (len(old), len(new)):
                return _retrace(rows, diagonal), effort
            effort -= 1 + x - start
            if effort <= 0:
                break
        rows.append(row)
    return [Block(0, len(old), 0, len(new))], effort


def _retrace(rows: list[dict[int, int]], diagonal: int) -> list[Block]:
    blocks: list[Block] = []
    for row in reversed(rows[1:]):
        adds = row.get(diagonal + 1, -1) > row.get(diagonal - 1, -2)
        diagonal += 1 if adds else -1
        x = row[diagonal]
        y = x - diagonal
        end = (x, y + 1) if adds else (x + 1, y)
        if blocks and (blocks[-1].old_start, blocks[-1].new_start) == end:
            later = blocks.pop()
            end = (later.old_end, later.new_end)
        blocks.append(Block(x, end[0], y, end[1]))
    return blocks[::-1]

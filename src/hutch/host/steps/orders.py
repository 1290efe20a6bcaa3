"""What a guest is told to do so that one set of files becomes another. `channel/steps.py` has the records."""

import stat
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hutch.channel import actions, headers, steps
from hutch.channel.payloads import PIECE_BYTES
from hutch.channel.steps import pack
from hutch.contract.shape import Reply
from hutch.host.computers.link import Done, Link
from hutch.host.steps.capture import PATIENCE
from hutch.host.steps.entries import ZEROS, Difference, Entry, shown
from hutch.host.steps.ignoring import Folding
from hutch.host.steps.log import Log
from hutch.host.steps.marks import marks_for
from hutch.host.steps.recording import next_piece


class Work(NamedTuple):
    differences: list[Difference]
    """From the newest step, in path order."""
    skipped: list[str]
    marks: Sequence[tuple[bytes, bytes]]
    chunks: Mapping[bytes, bytes] = {}
    """Contents that the log lacks, by digest."""


class _Applied(Reply, frozen=True):
    failure: str | None


def _touched(difference: Difference, folding: Folding, now_ms: int) -> Difference:
    """What git ignores keeps its time, so that a stale build is not taken for a fresh one."""
    path, old, new = difference
    if new and new.is_file and not (old and old.content == new.content) and not folding.folds(difference):
        return Difference(path, old, new._replace(modified=now_ms * 10**6))
    return difference


def rewinding(log: Log, number: int, touch_ms: int | None = None) -> Work:
    differences = log.differences(log.newest, number)
    if touch_ms:
        folding = Folding(log, log.newest, number)
        differences = [_touched(each, folding, touch_ms) for each in differences]
    skipped = [shown(each.path) for each in differences if not each.is_recorded]
    return Work([each for each in differences if each.is_recorded], skipped, marks_for(log, "rewind", number))


def _order(kind: bytes, path: bytes, entry: Entry) -> bytes:
    numbers = b"%d %d %d %d %d" % (entry.mode, entry.user, entry.group, entry.size, entry.modified)
    return pack(kind, path, numbers, entry.link if entry.is_file else entry.content, entry.attributes)


def _essence(entry: Entry) -> tuple[int, bytes, bytes]:
    """What cannot be changed in place."""
    return stat.S_IFMT(entry.mode), entry.content, entry.link


def _records(log: Log, work: Work) -> Iterator[bytes]:
    """Folders get their modes last. Those above a change get them too, since a kill may have left one widened."""
    yield from (pack(kind, path) for kind, path in work.marks if kind == steps.MARK)
    for path, old, new in reversed(work.differences):
        if old and not (new and new.is_folder == old.is_folder):
            yield pack(steps.RMDIR if old.is_folder else steps.UNLINK, path)
    for path, old, new in work.differences:
        if new and new.is_folder:
            yield b"" if old and old.is_folder else pack(steps.MKDIR, path)
        elif new and old and _essence(old) == _essence(new):
            yield _order(steps.SET, path, new)
        elif new:
            yield _order(steps.PUT, path, new)
            for digest in [] if new.link else new.digests:
                data = None if digest == ZEROS else work.chunks.get(digest) or log.chunk(digest)
                yield pack(steps.DATA, data) if data else pack(steps.HOLE)
    wanted = {path: new for path, _, new in work.differences}
    above = {folder for parent in set(map(steps.parent, wanted)) for folder in (parent, *steps.ancestors(parent))}
    for path in sorted(above | wanted.keys(), reverse=True):
        if (entry := wanted[path] if path in wanted else log.entry(path, log.newest)) and entry.is_folder:
            yield _order(steps.SET, path, entry)
    yield from (pack(kind, path) for kind, path in work.marks if kind == steps.UNMARK)


async def stage(link: Link, roots: list[str], log: Log, work: Work) -> None:
    records, header = _records(log, work), headers.StepRoots(roots=roots)
    with link.open(actions.STEPS_STAGE, header, patience=PATIENCE) as exchange:
        while data := await next_piece(records, 4 * PIECE_BYTES):
            await exchange.send(data)
        exchange.end()
        await exchange.result(Done)


async def apply(link: Link, roots: list[str]) -> str | None:
    """Returns what went wrong with the first path that could not be changed."""
    applied, _ = await link.call(actions.STEPS_APPLY, headers.StepRoots(roots=roots), _Applied, patience=PATIENCE)
    return applied.failure and applied.failure[:1000]

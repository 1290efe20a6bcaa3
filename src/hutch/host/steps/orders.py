"""What a guest is told to do so that one set of files becomes another. `channel/steps.py` has the records."""

import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hutch.channel import actions, headers, steps
from hutch.channel.payloads import PIECE_BYTES
from hutch.channel.steps import pack
from hutch.contract.files import BASE_UNDONE, BASES_FOLDER, base_folder
from hutch.contract.shape import Reply
from hutch.contract.steps import Step
from hutch.host.computers.link import Done, Link
from hutch.host.steps.capture import PATIENCE
from hutch.host.steps.entries import ZEROS, Difference, Entry, shown
from hutch.host.steps.ignoring import Folding
from hutch.host.steps.log import Log
from hutch.host.steps.recording import in_thread


class Work(NamedTuple):
    differences: list[Difference]
    """From the newest step, in path order."""
    skipped: list[str]
    marks: Sequence[bytes]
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


def marks_for(log: Log, undone: Iterable[Step]) -> list[bytes]:
    """A base outlasts the undoing of its upload, and `hutch apply` would then take the user's edits out of their files.

    Where steps cover the bases, those go back by themselves.
    """
    if log.entry(BASES_FOLDER.encode(), log.newest):
        return []
    folders = {step.asked for step in undone if step.kind == "upload" and step.input.get("archive")}
    return [f"{base_folder(folder)}/{BASE_UNDONE}".encode() for folder in sorted(folders)]


def rewinding(log: Log, number: int, touch_ms: int | None = None) -> Work:
    differences = log.differences(log.newest, number)
    if touch_ms:
        folding = Folding(log, log.newest, number)
        differences = [_touched(each, folding, touch_ms) for each in differences]
    skipped = [shown(each.path) for each in differences if not each.is_recorded]
    return Work([each for each in differences if each.is_recorded], skipped, marks_for(log, log.steps(number)))


def _order(kind: bytes, path: bytes, entry: Entry) -> bytes:
    numbers = b"%d %d %d %d %d" % (entry.mode, entry.user, entry.group, entry.size, entry.modified)
    return pack(kind, path, numbers, entry.link if entry.is_file else entry.content, entry.attributes)


def _essence(entry: Entry) -> tuple[int, bytes, bytes]:
    """What cannot be changed in place."""
    return stat.S_IFMT(entry.mode), entry.content, entry.link


def _records(log: Log, work: Work) -> Iterator[bytes]:
    """Folders get their modes last. Those above a change get them too, since a kill may have left one widened."""
    yield from (pack(steps.MARK, path) for path in work.marks)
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


def _some(records: Iterator[bytes]) -> bytes:
    taken = bytearray()
    while len(taken) < 4 * PIECE_BYTES and (record := next(records, None)) is not None:
        taken += record
    return bytes(taken)


async def stage(link: Link, roots: list[str], log: Log, work: Work, passing: bool = False) -> None:
    records, header = _records(log, work), headers.StageRewind(roots=roots, passing=passing)
    with link.open(actions.STEPS_STAGE, header, patience=PATIENCE) as exchange:
        while data := await in_thread(_some, records):
            await exchange.send(data)
        exchange.end()
        await exchange.result(Done)


async def apply(link: Link, roots: list[str]) -> str | None:
    """Returns what went wrong with the first path that could not be changed."""
    applied, _ = await link.call(actions.STEPS_APPLY, headers.StepRoots(roots=roots), _Applied, patience=PATIENCE)
    return applied.failure and applied.failure[:1000]

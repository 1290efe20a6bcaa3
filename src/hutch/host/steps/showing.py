"""The operations that read steps. They use only the log, so a sleeping Computer stays asleep."""

import asyncio
import contextlib
import itertools
import os
import stat
from collections.abc import AsyncIterator, Iterator
from typing import TypeVar

from hutch.contract.errors import ComputerFileNotFoundError, InvalidRequestError, NotFoundError
from hutch.contract.limits import MAX_EDIT_FILE_BYTES
from hutch.contract.mounts import plain_path
from hutch.contract.steps import (
    CompareSteps,
    FollowSteps,
    ListSteps,
    ReadStep,
    Step,
    StepChange,
    StepEvent,
    StepList,
    StepReference,
)
from hutch.host.computers.computer import Computer
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request
from hutch.host.files import edits
from hutch.host.steps.entries import Difference, Entry, shown
from hutch.host.steps.ignoring import Folding
from hutch.host.steps.log import Log
from hutch.host.steps.recorder import Recorder
from hutch.host.steps.recording import in_thread

T = TypeVar("T")

_LOOK_SECONDS = 1
_PAGE = 200


def resolve(log: Log, number: int, *, listed: bool = False) -> int:
    """Unless it must be `listed`, it may be the step before the oldest, whose files are still there."""
    found = number if number >= 0 else log.newest + 1 + number
    if not max(log.oldest() - (not listed), 0) <= found <= log.newest:
        raise NotFoundError(f"There is no step {number}. Those that are kept are {log.oldest()} to {log.newest}.")
    return found


def _top(path: str | None) -> bytes:
    return plain_path(path or "").encode()


def _page(log: Log, path: str | None, after: int, limit: int) -> StepList:
    def touches(step: Step) -> bool:
        return path is None or any(each.is_shown for each in log.differences(step.number - 1, step.number, _top(path)))

    found = list(itertools.islice(filter(touches, log.steps(after)), limit + 1))
    return StepList(found[:limit], found[limit - 1].number if len(found) > limit else None)


def _compared(log: Log, asked: CompareSteps) -> Iterator[tuple[Difference, bool]]:
    """Each with whether git ignores it. A change of type is a deletion and an addition."""
    number = resolve(log, asked.step, listed=asked.since is None)
    since = number - 1 if asked.since is None else resolve(log, asked.since) if asked.since >= 0 else -1
    folding = Folding(log, since, number)
    for difference in log.differences(since, number, _top(asked.path)):
        path, old, new = difference
        is_replaced = old and new and stat.S_IFMT(old.mode) != stat.S_IFMT(new.mode)
        for part in [Difference(path, old, None), Difference(path, None, new)] if is_replaced else [difference]:
            if part.is_shown and (not (is_ignored := folding.folds(part)) or asked.ignored):
                yield part, is_ignored


def _change(difference: Difference, is_ignored: bool) -> StepChange:
    path, old, new = difference
    entry = new or old
    assert entry
    return StepChange(
        shown(path), "modified" if old and new else "added" if new else "deleted", entry.type, stat.S_IMODE(entry.mode),
        entry.size, is_ignored, None if shown(path).encode() == path else path,
    )  # fmt: skip


def _diff(log: Log, difference: Difference) -> bytes:
    def side(entry: Entry | None) -> edits.Side | None:
        if entry is None:
            return None
        is_large = entry.size > MAX_EDIT_FILE_BYTES
        return edits.Side(entry.mode, entry.content if is_large else b"".join(log.content(entry)), is_large)

    path, old, new = difference
    if not all(entry.is_file or entry.type == "symlink" for entry in (old, new) if entry):
        return b""
    return edits.git_diff(os.fsdecode(path), side(old), side(new))


async def from_thread(items: Iterator[T], at_once: int) -> AsyncIterator[T]:
    while batch := await in_thread(lambda: list(itertools.islice(items, at_once))):
        for item in batch:
            yield item


class StepViews:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    @handles("steps.list")
    async def list_steps(self, request: Request, computer: Computer, asked: ListSteps) -> StepList:
        async with self._recorder.reading(computer) as log:
            return await in_thread(_page, log, asked.path, asked.after, asked.limit)

    @handles("steps.get")
    async def get(self, request: Request, computer: Computer, asked: StepReference) -> Step:
        async with self._recorder.reading(computer) as log:
            return await in_thread(lambda: next(log.steps(resolve(log, asked.step, listed=True) - 1)))

    @handles("steps.follow")
    async def follow(self, request: Request, computer: Computer, asked: FollowSteps) -> AsyncIterator[StepEvent]:
        recording, after = self._recorder.of(computer), asked.after
        while True:
            computer.check_exists()
            await self._recorder.catch_up(computer)
            while after < recording.newest:
                async with self._recorder.opened(computer) as log:
                    page = await in_thread(_page, log, asked.path, after, _PAGE)
                    after = log.newest if page.next_after is None else page.next_after
                for step in page.steps:
                    yield StepEvent(step)
            yield StepEvent(None)
            if after >= recording.newest:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(recording.grew.wait(), _LOOK_SECONDS)

    @handles("steps.changes")
    async def changes(self, request: Request, computer: Computer, asked: CompareSteps) -> AsyncIterator[StepChange]:
        async with self._recorder.reading(computer) as log:
            async for change in from_thread(itertools.starmap(_change, _compared(log, asked)), 1000):
                yield change

    @handles("steps.patch")
    async def patch(self, request: Request, computer: Computer, asked: CompareSteps) -> AsyncIterator[bytes]:
        async with self._recorder.reading(computer) as log:
            texts = (_diff(log, difference) for difference, _ in _compared(log, asked))
            async for text in from_thread(filter(None, texts), 4):
                yield text

    @handles("steps.read")
    async def read(self, request: Request, computer: Computer, asked: ReadStep) -> AsyncIterator[bytes]:
        path = _top(asked.path) if asked.raw_path is None else asked.raw_path
        async with self._recorder.reading(computer) as log:
            entry = await in_thread(lambda: log.entry(path, resolve(log, asked.step)))
            if not (entry and entry.mode):
                raise ComputerFileNotFoundError(f"Step {asked.step} has no {shown(path)}.")
            if entry.is_folder:
                raise InvalidRequestError(f"{shown(path)} is a folder. Name a file in it.")
            async for chunk in from_thread(filter(None, log.content(entry)), 4):
                yield chunk

"""Taking a plan's steps on one guest, with content from the other. The host holds no more of it than a window."""

import asyncio
from collections.abc import Iterator, Mapping
from typing import Annotated

from msgspec import Meta

from hutch.channel import actions, headers, versions
from hutch.contract.errors import BackendUnavailableError
from hutch.contract.shape import Offset, Reply
from hutch.host.computers.exchange import Exchange
from hutch.host.computers.link import Done, Link
from hutch.host.workspace.plan import Step

_BATCH_STEPS = 2000
_BATCH_NAME_BYTES = 512 * 1024
_PATIENCE = 600
"""Seconds. Before it answers, a guest may have to read or flush a large file."""
_SLOWEST_BYTES_A_SECOND = 16 * 1024


class _Applied(Reply, frozen=True):
    skipped: list[tuple[Offset, Annotated[str, Meta(max_length=200)]]]


def _size(step: Step) -> int:
    return versions.size_of(step.new) if versions.needs_content(step.old, step.new) else 0


def batches(steps: list[Step]) -> Iterator[list[Step]]:
    """Each is recorded when it is done, so a cut costs one at most. Each ends with the first file that is resumable."""
    batch: list[Step] = []
    names = content = 0
    for step in steps:
        batch.append(step)
        names, content = names + sum(map(len, step)), content + _size(step)
        if len(batch) == _BATCH_STEPS or names > _BATCH_NAME_BYTES or content >= versions.RESUMABLE_BYTES:
            yield batch
            batch, names, content = [], 0, 0
    if batch:
        yield batch


async def take(batch: list[Step], source: Link, target: Link, staged: Mapping[str, int]) -> dict[Step, str]:
    """Returns the steps that the target did not take, and why."""
    steps, wanted, total = [], [], 0
    for step in batch:
        detail = step.aside
        if versions.needs_content(step.old, step.new):
            size = _size(step)
            offset = min(staged.get(versions.digest_of(step.new).decode(), 0), size)
            detail = b"%d" % offset
            wanted.append(versions.pack(step.path, detail, b"%d" % size))
            total += versions.TIME_BYTES + size - offset
        steps.append(versions.pack(step.path, step.old, step.new, detail))
    try:
        async with asyncio.timeout(_PATIENCE + total / _SLOWEST_BYTES_A_SECOND):
            with target.open(actions.WORKSPACE_APPLY, headers.Empty(), b"".join(steps), patience=_PATIENCE) as applying:
                if wanted:
                    await _relay(source, b"".join(wanted), total, applying)
                applied, _ = await applying.result(_Applied)
    except TimeoutError:
        raise BackendUnavailableError("The workspace's files were copied too slowly. Try again.") from None
    if any(index >= len(batch) for index, _ in applied.skipped):
        raise target.drop("an answer about a step that it was not given")
    return {batch[index]: reason for index, reason in applied.skipped}


async def _relay(source: Link, wanted: bytes, total: int, applying: Exchange) -> None:
    with source.open(actions.WORKSPACE_SEND, headers.Empty(), wanted) as sending:
        async for piece in sending:
            if (total := total - len(piece)) < 0:
                raise source.drop("more content than was asked for")
            await applying.send(piece)
        await sending.result(Done)
    if total:
        raise source.drop("less content than was asked for")

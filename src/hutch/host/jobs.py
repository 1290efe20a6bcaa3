"""What commands and processes share: starting a job in a guest, and seeing it through dropped connections."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

from msgspec import Meta

from hutch.contract.errors import HutchError
from hutch.contract.seam import Carriage
from hutch.contract.shape import Offset, Reply
from hutch.host import egress, workspace
from hutch.host.guest import Guest, GuestLost
from hutch.host.link import LinkLost

_STDIN_PIECE_BYTES = 512 * 1024
_SpillPath = Annotated[str, Meta(pattern=r"\A/[!-\\^-~]{1,80}\Z")]


class Report(Reply, frozen=True):
    """A guest's word on a job."""

    ended: bool
    drained: bool
    exit_code: Annotated[int, Meta(ge=0, le=255)] | None
    reason: Literal["exit", "timeout", "cancelled", "out_of_memory", "refused"]
    totals: Annotated[list[Offset], Meta(min_length=1, max_length=2)]
    kept: Annotated[list[Offset], Meta(max_length=2)] = []
    files: Annotated[list[_SpillPath | None], Meta(max_length=2)] = []


class _Written(Reply, frozen=True):
    open: bool


def environment(guest: Guest, carriage: Carriage | None = None) -> dict[str, str]:
    """The variables that the host gives a command, a process or a terminal. The guest adds its image's beneath."""
    return egress.environment(guest) | guest.computer.plan.env | (carriage.env if carriage else {})


async def start(
    guest: Guest, header: dict[str, Any], carriage: Carriage | None, patience: float | None
) -> tuple[Report, bytes]:
    """Start the job `header["key"]`. The request is sent until it is answered: the guest starts each key only once."""
    header = {**header, "env": environment(guest, carriage), "forget": guest.released()}
    stdin = (carriage and carriage.stdin) or b""
    if carriage and (carriage.stdin is not None or carriage.open_stdin):
        header["stdin"] = "open" if carriage.open_stdin or len(stdin) > _STDIN_PIECE_BYTES // 2 else "whole"
        if header["stdin"] == "open" and stdin:
            guest.computer.core.spawn(feed(guest, header["key"], carriage))
            stdin = b""
    return await insist(guest, "spawn-process", "jobs.start", header, Report, stdin, patience)


async def insist(
    guest: Guest, kind: str, action: str, header: dict[str, Any], shape: Any, body: bytes, patience: float | None
) -> tuple[Any, bytes]:
    """Make a request that is safe to repeat, until it is answered or the guest is lost (GuestLost)."""
    while True:
        link = await guest.reach()
        try:
            return await link.call(kind, action, header, shape, body, patience=patience)
        except LinkLost as error:
            if not link.closed:
                link.drop(str(error))


async def write(guest: Guest, key: str, offset: int, data: bytes, end: bool) -> bool:
    """Write to a job's stdin, and say whether it takes more."""
    header = {"key": key, "offset": offset, "end": end}
    written, _ = await insist(guest, "terminal-input", "jobs.write", header, _Written, data, None)
    return bool(written.open)


async def feed(guest: Guest, key: str, carriage: Carriage) -> None:
    """Deliver a stdin that is too long for the request that starts its job."""
    stdin = carriage.stdin or b""
    for offset in range(0, len(stdin), _STDIN_PIECE_BYTES):
        end = offset + _STDIN_PIECE_BYTES >= len(stdin) and not carriage.open_stdin
        if not await write(guest, key, offset, stdin[offset : offset + _STDIN_PIECE_BYTES], end):
            return


async def look(guest: Guest, key: str) -> Report | None:
    """What the guest says of a job now; None if it cannot be asked."""
    with contextlib.suppress(GuestLost, LinkLost, HutchError, TimeoutError):
        async with asyncio.timeout(5):
            return (await (await guest.link()).call("quiesce", "jobs.wait", {"key": key}, Report))[0]
    return None


async def follow(
    guest: Guest, key: str, offsets: list[int], paces: bool
) -> AsyncGenerator[tuple[int, int, bytes], None]:
    """A job's output as (log's index, offset, bytes), until no more will come. `offsets` moves along with it."""
    while True:
        link = await guest.reach()
        header = {"key": key, "offsets": offsets, "paces": paces}
        with contextlib.suppress(LinkLost), link.open("spawn-process", "jobs.follow", header, patience=None) as output:
            async for piece in output:
                index, offset, data = piece[0], int.from_bytes(piece[1:9]), piece[9:]
                if index >= len(offsets) or not offsets[index] <= offset < 2**53 or not data:
                    raise link.drop("malformed output")
                offsets[index] = offset + len(data)
                yield index, offset, data
            return


async def bring_back(guest: Guest) -> tuple[bool, list[str]]:
    """After a job's exit: whether its file changes are in the Computer, and what to tell the caller about them."""
    if not guest.attached:
        return True, []
    try:
        return True, await workspace.pull(guest)
    except (HutchError, LinkLost, GuestLost) as error:
        return False, [f"its file changes are still on {guest.backend_id}: {str(error) or 'the guest was lost'}"]

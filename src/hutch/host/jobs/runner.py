"""What every kind of job works with, and the requests to a guest that they share."""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from hutch.channel import actions, envelope, headers
from hutch.contract.errors import HutchError, InvalidRequestError
from hutch.contract.seam import Carriage
from hutch.contract.shape import Offset, Reply
from hutch.host.computers.computer import Computer
from hutch.host.computers.guest import Guest
from hutch.host.core.clock import Clock
from hutch.host.core.errors import GuestLost
from hutch.host.core.tasks import Tasks
from hutch.host.jobs.hooks import HookCaller
from hutch.host.ledger import Ledger
from hutch.host.network.egress import Egress
from hutch.host.steps.recorder import Recorder
from hutch.host.workspace.sync import Workspaces

_STDIN_PIECE_BYTES = 512 * 1024
_CARRIED_BYTES = envelope.MAX_PAYLOAD_BYTES - 160 * 1024
"""Of the variables, as JSON, and stdin in the request that starts a job. The rest is for the longest command."""
_SpillPath = Annotated[str, Meta(pattern=r"\A/[!-\\^-~]{1,80}\Z")]


class Report(Reply, frozen=True):
    """A guest's word on a job."""

    ended: bool
    drained: bool
    """Nothing more will be added to its output."""
    exit_code: Annotated[int, Meta(ge=0, le=255)] | None
    reason: Literal["exit", "timeout", "cancelled", "out_of_memory", "refused"]
    totals: Annotated[list[Offset], Meta(min_length=1, max_length=3)]
    kept: Annotated[list[Offset], Meta(max_length=2)] = []
    files: Annotated[list[_SpillPath | None], Meta(max_length=2)] = []
    turns: Annotated[list[tuple[Literal[0, 1], Offset]], Meta(max_length=1000)] = []
    restarts: Offset = 0
    restarting_after: Annotated[int, Meta(ge=0, le=255)] | None = None
    fresh: bool = False
    """Its session's program was started for it."""


class _Written(Reply, frozen=True):
    open: bool


@dataclass(frozen=True)
class Runner:
    ledger: Ledger
    tasks: Tasks
    clock: Clock
    hooks: HookCaller
    egress: Egress
    workspaces: Workspaces
    steps: Recorder

    def environment(self, computer: Computer, guest: Guest, carriage: Carriage | None) -> dict[str, str]:
        """The variables that the host gives a job. The guest adds its image's beneath."""
        if computer.plan.extend_env:
            guest.require_release(2, "`extendEnv`")
        return self.egress.environment(computer, guest) | computer.plan.env | (carriage.env if carriage else {})

    def check_fits(self, computer: Computer, guest: Guest, carriage: Carriage | None) -> None:
        if (size := len(msgspec.json.encode(self.environment(computer, guest, carriage)))) > _CARRIED_BYTES:
            raise InvalidRequestError(
                f"The plan's `env` and this one come to {size} bytes as JSON, in which a control character takes six, "
                f"and the limit is {_CARRIED_BYTES}. Nothing was run. Send large values as stdin or in a file."
            )

    async def start(
        self, computer: Computer, guest: Guest, header: headers.StartJob, carriage: Carriage | None,
        patience: float | None,
    ) -> tuple[Report, bytes]:  # fmt: skip
        """The request is sent until it is answered: the guest starts each key only once."""
        action, header["forget"] = actions.JOBS_START, guest.take_released()
        if "session" in header:
            action, header["ownEnv"] = actions.SESSIONS_RUN, carriage.env if carriage else {}
        header["env"] = self.environment(computer, guest, None if "session" in header else carriage)
        stdin = (carriage and carriage.stdin) or b""
        if carriage and (carriage.stdin is not None or carriage.open_stdin):
            room = min(_STDIN_PIECE_BYTES // 2, _CARRIED_BYTES - len(msgspec.json.encode(header["env"])))
            header["stdin"] = "open" if carriage.open_stdin or len(stdin) > room else "whole"
            if header["stdin"] == "open" and stdin:
                self.tasks.spawn(feed(guest, header["key"], carriage))
                stdin = b""
        return await guest.call_until_answered(action, header, Report, stdin, patience=patience)

    async def bring_back(self, computer: Computer, guest: Guest) -> tuple[bool, list[str]]:
        """After a job's exit: whether its file changes are in the Computer, and what to tell the caller about them."""
        if not guest.attached:
            return True, []
        try:
            return True, await self.workspaces.pull(computer, guest)
        except (GuestLost, HutchError) as error:
            return False, [f"its file changes are still on {guest.backend_id}: {error}"]


async def wait(guest: Guest, key: str, until: Literal["ended", "drained"]) -> tuple[Report, bytes]:
    header = headers.WaitForJob(key=key, until=until)
    return await guest.call_until_answered(actions.JOBS_WAIT, header, Report, patience=None)


async def look(guest: Guest, key: str) -> Report | None:
    """What the guest says of a job now; None if it cannot be asked."""
    return await guest.try_call(actions.JOBS_WAIT, headers.WaitForJob(key=key), Report, 5)


async def write(guest: Guest, key: str, offset: int, data: bytes, end: bool) -> bool:
    """Write to a job's stdin, and say whether it takes more."""
    header = headers.WriteStdin(key=key, offset=offset, end=end)
    return (await guest.call_until_answered(actions.JOBS_WRITE, header, _Written, data, patience=None))[0].open


async def feed(guest: Guest, key: str, carriage: Carriage) -> None:
    """Deliver a stdin that is too long for the request that starts its job."""
    stdin = carriage.stdin or b""
    for offset in range(0, len(stdin), _STDIN_PIECE_BYTES):
        end = offset + _STDIN_PIECE_BYTES >= len(stdin) and not carriage.open_stdin
        if not await write(guest, key, offset, stdin[offset : offset + _STDIN_PIECE_BYTES], end):
            return


async def follow(
    guest: Guest, key: str, offsets: list[int], paces: bool
) -> AsyncGenerator[tuple[int, int, bytes], None]:
    """A job's output as (log's index, offset, bytes), until no more will come. `offsets` moves along with it."""
    while True:
        link = await guest.reach()
        header = headers.FollowJob(key=key, offsets=offsets, paces=paces)
        with contextlib.suppress(GuestLost), link.open(actions.JOBS_FOLLOW, header, patience=None) as output:
            async for piece in output:
                index, offset, data = piece[0], int.from_bytes(piece[1:9]), piece[9:]
                if index >= len(offsets) or not offsets[index] <= offset < 2**53 or not data:
                    raise link.drop("malformed output")
                offsets[index] = offset + len(data)
                yield index, offset, data
            return

"""Where a named shell is, and what a command has left running."""

from typing import Annotated

from msgspec import Meta

from hutch.contract.operation import Operation
from hutch.contract.shape import Input, Path, Reply, RequestId, SessionName

MAX_LEFT_RUNNING = 8


class DescribeShell(Input, frozen=True):
    shell: SessionName
    request_id: Annotated[RequestId, Meta(description="A command that has just ended, in any shell.")] | None = None


class LeftRunning(Reply, frozen=True):
    pid: int
    command: Annotated[str, Meta(max_length=120)]


class ShellState(Reply, frozen=True):
    cwd: Annotated[Path, Meta(description="Its folder. If it does not live, `startCwd`.")]
    start_cwd: Annotated[Path, Meta(description="Where commands start.")]
    home: Annotated[str, Meta(max_length=4096)]
    left_running: Annotated[list[LeftRunning], Meta(max_length=MAX_LEFT_RUNNING, description="By that command.")]
    boot: Annotated[str, Meta(description="It changes when the Computer has slept, or lost its guest.")] = ""


OPERATIONS = (
    # Not `reads`, so that with an Idempotency-Key it gives its first reply again.
    Operation(
        "shells.describe", DescribeShell, ShellState, "Say where a named shell is, and what a command left running.",
        effect="repeatable",
    ),
)  # fmt: skip

"""What runs in a Computer now, by the process ids that its own programs see."""

from typing import Annotated, Literal

from msgspec import Meta

from hutch.contract.operation import Operation
from hutch.contract.shape import Input, Offset, Reply

_Id = Annotated[str, Meta(min_length=1, max_length=256)]


class ListRunning(Input, frozen=True):
    id: Annotated[_Id, Meta(description="Only this one. It is found for a moment after its end too.")] | None = None


class Running(Reply, frozen=True):
    id: Annotated[_Id, Meta(description="A command's request id, or a process's or a terminal's id.")]
    kind: Literal["command", "process", "terminal"]
    pid: Annotated[Offset, Meta(description="Of its first process.")]
    output_bytes: Annotated[list[Offset], Meta(min_length=1, max_length=3, description="Of each stream, so far.")]
    input_bytes: Offset


class RunningList(Reply, frozen=True):
    running: list[Running]


OPERATIONS = (
    Operation(
        "running.list", ListRunning, RunningList, "List the commands, processes and terminals that run, with pids.",
        keeps_awake=False,
    ),
)  # fmt: skip

"""A Computer's history: its commands, and beside them whatever else was asked that changes it."""

from typing import Annotated, Literal

from msgspec import Meta

from hutch.contract.commands import CommandStatus, EndReason
from hutch.contract.limits import MAX_ENTRIES
from hutch.contract.operation import ChangeKind, Operation
from hutch.contract.shape import Input, Reply, whole

HistoryKind = Literal["command", "cell", "process", ChangeKind]
HistoryReason = Literal[EndReason, "sleep"]
_Place = Annotated[str, Meta(pattern=whole(r"[0-9]{1,15}\.[0-9]{1,15}"), description="The `id` of an entry.")]


class ListHistory(Input, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=MAX_ENTRIES)] = 50
    before: _Place | None = None
    kinds: Annotated[tuple[HistoryKind, ...], Meta(max_length=32, description="Default: all.")] | None = None
    status: Annotated[Literal["running", "failed"], Meta(description="`failed` includes the unknown.")] | None = None
    search: Annotated[str, Meta(max_length=512, description="Text that `asked` holds, in either ASCII case.")] = ""


class HistoryEntry(Reply, frozen=True):
    id: str
    kind: HistoryKind
    asked: Annotated[str, Meta(description="The command, the code, the paths, the snapshot or the step.")]
    status: Annotated[CommandStatus, Meta(description="Of a process, whether it was started.")]
    started_at: int
    ended_at: int | None
    error: Annotated[str | None, Meta(description="The code with which it was refused.")]
    request_id: Annotated[str | None, Meta(description="Of a command or a cell, as is all that follows.")]
    exit_code: int | None
    reason: HistoryReason | None
    cwd: str | None
    backend: str | None


class HistoryList(Reply, frozen=True):
    entries: list[HistoryEntry]
    next_before: str | None


OPERATIONS = (
    Operation(
        "history.list", ListHistory, HistoryList,
        "Page through commands, changes to files, process starts and restores, newest first.", keeps_awake=False,
    ),
)  # fmt: skip

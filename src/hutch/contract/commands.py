"""Commands: run once, within a time, with a bounded result."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from hutch.contract.limits import DEFAULT_TIMEOUT_MS, MAX_ENTRIES, OWNER_BUDGET_MS
from hutch.contract.operation import Operation
from hutch.contract.seam import Budget
from hutch.contract.shape import AsUser, BackendId, CommandText, Input, Offset, Path, Reply, RequestId, SessionName

CommandStatus = Literal["accepted", "running", "succeeded", "failed", "unknown", "expired"]
EndReason = Literal["exit", "timeout", "cancelled", "out_of_memory", "lost"]
StreamName = Literal["stdout", "stderr"]

FRESH_SHELLS = ("bash", "sh", "auto")
_FRESH = "`bash`, `sh`, or `auto` (bash if the image has it) is a fresh shell."
_NAMED = "A named shell keeps its folder, variables, functions and jobs."


class CommandRequest(AsUser, frozen=True):
    command: CommandText
    cwd: Annotated[Path, Meta(description="Default: /workspace.")] | None = None
    backend: BackendId | None = None
    timeout_ms: Annotated[int, Meta(ge=1, le=OWNER_BUDGET_MS, description="Default: 10000.")] | None = None
    request_id: RequestId | None = None
    shell: Annotated[SessionName, Meta(description=_NAMED)] | None = None
    _added = ("shell",)


class StreamRequest(CommandRequest, frozen=True):
    shell: Annotated[SessionName, Meta(description=f"{_FRESH} Any other is the name of one. {_NAMED}")] = "bash"
    whole_budget: Annotated[bool, Meta(description="With no `timeoutMs`, allow the caller's whole budget.")] = False
    stdout_offset: Annotated[Offset, Meta(description="Where to resume after a dropped connection.")] = 0
    stderr_offset: Offset = 0
    login: Annotated[bool, Meta(description="A fresh shell reads the profiles first, as at a login.")] = False
    _added = ("login",)


class Truncation(Reply, frozen=True):
    stream: StreamName
    kept_bytes: int
    total_bytes: int


class CommandOutput(Reply, frozen=True):
    status: Literal["completed", "failed", "cancelled"]
    exit_code: int
    stdout: str
    stderr: str
    truncated: Annotated[bool, Meta(extra_json_schema={"const": False})] | list[Truncation]


class ModelResult(Reply, frozen=True):
    """A command's result as a model sees it."""

    status: CommandStatus
    output: CommandOutput | None


class CommandResult(Reply, frozen=True):
    request_id: str
    status: CommandStatus
    output: CommandOutput | None


class OutputChunk(Reply, frozen=True):
    """Bytes as the command printed them. An `offset` past the bytes seen so far means that some are no longer kept."""

    stream: StreamName
    offset: int
    data: bytes


class CommandEvent(Reply, frozen=True, omit_defaults=True):
    """One of: output, the result (always last), or nothing (the first, sent once the command is admitted)."""

    chunk: OutputChunk | None = None
    result: CommandResult | None = None


class CommandReference(Input, frozen=True):
    request_id: RequestId


class FollowCommand(CommandReference, frozen=True):
    stdout_offset: Offset = 0
    stderr_offset: Offset = 0


class CommandInput(Input, frozen=True):
    request_id: RequestId
    offset: Annotated[Offset, Meta(description="Bytes sent before these. Bytes sent twice are delivered once.")]
    data: Annotated[bytes, Meta(max_length=512 * 1024)] = b""
    end: bool = False


class InputTaken(Reply, frozen=True):
    open: Annotated[bool, Meta(description="False once the command takes no more.")]


class ListCommands(Input, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=MAX_ENTRIES)] = 50
    before: Annotated[Offset, Meta(description="The `nextBefore` of the page before.")] | None = None


class CommandRecord(Reply, frozen=True, omit_defaults=True):
    request_id: str
    command: str
    cwd: str | None
    backend: str
    status: CommandStatus
    exit_code: int | None
    reason: EndReason | None
    started_at: int
    ended_at: int | None
    session: Annotated[str | None, Meta(description="`shell:NAME`, or for a cell `LANGUAGE:CONTEXT`.")] = None


class CommandList(Reply, frozen=True):
    commands: list[CommandRecord]
    next_before: int | None


def model_result(result: CommandResult) -> ModelResult:
    return ModelResult(result.status, result.output)


def command_request_shape(budget: Budget) -> type[Any]:
    """The input of `bash` and `exec` with `timeoutMs` bounded by `budget`, for a schema or for strict decoding."""
    timeout = Annotated[int, Meta(ge=1, le=budget.maximum_time_ms)]
    field = ("timeout_ms", timeout, min(DEFAULT_TIMEOUT_MS, budget.maximum_time_ms))
    return msgspec.defstruct("CommandRequest", [field], bases=(CommandRequest,))


_RUNS = (
    "Each call is a fresh shell with empty stdin. Keeps 64 KiB of each stream. Times out after 10 s unless timeoutMs "
    "says otherwise; start servers as processes."
)

OPERATIONS = (
    Operation(
        "bash", CommandRequest, CommandResult, f"Run a command with bash. {_RUNS}",
        effect="repeatable", tool="bash", destructive=True, carries=True,
    ),
    Operation(
        "exec", CommandRequest, CommandResult, f"Run a command with the lighter POSIX sh. {_RUNS}",
        effect="repeatable", tool="exec", destructive=True, carries=True,
    ),
    Operation(
        "commands.stream", StreamRequest, CommandEvent, "Run a command and stream all of its output, then its result.",
        effect="repeatable", mode="events", destructive=True, carries=True,
    ),
    Operation(
        "commands.follow", FollowCommand, CommandEvent, "Watch a command's output, then get its result. Runs nothing.",
        mode="events", keeps_awake=False,
    ),
    Operation(
        "commands.input", CommandInput, InputTaken, "Write to a command whose carriage left stdin open.",
        effect="repeatable", needs_carriage=True,
    ),
    Operation(
        "commands.status", CommandReference, CommandResult, "A command's result so far. Runs nothing.",
        keeps_awake=False,
    ),
    Operation(
        "commands.cancel", CommandReference, CommandResult,
        "End a command and all of its descendants, or keep it from starting.",
        effect="repeatable", destructive=True,
    ),
    Operation(
        "commands.list", ListCommands, CommandList, "Page through the history of commands, newest first.",
        keeps_awake=False,
    ),
)  # fmt: skip

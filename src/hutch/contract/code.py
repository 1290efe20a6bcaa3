"""The code interpreter: cells that run once each, in a context that keeps its state."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from hutch.contract.commands import CommandReference, CommandStatus, OutputChunk, Truncation
from hutch.contract.limits import OWNER_BUDGET_MS
from hutch.contract.operation import Operation
from hutch.contract.shape import AsUser, BackendId, Empty, Input, Offset, Path, Reply, RequestId, SessionName, whole

MAX_CODE_LENGTH = 131_072
MAX_RESULTS_BYTES = 8 * 1024 * 1024
"""All results of one cell, as JSON."""
DEFAULT_CELL_TIMEOUT_MS = 60_000

Language = Literal["python", "javascript", "typescript", "r", "java", "bash"]


class CodeContext(Input, frozen=True):
    language: Language = "python"
    context: SessionName = "default"
    backend: BackendId | None = None


class RunCode(AsUser, frozen=True):
    code: Annotated[str, Meta(pattern=whole(r"[^\x00]*"), max_length=MAX_CODE_LENGTH)]
    language: Language = "python"
    context: Annotated[SessionName, Meta(description="Cells of one language and context share their state.")] = (
        "default"
    )
    cwd: Annotated[Path, Meta(description="Go there first, and stay.")] | None = None
    backend: BackendId | None = None
    timeout_ms: Annotated[int, Meta(ge=1, le=OWNER_BUDGET_MS, description="Default: 60000.")] | None = None
    request_id: RequestId | None = None
    start_in: Annotated[Path, Meta(description="Where a new context starts. Default: /workspace.")] | None = None


class StreamCode(RunCode, frozen=True):
    stdout_offset: Annotated[Offset, Meta(description="Where to resume after a dropped connection.")] = 0
    stderr_offset: Offset = 0
    results_seen: Offset = 0


class CodeError(Reply, frozen=True):
    name: str
    value: str
    traceback: str


class CodeResult(Reply, frozen=True):
    request_id: str
    status: CommandStatus
    stdout: str
    stderr: str
    results: Annotated[list[dict[str, Any]], Meta(description="Each thing shown, by MIME type. Pictures are base64.")]
    error: CodeError | None
    truncated: Annotated[bool, Meta(extra_json_schema={"const": False})] | list[Truncation]
    restarted: Annotated[bool, Meta(description="The context had lost its state, and started afresh for this cell.")]


class CodeEvent(Reply, frozen=True, omit_defaults=True):
    """One of: output, a thing shown, the result (always last), or nothing (the first, once the cell is admitted)."""

    chunk: OutputChunk | None = None
    shown: dict[str, Any] | None = None
    result: CodeResult | None = None


OPERATIONS = (
    Operation(
        "code.run", RunCode, CodeResult, "Run a cell of Python, JavaScript or bash in a context that keeps its state.",
        effect="repeatable", destructive=True, carries=True,
    ),
    Operation(
        "code.stream", StreamCode, CodeEvent, "Run a cell, and stream its output and what it shows, then its result.",
        effect="repeatable", mode="events", destructive=True, carries=True,
    ),
    Operation("code.status", CommandReference, CodeResult, "A cell's result so far. Runs nothing.", keeps_awake=False),
    Operation(
        "code.interrupt", CodeContext, Empty, "Cancel a context's cells. Its state is kept.",
        effect="once", destructive=True,
    ),
    Operation("code.reset", CodeContext, Empty, "End a context, with its state.", effect="once", destructive=True),
)  # fmt: skip

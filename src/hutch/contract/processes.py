"""Processes: commands that run for as long as they like, with a log."""

from typing import Annotated, Literal

from msgspec import Meta

from hutch.contract.limits import DEFAULT_TIMEOUT_MS, MAX_OUTPUT_BYTES, MAX_PATTERN_LENGTH, OWNER_BUDGET_MS
from hutch.contract.operation import Operation
from hutch.contract.seam import Liveness
from hutch.contract.shape import AsUser, BackendId, CommandText, Empty, Input, Offset, Path, Port, Reply

_Scope = Annotated[str, Meta(min_length=1, max_length=512)]
_ProcessId = Annotated[str, Meta(min_length=1, max_length=256)]
Restart = Literal["wake", "always"]
_RESTART = "`wake`: start it again at each wake, in forks too, until it is killed. `always`: also whenever it fails."


class StartProcess(AsUser, frozen=True):
    command: CommandText
    cwd: Annotated[Path, Meta(description="Default: /workspace.")] | None = None
    port: Annotated[Port, Meta(description="A port that it will listen on, to admit for preview.")] | None = None
    backend: BackendId | None = None
    request_id: Annotated[str, Meta(min_length=1, max_length=256)] | None = None
    request_scope: _Scope = "default"
    restart: Annotated[Restart, Meta(description=_RESTART)] | None = None
    open_stdin: Annotated[bool, Meta(description="Leave its stdin open for `processes.write`.")] = False
    terminal: Annotated[bool, Meta(description="Run it on a terminal, to which `processes.write` types.")] = False
    _added = ("restart", "open_stdin", "terminal")


class Process(Reply, frozen=True, omit_defaults=True):
    id: str
    port: int | None
    command: str
    cwd: str | None
    state: Liveness
    exit_code: int | None
    sync: Literal["synced", "pending", "unknown"] | None
    started_at: int
    ended_at: int | None
    restart: Restart | None = None
    restarts: Annotated[int, Meta(description="How often it has been started again.")] = 0
    stopped: Annotated[bool, Meta(description="A kill or a sleep ended it.")] = False
    restarting_after: Annotated[int, Meta(description="Between two runs, the last one's exit code.")] | None = None


class ListProcesses(Input, frozen=True):
    request_scope: _Scope = "default"


class ProcessList(Reply, frozen=True):
    processes: list[Process]


class ScopeList(Reply, frozen=True):
    scopes: list[str]


class ProcessReference(Input, frozen=True):
    id: _ProcessId


class ProcessKilled(Reply, frozen=True):
    process: Process
    signalled: bool


class WriteInput(Input, frozen=True):
    id: _ProcessId
    data: Annotated[str, Meta(description="Up to 128 KiB. No newline is added.")] = ""
    end: Annotated[bool, Meta(description="Then close its stdin, or on a terminal type Ctrl+D.")] = False
    encoding: Literal["utf-8", "base64"] = "utf-8"


class InputWritten(Reply, frozen=True):
    bytes: Offset
    open: Annotated[bool, Meta(description="It takes more input.")]
    log_offset: Annotated[Offset, Meta(description="Where its log ended before this write. Its answer starts here.")]


class ReadLogs(Input, frozen=True):
    id: _ProcessId
    offset: Annotated[Offset, Meta(description="A `nextOffset` to go on from. Default: the log's end.")] | None = None
    limit: Annotated[int, Meta(ge=4, le=MAX_OUTPUT_BYTES, description="In bytes.")] = 16_384


class FollowLogs(Input, frozen=True):
    id: _ProcessId
    offset: Offset = 0


class ProcessLogs(Reply, frozen=True):
    """A window of stdout and stderr, interleaved as they were printed. Offsets count every byte ever printed."""

    text: str
    offset: int
    next_offset: int
    total_bytes: int
    dropped_bytes: Annotated[int, Meta(description="Bytes at the log's start that are no longer kept.")]


class WaitForProcess(Input, frozen=True):
    """With neither `port` nor `log`, waits for the exit."""

    id: _ProcessId
    port: Annotated[Port, Meta(description="Wait until something listens on this port.")] | None = None
    log: Annotated[str, Meta(min_length=1, max_length=MAX_PATTERN_LENGTH, description="Wait for this text.")] | None = (
        None
    )
    timeout_ms: Annotated[int, Meta(ge=0, le=OWNER_BUDGET_MS)] = DEFAULT_TIMEOUT_MS
    offset: Annotated[Offset, Meta(description="Look for `log` only from here on.")] = 0
    _added = ("offset",)


class ProcessWaited(Reply, frozen=True):
    reason: Literal["exit", "port", "log", "timeout"]
    process: Process


OPERATIONS = (
    Operation(
        "processes.start", StartProcess, Process, "Start a long-running command, such as a server. At most 16 run.",
        effect="repeatable", tool="start_process", destructive=True, carries=True, in_history="process",
    ),
    Operation(
        "processes.list", ListProcesses, ProcessList, "List processes and their state.",
        tool="list_processes", keeps_awake=False,
    ),
    Operation("processes.scopes", Empty, ScopeList, "List the request scopes that have processes.", keeps_awake=False),
    Operation(
        "processes.get", ProcessReference, Process, "A process's state now. Consumes none of its output.",
        keeps_awake=False,
    ),
    Operation(
        "processes.kill", ProcessReference, ProcessKilled, "End a process and its children: TERM, then KILL after 3 s.",
        effect="repeatable", tool="kill_process", destructive=True,
    ),
    Operation(
        "processes.write", WriteInput, InputWritten, "Write to a process that has `openStdin` or a `terminal`.",
        effect="once", destructive=True,
    ),
    Operation(
        "processes.logs", ReadLogs, ProcessLogs, "Read up to 64 KiB of a process's output. The last 1 MiB is kept.",
        tool="process_logs", keeps_awake=False,
    ),
    Operation(
        "processes.follow", FollowLogs, ProcessLogs, "Stream a process's output until it ends.",
        mode="events", keeps_awake=False,
    ),
    Operation(
        "processes.wait", WaitForProcess, ProcessWaited, "Wait for a process's exit, a listening port or a log text.",
        tool="wait_process", keeps_awake=False,
    ),
)  # fmt: skip

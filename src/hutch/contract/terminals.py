"""Terminals: programs on a pseudo-terminal, which any number of viewers attach to and detach from.

`terminals.attach` is a WebSocket. A binary message is terminal bytes: keys from the viewer, and output to it. A text
message is one JSON object:

| from   | message                                          | meaning                                                  |
|--------|--------------------------------------------------|----------------------------------------------------------|
| viewer | `{"type": "resize", "columns": 80, "rows": 24}`  | the last one from any viewer holds, until it leaves      |
| viewer | `{"type": "signal", "signal": "SIGINT"}`         | for the foreground job                                   |
| host   | `{"type": "offset", "offset": 0}`                | sets the count of output; each byte after it adds one    |
| host   | `{"type": "error", "code": "", "message": ""}`   | a viewer's message was refused; the socket stays open    |
| host   | `{"type": "exit", "exitCode": 0}`                | the last message; null if nobody saw the exit            |

The host starts with the output that it has kept, from `offset` if the viewer gives one, and goes on live. It sends an
`offset` message first, and again whenever counting bytes would go wrong, so a viewer that attaches again with its count
sees each byte once. A socket that closes with no `exit` has only been detached. A viewer passes over a `type` that it
does not know.

Output that asks a terminal to answer, such as a request for the cursor's position, is taken out of what is replayed,
and goes live to just one viewer: the last to attach or type.
"""

from typing import Annotated, Literal

from msgspec import Meta

from hutch.contract.operation import Operation
from hutch.contract.shape import AsUser, BackendId, CommandText, Empty, Input, Offset, Path, Reply

MAX_TERMINALS = 16
"""Running terminals of one Computer on one backend. As many that have exited are remembered."""
MAX_TERMINAL_VIEWERS = 16
"""Per terminal."""

SignalName = Literal[
    "SIGINT", "SIGQUIT", "SIGTSTP", "SIGCONT", "SIGHUP", "SIGTERM", "SIGKILL", "SIGUSR1", "SIGUSR2", "SIGWINCH"
]
_Cells = Annotated[int, Meta(ge=1, le=10_000)]
_TerminalId = Annotated[str, Meta(min_length=1, max_length=256)]


class OpenTerminal(AsUser, frozen=True):
    command: Annotated[CommandText, Meta(description="Default: an interactive bash, or else sh.")] | None = None
    cwd: Annotated[Path, Meta(description="Default: /workspace.")] | None = None
    backend: BackendId | None = None
    columns: _Cells = 80
    rows: _Cells = 24


class Terminal(Reply, frozen=True):
    id: str
    command: Annotated[str, Meta(description="Its first 1,024 characters.")] | None
    backend: str
    columns: int
    rows: int
    state: Literal["running", "exited"]
    exit_code: int | None
    viewers: int
    started_at: int


class TerminalList(Reply, frozen=True):
    terminals: list[Terminal]


class TerminalReference(Input, frozen=True):
    id: _TerminalId


class AttachTerminal(Input, frozen=True):
    id: _TerminalId
    offset: Annotated[Offset, Meta(description="Where to go on from. Default: the oldest output that is kept.")] = 0


class TerminalResize(Input, frozen=True, tag="resize"):
    columns: _Cells
    rows: _Cells


class TerminalSignal(Input, frozen=True, tag="signal"):
    signal: SignalName


class TerminalOffset(Reply, frozen=True, tag="offset"):
    offset: int


class TerminalRefusal(Reply, frozen=True, tag="error"):
    code: str
    message: str


class TerminalExit(Reply, frozen=True, tag="exit"):
    exit_code: int | None


OPERATIONS = (
    Operation(
        "terminals.open", OpenTerminal, Terminal, "Start a shell or a command on a new terminal.",
        effect="once", destructive=True,
    ),
    Operation(
        "terminals.list", Empty, TerminalList, "List terminals, oldest first. A sleeping Computer has none.",
        keeps_awake=False,
    ),
    Operation(
        "terminals.attach", AttachTerminal, Empty, "Watch and type on a terminal, starting with its recent output.",
        effect="repeatable", mode="socket", destructive=True,
    ),
    Operation(
        "terminals.close", TerminalReference, Terminal, "Hang up a terminal, and end all that was started on it.",
        effect="repeatable", destructive=True,
    ),
)  # fmt: skip

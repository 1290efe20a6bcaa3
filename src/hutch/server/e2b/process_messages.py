"""The messages of E2B's `Process` service, as they are on the wire."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from hutch.server.e2b.wire import Message

KEEPALIVE: dict[str, Any] = {"event": {"keepalive": {}}}
_Cells = Annotated[int, Meta(ge=1, le=10_000)]


class Config(Message):
    cmd: str = ""
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str | None = None


class _Size(Message):
    cols: _Cells = 80
    rows: _Cells = 24


class _Pty(Message):
    size: _Size = msgspec.field(default_factory=_Size)


class Start(Message):
    process: Config
    pty: _Pty | None = None
    tag: str | None = None
    stdin: bool = True


class Selector(Message):
    pid: int | None = None
    tag: str | None = None


class Input(Message):
    stdin: bytes = b""
    pty: bytes = b""


class Request(Message):
    """Any of those about one process."""

    process: Selector = msgspec.field(default_factory=Selector)
    input: Input = msgspec.field(default_factory=Input)
    pty: _Pty = msgspec.field(default_factory=_Pty)
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM"] = "SIGNAL_SIGKILL"


class StreamedInput(Message):
    start: Request | None = None
    data: Request | None = None


def make_event(kind: str, **fields: Any) -> dict[str, Any]:
    return {"event": {kind: fields}}


def end_event(exit_code: int | None) -> dict[str, Any]:
    """None stands for a kill."""
    if exit_code is None:
        return make_event("end", exitCode=-1, exited=False, status="signal: killed", error="signal: killed")
    status = f"exit status {exit_code}"
    return make_event("end", exitCode=exit_code, exited=True, status=status, **({"error": status} if exit_code else {}))

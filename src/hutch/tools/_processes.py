"""The tools for programs that go on running. Each result shows what its process has printed since the last."""

import re
import time
from typing import Annotated, Any

from hutch import contract
from hutch.contract import InvalidRequestError, Process
from hutch.tools._call import Call
from hutch.tools._commands import sendable
from hutch.tools._results import REPLACED, TEXT_CHARACTERS, ToolResult, both_ends, fitted, lines, result
from hutch.tools._tool import Arguments, Positive, about, tool

_WAIT_MS = 30_000
_POLL_MS = 100
_SETTLE_SECONDS = 5
_QUIET_SECONDS = 1.5
_QUIET_AT_A_PROMPT_SECONDS = 0.2
_COMMAND_SHOWN = 200
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[ -/]*[0-~])")

_SAVE_VARIABLES = "(umask 077; export -p > {path})"
# The process's own values win, since a hook may have lent it a credential, and has taken the shell's back by now.
_TAKE_VARIABLES = (
    '__own=$(export -p); . {path}; rm -f {path}; __path=$PATH; eval "$__own"; '
    "export PATH=\"$__path\" TERM=dumb PAGER=cat\n"
)  # fmt: skip
_TAKEN = re.compile(r"\A__own=.*\n")

_Text = Annotated[str | None, about("Wait until it prints this text.")]


async def _settle(call: Call, id: str, offset: int, until: str | None) -> Process:
    """Wait for a text, or else until the process exits, shows a prompt or falls quiet."""
    processes = call.computer.processes
    if until:
        waited = await processes.wait(id, log=until, offset=offset, timeout_ms=call.timeout(None, _WAIT_MS))
        if waited.reason == "timeout":
            call.notes.append("It has not printed that text yet.")
        return waited.process
    began = changed = time.monotonic()
    seen = offset
    while (process := (await processes.wait(id, timeout_ms=_POLL_MS)).process).state == "running":
        end, now = await processes.logs(id, limit=64), time.monotonic()
        if end.total_bytes != seen:
            seen, changed = end.total_bytes, now
        at_a_prompt = seen > offset and not end.text.endswith("\n")
        quiet = _QUIET_AT_A_PROMPT_SECONDS if at_a_prompt else _QUIET_SECONDS
        if now - changed > quiet or now - began > call.timeout(None, _SETTLE_SECONDS * 1000) / 1000:
            break
    return process


async def _report(call: Call, process: Process, reply: Any, offset: int | None = None) -> ToolResult:
    processes, offsets = call.computer.processes, call.conversation.log_offsets
    offset = offsets.get(process.id, 0) if offset is None else offset
    window = last = await processes.logs(process.id, offset=offset, limit=TEXT_CHARACTERS)
    text = _plain(window.text)
    if window.total_bytes - window.next_offset > 3:  # Less may be the start of a character.
        last = await processes.logs(process.id, limit=TEXT_CHARACTERS // 2)
        gap = f"Left out: from about offset {window.offset + TEXT_CHARACTERS // 2} to {last.offset}."
        text = both_ends(text, _plain(last.text), TEXT_CHARACTERS, gap)
    if window.offset > offset:
        call.notes.append(f"Output before offset {window.offset} is no longer kept.")
    if "\ufffd" in text:
        call.notes.append(REPLACED)
    offsets[process.id] = last.next_offset
    return result(lines(text or "[No new output.]", f"[{_state(process)}]"), reply)


def _plain(text: str) -> str:
    """Without colours, and with only the last state of a line that was drawn again and again."""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in _ESCAPES.sub("", text).split("\n"))


def _state(process: Process) -> str:
    state = {"running": "is running", "uncertain": "cannot be reached", "exited": "has exited"}[process.state]
    return f"{process.id} {state}" + ("" if process.exit_code is None else f" with code {process.exit_code}")


class Start(Arguments):
    command: str
    cwd: str = "."
    port: Annotated[int | None, about("Wait until it listens on this port.")] = None
    wait_for: _Text = None


@tool("start_process", Start, "changes")
async def start(call: Call, it: Start) -> ToolResult:
    """Start a server or an interactive program on a terminal, with the shell's folder, PATH and added variables. Gives
    its id and first output."""
    folder, processes = await call.existing_path(it.cwd), call.computer.processes
    path = f"/dev/shm/.hutch-variables-{call.id()}"
    saved = await call.computer.bash(
        _SAVE_VARIABLES.format(path=path), shell=call.conversation.name, timeout_ms=call.timeout(None),
        request_id=call.command_id("variables"),
    )  # fmt: skip
    if saved.status != "succeeded":
        why = saved.output.stderr if saved.output else saved.status
        raise InvalidRequestError(f"It was not started, since the shell did not give its variables: {why[:1000]}")
    if saved.output:  # Such as that the shell is a new one.
        call.notes += re.findall(r"^\[hutch: (.*)\]$", saved.output.stderr, re.MULTILINE)
    prelude = _TAKE_VARIABLES.format(path=path)
    command, _ = await sendable(call, it.command, contract.MAX_COMMAND_LENGTH - len(prelude))
    process = await processes.start(prelude + command, cwd=folder, port=it.port, terminal=True, request_id=call.id())
    if it.port and not it.wait_for:
        waited = await processes.wait(process.id, port=it.port, timeout_ms=call.timeout(None, _WAIT_MS))
        call.notes.append(f"It {'listens' if waited.reason == 'port' else 'does not listen'} on port {it.port}.")
        process = waited.process
    else:
        process = await _settle(call, process.id, 0, it.wait_for)
    return await _report(call, process, process, 0)


class Write(Arguments):
    id: str
    text: Annotated[str, about("\\u0003 is Ctrl+C, and \\u0004 is Ctrl+D.")]
    enter: Annotated[bool | None, about("Press Enter after it. Default: unless it is a special key.")] = None
    wait_for: _Text = None


@tool("write_process", Write, "changes")
async def write(call: Call, it: Write) -> ToolResult:
    """Type to a process, and get its answer."""
    keys = it.text.replace("\r\n", "\n").replace("\n", "\r")  # Enter sends a CR.
    is_key = keys.startswith("\x1b") or "\0" <= keys[-1:] < " "
    if not keys.endswith("\r") and (not is_key if it.enter is None else it.enter):
        keys += "\r"
    written = await call.computer.processes.write(it.id, keys, request_id=call.id())
    process = await _settle(call, it.id, written.log_offset, it.wait_for)
    unseen = min(call.conversation.log_offsets.get(it.id, written.log_offset), written.log_offset)
    return await _report(call, process, process, unseen)


class Logs(Arguments):
    id: str
    offset: Annotated[int | None, about("In bytes. Default: what you have not seen.")] = None


@tool("process_logs", Logs, "reads")
async def logs(call: Call, it: Logs) -> ToolResult:
    """Read a process's output."""
    process = await call.computer.processes.get(it.id)
    return await _report(call, process, process, it.offset)


class Wait(Arguments):
    id: str
    port: int | None = None
    log: str | None = None
    timeout_ms: Annotated[Positive | None, about("Default: 30000.")] = None


@tool("wait_process", Wait, "reads")
async def wait(call: Call, it: Wait) -> ToolResult:
    """Wait until a process exits, listens on a port, or has printed the text log."""
    timeout_ms = call.timeout(it.timeout_ms, _WAIT_MS)
    waited = await call.computer.processes.wait(it.id, port=it.port, log=it.log, timeout_ms=timeout_ms)
    said = {"port": f"It listens on port {it.port}.", "log": "It has printed that.", "timeout": "The wait timed out."}
    call.notes += [said[waited.reason]] if waited.reason in said else []
    return await _report(call, waited.process, waited)


class Named(Arguments):
    id: str


@tool("kill_process", Named, "changes")
async def kill(call: Call, it: Named) -> ToolResult:
    """End a process and its children."""
    killed = await call.once("processes.kill", {"id": it.id})
    return await _report(call, killed.process, killed)


@tool("list_processes", Arguments, "reads")
async def list_all(call: Call, _: Arguments) -> ToolResult:
    """List the processes that were started."""
    found = await call.computer.processes.list()
    rows = [f"{_state(it)}: {_TAKEN.sub('', it.command)[:_COMMAND_SHOWN]}" for it in found.processes]
    return result(fitted(lines(*rows)) or "There are none.", found)


class Preview(Arguments):
    port: int


@tool("preview_port", Preview, "adds")
async def preview(call: Call, it: Preview) -> ToolResult:
    """Get a URL at which a person can open a server, however it was started."""
    try:
        made = await call.once("ports.preview", {"port": it.port})
    except contract.NotFoundError:
        await call.computer.ports.expose(it.port)
        made = await call.once("ports.preview", {"port": it.port})
    return result(made.preview_url, made)

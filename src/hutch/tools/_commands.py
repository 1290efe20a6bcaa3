"""The tools that run commands."""

import contextlib
import hashlib
from collections.abc import Awaitable, Callable
from typing import Annotated, NamedTuple

from hutch import contract
from hutch.contract import TRUNCATION_MARKER_PATTERN, CommandResult, HutchError, InvalidRequestError
from hutch.tools._call import Call
from hutch.tools._results import REPLACED, TEXT_CHARACTERS, ToolResult, both_ends, fitted, lines, result, without_output
from hutch.tools._tool import Arguments, Positive, about, tool

_MAX_COMMAND_LENGTH = 4 * 1024 * 1024

Timeout = Annotated[Positive | None, about("Default: 120000.")]


class Ran(NamedTuple):
    reply: CommandResult
    stdout: str
    stderr: str

    def result(self) -> ToolResult:
        shown = contract.model_result(self.reply)
        if not self.reply.output:
            return without_output(self.reply.status, shown)
        stderr = self.stderr and f"[stderr]\n{self.stderr}"
        return result(lines(self.stdout, stderr, f"[exit code {self.reply.output.exit_code}]"), shown)

    @property
    def timed_out(self) -> bool:
        output = self.reply.output
        return bool(output and output.status == "cancelled" and output.exit_code == 124)


async def sendable(call: Call, command: str, room: int = contract.MAX_COMMAND_LENGTH) -> tuple[str, str | None]:
    """What to send for `command`, and the file that holds it if it is too long. A replay gets the same of both."""
    if len(command) <= room:
        return command, None
    if len(command) > _MAX_COMMAND_LENGTH:
        raise InvalidRequestError(f"The command has more than {_MAX_COMMAND_LENGTH} characters. Split it.")
    path = f"/tmp/.hutch-command-{hashlib.sha256((call.id() + command).encode()).hexdigest()[:32]}"
    await call.computer.files.write_bytes(path, command.encode())
    first_line = command.lstrip().partition("\n")[0][:200]  # For whoever reads the history.
    return f". {path} # {first_line}", path


async def run_command(
    call: Call, start: Callable[..., Awaitable[CommandResult]], command: str, *, shell: str | None,
    timeout_ms: int, cwd: str | None = None, step: str = "", room: int = TEXT_CHARACTERS,
) -> Ran:  # fmt: skip
    """`start` is the Computer's `bash` or `exec`."""
    text, script = await sendable(call, command)
    folder = None if cwd is None else await call.existing_path(cwd)
    reply = await start(text, shell=shell, cwd=folder, timeout_ms=timeout_ms, request_id=call.command_id(step))
    if script:
        with contextlib.suppress(HutchError):
            await call.computer.files.remove(script)
    if not reply.output:
        return Ran(reply, "", "")
    with contextlib.suppress(HutchError):  # The command has run, so its result must not be lost for a note.
        if left := (await call.look(reply.request_id)).left_running:
            named = "; ".join(f"pid {it.pid}: {it.command}" for it in left)
            call.notes.append(f"Still running in the background: {named}. Its later output is not kept.")
    return Ran(reply, *await fit_streams(call, reply.output.stdout, reply.output.stderr, room))


async def fit_streams(call: Call, stdout: str, stderr: str, room: int) -> tuple[str, str]:
    """Each gets half of the room, and what the other leaves of its half."""
    out = await _fit_stream(call, stdout, max(room // 2, room - len(stderr)))
    error = await _fit_stream(call, stderr, max(room // 2, room - len(stdout)))
    if "\ufffd" in out + error and REPLACED not in call.notes:
        call.notes.append(REPLACED)
    return out, error


async def _fit_stream(call: Call, text: str, room: int) -> str:
    """The host's reply holds only the start of a long stream. Its end is in the file that the last marker names."""
    markers = list(TRUNCATION_MARKER_PATTERN.finditer(text, contract.MAX_OUTPUT_BYTES // 8))
    if not markers or len(text.encode()) < contract.MAX_OUTPUT_BYTES - 1024:
        return fitted(text, room)
    marker, files = markers[-1], call.computer.files
    start, remarks = text[: marker.start()], text[marker.end() :].lstrip("\n")
    end, gap = "", f"The rest of {marker['total']} bytes is not kept."
    if path := marker["path"]:
        with contextlib.suppress(HutchError):
            size = (await files.stat(path)).size
            tail = await files.read_bytes(path, max(size - min(4 * room, contract.MAX_FILE_BYTES), int(marker["kept"])))
            end = tail.content.decode(errors="replace")
            if tail.byte_offset == int(marker["kept"]):  # That is all of it.
                start = end = start.removesuffix("\n") + end
                if len(end) <= room:
                    return lines(end, remarks)
            gap = f"The middle of {marker['total']} bytes is left out. More is in {path}"
    return both_ends(start, lines(end, remarks), room, gap)


def _advise_on_timeout(call: Call, ran: Ran) -> None:
    if ran.timed_out:
        other = ", or use start_process" if "start_process" in call.conversation.offered else ""
        call.notes.append(f"Raise timeoutMs, up to {call.conversation.budget.maximum_time_ms}{other}.")


class Command(Arguments):
    command: str
    cwd: Annotated[str | None, about("Go there first.")] = None
    timeout_ms: Timeout = None


@tool("bash", Command, "changes")
async def bash(call: Call, it: Command) -> ToolResult:
    """Run a command in one lasting shell, which keeps its folder, variables and functions. Every tool's relative paths
    start at that folder. Stdin is empty. Long output keeps its start and its end."""
    before = await call.state()
    ran = await run_command(
        call, call.computer.bash, it.command, shell=call.conversation.name, timeout_ms=call.timeout(it.timeout_ms),
        cwd=it.cwd,
    )  # fmt: skip
    _advise_on_timeout(call, ran)
    if (folder := (await call.state()).cwd) != before.cwd:
        call.notes.append(f"The shell is now in {folder}")
    return ran.result()


@tool("exec", Command, "changes")
async def exec_fresh(call: Call, it: Command) -> ToolResult:
    """Run a command in a fresh POSIX sh, without the lasting shell's variables."""
    ran = await run_command(
        call, call.computer.exec, it.command, shell=None, timeout_ms=call.timeout(it.timeout_ms), cwd=it.cwd or "."
    )
    _advise_on_timeout(call, ran)
    return ran.result()

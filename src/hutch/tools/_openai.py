"""The `openai` toolset: the shell and apply-patch tools that OpenAI's models were trained on."""

import posixpath
from typing import Annotated, Any, Literal

from hutch.contract import HutchError, InvalidRequestError
from hutch.tools import _files
from hutch.tools._call import Call
from hutch.tools._commands import Ran, Timeout, run_command
from hutch.tools._results import TEXT_CHARACTERS, ToolResult, failure, lines
from hutch.tools._tool import Arguments, Positive, about, tool

BUILT_IN: dict[str, dict[str, Any]] = {
    "shell": {"type": "shell", "environment": {"type": "local"}},
    "apply_patch": {"type": "apply_patch"},
}
_VERBS = {"create_file": "Add", "update_file": "Update", "delete_file": "Delete"}


class Shell(Arguments, rename=None):
    commands: list[str]
    timeout_ms: Timeout = None
    max_output_length: Annotated[Positive | None, about("Characters of each command's output.")] = None


@tool("shell", Shell, "changes")
async def shell(call: Call, it: Shell) -> ToolResult:
    """Run commands in order, each in a fresh bash in the project's folder."""
    if not it.commands:
        raise InvalidRequestError("`commands` is empty. Give at least one.")
    room = min(it.max_output_length or TEXT_CHARACTERS, max(TEXT_CHARACTERS // len(it.commands), 1000))
    timeout_ms, texts = call.timeout(it.timeout_ms), []
    outputs: list[dict[str, Any]] = []
    for number, command in enumerate(it.commands):
        try:
            ran = await run_command(
                call, call.computer.bash, command, shell=None, timeout_ms=timeout_ms, step=str(number), room=room
            )
        except HutchError as error:  # What the commands before it printed must not be lost.
            if not outputs:
                raise
            texts.append(failure(error, error.message).text)
            outputs.append(_not_run(texts[-1]))
            continue
        if ran.timed_out:
            call.notes.append(f"Raise timeout_ms, up to {call.conversation.budget.maximum_time_ms}.")
        notes = [f"[{note}]" for note in call.notes]
        call.notes.clear()
        outputs.append(_output(ran, notes))
        texts.append(lines(ran.result().text, *notes))
    limit = {"max_output_length": it.max_output_length} if it.max_output_length else {}
    return ToolResult(lines(*texts), {"output": outputs, **limit}, False)


def _output(ran: Ran, notes: list[str]) -> dict[str, Any]:
    if not ran.reply.output:
        return _not_run(lines(ran.result().text, *notes))
    outcome = {"type": "timeout"} if ran.timed_out else {"type": "exit", "exit_code": ran.reply.output.exit_code}
    return {"stdout": ran.stdout, "stderr": lines(ran.stderr, *notes) if notes else ran.stderr, "outcome": outcome}


def _not_run(why: str) -> dict[str, Any]:
    return {"stdout": "", "stderr": why, "outcome": {"type": "exit", "exit_code": 1}}


class Change(Arguments):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: Annotated[str, about("Hunks that start with @@, or for a new file its lines, each after a +.")] = ""


@tool("apply_patch", Change, "changes")
async def apply_patch(call: Call, it: Change) -> ToolResult:
    """Create, update or delete a file."""
    if "\n" in it.path:
        raise InvalidRequestError("`path` has a line break. Give one file's path.")
    project = (await call.state()).start_cwd
    path = await call.path(it.path) if it.path.startswith("~/") else posixpath.join(project, it.path)
    diff = "" if it.type == "delete_file" else it.diff.removesuffix("\n").removesuffix("*** End Patch")
    envelope = lines("*** Begin Patch", f"*** {_VERBS[it.type]} File: {path}", diff, "*** End Patch")
    return await _files.apply(call, envelope, project)

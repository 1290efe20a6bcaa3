"""The `anthropic` toolset: the bash tool and the text editor that Claude was trained on."""

import posixpath
from typing import Annotated, Literal, TypeVar

from msgspec import Meta

from hutch.contract import InvalidRequestError
from hutch.tools import _files
from hutch.tools._call import Call
from hutch.tools._commands import run_command
from hutch.tools._results import ToolResult, result
from hutch.tools._tool import Arguments, about, tool

T = TypeVar("T")

BUILT_IN = {
    "bash": {"type": "bash_20250124", "name": "bash"},
    "str_replace_based_edit_tool": {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
}


class Bash(Arguments):
    command: str | None = None
    restart: Annotated[bool, about("Start a new shell.")] = False


@tool("bash", Bash, "changes")
async def bash(call: Call, it: Bash) -> ToolResult:
    """Run a command in one lasting shell, which keeps its folder, variables and functions."""
    shell, timeout_ms = call.conversation.name, call.conversation.budget.maximum_time_ms
    if it.restart:
        for command in ("exit", "true"):  # The second takes the line that says that the shell is new.
            await call.computer.bash(command, shell=shell, timeout_ms=timeout_ms, request_id=call.command_id(command))
        if not it.command:
            return result("The shell has been restarted.", {})
    ran = await run_command(
        call, call.computer.bash, _needed(it.command, "command"), shell=shell, timeout_ms=timeout_ms
    )
    if ran.timed_out:
        call.notes.append("Run longer work in the background, with its output sent to a file.")
    return ran.result()


class Editor(Arguments, rename=None):
    command: Literal["view", "create", "str_replace", "insert"]
    path: str
    view_range: Annotated[list[int] | None, about("The first and last line. -1 is the file's end.")] = None
    file_text: str | None = None
    old_str: str | None = None
    new_str: str | None = None
    insert_line: Annotated[Annotated[int, Meta(ge=0)] | None, about("The line to insert after, or 0.")] = None
    insert_text: str | None = None


@tool("str_replace_based_edit_tool", Editor, "changes")
async def editor(call: Call, it: Editor) -> ToolResult:
    """View a file, a picture or a folder; create a file; replace the one occurrence of a text; or insert lines."""
    if it.command == "create":
        return await _files.write_file(call, it.path, _needed(it.file_text, "file_text"))
    if it.command == "str_replace":
        return await _files.edit_file(call, it.path, _needed(it.old_str, "old_str"), it.new_str or "", False)
    if it.command == "insert":
        text = _needed(it.new_str if it.insert_text is None else it.insert_text, "insert_text")
        return await _insert(call, await call.existing_path(it.path), _needed(it.insert_line, "insert_line"), text)
    match it.view_range or [1, -1]:
        case [first, last] if first >= 1 and (last >= first or last == -1):
            limit = None if last == -1 else last - first + 1
            return await _files.view(call, it.path, first, limit, "View on with view_range [{}, -1].")
    raise InvalidRequestError("view_range is [first, last]. Lines count from 1, and a last of -1 is the file's end.")


async def _insert(call: Call, path: str, after: int, text: str) -> ToolResult:
    """As a patch with no context, which does not depend on the file's content and so is the same in a replay."""
    if after and not (await call.computer.files.read_lines(path, after, 1)).lines:
        raise InvalidRequestError(f"{path} has no line {after}. View it, and give another insert_line.")
    added = text.removesuffix("\n").split("\n")
    folder, name = posixpath.split(path)
    quoted = "".join(f"\\{byte:03o}" for byte in name.encode())  # As git writes a name that may hold anything.
    header = f'--- "a/{quoted}"\n+++ "b/{quoted}"\n@@ -{after},0 +{after + 1},{len(added)} @@\n'
    return await _files.apply(call, header + "".join(f"+{line}\n" for line in added), folder)


def _needed(value: T | None, name: str) -> T:
    if value is None:
        raise InvalidRequestError(f"This needs `{name}`. Call again with it.")
    return value

"""The tools that read and change files."""

from collections.abc import Callable
from typing import Annotated

from hutch import contract
from hutch.contract import InvalidRequestError
from hutch.tools import _pictures
from hutch.tools._call import Call
from hutch.tools._results import REPLACED, TEXT_CHARACTERS, ToolResult, fitted, lines, result
from hutch.tools._tool import Arguments, Positive, about, tool

_LINES = 2000
_DIFF_CHARACTERS = 4000


async def view(call: Call, given: str, offset: int, limit: int | None, go_on: str) -> ToolResult:
    """A file's lines, a picture or a folder. `go_on` says how to ask for the lines from a number on."""
    path, files = await call.existing_path(given), call.computer.files
    info = await files.stat(path, follow_symlinks=True)
    if info.type == "directory":
        return await _listing(call, path, offset - 1 if offset > 0 else 0, lambda skipped: go_on.format(skipped + 1))
    if info.type == "file" and path.lower().endswith(_pictures.SUFFIXES):
        return await _picture(call, info)
    try:
        read = await files.read_lines(path, offset, min(limit or _LINES, contract.MAX_READ_LINES))
    except contract.NotTextError:
        if _pictures.is_one((await files.read_bytes(path, 0, 16)).content):
            return await _picture(call, info)
        raise
    shown: list[str] = []
    room = TEXT_CHARACTERS
    for number, line in enumerate(read.lines, read.offset):
        if (room := room - len(line) - 8) < 0:
            break
        shown.append(f"{number:6}\t{line}")
    if not shown:
        return result(f"[The file has {read.total_lines} lines.]" if read.total_lines else "[The file is empty.]", read)
    following = read.offset + len(shown)
    if read.next_offset or len(shown) < len(read.lines):
        total = f" of {read.total_lines}" if read.total_lines else ""
        call.notes.append(f"Lines {read.offset}-{following - 1}{total}. {go_on.format(following)}")
    if any(number < following for number in read.cut):
        call.notes.append(f"Lines that end in … are cut at {contract.MAX_LINE_LENGTH} characters.")
    if read.replaced:
        call.notes.append(REPLACED)
    return result("\n".join(shown), read)


async def _picture(call: Call, info: contract.FileInfo) -> ToolResult:
    data = bytearray()
    while True:  # In windows, since the file may have grown.
        if max(info.size, len(data)) > _pictures.MAX_FILE_BYTES:
            raise InvalidRequestError(f"{info.path} has more than {_pictures.MAX_FILE_BYTES} bytes. Scale it down.")
        window = await call.computer.files.read_bytes(info.path, len(data))
        data += window.content
        if not window.truncated:
            break
    picture, size = await call.conversation.offload(_pictures.fit, bytes(data))
    return result(f"[{info.path}: {size}]", info, pictures=(picture,))


async def _listing(call: Call, path: str, offset: int, go_on: Callable[[int], str]) -> ToolResult:
    page = await call.computer.files.list(path, limit=contract.MAX_ENTRIES, offset=offset)
    marks = {"directory": "/", "symlink": "@"}
    names = [entry.name + marks.get(entry.type, f"  {entry.size}") for entry in page.entries]
    if page.next_offset:
        call.notes.append(f"There is more. {go_on(page.next_offset)}")
    return result(fitted(lines(f"{path}:", *names or ["[Nothing.]"])), page)


async def write_file(call: Call, given: str, content: str) -> ToolResult:
    written = await call.once("files.write", {"path": await call.path(given), "content": content})
    return result(f"Wrote {written.bytes} bytes to {written.path}", written)


async def edit_file(call: Call, given: str, old: str, new: str, every: bool) -> ToolResult:
    asked = {"path": await call.existing_path(given), "oldText": old, "newText": new, "replaceAll": every}
    edited: contract.FileEdited = await call.once("files.edit", asked)
    if not edited.diff:
        return result(f"{edited.path} is unchanged: the new text is the same as the old.", edited)
    said = f"Replaced {edited.replacements} in {edited.path}" if every else f"Edited {edited.path}"
    return result(lines(said, fitted(edited.diff, _DIFF_CHARACTERS)), edited)


async def apply(call: Call, text: str, folder: str) -> ToolResult:
    output: contract.PatchOutput = await call.once("files.patch", {"patch": text, "cwd": folder})
    return result(fitted(output.stdout + output.stderr), output, is_error=output.exit_code != 0)


class Read(Arguments):
    path: str
    offset: Annotated[int, about("The first line. -20 gives the last 20.")] = 1
    limit: Annotated[Positive | None, about("Lines. Default: 2000.")] = None


@tool("read", Read, "reads")
async def read(call: Call, it: Read) -> ToolResult:
    """Read a text file of any size, with line numbers, or see a picture."""
    return await view(call, it.path, it.offset or 1, it.limit, "Go on with offset {}.")


class Write(Arguments):
    path: str
    content: str


@tool("write", Write, "changes")
async def write(call: Call, it: Write) -> ToolResult:
    """Create or overwrite a file. Makes missing folders."""
    return await write_file(call, it.path, it.content)


class Edit(Arguments):
    path: str
    old_text: Annotated[str, about("Exactly as in the file, without line numbers.")]
    new_text: str
    replace_all: bool = False


@tool("edit", Edit, "changes")
async def edit(call: Call, it: Edit) -> ToolResult:
    """Replace a text that occurs once in a file, or with replaceAll every occurrence."""
    try:
        return await edit_file(call, it.path, it.old_text, it.new_text, it.replace_all)
    except contract.EditAmbiguousError:
        call.notes.append("To change them all, set replaceAll.")
        raise


class Patch(Arguments):
    patch: str
    cwd: Annotated[str, about("Where its paths start.")] = "."


@tool("patch", Patch, "changes")
async def patch(call: Call, it: Patch) -> ToolResult:
    """Apply a unified diff or a '*** Begin Patch' envelope. All files change or none does."""
    return await apply(call, it.patch, await call.existing_path(it.cwd))


class List(Arguments):
    path: Annotated[str | None, about("Default: the project.")] = None
    offset: int = 0


@tool("list", List, "reads")
async def list_folder(call: Call, it: List) -> ToolResult:
    """List a folder, with each file's size."""
    return await _listing(call, await call.existing_path(it.path), it.offset, "Go on with offset {}.".format)


class Folder(Arguments):
    path: str


@tool("mkdir", Folder, "adds")
async def mkdir(call: Call, it: Folder) -> ToolResult:
    """Make a folder and its parents."""
    made = await call.once("mkdir", {"path": await call.path(it.path)})
    return result(f"Made {made.path}", made)

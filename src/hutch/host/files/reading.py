"""Reading, listing and searching."""

import shutil
from typing import Annotated

from msgspec import Meta

from hutch.backends import runtime
from hutch.channel import actions, headers
from hutch.contract import files
from hutch.contract.errors import (
    BackendUnavailableError,
    ComputerFileRangeError,
    ComputerFileTooLargeError,
    InvalidRequestError,
    NotTextError,
)
from hutch.contract.limits import MAX_ENTRIES, MAX_FILE_BYTES
from hutch.contract.shape import Offset, Reply
from hutch.host.computers.computer import Computer
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request
from hutch.host.files import turns

_SEARCH_REPLY_BYTES = 160 * 1024
"""Of the paths and lines in one reply. Escaped for JSON at their worst, they still fit in one message."""


class _Sized(Reply, frozen=True):
    size: Offset


class _Paths(Reply, frozen=True):
    matches: Annotated[list[str], Meta(max_length=MAX_ENTRIES)]
    truncated: bool


class _Lines(Reply, frozen=True):
    matches: Annotated[list[files.GrepMatch], Meta(max_length=MAX_ENTRIES)]
    truncated: bool


async def _window(
    computer: Computer, asked: files.ReadFile | files.ReadBytes, offset: int, length: int
) -> tuple[int, bytes]:
    """The file's size, and one byte more than `length` if it goes on."""
    header = headers.ReadFile(path=asked.path, user=asked.user, offset=offset, length=length + 1)
    sized, data = await turns.call(computer, "quick", actions.FILES_READ, header, _Sized)
    return sized.size, data


@handles("files.read")
async def read(request: Request, computer: Computer, asked: files.ReadFile) -> files.FileContent:
    size, data = await _window(computer, asked, 0, MAX_FILE_BYTES)
    if len(data) > MAX_FILE_BYTES:
        raise ComputerFileTooLargeError(
            f"{asked.path} is {size} bytes and one read holds {MAX_FILE_BYTES}. Grep it, print some of its lines with "
            "`sed -n`, read it in windows with files.readBytes, or download it.",
            size=size,
        )
    try:
        return files.FileContent(asked.path, data.decode())
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise NotTextError(
            f"{asked.path} is not UTF-8 text: see byte {error.start}, in line {line}. Print it with `iconv` or `od`, "
            "or use files.readBytes. Edit and patch still work on its ASCII parts, and on UTF-16."
        ) from None


@handles("files.readBytes")
async def read_bytes(request: Request, computer: Computer, asked: files.ReadBytes) -> files.FileBytes:
    offset, length = asked.byte_offset, asked.byte_length
    size, data = await _window(computer, asked, offset, length)
    if offset > size:
        message = f"`byteOffset` is {offset} and {asked.path} is {size} bytes. Ask for an offset up to its size."
        raise ComputerFileRangeError(message, size=size)
    return files.FileBytes(asked.path, offset, data[:length], "base64", len(data) > length)


@handles("files.readLines")
async def read_lines(request: Request, computer: Computer, asked: files.ReadLines) -> files.FileLines:
    if asked.offset == 0:
        raise InvalidRequestError("`offset` is 0, but lines count from 1, or from -1 at the end.")
    header = headers.ReadLines(
        path=asked.path, offset=asked.offset, limit=asked.limit, width=files.MAX_LINE_LENGTH, room=MAX_FILE_BYTES
    )
    header["user"] = asked.user
    return (await turns.call(computer, "search", actions.FILES_LINES_READ, header, files.FileLines))[0]


@handles("files.stat")
async def stat(request: Request, computer: Computer, asked: files.StatFile) -> files.FileInfo:
    header = headers.StatFile(path=asked.path, user=asked.user, follow=asked.follow_symlinks)
    return (await turns.call(computer, "quick", actions.FILES_STAT, header, files.FileInfo))[0]


@handles("files.list")
async def page(request: Request, computer: Computer, asked: files.ListFiles) -> files.FileList:
    header = headers.ListFolder(path=asked.path, user=asked.user, offset=asked.offset, limit=asked.limit)
    listed, _ = await turns.call(computer, "quick", actions.FILES_LIST, header, files.FileList)
    return files.FileList(asked.path, listed.entries[: asked.limit], listed.next_offset)


def _relative(glob: str, prefix: str) -> str:
    """Models often spell out the folder again."""
    return "./" + glob.removeprefix(prefix) if glob.startswith(prefix) else glob


def _search(asked: files.GlobFiles | files.GrepFiles, exclude: list[str]) -> headers.Search:
    if any(glob.startswith("!") for glob in exclude):
        raise InvalidRequestError(r"A glob to leave out cannot be negated. For the character itself, write `\!`.")
    prefix = asked.path.rstrip("/") + "/"
    return {
        "path": asked.path,
        "user": asked.user,
        "prefix": prefix,
        "pattern": asked.pattern,
        "limit": asked.limit,
        "room": _SEARCH_REPLY_BYTES,
        "seconds": files.MAX_SEARCH_MS / 1000,
        "gitignore": asked.gitignore,
        "exclude": [_relative(glob, prefix) for glob in exclude],
    }


@handles("files.glob")
async def glob(request: Request, computer: Computer, asked: files.GlobFiles) -> files.GlobMatches:
    header = _search(asked, asked.exclude)
    header["pattern"] = asked.pattern.removeprefix(header["prefix"])  # Models often spell out the folder again.
    if asked.gitignore or asked.exclude:
        (await computer.guest()).require_release(2, "`gitignore` and `exclude`")
    found, _ = await turns.call(computer, "search", actions.FILES_GLOB_FIND, header, _Paths)
    return files.GlobMatches(asked.path, found.matches, found.truncated)


def _grep_header(asked: files.GrepFiles) -> headers.Grep:
    if "\n" in asked.pattern:
        raise InvalidRequestError("`pattern` has a line break, and grep matches one line at a time. Send one line.")
    include, exclude = asked.include, asked.exclude
    if include and include.startswith("!"):  # As ripgrep's --glob reads it.
        exclude = [*exclude, include[1:] or "!"]
        include = None
    search = _search(asked, exclude)
    before, after = (asked.context if lines is None else lines for lines in (asked.before, asked.after))
    return headers.Grep(
        **search, regex=asked.regex, ignoreCase=asked.ignore_case, rg=runtime.command("rg"),
        include=include and _relative(include, search["prefix"]), before=before, after=after, output=asked.output,
    )  # fmt: skip


@handles("files.grep")
async def grep(request: Request, computer: Computer, asked: files.GrepFiles) -> files.GrepMatches:
    header = _grep_header(asked)
    guest = await computer.guest()  # First, so that a failure to wake is not blamed on ripgrep.
    if asked.gitignore or header["exclude"] or header["before"] or header["after"] or asked.output != "lines":
        guest.require_release(2, "`gitignore`, `exclude`, context lines and `output`")
    try:
        found, _ = await turns.call(computer, "search", actions.FILES_GREP_FIND, header, _Lines)
    except BackendUnavailableError:
        if shutil.which("rg"):
            raise
        raise BackendUnavailableError(
            "Grep needs ripgrep on the host's machine. Install it (sudo apt-get install ripgrep) and run `hutch stop`."
        ) from None
    if asked.output == "files":
        return files.GrepMatches(asked.path, [], found.truncated, files=[match.path for match in found.matches])
    if asked.output == "counts":
        return files.GrepMatches(asked.path, [], found.truncated, counts={it.path: it.line for it in found.matches})
    return files.GrepMatches(asked.path, found.matches, found.truncated)

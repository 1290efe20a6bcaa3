"""Files inside a Computer."""

import os
from typing import Annotated, Literal

from msgspec import Meta

from hutch.contract.commands import CommandOutput
from hutch.contract.errors import ComputerFileTooLargeError
from hutch.contract.limits import MAX_ENTRIES, MAX_FILE_BYTES, MAX_PATTERN_LENGTH
from hutch.contract.operation import Operation
from hutch.contract.shape import AsUser, Offset, Path, Reply, whole

MAX_PATCH_BYTES = 8 * 1024 * 1024
MAX_PATCH_FILES = 1024
MAX_PATCH_CONTENT_BYTES = 64 * 1024 * 1024
"""All the files that one patch names, before it and after it."""
MAX_TRANSFER_BYTES = 64 * 1024**3
"""One upload or download."""
MAX_TRANSFER_ENTRIES = 1_000_000
MAX_SEARCH_MS = 20_000
"""A glob or grep that has run this long answers with what it has found, as `truncated`."""
MAX_WATCHES = 8
"""Open on one Computer."""
MAX_WATCHED_FOLDERS = 20_000
"""By one watch."""
MAX_READ_LINES = 10_000
MAX_LINE_LENGTH = 2_000
"""In characters. `files.readLines` cuts a longer line."""
BASES_FOLDER = "/var/lib/hutch/bases"
"""Where a client notes what the folders that it sent held, for `hutch apply`."""
BASE_UNDONE = "undone"
"""The host puts this name into a base whose upload or restore a rewind, a revert or a fork has taken back."""


def base_folder(path: str) -> str:
    """That of the base of what was sent to `path`."""
    import hashlib

    return f"{BASES_FOLDER}/{hashlib.sha256(os.fsencode(os.path.normpath(path))).hexdigest()[:32]}"


_Pattern = Annotated[str, Meta(pattern=whole(r"[^\x00]*"), min_length=1, max_length=MAX_PATTERN_LENGTH)]
_Limit = Annotated[int, Meta(ge=1, le=MAX_ENTRIES)]
_Gitignore = Annotated[bool, Meta(description="Leave out what git would ignore, also outside a repository.")]
_Exclude = Annotated[list[_Pattern], Meta(max_length=64, description="Globs of files and folders to leave out.")]
_Context = Annotated[int, Meta(ge=0, le=100)]
_AttributeName = Annotated[str, Meta(pattern=whole(r"[^\x00]*"), min_length=1, max_length=250)]
_AttributeValue = Annotated[str, Meta(max_length=4096)]
WatchKind = Literal["ready", "created", "modified", "removed", "missed", "ended"]
WatchReason = Literal["overflow", "limit", "unreadable", "disconnected", "removed", "stopped"]
GrepOutput = Literal["lines", "files", "counts"]


class ReadFile(AsUser, frozen=True):
    path: Path


class FileContent(Reply, frozen=True):
    path: str
    content: str


class ReadBytes(AsUser, frozen=True):
    path: Path
    byte_offset: Offset = 0
    byte_length: Annotated[int, Meta(ge=1, le=MAX_FILE_BYTES)] = MAX_FILE_BYTES


class FileBytes(Reply, frozen=True):
    """A window of a file. `content` is base64 in JSON, and bytes in Python."""

    path: str
    byte_offset: int
    content: bytes
    encoding: Literal["base64"]
    truncated: Annotated[bool, Meta(description="The file goes on after this window.")]


class ReadLines(AsUser, frozen=True):
    path: Path
    offset: Annotated[int, Meta(ge=-(2**53), le=2**53, description="The first line: 1 is the top, -1 the last.")] = 1
    limit: Annotated[int, Meta(ge=1, le=MAX_READ_LINES)] = 2_000


class FileLines(Reply, frozen=True):
    """Lines without their endings. `offset` is the number of the first."""

    path: str
    offset: Offset
    lines: Annotated[list[str], Meta(max_length=MAX_READ_LINES)]
    next_offset: Annotated[Offset, Meta(description="Where to go on, if more follows.")] | None
    total_lines: Annotated[Offset, Meta(description="Null in a file over 16 MiB whose end was not reached.")] | None
    cut: Annotated[list[int], Meta(description="The numbers of the lines that were too long, and end in ….")]
    replaced: Annotated[bool, Meta(description="Some bytes were not valid text, and are shown as U+FFFD.")]


class WriteFile(AsUser, frozen=True):
    path: Path
    content: str


class WriteBytes(AsUser, frozen=True):
    path: Path


class ReplaceFile(AsUser, frozen=True):
    path: Path
    expected_content: str
    content: str


class FileWritten(Reply, frozen=True):
    path: str
    bytes: int


class ListFiles(AsUser, frozen=True):
    path: Path = "/"
    limit: _Limit = 100
    offset: Annotated[Offset, Meta(description="The `nextOffset` of the page before.")] = 0


class FileEntry(Reply, frozen=True):
    name: str
    size: int
    modified_at: int
    type: Literal["file", "directory", "symlink"]


class FileList(Reply, frozen=True):
    path: str
    entries: list[FileEntry]
    next_offset: int | None


class GlobFiles(AsUser, frozen=True):
    path: Path
    pattern: Annotated[_Pattern, Meta(description="Relative to path, such as **/*.py. End it with / to find folders.")]
    limit: _Limit = MAX_ENTRIES
    gitignore: _Gitignore = False
    exclude: _Exclude = []
    _added = ("gitignore", "exclude")


class GlobMatches(Reply, frozen=True):
    path: str
    matches: list[str]
    truncated: bool


class GrepFiles(AsUser, frozen=True):
    path: Annotated[Path, Meta(description="A folder or a file.")]
    pattern: Annotated[_Pattern, Meta(description="Literal text, unless regex is true.")]
    regex: bool = False
    ignore_case: bool = False
    include: Annotated[_Pattern, Meta(description="Only files that match this glob, such as *.py.")] | None = None
    limit: _Limit = MAX_ENTRIES
    gitignore: _Gitignore = False
    exclude: _Exclude = []
    context: Annotated[_Context, Meta(description="Lines to give on both sides of each match.")] = 0
    before: _Context | None = None
    after: _Context | None = None
    output: Annotated[GrepOutput, Meta(description="Matching lines, only their files, or a count for each.")] = "lines"
    _added = ("gitignore", "exclude", "context", "before", "after", "output")


class GrepMatch(Reply, frozen=True, omit_defaults=True):
    """`before` and `after` are the lines next to it. No line of a file is in a reply twice."""

    path: str
    line: int
    text: str
    before: list[str] = []
    after: list[str] = []


class GrepMatches(Reply, frozen=True, omit_defaults=True):
    """`output` says which of `matches`, `files` and `counts` is filled."""

    path: str
    matches: list[GrepMatch]
    truncated: bool
    files: list[str] = []
    counts: dict[str, int] = {}


class EditFile(AsUser, frozen=True):
    path: Path
    old_text: Annotated[str, Meta(min_length=1, description="Must occur exactly once in the file.")]
    new_text: str
    replace_all: Annotated[bool, Meta(description="Replace every occurrence, of which there must be one.")] = False
    _added = ("replace_all",)


class FileEdited(Reply, frozen=True, omit_defaults=True):
    path: str
    bytes: int
    diff: str
    first_changed_line: int | None
    replacements: int = 1


class PatchFiles(AsUser, frozen=True):
    patch: str
    cwd: Annotated[Path, Meta(description="Where the patch's relative paths start.")] = "/workspace"
    _added = ("cwd",)


class PatchError(Reply, frozen=True):
    kind: Literal["mismatch"]


class PatchOutput(CommandOutput, frozen=True, omit_defaults=True):
    """`stdout` names each changed file. If `exitCode` is not 0, no file changed and `stderr` says why."""

    error: PatchError | None = None


class MakeFolder(AsUser, frozen=True):
    path: Path
    recursive: Annotated[bool, Meta(description="Make missing parents, and accept a folder that exists.")] = True


class FilePath(Reply, frozen=True):
    path: str


class StatFile(AsUser, frozen=True):
    path: Path
    follow_symlinks: Annotated[bool, Meta(description="Describe a symlink's target instead of the link.")] = False


class FileInfo(Reply, frozen=True):
    path: str
    type: Literal["file", "directory", "symlink", "other"]
    size: int
    modified_at: int
    mode: Annotated[int, Meta(description="The permission bits: 420 is 0o644.")]
    target: Annotated[str | None, Meta(description="What a symlink points to.")]


class DescribeFiles(AsUser, frozen=True):
    path: Path
    depth: Annotated[int, Meta(ge=0, le=1000, description="0 is the path itself, 1 what is in it, and so on.")] = 0


class FileDetails(FileInfo, frozen=True, kw_only=True):
    target: Annotated[str | None, Meta(description="The whole path at which a symlink ends.")] = None
    target_type: Annotated[Literal["file", "directory", "other"] | None, Meta(description="Of what is there.")] = None
    accessed_at: int
    changed_at: int
    uid: int
    gid: int
    owner: str
    group: str
    attributes: Annotated[dict[str, str], Meta(description="Its extended attributes in `user.`, without that prefix.")]


class SetAttributes(AsUser, frozen=True):
    path: Path
    mode: Annotated[int, Meta(ge=0, le=0o7777)] | None = None
    uid: Annotated[int, Meta(ge=0, le=65_535)] | None = None
    gid: Annotated[int, Meta(ge=0, le=65_535)] | None = None
    attributes: Annotated[dict[_AttributeName, _AttributeValue], Meta(max_length=64, description="To add.")] = {}


class MoveFile(AsUser, frozen=True):
    path: Path
    to: Annotated[Path, Meta(description="Its whole new path.")]
    overwrite: bool = False


class RemoveFile(AsUser, frozen=True):
    path: Path
    recursive: Annotated[bool, Meta(description="Needed for a folder that is not empty.")] = False


class FileRemoved(Reply, frozen=True):
    path: str
    removed: Annotated[bool, Meta(description="False if nothing was there.")]


class WatchFiles(AsUser, frozen=True):
    path: Annotated[Path, Meta(description="A folder or a file.")]
    recursive: bool = True


class FileEvent(Reply, frozen=True):
    """The first is `ready`, and the last `ended`. After `missed`, look at the files afresh."""

    kind: WatchKind
    path: str
    is_folder: bool = False
    reason: Annotated[WatchReason, Meta(description="Of `missed` and `ended`.")] | None = None


class Upload(AsUser, frozen=True):
    path: Path
    archive: Annotated[bool, Meta(description="True for a folder, which is sent as a tar archive.")] = False
    mode: Annotated[int, Meta(ge=0, le=0o777, description="Of a file. Default: its own, or 420 (0o644).")] | None = None


class Download(AsUser, frozen=True):
    path: Path
    archive: Annotated[bool, Meta(description="True for a folder, which comes as a tar archive.")] = False
    gitignore: _Gitignore = False
    exclude: _Exclude = []
    top_folder: Annotated[bool, Meta(description="An archive's paths start with the folder's name, not `.`.")] = False
    _added = ("gitignore", "exclude", "top_folder")


class Transferred(Reply, frozen=True):
    """`entries` counts files, folders and symlinks, and `bytes` the files' content."""

    path: str
    entries: int
    bytes: int


OPERATIONS = (
    Operation("files.read", ReadFile, FileContent, "Read a whole UTF-8 file of up to 128 KiB.", tool="read"),
    Operation("files.readBytes", ReadBytes, FileBytes, "Read up to 128 KiB of any file, from an offset, as base64."),
    Operation("files.readLines", ReadLines, FileLines, "Read up to 128 KiB of lines from a text file of any size."),
    Operation(
        "files.write", WriteFile, FileWritten, "Create or overwrite a file with up to 128 KiB. Makes missing folders.",
        effect="repeatable", tool="write", destructive=True, adds_to_disk=True, too_large=ComputerFileTooLargeError,
        in_history="write", as_step="write",
    ),
    Operation(
        "files.writeBytes", WriteBytes, FileWritten, "Create or overwrite a file with the body, of up to 128 KiB.",
        effect="repeatable", mode="upload", destructive=True, adds_to_disk=True, in_history="write", as_step="write",
    ),
    Operation(
        "files.replace", ReplaceFile, FileWritten, "Overwrite a file of up to 128 KiB if it holds what you expect.",
        effect="once", destructive=True, adds_to_disk=True, too_large=ComputerFileTooLargeError,
        in_history="write", as_step="edit",
    ),
    Operation("files.list", ListFiles, FileList, "List a folder by name, up to 256 entries a page.", tool="list"),
    Operation(
        "files.glob", GlobFiles, GlobMatches,
        "Find up to 256 files by a glob: * stays within a folder and ** crosses them. Skips .git.", tool="glob",
    ),
    Operation(
        "files.grep", GrepFiles, GrepMatches,
        "Find up to 256 lines that hold a text or a regex. Skips .git and binary files.", tool="grep",
    ),
    Operation(
        "files.edit", EditFile, FileEdited, "Replace the one occurrence of a text in a file of up to 8 MiB.",
        effect="once", tool="edit", destructive=True, adds_to_disk=True, too_large=ComputerFileTooLargeError,
        in_history="edit", as_step="edit",
    ),
    Operation(
        "files.patch", PatchFiles, PatchOutput,
        "Apply a unified diff or a '*** Begin Patch' envelope to files of up to 8 MiB. All change or none does. "
        "Relative paths start at /workspace.",
        effect="once", tool="patch", destructive=True, adds_to_disk=True, too_large=ComputerFileTooLargeError,
        in_history="patch", as_step="patch",
    ),
    Operation(
        "mkdir", MakeFolder, FilePath, "Make a folder, and its missing parents.",
        effect="once", tool="mkdir", adds_to_disk=True, in_history="mkdir", as_step="mkdir",
    ),
    Operation("files.stat", StatFile, FileInfo, "Describe a file, a folder or a symlink."),
    Operation(
        "files.describe", DescribeFiles, FileDetails, "Stream a path's details, or those of all under it, by name.",
        mode="events",
    ),
    Operation(
        "files.setAttributes", SetAttributes, FilePath, "Change a path's mode, owner or extended attributes.",
        effect="repeatable", destructive=True, as_step="edit",
    ),
    Operation(
        "files.move", MoveFile, FilePath, "Move or rename a file, a folder or a symlink. Makes missing folders.",
        effect="once", destructive=True, in_history="move", as_step="move",
    ),
    # It keeps no receipt, so that it still works when the disk is full.
    Operation(
        "files.remove", RemoveFile, FileRemoved, "Remove a file, a folder or a symlink, but never a link's target.",
        effect="repeatable", destructive=True, in_history="remove", as_step="remove",
    ),
    Operation("files.watch", WatchFiles, FileEvent, "Stream the changes to a folder or a file.", mode="events"),
    Operation(
        "files.upload", Upload, Transferred, "Store the body, of up to 64 GiB, as a file, or unpack it into a folder.",
        effect="repeatable", mode="upload", destructive=True, adds_to_disk=True, in_history="upload", as_step="upload",
    ),
    Operation(
        "files.download", Download, bytes, "Stream a file's bytes, or a folder as a tar archive, of up to 64 GiB.",
        mode="download",
    ),
)  # fmt: skip

"""Writing, replacing and editing one file; making, moving and removing."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from hutch.channel import actions, headers
from hutch.contract import files
from hutch.contract.errors import (
    ComputerFileConflict,
    ComputerFileNotFoundError,
    ComputerFileTooLargeError,
    EditAmbiguousError,
    EditNoMatchError,
)
from hutch.contract.shape import Reply
from hutch.contract.text import bounded_text
from hutch.host.computers.computer import Computer
from hutch.host.computers.link import Done, Link
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request
from hutch.host.files import commits, edits, turns

T = TypeVar("T")

_QUICK_BYTES = 32 * 1024
_TREE_SECONDS = 600
"""For moving or removing a large folder, during which the guest says nothing."""


class _Removed(Reply, frozen=True):
    removed: bool


async def compute(size: int, work: Callable[[], T]) -> T:
    """Work on `size` bytes: on the spot if that is quicker than handing it to a thread."""
    return work() if size <= _QUICK_BYTES else await asyncio.to_thread(work)


async def _existing(link: Link, path: str, user: str | None) -> tuple[commits.Found, edits.File]:
    found, file = (await commits.look(link, {path: True}, user))[path]
    if file is None:
        raise ComputerFileNotFoundError(f"{path} does not exist. List its folder to see what does, or write it.")
    return found, file


class FileChanges:
    def __init__(self, commits: commits.Commits) -> None:
        self._commits = commits

    @handles("files.write")
    async def write(self, request: Request, computer: Computer, asked: files.WriteFile) -> files.FileWritten:
        data = bounded_text(asked.content)
        await turns.call(
            computer,
            "quick",
            actions.FILES_COMMIT_WRITE,
            headers.WriteFile(path=asked.path, user=asked.user),
            Done,
            data,
        )
        return files.FileWritten(asked.path, len(data))

    @handles("files.replace", accepts_itself=True)
    async def replace(self, request: Request, computer: Computer, asked: files.ReplaceFile) -> files.FileWritten:
        expected, data = bounded_text(asked.expected_content), bounded_text(asked.content)
        conflict = f"{asked.path} no longer equals `expectedContent`, so it was not changed. Read it and try again."

        async def decide(link: Link) -> tuple[files.FileWritten, commits.Changes]:
            try:
                found, file = await _existing(link, asked.path, asked.user)
            except ComputerFileTooLargeError:
                raise ComputerFileConflict(conflict) from None
            if file.content != expected:
                raise ComputerFileConflict(conflict)
            return files.FileWritten(asked.path, len(data)), [(found, edits.File(data, file.mode))]

        return await self._commits.change(request, computer, "files.replace", asked, files.FileWritten, decide)

    @handles("files.edit", accepts_itself=True)
    async def edit(self, request: Request, computer: Computer, asked: files.EditFile) -> files.FileEdited:
        old, new = asked.old_text, asked.new_text
        commits.check_size("`oldText`", len(old.encode()), "is")
        commits.check_size("`newText`", len(new.encode()), "is")

        async def decide(link: Link) -> tuple[files.FileEdited, commits.Changes]:
            found, file = await _existing(link, asked.path, asked.user)
            try:
                size = found.size * (len(new) + 1 if asked.replace_all else 1) + len(old) + len(new)
                edited = await compute(size, lambda: edits.edit(file.content, old, new, asked.path, asked.replace_all))
            except edits.TooLarge as error:
                raise ComputerFileTooLargeError(f"{error.message} Change it with a command instead.") from None
            except edits.NoMatch as error:
                raise EditNoMatchError(error.message, lines=error.line_numbers) from None
            except edits.Ambiguous as error:
                raise EditAmbiguousError(error.message, lines=error.line_numbers) from None
            commits.check_size(asked.path, len(edited.content), "would be")
            reply = files.FileEdited(
                asked.path, len(edited.content), edited.diff, edited.first_changed_line, edited.replacements
            )
            return reply, [] if edited.content == file.content else [(found, edits.File(edited.content, file.mode))]

        return await self._commits.change(request, computer, "files.edit", asked, files.FileEdited, decide)

    @handles("mkdir")
    async def mkdir(self, request: Request, computer: Computer, asked: files.MakeFolder) -> files.FilePath:
        header = headers.ChangeTree(path=asked.path, user=asked.user, recursive=asked.recursive)
        await turns.call(computer, "quick", actions.FILES_TREE_MKDIR, header, Done)
        return files.FilePath(asked.path)

    @handles("files.move")
    async def move(self, request: Request, computer: Computer, asked: files.MoveFile) -> files.FilePath:
        header = headers.Move(path=asked.path, user=asked.user, to=asked.to, overwrite=asked.overwrite)
        await turns.call(computer, "tree", actions.FILES_TREE_MOVE, header, Done, patience=_TREE_SECONDS)
        return files.FilePath(asked.to)

    @handles("files.remove")
    async def remove(self, request: Request, computer: Computer, asked: files.RemoveFile) -> files.FileRemoved:
        header = headers.ChangeTree(path=asked.path, user=asked.user, recursive=asked.recursive)
        result, _ = await turns.call(
            computer, "tree", actions.FILES_TREE_REMOVE, header, _Removed, patience=_TREE_SECONDS
        )
        return files.FileRemoved(asked.path, result.removed)

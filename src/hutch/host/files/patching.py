"""`files.patch`: fitting a parsed patch to the files as they really are, links and all."""

import dataclasses
import posixpath
import stat

from hutch.contract import files
from hutch.contract.commands import StreamName, Truncation
from hutch.contract.errors import ComputerFileTooLargeError, InvalidRequestError
from hutch.contract.text import bounded_stream
from hutch.host.computers.computer import Computer
from hutch.host.computers.link import Link
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request
from hutch.host.files import commits, edits
from hutch.host.files.changing import compute
from hutch.host.files.commits import Seen

_DOES_NOT_FIT, _MALFORMED = 1, 2


def _bounded(stream: StreamName, lines: list[str]) -> tuple[str, bool | list[Truncation]]:
    data = "".join(f"{line}\n" for line in lines).encode()
    text, kept = bounded_stream(stream, data, len(data), None)
    return text, False if kept is None else [Truncation(stream, kept, len(data))]


def _fit(changes: list[edits.Change], seen: dict[str, Seen]) -> tuple[files.PatchOutput, commits.Changes]:
    _check_links(changes, seen)
    # Two names of one file must be one file to the patch, or the second change would undo the first.
    first: dict[str, str] = {}
    name = {path: first.setdefault(found.path, path) for path, (found, _) in seen.items()}
    renamed = [
        dataclasses.replace(
            change,
            path=name[change.path],
            target=change.target and name[change.target],
            fallbacks=tuple(name[path] for path in change.fallbacks),
        )
        for change in changes
    ]
    patched = edits.apply(renamed, {path: seen[path].file for path in first.values()})
    result = [(seen[path].found, file) for path, file in patched.files.items()]
    for found, file in result:
        commits.check_size(commits.shown(found.path), len(file.content) if file else 0, "would be")
    commits.check_total(sum(len(file.content) for _, file in result if file))
    _check_folders(result)
    said, truncated = _bounded("stdout", patched.summary)
    return files.PatchOutput("completed", 0, said, "", truncated), result


def _check_links(changes: list[edits.Change], seen: dict[str, Seen]) -> None:
    """A symlink that is seen as itself may only be deleted, and nothing may be reached through it meanwhile."""
    links = {path for path, (found, _) in seen.items() if stat.S_ISLNK(found.mode)}
    for change in changes:
        if change.path in links and change.kind not in ("delete", "add"):
            raise edits.BadInput(f"{change.path} is a symlink, which a patch cannot move. Use a command for that.")
    for link in links:
        if any(path.startswith(link + "/") for path in seen):
            raise edits.BadInput(f"The patch deletes the symlink {link} and also goes through it. Send two patches.")


def _check_folders(result: commits.Changes) -> None:
    """No file may be left standing where another needs a folder."""
    written = {found.path for found, file in result if file}
    removed = {found.path for found, file in result if not file}
    for found, file in result:
        blocker = found.blocker if found.blocker not in removed else ""
        folder = found.path
        while not blocker and len(folder := posixpath.dirname(folder)) > len(found.folder) and folder.strip("/"):
            blocker = folder if folder in written else ""
        if file and blocker:
            raise edits.Exists(
                f"{commits.shown(blocker)} is a file, so {commits.shown(found.path)} cannot be put in it. "
                "Delete it in the same patch, or choose another path."
            )


class Patches:
    def __init__(self, commits: commits.Commits) -> None:
        self._commits = commits

    @handles("files.patch", accepts_itself=True)
    async def patch(self, request: Request, computer: Computer, asked: files.PatchFiles) -> files.PatchOutput:
        text = asked.patch.encode()
        if len(text) > files.MAX_PATCH_BYTES:
            message = f"The patch is {len(text)} bytes and the limit is {files.MAX_PATCH_BYTES}. Send it in parts."
            raise ComputerFileTooLargeError(message, size=len(text))

        async def decide(link: Link) -> tuple[files.PatchOutput, commits.Changes]:
            # Deleting a symlink deletes the link. Everything else goes through it.
            going = [change for change in changes if change.kind in ("delete", "move")]
            removed = {path for change in going for path in (change.path, *change.fallbacks)}
            try:
                seen = await commits.look(link, {path: path not in removed for path in paths}, asked.user)
            except InvalidRequestError as error:
                if error.details.get("errno") != "EISDIR":
                    raise
                raise edits.Exists(f"{error.message} A patch changes only files, and none was changed.") from None
            size = len(text) + sum(found.size for found, _ in seen.values())
            return await compute(size, lambda: _fit(changes, seen))

        try:
            changes = await compute(len(text), lambda: edits.parse(text, asked.cwd))
            if len(paths := edits.paths(changes)) > files.MAX_PATCH_FILES:
                raise edits.BadInput(f"The patch names more than {files.MAX_PATCH_FILES} files. Send it in parts.")
            return await self._commits.change(request, computer, "files.patch", asked, files.PatchOutput, decide)
        except edits.EditError as error:
            code = _MALFORMED if isinstance(error, edits.BadInput) else _DOES_NOT_FIT
            kind = files.PatchError("mismatch") if isinstance(error, edits.Mismatch) else None
            said, truncated = _bounded("stderr", [error.message])
            return files.PatchOutput("failed", code, "", said, truncated, kind)

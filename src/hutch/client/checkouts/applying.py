"""`files.apply`: fetch a Computer's folder and its base, and merge."""

import contextlib
import errno
import os
import shutil
import tempfile

from hutch.client.checkouts import merging
from hutch.client.checkouts.bases import Base, Bases, is_of_git
from hutch.client.checkouts.merging import AppliedChange
from hutch.client.computer import AsyncComputer
from hutch.client.files import AsyncFiles
from hutch.client.files_selection import excluding, ignored_from_outside
from hutch.contract.errors import ComputerFileConflict, ComputerFileNotFoundError, InvalidRequestError

_NAMED_CONFLICTS = 20


async def apply(
    files: AsyncFiles, folder: str, path: str | None, since: str | int | None, exclude: list[str], dry_run: bool,
    keep_mine: bool,
) -> list[AppliedChange]:  # fmt: skip
    offload, excluded, bases = files._transport.waiting.offload, excluding(exclude), Bases(files)
    if not os.path.isdir(folder):
        raise OSError(errno.ENOTDIR, "Not a folder", folder)
    origin = await bases.find(path, folder) if since is None else None
    path = origin.path if origin else path or "/workspace"
    scratch = tempfile.mkdtemp(prefix="hutch-apply-")
    theirs, base_folder = f"{scratch}/theirs", None if origin else f"{scratch}/base"
    try:
        await _fetch(files, path, theirs, exclude)
        if origin:
            base = await bases.load(origin, folder)
        else:
            assert since is not None and base_folder
            base = await _base_since(files, since, path, base_folder, exclude)
        known = {name for name, entry in base.items() if entry and _is_plain(name) and not excluded(name, False)}
        fetched = await offload(lambda: set(merging.paths_in(theirs)))
        await _fetch_ignored(files, path, theirs, known - fetched)
        with contextlib.suppress(FileNotFoundError):  # There is no git.
            fetched -= await offload(ignored_from_outside, folder, fetched - known)
        merge = merging.Merge(folder, theirs, base, base_folder)
        await offload(merge.plan, known | fetched)
        if dry_run:
            return merge.changes
        if not keep_mine:
            _refuse_conflicts(merge.changes)
        await offload(merge.carry_out)
        if origin and merge.new_base:
            await bases.keep_applied(origin, folder, merge.new_base)
        return merge.changes
    finally:
        await offload(_remove, scratch)


def _is_plain(name: str) -> bool:
    return not ({"", ".", ".."} & set(name.split("/")) or "\0" in name or is_of_git(name))


async def _fetch(files: AsyncFiles, path: str, into: str, exclude: list[str], gitignore: bool = True) -> None:
    if (await files.stat(path, follow_symlinks=True)).type != "directory":
        raise InvalidRequestError(f"{path!r} is not a folder. Copy one file with `hutch cp`.")
    await files.download(path, into, exclude=[".git", *exclude], gitignore=gitignore)
    await files._transport.waiting.offload(_open_up, into)


def _open_up(root: str) -> None:
    """Folders come with their modes, which may forbid the merge's work in them."""
    os.chmod(root, 0o700)
    for parent, folders, _ in os.walk(root):
        for folder in filter(merging.is_folder, [f"{parent}/{name}" for name in folders]):
            os.chmod(folder, 0o700)


def _remove(scratch: str) -> None:
    _open_up(scratch)
    shutil.rmtree(scratch)


async def _base_since(files: AsyncFiles, since: str | int, path: str, into: str, exclude: list[str]) -> Base:
    computer = AsyncComputer(files._transport, files._name)
    is_step = isinstance(since, int)
    fork = computer.steps.fork(int(since), steps=False) if is_step else computer.snapshots.fork(snapshot=str(since))
    async with await fork as then:
        await _fetch(then.files.as_user(files._user), path, into, exclude)
    return await files._transport.waiting.offload(merging.survey, into)


async def _fetch_ignored(files: AsyncFiles, root: str, theirs: str, missing: set[str]) -> None:
    """A file of the base that did not come is not deleted, if a `.gitignore` only hides it."""
    gone: set[str] = set()
    for path in sorted(missing):
        for step in (*merging.parents(path), path):
            place = f"{theirs}/{step}"
            if merging.is_folder(place):
                continue
            if step in gone or os.path.lexists(place):
                break
            if step != step.encode(errors="replace").decode():  # No request can name it, so its folder comes whole.
                await _fetch(files, f"{root}/{os.path.dirname(step)}", os.path.dirname(place), [], gitignore=False)
                gone.add(step)
                break
            try:
                info = await files.stat(f"{root}/{step}")
            except ComputerFileNotFoundError:
                gone.add(step)
                break
            if info.type == "directory":
                os.mkdir(place)
                continue
            if info.type == "file":
                await files.download(f"{root}/{step}", place)
            elif info.target:
                os.symlink(info.target, place)
            break


def _refuse_conflicts(changes: list[AppliedChange]) -> None:
    if conflicts := [change for change in changes if change.change == "conflict"]:
        named = "; ".join(f"{change.path!r} is {change.reason}" for change in conflicts[:_NAMED_CONFLICTS])
        more = f"; and {len(conflicts) - _NAMED_CONFLICTS} more" if len(conflicts) > _NAMED_CONFLICTS else ""
        raise ComputerFileConflict(
            f"Nothing was applied: {named}{more}. To apply the rest and leave these as they are, use --keep-mine.",
            paths=[change.path for change in conflicts],
        )

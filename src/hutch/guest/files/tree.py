"""Making, moving and removing."""

from __future__ import annotations

import errno
import os
import stat

from hutch.guest import scan
from hutch.guest.calls import Refused
from hutch.guest.files.commit import Scratch, Step, make_parents, rename_all, renaming
from hutch.guest.files.paths import entry_path, erase, on_path, refusal, shown, staging_folder, sync_folder
from hutch.guest.users import acting

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.channel import headers
    from hutch.guest.calls import Call, Reply


@on_path
def mkdir(call: Call[headers.ChangeTree], path: str) -> Reply:
    path = os.path.realpath(path)
    if call.header["recursive"] and os.path.isdir(path):
        return {}
    if staging_folder(path) != os.path.dirname(path) and not call.header["recursive"]:
        raise Refused("file_not_found", f"{shown(os.path.dirname(path))} does not exist. Set `recursive` to make it.")
    with renaming:
        folders = make_parents(path, [])
        try:
            os.mkdir(path)
            acting.claim(path)
        except FileExistsError:
            if not (call.header["recursive"] and os.path.isdir(path)):
                raise
    for folder in folders:
        sync_folder(folder)
    return {}


def _check_removable(call: Call, path: str) -> None:
    """Refuse, before anything in it is touched, what could not be removed in the end."""
    if path == os.path.realpath(call.guest.workspace) or (os.path.isdir(path) and os.path.ismount(path)):
        raise Refused("invalid_request", f"{shown(path)} is a fixed part of the Computer. Name what is in it instead.")
    if os.path.isdir(path) and (place := scan.mount_under(path)):
        raise Refused("invalid_request", f"{shown(place)} is a mount, so {shown(path)} stays. Name what is in it.")
    folder = os.path.dirname(path)
    if not os.access(folder, os.W_OK):
        raise OSError(errno.EROFS if os.statvfs(folder).f_flag & os.ST_RDONLY else errno.EACCES, "")


def _erase_and_flush(path: str) -> None:
    try:
        erase(path)
    except OSError as error:
        raise RuntimeError(f"{shown(error.filename or path)} could not be removed: {error.strerror}") from None
    sync_folder(os.path.dirname(path))


@on_path
def remove(call: Call[headers.ChangeTree], path: str) -> Reply:
    if not os.path.lexists(path := entry_path(path)):
        return {"removed": False}
    _check_removable(call, path)
    if call.header["recursive"]:
        _erase_and_flush(path)
    else:
        (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)
        sync_folder(os.path.dirname(path))
    return {"removed": True}


def _check_destination(path: str, to: str, overwrite: bool) -> None:
    if to.startswith(path + "/"):
        raise Refused("invalid_request", f"{shown(path)} cannot be moved into itself. Choose another path.")
    if not os.path.lexists(to):
        return
    if stat.S_ISDIR(os.lstat(to).st_mode):
        raise Refused("file_conflict", f"{shown(to)} is a folder. Give the whole new path, or remove that first.")
    if not overwrite or stat.S_ISDIR(os.lstat(path).st_mode):
        raise Refused("file_conflict", f"{shown(to)} already exists. Remove it first, or for a file set `overwrite`.")
    if os.path.islink(path) and os.path.realpath(path) == to:
        raise Refused(
            "file_conflict", f"{shown(path)} is a symlink to {shown(to)}, which would be lost. Remove the link."
        )


@on_path
def move(call: Call[headers.Move], path: str) -> Reply:
    is_folder = stat.S_ISDIR(os.lstat(path := entry_path(path)).st_mode)
    if call.header["to"].endswith("/") and not is_folder:
        raise Refused("invalid_request", "`to` ends with a slash. Give the whole new path, with the file's name.")
    try:
        folder = staging_folder(to := entry_path(call.guest.real_path(call.header["to"])))
    except OSError as error:
        raise refusal(error, call.header["to"]) from None
    if to == path:
        return {}
    _check_removable(call, path)
    if is_folder and call.guest.settings.get("lowerFolders"):
        from hutch.guest.overlay import renames

        _check_destination(path, to, call.header["overwrite"])
        renames.prepare(call.guest, path, folder)
    try:
        _place(call, Step(to, path), path)
    except Refused as error:
        if getattr(error.__context__, "errno", None) != errno.EXDEV:
            raise
        _move_by_copy(call, path, to, folder)
    # Renaming a file onto another of its own hard links does nothing.
    if os.path.lexists(path) and os.path.samestat(os.lstat(path), os.lstat(to)):
        os.unlink(path)
    sync_folder(os.path.dirname(path))
    return {}


def _place(call: Call[headers.Move], step: Step, source: str) -> None:
    with renaming:
        _check_destination(source, step.path, call.header["overwrite"])
        folders = rename_all([step])
    for folder in folders:
        sync_folder(folder)


def _move_by_copy(call: Call[headers.Move], path: str, to: str, folder: str) -> None:
    """Between file systems, or out of the `host` image's layer. The source goes once the whole copy is on disk."""
    from hutch.guest.files.archive import copy

    with Scratch(call, folder) as token:
        copy(path, token)
        _place(call, Step(to, token), path)
    _erase_and_flush(path)

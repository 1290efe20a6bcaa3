"""What the file operations share: opening only regular files, and saying why a path cannot be used."""

from __future__ import annotations

import errno
import os
import stat

from hutch.guest import scan
from hutch.guest.calls import Refused
from hutch.guest.users.acting import threaded_as_user

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import TypeVar

    from hutch.channel import headers
    from hutch.guest.calls import Call, Handler, Result

    P = TypeVar("P", bound=headers.OnPath)

_NAME_BYTES = 255
_FULL = "disk_full", "cannot be written: the disk is full. Nothing was changed. Remove something and try again."
_DENIED = "invalid_request", "cannot be used: permission denied. Check its mode, and that of its folders."
SHORTAGES = errno.EMFILE, errno.ENFILE, errno.ENOMEM
_SHORT = "process_limit", "cannot be used now: the Computer is out of descriptors or memory. End something first."
_REASONS = {
    **dict.fromkeys(SHORTAGES, _SHORT),
    errno.ENOENT: ("file_not_found", "does not exist. List its folder to see what does."),
    errno.ENOTDIR: ("file_not_found", "does not exist: a part of that path is a file, not a folder."),
    errno.EEXIST: ("file_conflict", "already exists. Remove it first, or choose another path."),
    errno.ENOTEMPTY: ("file_conflict", "is a folder that is not empty. Remove it with `recursive`."),
    errno.EISDIR: ("invalid_request", "is a folder. Name a file in it, or list it."),
    errno.ELOOP: ("invalid_request", "goes through a loop of symlinks. Remove one of them."),
    errno.ENAMETOOLONG: ("invalid_request", f"is too long: a name holds {_NAME_BYTES} bytes, and a path 4095."),
    errno.EROFS: (
        "invalid_request",
        "is in a read-only part of the Computer. Write under /workspace, or use an image.",
    ),
    errno.EFBIG: ("file_too_large", "is larger than a file may be here."),
    errno.EACCES: _DENIED,
    errno.EPERM: _DENIED,
    errno.ENOSPC: _FULL,
    errno.EDQUOT: _FULL,
}
_KINDS = {stat.S_IFIFO: "a FIFO", stat.S_IFSOCK: "a socket", stat.S_IFCHR: "a device", stat.S_IFBLK: "a device"}


def shown(name: str | bytes) -> str:
    r"""A name as JSON can hold it: a byte that is not UTF-8 becomes \xNN."""
    return os.fsencode(name).decode(errors="backslashreplace")


def refusal(error: OSError, path: str) -> Refused:
    code, reason = _REASONS.get(error.errno or 0, ("invalid_request", f"cannot be used: {error.strerror or error}."))
    if code == "file_not_found" and "\\x" in path:
        reason += (
            r" A listing shows a byte that is not UTF-8 as \xNN: rename such a file in bash, quoting it as $'...'."
        )
    return Refused(code, f"{shown(path)} {reason}", errno=errno.errorcode.get(error.errno or 0))


def on_path(work: Callable[[Call[P], str], Result]) -> Handler[P]:
    """A threaded handler of the header's `path`, as its `user`. It may raise OSError only if it has changed nothing."""

    def run(call: Call[P]) -> Result:
        try:
            return work(call, call.guest.real_path(call.header["path"]))
        except OSError as error:
            raise refusal(error, call.header["path"]) from None

    return threaded_as_user(run)


def kind(mode: int) -> str:
    return {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}.get(stat.S_IFMT(mode), "other")


def check_regular(path: str, mode: int) -> None:
    if not stat.S_ISREG(mode):
        if stat.S_ISDIR(mode):
            raise OSError(errno.EISDIR, "")
        what = _KINDS.get(stat.S_IFMT(mode), "something special")
        raise Refused("invalid_request", f"{shown(path)} is {what}, not a regular file. Use a command for it.")


def check_folder(path: str) -> None:
    if not stat.S_ISDIR(os.stat(path).st_mode):
        raise Refused("invalid_request", f"{shown(path)} is not a folder. Name the folder that holds it, or read it.")


def open_regular(path: str) -> tuple[int, os.stat_result]:
    """A descriptor for reading. Opening a FIFO would wait, and opening a device may act, so both are refused first."""
    check_regular(path, os.stat(path).st_mode)
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        status = os.fstat(fd)
        check_regular(path, status.st_mode)
        # The guest can open its own memory, which holds the carriages of commands.
        if not status.st_size and (real := os.readlink(f"/proc/self/fd/{fd}")).startswith("/proc/"):  # noqa: SIM102
            if real.endswith("/mem"):
                raise OSError(errno.EACCES, "")
    except BaseException:
        os.close(fd)
        raise
    return fd, status


def read_up_to(fd: int, length: int) -> bytes:
    parts = []
    while length > 0 and (part := os.read(fd, length)):
        parts.append(part)
        length -= len(part)
    return b"".join(parts)


def entry_path(path: str) -> str:
    """Resolve the folders of a path, but not a symlink at its end."""
    folder, name = os.path.split(path.rstrip("/"))
    return os.path.realpath(path) if name in ("", ".", "..") else os.path.join(os.path.realpath(folder), name)


def nearest_folder(path: str) -> tuple[str, str | None]:
    """The deepest folder that exists above a resolved path, and the file that stands where the next should, if any."""
    if any(len(name) > _NAME_BYTES for name in os.fsencode(path).split(b"/")):
        raise OSError(errno.ENAMETOOLONG, "")
    blocker = None
    while not os.path.isdir(path := os.path.dirname(path)):
        blocker = path if os.path.lexists(path) and not os.path.isdir(path) else None  # It may just have been made.
    return path, blocker


def staging_folder(path: str) -> str:
    """The folder in which to stage what is bound for `path`."""
    folder, blocker = nearest_folder(path)
    if blocker:
        raise Refused("file_conflict", f"{shown(blocker)} is not a folder, so nothing can be put in it. Move it first.")
    return folder


def erase(path: str) -> None:
    """Remove whatever is at `path`, however deep and whatever the modes of its folders. No symlink is followed."""
    for entry in scan.walk(path, paths=False):
        entry.enter(_erasing(entry))


def _erasing(entry: scan.Entry) -> Iterator[str]:
    """Yields what a folder holds, and removes the entry once the walk has removed all that."""
    try:
        if not stat.S_ISDIR(mode := entry.status().st_mode):
            os.unlink(entry.name, dir_fd=entry.parent_fd())
            return
        if mode & 0o700 != 0o700:
            os.chmod(entry.name, 0o700, dir_fd=entry.parent_fd())
        yield from os.listdir(entry.fd())
        os.rmdir(entry.name, dir_fd=entry.parent_fd())
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        error.filename = entry.whole_path()
        raise


def sync_folder(folder: str) -> None:
    """For a change that has been made: a failure here is not a refusal, so it is not an OSError."""
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise RuntimeError(f"{shown(folder)} could not be flushed to disk: {error.strerror}") from None

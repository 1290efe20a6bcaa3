"""Renaming a folder that an overlay's lower layer has, which the kernel refuses with EXDEV.

Before such a rename goes on, the folder is rebuilt in the top layer: from the bottom up, each folder's entries are
moved into a new folder, which then takes its place. The kernel makes the rename itself, with all its usual checks.
"""

from __future__ import annotations

import _thread
import errno
import os
import stat

from hutch.guest import scan
from hutch.guest.intercept import AT_FDCWD, Rule, Task, start_thread
from hutch.guest.state import REBUILDING_PATH

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from hutch.guest.intercept import Request
    from hutch.guest.state import Guest

_NEW = f"{REBUILDING_PATH}/new"
_ORIGIN = f"{REBUILDING_PATH}/origin"
"""A symlink to the folder whose entries are in `_NEW`. By it, the next boot puts them back after a kill."""
_COPYING_THREADS = 16
_NO_REPLACE, _EXCHANGE = 1, 2


def _move(name: str, folder: int | None, to: str, to_folder: int | None = None) -> None:
    """A folder must be writable to get another parent, and the guest may lack the capability to ignore that."""
    try:
        os.rename(name, to, src_dir_fd=folder, dst_dir_fd=to_folder)
    except PermissionError:
        mode = os.lstat(name, dir_fd=folder).st_mode
        if not stat.S_ISDIR(mode) or mode & stat.S_IWUSR:
            raise
        os.chmod(name, mode | stat.S_IWUSR, dir_fd=folder)
        try:
            os.rename(name, to, src_dir_fd=folder, dst_dir_fd=to_folder)
            name, folder = to, to_folder
        finally:
            os.chmod(name, mode, dir_fd=folder)


def _is_in_lower_layer(name: str, folder: int | None) -> bool:
    """Found by a rename that cannot succeed. The overlay looks at the source before it finds the target not empty."""
    try:
        _move(name, folder, REBUILDING_PATH)
    except OSError as error:
        return error.errno == errno.EXDEV
    raise AssertionError(f"{REBUILDING_PATH} was empty")


def _files_under(top: str) -> Iterator[str]:
    for folder, folders, files in os.walk(top):
        folders[:] = [name for name in folders if _is_in_lower_layer(f"{folder}/{name}", None)]
        yield from (f"{folder}/{name}" for name in files)


def _copy_up(top: str) -> None:
    """Make the copies while every folder is still whole. A new link causes one, and changes nothing else.

    The kernel flushes each copy, and threads share those waits. A file that is missed here is copied as it is moved.
    """
    files, taking = _files_under(top), _thread.allocate_lock()

    def copy_some() -> int:
        # One for each thread, since the kernel holds its lock during the copy.
        os.mkdir(folder := f"{REBUILDING_PATH}/{os.urandom(8).hex()}")
        while True:
            with taking:
                if not (path := next(files, None)):
                    return 0
            try:
                os.link(path, f"{folder}/link", follow_symlinks=False)
            except OSError:
                continue
            os.unlink(f"{folder}/link")

    started = []
    for _ in range(_COPYING_THREADS):
        task = Task(copy_some)
        try:
            start_thread(task.run)
        except OSError:  # The Computer is at its limit of processes.
            break
        started.append(task)
    for task in started:
        try:
            task.result()
        except (OSError, RecursionError):
            continue


def _replace(entry: scan.Entry, status: os.stat_result) -> None:
    from hutch.guest.snapshots.flatten import copy_attributes

    os.symlink(entry.whole_path(), _ORIGIN)
    new = os.open(_NEW, scan.FOLDER_FLAGS)
    try:
        while True:
            os.fchmod(new, 0o700)
            for name in os.listdir(entry.fd()):
                try:
                    _move(name, entry.fd(), name, new)
                except FileNotFoundError:
                    continue
            copy_attributes(entry.fd(), new, status, has_mode=False)
            try:
                _move(_NEW, None, entry.name, entry.parent_fd())
                break
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:  # Otherwise a program has just put something there.
                    raise
    finally:
        os.close(new)
    os.unlink(_ORIGIN)
    os.mkdir(_NEW, 0o700)


def _rebuilding(entry: scan.Entry) -> Iterator[str]:
    """Yields the folders that must be rebuilt before this one."""
    status = entry.status()
    if was_closed := status.st_mode & 0o700 != 0o700:
        os.chmod(entry.name, status.st_mode | 0o700, dir_fd=entry.parent_fd())
    try:
        for name in [each.name for each in os.scandir(entry.fd()) if each.is_dir(follow_symlinks=False)]:
            if _is_in_lower_layer(name, entry.fd()):
                yield name
        _replace(entry, status)
    except BaseException:
        _put_back()
        if was_closed:
            with scan.ShortPath(entry.whole_path()) as path:
                os.chmod(path, status.st_mode)
        raise


def _put_back() -> None:
    if os.path.islink(_ORIGIN):
        if os.path.isdir(_NEW):
            os.chmod(_NEW, 0o700)
            os.makedirs(origin := os.readlink(_ORIGIN), exist_ok=True)
            for name in os.listdir(_NEW):
                _move(f"{_NEW}/{name}", None, f"{origin}/{name}")
        os.unlink(_ORIGIN)


def clear_up() -> None:
    """Undo a step that was cut short, and remove what a rebuilding needed."""
    _put_back()
    if os.path.lexists(REBUILDING_PATH):
        for name in os.listdir(REBUILDING_PATH):
            if os.path.lexists(link := f"{REBUILDING_PATH}/{name}/link"):
                os.unlink(link)
            os.rmdir(f"{REBUILDING_PATH}/{name}")
        os.rmdir(REBUILDING_PATH)


def _is_on_overlay(path: str) -> bool:
    try:
        status = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_dev == os.stat("/").st_dev


def prepare(guest: Guest, path: str, to_folder: str) -> None:
    """Let whatever is at `path` be renamed into `to_folder`. Neither path has a symlink among its folders."""
    if not (_is_on_overlay(path) and _is_on_overlay(to_folder)):
        return
    with guest.rebuilding:
        clear_up()
        try:
            os.makedirs(_NEW, 0o700)
            if _is_in_lower_layer(path, None):
                if scan.mount_under(path):  # On EXDEV, `mv` would copy the mount's files and then delete them.
                    raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
                _copy_up(path)
                for entry in scan.walk(path, paths=False):
                    entry.enter(_rebuilding(entry))
        finally:
            clear_up()


def _folders_named(request: Request, at: bool) -> tuple[str, str] | None:
    """The source and the target as the guest names them, if the source is a folder."""

    def named(index: int) -> bytes:
        folder, name = (request.integer(2 * index), 2 * index + 1) if at else (AT_FDCWD, index)
        return request.path(request.text(name), folder).rstrip(b"/")

    def resolved(path: bytes) -> str:
        folder, name = os.path.split(os.fsdecode(path))
        return os.path.join(os.path.realpath(folder), name)

    source = named(0)
    return (resolved(source), resolved(named(1))) if stat.S_ISDIR(os.lstat(source).st_mode) else None


def _would_fail(source: str, target: str, flags: int) -> bool:
    """The kernel's likely reasons, for which nothing need be rebuilt. `mv a b` tries whether `b` is free."""
    if {os.path.basename(source), os.path.basename(target)} & {".", ".."} or f"{target}/".startswith(f"{source}/"):
        return True
    return os.path.lexists(target) and bool(flags & _NO_REPLACE or not (flags & _EXCHANGE or _is_on_overlay(target)))


def rules(guest: Guest) -> tuple[Rule, ...]:
    def answering(at: bool, has_flags: bool) -> Callable[[Request], int | None]:
        def answer(request: Request) -> int | None:
            flags = request.arguments[4] if has_flags else 0
            paths = request.as_caller(lambda: _folders_named(request, at))
            if not paths or _would_fail(*paths, flags):
                return None
            if not flags & _EXCHANGE and all(map(_is_on_overlay, paths)) and os.listdir(paths[1]):
                return -errno.ENOTEMPTY  # The overlay would say EXDEV first.
            try:
                for path, to in [paths, paths[::-1]] if flags & _EXCHANGE else [paths]:
                    prepare(guest, path, os.path.dirname(to))
            except OSError as error:
                return -errno.EBUSY if error.errno == errno.EBUSY else None
            return None

        return answer

    return (
        Rule("rename", answering(at=False, has_flags=False)),
        Rule("renameat", answering(at=True, has_flags=False)),
        Rule("renameat2", answering(at=True, has_flags=True)),
    )

"""Renaming a folder that an overlay's lower layer has, which the kernel refuses with EXDEV.

Before such a rename goes on, the folder is rebuilt in the top layer: from the bottom up, each folder's entries are
moved into a new folder, which then takes its place. The kernel makes the rename itself, with all its usual checks.

This is root's work in folders that a user can change meanwhile, so nothing is moved or changed through a symlink.
"""

from __future__ import annotations

import _thread
import errno
import os
import stat

from hutch.guest import scan
from hutch.guest.intercept import AT_FDCWD, Rule, Task, start_thread
from hutch.guest.loop import READ
from hutch.guest.state import REBUILDING_PATH
from hutch.guest.users import acting

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from hutch.guest.intercept import Request
    from hutch.guest.state import Guest

    _Before = tuple[int, tuple[int, int]]
    """The hash of a folder's names, and its times."""

_NEW = f"{REBUILDING_PATH}/new"
_ORIGIN = f"{REBUILDING_PATH}/origin"
"""A symlink to the folder whose entries are in `_NEW`. By it, the next boot puts them back after a kill."""
_COPYING_THREADS = 16
_NO_REPLACE, _EXCHANGE = 1, 2
_PLACE_FLAGS = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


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


def _files_under(top: str, before: dict[str, _Before]) -> Iterator[str]:
    for folder, folders, files in os.walk(top):
        status = os.lstat(folder)
        before[folder] = hash(frozenset(folders + files)), (status.st_atime_ns, status.st_mtime_ns)
        folders[:] = [name for name in folders if _is_in_lower_layer(f"{folder}/{name}", None)]
        yield from (f"{folder}/{name}" for name in files)


def _copy_up(top: str) -> dict[str, _Before]:
    """Make the copies while every folder is still whole. A new link causes one, and changes nothing else.

    The kernel flushes each copy, and threads share those waits. A file that is missed here is copied as it is moved.
    Returns how the folders were: the kernel puts their times back after each copy, but not if two overlap.
    """
    before: dict[str, _Before] = {}
    files, taking = _files_under(top, before), _thread.allocate_lock()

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
    return before


def _mode(name: str, folder: int) -> int:
    """0 if nothing has that name."""
    try:
        return os.lstat(name, dir_fd=folder).st_mode
    except FileNotFoundError:
        return 0


def _free_name(name: str, folder: int) -> str:
    """A program may have taken a name while its entry was away. Both are then kept."""
    return f"{name[:50]}.recovered-{os.urandom(4).hex()}" if _mode(name, folder) else name


def _reach(path: str, remakes: bool = False) -> int:
    """Open a folder through no symlink. With `remakes`, a new one stands in for any that has gone."""
    folder = os.open("/", _PLACE_FLAGS)
    for name in filter(None, path.split("/")):
        try:
            if remakes and not stat.S_ISDIR(_mode(name, folder)):
                os.mkdir(name := _free_name(name, folder), 0o700, dir_fd=folder)
            inner = os.open(name, _PLACE_FLAGS, dir_fd=folder)
        finally:
            os.close(folder)
        folder = inner
    return folder


def _replace(entry: scan.Entry, path: str, status: os.stat_result, before: _Before | None) -> None:
    from hutch.guest.snapshots.flatten import copy_attributes

    os.symlink(path, _ORIGIN)
    new, is_late = os.open(_NEW, scan.FOLDER_FLAGS), False
    try:
        while True:
            os.fchmod(new, 0o700)
            for name in (names := os.listdir(entry.fd())):
                if is_late and (aside := _free_name(name, new)) != name:
                    _move(name, new, aside, new)
                try:
                    _move(name, entry.fd(), name, new)
                except FileNotFoundError:
                    continue
            copy_attributes(entry.fd(), new, status, has_mode=False)
            if is_late or (before and before[0] != hash(frozenset(names))):  # A program has changed it meanwhile.
                os.utime(new)
            elif before:
                os.utime(new, ns=before[1])
            try:
                _move(_NEW, None, entry.name, entry.parent_fd())
                break
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:  # Otherwise a program has just put something there.
                    raise
                is_late = True
    finally:
        os.close(new)
    os.unlink(_ORIGIN)
    os.mkdir(_NEW, 0o700)


def _rebuild(guest: Guest, top: str, before: dict[str, _Before]) -> None:
    above, top_name = os.path.split(top)
    opened: dict[str, int] = {}
    """The folders whose modes are widened for now, with what those were."""

    def rebuilding(entry: scan.Entry) -> Iterator[str]:
        """Yields the folders that must be rebuilt before this one."""
        if scan.is_too_long(path := os.path.join(above, entry.whole_path())):  # For `_ORIGIN`.
            raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
        # With real users the guest can ignore modes, and a `chmod` would follow a user's link.
        status = entry.status() if acting.are_faked(guest) else os.fstat(entry.fd())
        if acting.are_faked(guest) and status.st_mode & 0o700 != 0o700:
            os.chmod(entry.name, status.st_mode | 0o700, dir_fd=entry.parent_fd())
            opened[path] = status.st_mode
        for name in [each.name for each in os.scandir(entry.fd()) if each.is_dir(follow_symlinks=False)]:
            if _is_in_lower_layer(name, entry.fd()):
                yield name
        _replace(entry, path, status, before.get(path))
        opened.pop(path, None)

    parent = _reach(above)
    try:
        for entry in scan.walk(top_name, parent, paths=False):
            entry.enter(rebuilding(entry))
    finally:
        os.close(parent)
        _put_back()
        for path, mode in reversed(opened.items()):
            with scan.ShortPath(path) as short:
                os.chmod(short, mode)


def _put_back() -> None:
    if os.path.islink(_ORIGIN):
        if os.path.isdir(_NEW):
            os.chmod(_NEW, 0o700)
            origin = _reach(os.readlink(_ORIGIN), remakes=True)
            try:
                for name in os.listdir(_NEW):
                    _move(f"{_NEW}/{name}", None, _free_name(name, origin), origin)
            finally:
                os.close(origin)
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


def _as_root(guest: Guest, work: Callable[[], None]) -> None:
    """For a thread that has become a real user, which cannot go back. The main one starts another."""
    faults: list[OSError] = []

    def run() -> int:
        if faults:
            raise faults[0]
        work()
        return 0

    def start() -> None:
        guest.loop.forget(ready)
        try:
            start_thread(task.run)
        except OSError as error:
            faults.append(error)
            task.run()

    task, ready = Task(run), os.eventfd(1)
    try:
        guest.loop.watch(ready, READ, start)
        task.result()
    finally:
        os.close(ready)


def prepare(guest: Guest, path: str, to_folder: str) -> None:
    """Let whatever is at `path` be renamed into `to_folder`. Neither path has a symlink among its folders."""
    if not (_is_on_overlay(path) and _is_on_overlay(to_folder)):
        return
    if os.geteuid():
        _as_root(guest, lambda: prepare(guest, path, to_folder))
        return
    with guest.rebuilding:
        clear_up()
        try:
            for folder in (REBUILDING_PATH, _NEW):  # What passes through may come from a folder that is closed.
                os.mkdir(folder, 0o700)
            if _is_in_lower_layer(path, None):
                if scan.mount_under(path):  # On EXDEV, `mv` would copy the mount's files and then delete them.
                    raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
                _rebuild(guest, path, _copy_up(path))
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

"""The one way in which a guest walks a tree of files.

Each name is opened from its folder's descriptor, and no symlink is followed. So a command that changes the tree
meanwhile cannot lead a walk out of it, and a tree may be deeper than a path may be long.
"""

from __future__ import annotations

import errno
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
FILE_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
PATH_MAX = 4096
MAX_PATH_BYTES = 32 * 1024
"""Of a path that a search, a download or a comparison names."""
_MAX_OPEN_FOLDERS = 64
"""In a deeper tree, the upper folders are closed, and opened again when the walk returns to them."""


class Opened:
    """A name in a folder, open for the length of a `with` block."""

    def __init__(self, name: str, folder: int | None = None, flags: int = FOLDER_FLAGS) -> None:
        self._fd = os.open(name, flags, dir_fd=folder)

    def __enter__(self) -> int:
        return self._fd

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)


class Entry:
    """A name that a walk has come to. It can be used until the walk has left it and all that is in it."""

    __slots__ = ("_fd", "_stack", "_start", "_to_visit", "depth", "name", "path")

    def __init__(self, stack: list[Entry], start: int | None, name: str, paths: bool) -> None:
        self.name = name
        self.path: str = f"{stack[-1].path}/{name}" if stack and paths else ""
        """From the top of the walk, with a slash before each name."""
        self.depth = len(stack)
        self._stack, self._start = stack, start
        self._fd: int | None = None
        self._to_visit: Iterator[str] | None = None

    def parent_fd(self) -> int | None:
        """The `dir_fd` that goes with `name`."""
        return self._stack[self.depth - 1].fd() if self.depth else self._start

    def whole_path(self) -> str:
        """With the top of the walk."""
        return "/".join(entry.name for entry in self._stack[: self.depth + 1])

    def status(self) -> os.stat_result:
        return os.lstat(self.name, dir_fd=self.parent_fd())

    def fd(self) -> int:
        """This entry, open as a folder. The walk owns the descriptor: ask again after it has been further down."""
        if self._fd is not None:
            return self._fd
        first = self.depth
        while first and self._stack[first - 1]._fd is None:
            first -= 1
        for entry in self._stack[first : self.depth + 1]:
            entry._fd = fd = os.open(entry.name, FOLDER_FLAGS, dir_fd=entry.parent_fd())
            if entry.depth >= _MAX_OPEN_FOLDERS:
                self._stack[entry.depth - _MAX_OPEN_FOLDERS]._close()
        return fd

    def names(self) -> list[str]:
        """What this folder holds, in the order of the names' bytes."""
        names = os.listdir(self.fd())
        return sorted(names) if "".join(names).isascii() else sorted(names, key=os.fsencode)

    def enter(self, names: Iterable[str]) -> None:
        """Have the walk go to these names in this folder next."""
        self._to_visit = iter(names)

    def _close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None


def walk(top: str, dir_fd: int | None = None, *, paths: bool = True) -> Iterator[Entry]:
    """Yields `top`, and then, depth first, whatever the caller enters. End `top` with `/.` if it may be a symlink.

    The walk itself makes no system call that can fail, so the caller meets each error at the entry that it is about.
    Without `paths`, each entry's `path` is empty: in a tree of any depth, they could fill the memory.
    """
    stack: list[Entry] = []
    stack.append(Entry(stack, dir_fd, top, paths))
    try:
        yield stack[0]
        while stack:
            to_visit = stack[-1]._to_visit
            if to_visit is None or (name := next(to_visit, None)) is None:
                stack.pop()._close()
            else:
                stack.append(Entry(stack, dir_fd, name, paths))
                yield stack[-1]
    finally:
        while stack:
            stack.pop()._close()


def mount_points() -> list[str]:
    """One that has been mounted over is there twice."""
    try:
        with open("/proc/self/mountinfo", "rb") as file:
            places = [os.fsdecode(line.split(b" ")[4]) for line in file]
    except OSError:
        return []
    for character in " \t\n\\":
        places = [place.replace(f"\\{ord(character):03o}", character) for place in places]
    return places


def mount_under(path: str) -> str | None:
    """A mount point that is this resolved path, or lies under it."""
    return next((place for place in mount_points() if f"{place}/".startswith(f"{path}/")), None)


def check_length(path: str) -> None:
    """For a caller that hands on whole paths, which must fit in its messages."""
    if len(path) > MAX_PATH_BYTES // 4 and len(os.fsencode(path)) > MAX_PATH_BYTES:
        raise OSError(errno.ENAMETOOLONG, f"a path in it is longer than {MAX_PATH_BYTES} bytes")


def is_too_long(path: str) -> bool:
    """For a system call."""
    return len(path) >= PATH_MAX // 4 and len(os.fsencode(path)) >= PATH_MAX


class ShortPath:
    """For the length of a `with` block, a path that system calls take, in place of one of any length."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._fd: int | None = None

    def __enter__(self) -> str:
        path = self._path
        try:
            while is_too_long(path):
                start = os.fsdecode(os.fsencode(path)[:PATH_MAX].rpartition(b"/")[0])
                if len(start) < 64:  # A name is too long, which the caller's system call will say.
                    break
                fd = os.open(start, os.O_PATH | os.O_DIRECTORY)
                self.__exit__()
                self._fd, path = fd, f"/proc/self/fd/{fd}{path[len(start) :]}"
        except OSError:
            self.__exit__()
            raise
        return path

    def __exit__(self, *_: object) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

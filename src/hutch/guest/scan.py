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
_PATH_MAX = 4096
_MAX_OPEN_FOLDERS = 64
"""In a deeper tree, the upper folders are closed, and opened again when the walk returns to them."""


class Entry:
    """A name that a walk has come to. It can be used until the walk has left it and all that is in it."""

    __slots__ = ("_fd", "_stack", "_start", "_to_visit", "depth", "name", "path")

    def __init__(self, stack: list[Entry], start: int | None, name: str) -> None:
        self.name = name
        self.path: str = f"{stack[-1].path}/{name}" if stack else ""
        """From the top of the walk, with a slash before each name."""
        self.depth = len(stack)
        self._stack, self._start = stack, start
        self._fd: int | None = None
        self._to_visit: Iterator[str] | None = None

    def parent_fd(self) -> int | None:
        """The `dir_fd` that goes with `name`."""
        return self._stack[self.depth - 1].fd() if self.depth else self._start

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


def walk(top: str, dir_fd: int | None = None) -> Iterator[Entry]:
    """Yields `top`, and then, depth first, whatever the caller enters. End `top` with `/.` if it may be a symlink.

    The walk itself makes no system call that can fail, so the caller meets each error at the entry that it is about.
    """
    stack: list[Entry] = []
    stack.append(Entry(stack, dir_fd, top))
    try:
        yield stack[0]
        while stack:
            to_visit = stack[-1]._to_visit
            if to_visit is None or (name := next(to_visit, None)) is None:
                stack.pop()._close()
            else:
                stack.append(Entry(stack, dir_fd, name))
                yield stack[-1]
    finally:
        while stack:
            stack.pop()._close()


def check_length(path: str) -> None:
    """For a caller that hands on whole paths, which system calls must then be able to take."""
    if len(path if path.isascii() else os.fsencode(path)) >= _PATH_MAX:
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))

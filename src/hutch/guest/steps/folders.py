"""Reaching a path's folder, with no symlink followed and whatever the modes on the way."""

from __future__ import annotations

import errno
import os
import stat

from hutch.channel.steps import ancestors
from hutch.guest.scan import FOLDER_FLAGS

ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_MAX_OPEN = 64


def open_anyway(name: bytes, folder: int | None, flags: int, access: int) -> tuple[int, int | None]:
    """A descriptor, and the mode to put back if it had to be widened. A guest may lack the capability to ignore one."""
    if not os.access(name, access, dir_fd=folder):
        mode = os.lstat(name, dir_fd=folder).st_mode
        is_expected = stat.S_ISDIR(mode) if flags & os.O_DIRECTORY else stat.S_ISREG(mode)
        if is_expected and (mode >> 6) & access != access:
            os.chmod(name, mode | access << 6, dir_fd=folder)
            return os.open(name, flags, dir_fd=folder), mode
    return os.open(name, flags, dir_fd=folder), None


class Folders:
    """Keeps the folders above the last path open, so paths are best taken in order. Use it in a `with` block."""

    def __init__(self, roots: list[bytes], writing: bool = False) -> None:
        self._above_roots = {folder for root in roots for folder in ancestors(root)} - set(roots)
        """These may be symlinks."""
        self._writing = writing
        self._names: list[bytes] = []
        self._open: list[tuple[int | None, int | None]] = []
        """For each name: its descriptor, unless it is far above, and the mode to put back."""
        self._path = b""
        self._root = os.open("/", FOLDER_FLAGS)

    def __enter__(self) -> Folders:
        return self

    def __exit__(self, *_: object) -> None:
        self._leave(0)
        os.close(self._root)

    def _leave(self, depth: int) -> None:
        while len(self._open) > depth:
            self._names.pop()
            fd, mode = self._open.pop()
            if fd is not None:
                if mode is not None:
                    os.fchmod(fd, mode)
                os.close(fd)

    def open(self, path: bytes) -> int:
        """The descriptor is good until the next call."""
        if path != self._path:
            self._path = b""
            names, depth = path.split(b"/")[1:] if path != b"/" else [], 0
            while depth < min(len(names), len(self._names)) and names[depth] == self._names[depth]:
                depth += 1
            self._leave(depth if depth and self._open[depth - 1][0] is not None else 0)
            for name in names[len(self._names) :]:
                self._enter(name)
            self._path = path
        return self._deepest()

    def _deepest(self) -> int:
        fd = self._open[-1][0] if self._open else self._root
        assert fd is not None
        return fd

    def _enter(self, name: bytes) -> None:
        flags, access = FOLDER_FLAGS, os.R_OK | os.X_OK | (os.W_OK if self._writing else 0)
        if len(self._above_roots) > 1 and b"/".join([b"", *self._names, name]) in self._above_roots:
            flags, access = flags & ~os.O_NOFOLLOW, os.F_OK
        self._open.append(open_anyway(name, self._deepest(), flags, access))
        self._names.append(name)
        if len(self._open) > _MAX_OPEN:
            fd, mode = self._open[-_MAX_OPEN - 1]
            if fd is not None and mode is None:
                os.close(fd)
                self._open[-_MAX_OPEN - 1] = None, None

    def holding(self, path: bytes) -> tuple[int, bytes]:
        """The folder that `path` is in, and its name there."""
        folder, _, name = path.rpartition(b"/")
        return self.open(folder or b"/"), name or b"."

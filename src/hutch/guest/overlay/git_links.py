"""Letting git clone a repository that is in a snapshot.

git links each object, and stops if the link has another inode number than the object had. It has, if several snapshots
share the file: the overlay then gives the copy that it makes a new number. Told EXDEV, git copies the objects instead.
"""

from __future__ import annotations

import errno
import os

from hutch.guest import syscalls
from hutch.guest.children import read_proc
from hutch.guest.intercept import AT_FDCWD, Rule

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.guest.intercept import Request

_HAS_LINK = syscalls.number("link") is not None


def _is_git(pid: int) -> bool:
    return read_proc(f"/proc/{pid}/comm") == b"git\n"


def _answer(request: Request) -> int | None:
    def look() -> int | None:
        name = request.text(0 if _HAS_LINK else 1)
        if b"/objects/" not in name or not _is_git(request.pid):
            return None
        before = os.lstat(path := request.path(name, AT_FDCWD if _HAS_LINK else request.integer(0)))
        if before.st_nlink == 1:
            return None
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns), follow_symlinks=False)  # This makes the copy.
        return None if os.lstat(path).st_ino == before.st_ino else -errno.EXDEV

    return request.as_caller(look)


RULE = Rule("link" if _HAS_LINK else "linkat", _answer)

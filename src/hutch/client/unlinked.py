"""Opening a path that has been checked, where another program may since have put a symlink in its way."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


@contextlib.contextmanager
def _blaming(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_link = error.errno in (errno.ELOOP, errno.ENOTDIR) and os.path.realpath(path) != os.fspath(path)
        raise OSError(error.errno, "It has just become a link" if is_link else error.strerror, str(path)) from None


@contextlib.contextmanager
def folder(path: str | Path, make: bool = False) -> Iterator[int]:
    """`path` is absolute, and has no link in it."""
    fd = os.open("/", _FOLDER)
    try:
        with _blaming(path):
            for name in filter(None, os.fspath(path).split("/")):
                if make and not os.access(name, os.F_OK, dir_fd=fd):
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(name, dir_fd=fd)
                above, fd = fd, os.open(name, _FOLDER, dir_fd=fd)
                os.close(above)
        yield fd
    finally:
        os.close(fd)


def opener(path: str | Path, flags: int, within: int | None = None) -> int:
    """For `open`. `within` is the file's folder, if that is open already. A FIFO does not make it wait."""
    above, name = os.path.split(path)
    with _blaming(path), folder(above) if within is None else contextlib.nullcontext(within) as fd:
        return os.open(name or ".", flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=fd)

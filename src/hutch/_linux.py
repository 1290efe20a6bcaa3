"""System calls that Python has only if it was built against recent headers, which conda's and others are not."""

import ctypes
import fcntl
import os

_libc = ctypes.CDLL(None, use_errno=True)
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # The same on every architecture.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_GROW = 1033, 4


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(_PIDFD_OPEN, pid, 0))


def pidfd_send_signal(fd: int, number: int) -> None:
    _checked(_libc.syscall(_PIDFD_SEND_SIGNAL, fd, number, None, 0))


def memory_file(name: str, *, size: int | None = None) -> int:
    """A descriptor of a file with no path. With a `size`, it has that size and no writer can make it longer."""
    fd = _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))
    if size is not None:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_GROW)
    return fd

"""The locks by which a client on the home's machine shows that it lives: one byte of the home's folder for each lease.

The kernel keeps such a lock while its process is busy, stopped or suspended, and shares it with forked children. It
needs no host, so it outlasts one. It goes with the last process that has it, however that ends.
"""

import fcntl
import os
import struct

_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")


def open_folder(home: str | os.PathLike[str]) -> int:
    return os.open(home, os.O_RDONLY | os.O_DIRECTORY)


def _ask(folder: int, command: int, kind: int, lease_id: int) -> int:
    answer: int = _FLOCK.unpack(fcntl.fcntl(folder, command, _FLOCK.pack(kind, os.SEEK_SET, lease_id, 1, 0)))[0]
    return answer


def lock(folder: int, lease_id: int) -> None:
    _ask(folder, _F_OFD_SETLK, fcntl.F_RDLCK, lease_id)


def unlock(folder: int, lease_id: int) -> None:
    _ask(folder, _F_OFD_SETLK, fcntl.F_UNLCK, lease_id)


def is_locked(folder: int, lease_id: int) -> bool:
    return _ask(folder, _F_OFD_GETLK, fcntl.F_WRLCK, lease_id) != fcntl.F_UNLCK

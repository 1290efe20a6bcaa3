"""Faked owners of files: remembered when a file is given away or made by a user, and shown by `stat`.

An owner is kept in the file's `user.rootlesscontainers` attribute, where umoci also puts those of an image. So it goes
with the file through renames, sleeps and snapshots. What can have no attribute, such as a terminal, is kept in memory.
"""

from __future__ import annotations

import errno
import os
import stat
import struct

from hutch.guest import syscalls
from hutch.guest.intercept import AT_FDCWD, Rule
from hutch.guest.users import faked_ids

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from hutch.guest.intercept import Request

    Owner = tuple[int, int]
    Place = str | bytes | int

ROOT = 0, 0
ATTRIBUTE = "user.rootlesscontainers"
_UNCHANGED = 0xFFFF_FFFF
_NO_FOLLOW, _EMPTY_PATH = 0x100, 0x1000
_STAT_BYTES, _STAT_OWNER = (144, 28) if syscalls.MACHINE == "x86_64" else (128, 24)
_STATX_BYTES, _STATX_OWNER = 256, 20
_in_memory: dict[tuple[int, int, int], Owner] = {}


def _encode(owner: Owner) -> bytes:
    """As a protocol buffer with two integers."""
    data = bytearray()
    for field in (1, 2):
        data.append(field << 3)
        value = owner[field - 1]
        while value > 127:
            data.append(value & 127 | 128)
            value >>= 7
        data.append(value)
    return bytes(data)


def _decode(data: bytes) -> Owner:
    numbers, value, shift = [], 0, 0
    for byte in data[:12]:
        value, shift = value | (byte & 127) << shift, shift + 7
        if byte < 128:
            numbers.append(value % _UNCHANGED)  # That one stands for root.
            value = shift = 0
    fields = dict(zip(numbers[::2], numbers[1::2], strict=False))
    return fields.get(1 << 3, 0), fields.get(2 << 3, 0)


def _key(place: Place, follow: bool) -> tuple[int, int, int]:
    status = os.stat(place, follow_symlinks=follow)
    return status.st_dev, status.st_ino, stat.S_IFMT(status.st_mode)


def of(place: Place, follow: bool = True) -> Owner:
    try:
        return _decode(os.getxattr(place, ATTRIBUTE, follow_symlinks=follow))
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP, errno.EACCES):
            raise
    return _in_memory.get(_key(place, follow), ROOT) if _in_memory else ROOT


def assign(place: Place, owner: Owner, follow: bool = True) -> None:
    try:
        os.setxattr(place, ATTRIBUTE, _encode(owner), follow_symlinks=follow)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.EACCES):
            raise
        _in_memory[_key(place, follow)] = owner


def _file(request: Request, by: str, flags: int) -> tuple[bytes, bool]:
    """The file that a call names `by` its first arguments, and whether to follow a link there."""
    if by == "fd":
        return request.path(b"", request.integer(0)), True
    folder, name = (request.integer(0), request.text(1)) if by == "at" else (AT_FDCWD, request.text(0))
    if not name:
        return request.path(name, folder) if flags & _EMPTY_PATH else b"", True
    return request.path(name, folder), by != "link" and not flags & _NO_FOLLOW


def _chown(by: str) -> Callable[[Request], int]:
    def answer(request: Request) -> int:
        path, follow = _file(request, by, request.arguments[4] if by == "at" else 0)
        user, group = [value & _UNCHANGED for value in request.arguments[1 + (by == "at") :][:2]]
        try:
            before = of(path, follow)
            after = before[0] if user == _UNCHANGED else user, before[1] if group == _UNCHANGED else group
            if after != before:
                assign(path, after, follow)
        except OSError as error:
            return -(error.errno or errno.EIO)
        return 0

    return answer


def _stat(by: str) -> Callable[[Request], int | None]:
    def answer(request: Request) -> int | None:
        path, follow = _file(request, by, request.arguments[3] if by == "at" else 0)
        if (owner := of(path, follow)) == ROOT:
            return None
        syscalls.call("newfstatat", AT_FDCWD, path, status := bytes(_STAT_BYTES), 0 if follow else _NO_FOLLOW)
        return _show(request, request.arguments[1 + (by == "at")], status, _STAT_OWNER, owner)

    return answer


def _statx(request: Request) -> int | None:
    path, follow = _file(request, "at", request.arguments[2])
    if (owner := of(path, follow)) == ROOT:
        return None
    status = bytes(_STATX_BYTES)
    syscalls.call("statx", AT_FDCWD, path, 0 if follow else _NO_FOLLOW, request.integer(3), status)
    return _show(request, request.arguments[4], status, _STATX_OWNER, owner)


def _show(request: Request, address: int, status: bytes, offset: int, owner: Owner) -> int:
    request.write(address, status[:offset] + struct.pack("II", *owner) + status[offset + 8 :])
    return 0


def _create(by: str, make: Callable[[Request, bytes, Owner, int], int]) -> Callable[[Request], int | None]:
    """Make a user's new file here, so as to mark it. Whatever fails is left to the kernel, to fail in its own way."""

    def answer(request: Request) -> int | None:
        user, group, _ = faked_ids.of(request.pid)
        if (owner := (user[faked_ids.EFFECTIVE], group[faked_ids.EFFECTIVE])) == ROOT:
            return None
        return make(request, _file(request, by, 0)[0], owner, 1 + (by == "at"))

    return answer


def _mode(request: Request, index: int) -> int:
    return request.arguments[index] & 0o7777 & ~int(request.status(b"Umask"), 8)


def _make_folder(request: Request, path: bytes, owner: Owner, after_path: int) -> int:
    mode = _mode(request, after_path)
    os.mkdir(path, 0o700)
    assign(path, owner)
    os.chmod(path, mode & ~(stat.S_ISUID | stat.S_ISGID) | os.stat(path).st_mode & stat.S_ISGID)
    return 0


def _make_file(request: Request, path: bytes, owner: Owner, after_path: int) -> int:
    flags = request.integer(after_path)
    if flags & os.O_PATH:  # It would open what is there, whatever O_EXCL says.
        raise OSError
    fd = os.open(path, flags | os.O_EXCL, 0o600)
    try:
        assign(fd, owner)
        os.fchmod(fd, _mode(request, after_path + 1))
        return request.give(fd, flags & os.O_CLOEXEC)
    except OSError:
        os.unlink(path)
        raise
    finally:
        os.close(fd)


REMEMBERING = (
    Rule("chown", _chown("path"), succeeds=True),
    Rule("lchown", _chown("link"), succeeds=True),
    Rule("fchown", _chown("fd"), succeeds=True),
    Rule("fchownat", _chown("at"), succeeds=True),
)
SHOWING = (
    Rule("stat", _stat("path")),
    Rule("lstat", _stat("link")),
    Rule("fstat", _stat("fd")),
    Rule("newfstatat", _stat("at")),
    Rule("statx", _statx),
    Rule("mkdir", _create("path", _make_folder)),
    Rule("mkdirat", _create("at", _make_folder)),
    Rule("open", _create("path", _make_file), any_bit={1: os.O_CREAT}),
    Rule("openat", _create("at", _make_file), any_bit={2: os.O_CREAT}),
)
"""Programs make these calls all the time, so only some commands get these rules."""

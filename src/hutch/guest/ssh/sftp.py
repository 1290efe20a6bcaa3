"""`sftp-server`: version 3 of SFTP on stdin and stdout, with the extensions of OpenSSH's that its clients look for.

It runs as the user, so the kernel decides what it may do.
"""

from __future__ import annotations

import errno
import os
import stat
import struct
import sys
import time

from hutch.guest.users import accounts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

_MOST_PACKET_BYTES = 256 * 1024
_MOST_DATA_BYTES = _MOST_PACKET_BYTES - 1024
_NAMES_AT_ONCE = 100

_INIT, _VERSION, _EXTENDED = 1, 2, 200
_STATUS, _HANDLE, _DATA, _NAME, _ATTRIBUTES, _EXTENDED_REPLY = 101, 102, 103, 104, 105, 201
_OK, _END, _NO_SUCH_FILE, _DENIED, _FAILURE, _BAD_MESSAGE, _UNSUPPORTED = 0, 1, 2, 3, 4, 5, 8
_STATUS_OF = {errno.ENOENT: _NO_SUCH_FILE, errno.ENOTDIR: _NO_SUCH_FILE, errno.EACCES: _DENIED, errno.EPERM: _DENIED}
_HAS_SIZE, _HAS_OWNER, _HAS_MODE, _HAS_TIMES = 1, 2, 4, 8
_ACCESS = os.O_RDONLY, os.O_RDONLY, os.O_WRONLY, os.O_RDWR
"""By the two lowest of a request's flags."""
_FLAGS = {4: os.O_APPEND, 8: os.O_CREAT, 16: os.O_TRUNC, 32: os.O_EXCL}
_NO_ATTRIBUTES = bytes(4)


class _Request:
    """Its fields are taken in order."""

    def __init__(self, packet: bytes) -> None:
        self._packet, self._at = packet, 0

    def numbers(self, layout: str) -> tuple[int, ...]:
        values = struct.unpack_from(f">{layout}", self._packet, self._at)
        self._at += struct.calcsize(f">{layout}")
        return values

    def string(self) -> bytes:
        (size,) = self.numbers("I")
        self._at += size
        if self._at > len(self._packet):
            raise ValueError("the request is cut short")
        return self._packet[self._at - size : self._at]

    def path(self) -> bytes:
        return self.string() or b"."

    def attributes(self) -> dict[int, tuple[int, ...]]:
        (given,) = self.numbers("I")
        layouts = {_HAS_SIZE: "Q", _HAS_OWNER: "II", _HAS_MODE: "I", _HAS_TIMES: "II"}
        return {flag: self.numbers(layout) for flag, layout in layouts.items() if given & flag}

    def mode(self, default: int) -> int:
        return stat.S_IMODE(self.attributes().get(_HAS_MODE, (default,))[0])


def _string(data: bytes) -> bytes:
    return len(data).to_bytes(4) + data


def _status(code: int, message: str) -> tuple[int, bytes]:
    return _STATUS, code.to_bytes(4) + _string(os.fsencode(message)) + _string(b"")


def _attributes(it: os.stat_result) -> bytes:
    times = [min(max(int(seconds), 0), 2**32 - 1) for seconds in (it.st_atime, it.st_mtime)]
    every = _HAS_SIZE | _HAS_OWNER | _HAS_MODE | _HAS_TIMES
    return struct.pack(">IQIIIII", every, it.st_size, it.st_uid, it.st_gid, it.st_mode, *times)


def _one_name(name: bytes) -> tuple[int, bytes]:
    return _NAME, (1).to_bytes(4) + _string(name) * 2 + _NO_ATTRIBUTES


def _change(place: bytes | int, wanted: dict[int, tuple[int, ...]]) -> None:
    if _HAS_SIZE in wanted:
        os.truncate(place, *wanted[_HAS_SIZE])
    if _HAS_OWNER in wanted:
        os.chown(place, wanted[_HAS_OWNER][0], wanted[_HAS_OWNER][1])
    if _HAS_MODE in wanted:
        os.chmod(place, stat.S_IMODE(*wanted[_HAS_MODE]))
    if _HAS_TIMES in wanted:
        os.utime(place, (wanted[_HAS_TIMES][0], wanted[_HAS_TIMES][1]))


def _rename(old: bytes, new: bytes) -> None:
    if os.path.lexists(new):
        raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
    os.rename(old, new)


def _real_path(path: bytes) -> tuple[int, bytes]:
    """Only its last part may be missing."""
    os.stat(os.path.dirname(real := os.path.realpath(path)))
    return _one_name(real)


def _expand(path: bytes) -> tuple[int, bytes]:
    first, slash, rest = path.partition(b"/")
    homes = {b"~": os.getcwdb()} | {os.fsencode(f"~{it.name}"): os.fsencode(it.home) for it in accounts.listed()}
    return _real_path(homes.get(first, first) + slash + rest)


def _describe_disk(request: _Request) -> tuple[int, bytes]:
    disk = os.statvfs(request.path())
    return _EXTENDED_REPLY, struct.pack(">11Q", *disk[:8], disk.f_fsid % 2**64, disk.f_flag & 3, disk.f_namemax)


class _Server:
    def __init__(self) -> None:
        self._open: dict[bytes, int] = {}
        """Descriptors, by their handles."""
        self._listings: dict[int, Iterator[bytes]] = {}
        self._users = {it.uid: it.name for it in reversed(accounts.listed())}
        self._groups = accounts.group_names()
        self._handlers: dict[int | bytes, Callable[[_Request], tuple[int, bytes] | None]] = {
            3: self._open_file,
            4: self._close,
            5: self._read,
            6: self._write,
            7: lambda it: (_ATTRIBUTES, _attributes(os.lstat(it.path()))),
            8: lambda it: (_ATTRIBUTES, _attributes(os.fstat(self._fd(it)))),
            9: lambda it: _change(it.path(), it.attributes()),
            10: lambda it: _change(self._fd(it), it.attributes()),
            11: lambda it: self._keep(os.open(it.path(), os.O_RDONLY | os.O_DIRECTORY)),
            12: self._list,
            13: lambda it: os.unlink(it.path()),
            14: lambda it: os.mkdir(it.path(), it.mode(0o777)),
            15: lambda it: os.rmdir(it.path()),
            16: lambda it: _real_path(it.path()),
            17: lambda it: (_ATTRIBUTES, _attributes(os.stat(it.path()))),
            18: lambda it: _rename(it.path(), it.path()),
            19: lambda it: _one_name(os.readlink(it.path())),
            20: lambda it: os.symlink(it.string(), it.path()),  # In OpenSSH's order, which is not the draft's.
            b"posix-rename@openssh.com": lambda it: os.rename(it.path(), it.path()),
            b"hardlink@openssh.com": lambda it: os.link(it.path(), it.path()),
            b"fsync@openssh.com": lambda it: os.fsync(self._fd(it)),
            b"expand-path@openssh.com": lambda it: _expand(it.path()),
            b"statvfs@openssh.com": _describe_disk,
            b"limits@openssh.com": lambda _: (
                _EXTENDED_REPLY, struct.pack(">4Q", _MOST_PACKET_BYTES, _MOST_DATA_BYTES, _MOST_DATA_BYTES, 0),
            ),
        }  # fmt: skip

    def answer(self, packet: bytes) -> bytes:
        request = _Request(packet)
        kind, number = request.numbers("BI")
        if kind == _INIT:
            names = [name for name in self._handlers if isinstance(name, bytes)]
            offers = [_string(name) + _string(b"2" if name.startswith(b"statvfs") else b"1") for name in names]
            return struct.pack(">BI", _VERSION, 3) + b"".join(offers)
        try:
            handler = self._handlers.get(request.string() if kind == _EXTENDED else kind)
            reply = (handler(request) or _status(_OK, "Success")) if handler else _status(_UNSUPPORTED, "Unsupported")
        except OSError as error:
            reply = _status(_STATUS_OF.get(error.errno or 0, _FAILURE), error.strerror or "Failure")
        except (ValueError, OverflowError, struct.error) as error:
            reply = _status(_BAD_MESSAGE, str(error))
        return struct.pack(">BI", reply[0], number) + reply[1]

    def _keep(self, fd: int) -> tuple[int, bytes]:
        self._open[handle := fd.to_bytes(4)] = fd
        return _HANDLE, _string(handle)

    def _fd(self, request: _Request) -> int:
        if (fd := self._open.get(request.string())) is None:
            raise OSError(errno.EBADF, "No such handle")
        return fd

    def _open_file(self, request: _Request) -> tuple[int, bytes]:
        path, (asked,) = request.path(), request.numbers("I")
        flags = _ACCESS[asked & 3] | sum(flag for bit, flag in _FLAGS.items() if asked & bit)
        return self._keep(os.open(path, flags, request.mode(0o666)))

    def _close(self, request: _Request) -> None:
        del self._open[(fd := self._fd(request)).to_bytes(4)]
        self._listings.pop(fd, None)
        os.close(fd)

    def _read(self, request: _Request) -> tuple[int, bytes]:
        fd, (offset, size) = self._fd(request), request.numbers("QI")
        data = os.pread(fd, min(size, _MOST_DATA_BYTES), offset)
        return (_DATA, _string(data)) if data or not size else _status(_END, "End of file")

    def _write(self, request: _Request) -> None:
        fd, (offset,), data = self._fd(request), request.numbers("Q"), request.string()
        while data:
            written = os.pwrite(fd, data, offset)
            offset, data = offset + written, data[written:]

    def _list(self, request: _Request) -> tuple[int, bytes]:
        if (fd := self._fd(request)) not in self._listings:
            self._listings[fd] = self._entries(fd)
        entries = [entry for _, entry in zip(range(_NAMES_AT_ONCE), self._listings[fd], strict=False)]
        return (_NAME, len(entries).to_bytes(4) + b"".join(entries)) if entries else _status(_END, "End of file")

    def _entries(self, folder: int) -> Iterator[bytes]:
        """Each with a line as `ls -l` would print it."""
        for name in (".", "..", *os.listdir(folder)):
            try:
                it = os.lstat(name, dir_fd=folder)
            except FileNotFoundError:
                continue
            recent = 0 <= time.time() - it.st_mtime < 182 * 86_400
            when = time.strftime("%b %e %H:%M" if recent else "%b %e  %Y", time.localtime(it.st_mtime))
            owners = f"{self._users.get(it.st_uid, it.st_uid):<8} {self._groups.get(it.st_gid, it.st_gid):<8}"
            line = f"{stat.filemode(it.st_mode)} {it.st_nlink:4} {owners} {it.st_size:8} {when} {name}"
            yield _string(os.fsencode(name)) + _string(os.fsencode(line)) + _attributes(it)


def main() -> None:
    server, requests, replies = _Server(), sys.stdin.buffer, sys.stdout.buffer
    while head := requests.read(4):
        if not 5 <= (size := int.from_bytes(head)) <= _MOST_PACKET_BYTES or len(packet := requests.read(size)) < size:
            raise SystemExit("sftp-server: a request is cut short or too long")
        replies.write(_string(server.answer(packet)))
        replies.flush()

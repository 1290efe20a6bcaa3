"""Describing one path in full, with those chunks of its content that the host lacks."""

from __future__ import annotations

import errno
import os
import stat

from hutch.channel import steps
from hutch.channel.codecs import sha256
from hutch.channel.steps import CHUNK_BYTES, DIGEST_BYTES, pack
from hutch.guest.scan import FILE_FLAGS, FOLDER_FLAGS
from hutch.guest.steps.folders import ABSENT, Folders, open_anyway

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

_NOT_OURS = ("security.selinux", "security.SMACK64", "security.ima", "security.evm", "user.overlay.", "trusted.")
"""Attributes that the kernel keeps by itself."""


def attribute_names(fd: int) -> list[str]:
    try:
        return sorted(name for name in os.listxattr(fd) if not name.startswith(_NOT_OURS))
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        return []


def _attributes(fd: int) -> bytes:
    records = []
    for name in attribute_names(fd):
        try:
            records.append(pack(os.fsencode(name), os.getxattr(fd, name)))
        except OSError as error:
            if error.errno != errno.ENODATA:
                raise
    return b"".join(records)


def _is_hole(fd: int, offset: int) -> bool:
    try:
        return os.lseek(fd, offset, os.SEEK_DATA) >= offset + CHUNK_BYTES
    except OSError as error:
        return error.errno == errno.ENXIO


def _chunk(fd: int, offset: int, status: os.stat_result, known: bytes) -> tuple[bytes, int]:
    """Its record, and its length."""
    size = min(CHUNK_BYTES, status.st_size - offset)
    if size == CHUNK_BYTES and status.st_blocks * 512 < status.st_size and _is_hole(fd, offset):
        return pack(steps.HOLE), size
    data = os.pread(fd, size, offset)
    digest = known[offset // CHUNK_BYTES * DIGEST_BYTES :][:DIGEST_BYTES]
    return pack(steps.KNOWN) if digest and digest.hex() == sha256(data) else pack(steps.DATA, data), len(data)


def describe(folders: Folders, path: bytes, known: bytes, stamp: Callable[[os.stat_result], bytes]) -> Iterator[bytes]:
    """A socket counts as gone: only the program that listens on it could make it again."""
    try:
        folder, name = folders.holding(path)
        status = os.lstat(name, dir_fd=folder)
        if stat.S_ISSOCK(status.st_mode):
            raise FileNotFoundError(errno.ENOENT, "a socket")
        yield from _describe(folder, name, path, status, known, stamp)
    except PermissionError:
        yield pack(steps.FOUND, path, b"", b"0 0 0 0 0 0 0 0", b"", b"")
    except OSError as error:
        if error.errno not in (*ABSENT, errno.EINVAL, errno.ENXIO):  # Or it has just become another kind of thing.
            raise
        yield pack(steps.GONE, path)


def _describe(
    folder: int, name: bytes, path: bytes, status: os.stat_result, known: bytes,
    stamp: Callable[[os.stat_result], bytes],
) -> Iterator[bytes]:  # fmt: skip
    kind, size, target, attributes = stat.S_IFMT(status.st_mode), 0, b"", b""
    if (
        kind in (stat.S_IFCHR, stat.S_IFBLK)
        or len(path) > steps.MAX_PATH_BYTES
        or status.st_size > steps.MAX_FILE_BYTES
    ):
        raise PermissionError
    mark = stamp(status)  # Before the content is read.
    if kind == stat.S_IFLNK:
        size = len(target := os.readlink(name, dir_fd=folder))
    elif kind != stat.S_IFIFO:
        fd, mode = open_anyway(name, folder, FILE_FLAGS if kind == stat.S_IFREG else FOLDER_FLAGS, os.R_OK)
        try:
            try:
                attributes = _attributes(fd)
            finally:
                if mode is not None:
                    os.fchmod(fd, mode)
            if stat.S_IFMT(os.fstat(fd).st_mode) != kind:
                raise FileNotFoundError(errno.ENOENT, "it has just been replaced")
            while kind == stat.S_IFREG and size < status.st_size:
                record, length = _chunk(fd, size, status, known)
                if length:
                    yield record
                size += length
                if length < CHUNK_BYTES:
                    break
        finally:
            os.close(fd)
    modified = 0 if kind == stat.S_IFDIR else status.st_mtime_ns
    numbers = (
        status.st_mode,
        status.st_uid,
        status.st_gid,
        size,
        modified,
        status.st_dev,
        status.st_ino,
        status.st_nlink,
    )
    yield pack(steps.FOUND, path, mark, b"%d %d %d %d %d %d %d %d" % numbers, target, attributes)

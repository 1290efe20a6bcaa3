"""Putting files back: whole or not at all, whoever is killed.

`stage` writes every new file into a folder at the top of its mount, and then the list of orders. Nothing else has
changed by then. `apply` carries the orders out, and can be repeated: a file is still to be put in place for as long as
it is in that folder, and every other order is harmless the second time.
"""

from __future__ import annotations

import errno
import os
import stat

from hutch.channel import steps
from hutch.channel.steps import Reader, is_under, pack
from hutch.guest import scan
from hutch.guest.libc import libc
from hutch.guest.steps.folders import ABSENT, Folders, open_anyway
from hutch.guest.steps.reading import attribute_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_STAGING = b"/.hutch-rewind"
_ORDERS = _STAGING + b"/orders"
_FLUSHED_SINGLY = 64
"""With more files than this, the whole file system is flushed instead."""


class _Staging:
    """A rename cannot leave its mount, so each has a folder."""

    def __init__(self, roots: list[bytes]) -> None:
        mounts = {os.fsencode(place) for place in scan.mount_points()}
        wanted = {mount for mount in mounts for root in roots if is_under(root, mount)}
        self.mounts = sorted(wanted | {b"/"}, key=len, reverse=True)

    def folder(self, path: bytes) -> bytes:
        return next(mount for mount in self.mounts if is_under(path, mount)).rstrip(b"/") + _STAGING

    def token(self, path: bytes, number: int) -> bytes:
        return b"%b/%d" % (self.folder(path), number)

    def flush(self) -> None:
        for mount in self.mounts:
            _flush(mount, whole=True)


def _flush(path: bytes, whole: bool = False) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        if not whole:
            os.fsync(fd)
        elif libc("syncfs", fd):
            raise OSError(errno.EIO, "the disk could not be flushed")
    finally:
        os.close(fd)


def discard(roots: list[bytes]) -> None:
    if os.path.lexists(_ORDERS):
        os.unlink(_ORDERS)
    staging = _Staging(roots)
    for folder in filter(os.path.isdir, map(staging.folder, staging.mounts)):
        for name in os.listdir(folder):
            os.unlink(folder + b"/" + name)
        os.rmdir(folder)


def _set_status(name: bytes, folder: int | None, numbers: bytes, attributes: bytes, flush: bool) -> None:
    """In this order, since a new owner clears set-id bits and capabilities, and an ACL sets the mode."""
    mode, user, group, _, modified = map(int, numbers.split())
    if stat.S_IFMT((now := os.lstat(name, dir_fd=folder)).st_mode) != stat.S_IFMT(mode):
        raise FileExistsError(errno.EEXIST, "something else is there")
    if (now.st_uid, now.st_gid) != (user, group):
        os.chown(name, user, group, dir_fd=folder, follow_symlinks=False)
    if not stat.S_ISDIR(mode):
        os.utime(name, ns=(now.st_atime_ns, modified), dir_fd=folder, follow_symlinks=False)
    if stat.S_ISFIFO(mode):
        os.chmod(name, stat.S_IMODE(mode), dir_fd=folder)
    elif not stat.S_ISLNK(mode):
        fd, _ = open_anyway(name, folder, scan.FOLDER_FLAGS if stat.S_ISDIR(mode) else scan.FILE_FLAGS, os.R_OK)
        try:
            _set_attributes(fd, {os.fsdecode(key): value for key, value in Reader().feed(attributes)})
            if os.fstat(fd).st_mode != mode:
                os.fchmod(fd, stat.S_IMODE(mode))
            if flush:
                os.fsync(fd)
        finally:
            os.close(fd)


def _set_attributes(fd: int, wanted: dict[str, bytes]) -> None:
    present = {name: os.getxattr(fd, name) for name in attribute_names(fd)}
    if present != wanted:
        os.fchmod(fd, os.fstat(fd).st_mode | stat.S_IWUSR)
        for name in present.keys() - wanted.keys():
            os.removexattr(fd, name)
        for name, value in wanted.items():
            os.setxattr(fd, name, value)


def stage(roots: list[bytes], records: Iterator[list[bytes]]) -> None:
    discard(roots)
    staging, made = _Staging(roots), {_STAGING}
    orders: list[list[bytes]] = []
    tokens: dict[bytes, bytes] = {}
    os.mkdir(_STAGING, 0o700)
    with Folders(roots) as folders:
        for record in records:
            if record[0] == steps.PUT:
                if (folder := staging.folder(path := record[1])) not in made:
                    os.mkdir(folder, 0o700)
                    made.add(folder)
                tokens[path] = staging.token(path, len(orders))
                _make(record, tokens, folders, records)
            orders.append(record)
    few = len(orders) <= _FLUSHED_SINGLY
    for record in orders:
        if record[0] == steps.PUT and not (record[3] and stat.S_ISREG(int(record[2].split()[0]))):  # Not a hard link.
            _set_status(tokens[record[1]], None, record[2], record[4], few)
    with open(_ORDERS, "xb") as listed:
        listed.writelines(pack(*record) for record in orders)
    for path in [_ORDERS, *made, *map(steps.parent, made)] if few else ():
        _flush(path)
    if not few:
        staging.flush()


def _make(order: list[bytes], tokens: dict[bytes, bytes], folders: Folders, chunks: Iterator[list[bytes]]) -> None:
    token, target, (mode, _, _, size, _) = tokens[order[1]], order[3], map(int, order[2].split())
    if stat.S_ISLNK(mode):
        os.symlink(target, token)
    elif stat.S_ISFIFO(mode):
        os.mkfifo(token)
    elif target in tokens:
        os.link(tokens[target], token)
    elif target:
        folder, name = folders.holding(target)
        os.link(name, token, src_dir_fd=folder, follow_symlinks=False)
    else:
        with open(token, "xb") as file:
            for offset in range(0, size, steps.CHUNK_BYTES):
                if (chunk := next(chunks))[0] == steps.DATA:
                    file.seek(offset)
                    file.write(chunk[1])
            file.truncate(size)


def _remove_folder(folders: Folders, path: bytes) -> None:
    """It stays if it holds something that no step has recorded, other than sockets."""
    fd = folders.open(path)
    for name in os.listdir(fd):
        if stat.S_ISSOCK(os.lstat(name, dir_fd=fd).st_mode):
            os.unlink(name, dir_fd=fd)
    folder, name_there = folders.holding(path)
    os.rmdir(name_there, dir_fd=folder)


def _mark(path: bytes, is_wanted: bool) -> None:
    top, which, marks, name = path.rsplit(b"/", 3)
    chosen = os.listdir(top) if which == b"*" and os.path.isdir(top) else [which]
    for base in filter(os.path.isdir, [os.path.join(top, each, b"") for each in chosen]):
        mark = os.path.join(base, marks, name)
        if is_wanted:
            os.makedirs(mark, exist_ok=True)
            _flush(base + marks)
        elif os.path.isdir(mark):
            os.rmdir(mark)
            if not os.listdir(base + marks):
                os.rmdir(base + marks)
        _flush(base)


def _carry_out(order: list[bytes], token: bytes, folders: Folders, flush: bool) -> None:
    kind, path = order[:2]
    if kind in (steps.MARK, steps.UNMARK):
        _mark(path, kind == steps.MARK)
        return
    if kind in (steps.UNLINK, steps.RMDIR):
        try:
            folder, name = folders.holding(path)
            os.unlink(name, dir_fd=folder) if kind == steps.UNLINK else _remove_folder(folders, path)
        except OSError as error:
            if error.errno not in (*ABSENT, errno.EISDIR, errno.ENOTEMPTY):
                raise
        return
    folder, name = folders.holding(path)
    if kind == steps.SET:
        _set_status(name, folder, order[2], order[4], flush)
    elif kind == steps.PUT and os.path.lexists(token):
        os.rename(token, name, dst_dir_fd=folder)
    elif kind == steps.MKDIR and not os.access(name, os.F_OK, dir_fd=folder, follow_symlinks=False):
        os.mkdir(name, 0o700, dir_fd=folder)


def apply(roots: list[bytes]) -> str | None:
    """Carry out every order that can be. Returns what went wrong with the first that could not."""
    try:
        with open(_ORDERS, "rb") as listed:
            orders = Reader().feed(listed.read())
    except FileNotFoundError:  # It has been done.
        orders = []
    staging, few, failure = _Staging(roots), len(orders) <= _FLUSHED_SINGLY, None
    with Folders(roots, writing=True) as folders:
        for number, order in enumerate(orders):
            if failure and order[0] == steps.UNMARK:
                continue
            try:
                if order[1] in roots and order[0] in (steps.MKDIR, steps.PUT):  # No step has the folders above it.
                    os.makedirs(steps.parent(order[1]), exist_ok=True)
                _carry_out(order, staging.token(order[1], number), folders, few)
            except OSError as error:
                failure = failure or f"{order[1].decode(errors='backslashreplace')[:500]}: {error.strerror}"
    if not few:
        staging.flush()
    discard(roots)
    return failure

"""Changing the workspace as a sync asks.

No path is followed through a symlink, so nothing outside the workspace is read or changed. No path is changed unless it
still has the version that the host planned from. Content is on disk before it gets its name, and names are on disk
before the reply: what a crash lost would otherwise look like a change, and be copied back.
"""

from __future__ import annotations

import errno
import hashlib
import os
import stat

from hutch.channel import versions
from hutch.channel.payloads import PIECE_BYTES
from hutch.channel.versions import STAGED, TIME_BYTES
from hutch.guest.calls import Refused
from hutch.guest.files.commit import renaming
from hutch.guest.libc import libc
from hutch.guest.scan import FILE_FLAGS, FOLDER_FLAGS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from hutch.guest.calls import Call
    from hutch.guest.workspace.tree import Tree

_FEW = 32
"""Up to this many paths are flushed one by one. For more, flushing the whole file system is quicker."""
_CHANGED = "it changed meanwhile"


def _open_parent(root: int, path: bytes) -> tuple[int, bytes, bytes]:
    """The open folder that holds `path`, that folder's path with a slash at its end, and the name in it."""
    *folders, name = parts = path.split(b"/")
    if {b"", b".", b".."} & set(parts):
        raise OSError(errno.EINVAL, "it is outside the workspace")
    fd = os.dup(root)
    for folder in folders:
        try:
            inner = os.open(folder, FOLDER_FLAGS, dir_fd=fd)
        finally:
            os.close(fd)
        fd = inner
    return fd, path.removesuffix(name), name


def _open_file(root: int, path: bytes) -> int:
    folder, _, name = _open_parent(root, path)
    try:
        return os.open(name, FILE_FLAGS, dir_fd=folder)
    finally:
        os.close(folder)


def content(root: int, path: bytes, offset: int, size: int) -> Iterator[bytes]:
    """A file's time, then its bytes from `offset` to `size`. Any that are missing are made up, and fail the digest."""
    fd, modified = -1, 0
    try:
        fd = _open_file(root, path)
        modified = os.fstat(fd).st_mtime_ns
    except OSError:
        pass
    try:
        yield min(max(modified, 0), 2**63 - 1).to_bytes(TIME_BYTES)
        for start in range(offset, size, PIECE_BYTES):
            length = min(PIECE_BYTES, size - start)
            try:
                data = os.pread(fd, length, start)
            except OSError:
                data = b""
            yield data.ljust(length, b"\0")
    finally:
        if fd >= 0:
            os.close(fd)


def staged(root: int) -> dict[bytes, int]:
    """The size of what earlier transfers have left."""
    names = [name for name in map(os.fsencode, os.listdir(root)) if name.startswith(STAGED)]
    found = {name: os.lstat(name, dir_fd=root) for name in names}
    return {name: status.st_size for name, status in found.items() if stat.S_ISREG(status.st_mode)}


def make_durable(root: int, changes: list[bytes]) -> None:
    """Put on disk what a scan is about to list. Were a crash to undo it, the undoing would be copied as a change."""
    if len(changes) > _FEW:
        _flush_all(root)
        return
    listed = dict(change.split(b"\0")[:2] for change in changes)
    contents = {path for path, version in listed.items() if versions.is_file(version) or versions.is_folder(version)}
    for path in contents | {path.rpartition(b"/")[0] for path in listed}:
        try:
            fd = _open_file(root, path) if path else os.dup(root)
        except OSError:  # It is gone, which this scan or the next tells.
            continue
        try:
            os.fsync(fd)
        except OSError as error:
            if error.errno != errno.EINVAL:  # It has become a FIFO, or its file system has no disk.
                raise
        finally:
            os.close(fd)


def _flush_all(root: int) -> None:
    if libc("syncfs", root):
        raise OSError(errno.EIO, "the workspace could not be written to disk")


def _is_resumable(version: bytes) -> bool:
    return versions.size_of(version) >= versions.RESUMABLE_BYTES


class Batch:
    """Steps of path, old version, new version, and either the offset that content comes from or a path to move to."""

    def __init__(self, call: Call, root: int, tree: Tree) -> None:
        self._call, self._root, self._tree = call, root, tree
        self._steps = versions.unpack(call.body, 4)
        self._few = len(self._steps) <= _FEW
        self._unread = memoryview(b"")
        self._staged: dict[int, bytes] = {}
        self._skipped: dict[int, str] = {}

    def apply(self) -> dict[int, str]:
        """Returns why each step that was not taken was not, by its index."""
        try:
            for index, (_, old, new, offset) in enumerate(self._steps):
                if versions.needs_content(old, new) and not self._stage(index, new, int(offset)):
                    self._skipped[index] = _CHANGED
        except Exception:
            self._discard(index for index in self._staged if not _is_resumable(self._steps[index][2]))
            raise
        self._flush()
        for index, step in enumerate(self._steps):
            try:
                with renaming:  # So that a write through the API cannot come between the check and the change.
                    if index not in self._skipped and not self._take(step, self._staged.get(index)):
                        self._skipped[index] = _CHANGED
            except OSError as error:
                self._skipped[index] = error.strerror or str(error)
        self._discard(self._skipped.keys() & self._staged.keys())
        self._flush()
        return self._skipped

    def _discard(self, indexes: Iterable[int]) -> None:
        for index in indexes:
            try:
                os.unlink(self._staged[index], dir_fd=self._root)
            except FileNotFoundError:  # A command has cleaned the workspace.
                pass

    def _flush(self) -> None:
        if not self._few:
            _flush_all(self._root)

    def _read(self, size: int) -> Iterator[memoryview]:
        while size:
            self._unread = self._unread or memoryview(self._call.read())
            if not self._unread:
                raise Refused("partial", "The content ended early.")
            data, self._unread = self._unread[:size], self._unread[size:]
            size -= len(data)
            yield data

    def _stage(self, index: int, version: bytes, offset: int) -> bool:
        """Receive one step's file, and say whether it is what `version` names."""
        size, room = versions.size_of(version), os.statvfs(self._root)
        if size - offset > room.f_bavail * room.f_frsize:
            raise Refused("disk_full", f"There is no room to sync a file of {size} bytes. Free some space.")
        modified = int.from_bytes(b"".join(self._read(TIME_BYTES))) % 2**63
        name = self._staged[index] = STAGED + (versions.digest_of(version) if _is_resumable(version) else b"%d" % index)
        fd = os.open(name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=self._root)
        with open(fd, "r+b") as file:
            file.truncate(offset)
            digest = hashlib.file_digest(file, "sha256") if offset else hashlib.sha256()
            for data in self._read(size - offset):
                digest.update(data)
                file.write(data)
            file.flush()
            os.utime(fd, ns=(modified, modified))
            if self._few:
                os.fsync(fd)
        return digest.hexdigest().encode() == versions.digest_of(version)

    def _take(self, step: tuple[bytes, ...], content: bytes | None) -> bool:
        path, old, new, aside = step
        folder, prefix, name = _open_parent(self._root, path)
        try:
            if self._tree.entry(folder, prefix, name)[1] != old:
                return False
            mode = stat.S_IMODE(os.fstat(folder).st_mode)
            if not mode & stat.S_IWUSR:  # As in Go's module cache.
                os.fchmod(folder, mode | stat.S_IWUSR)
            try:
                if content or not aside:
                    self._replace(folder, name, old, new, content)
                elif self._tree.entry(folder, prefix, aside)[1]:
                    return False
                else:
                    os.rename(name, aside, src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                if not mode & stat.S_IWUSR:
                    os.fchmod(folder, mode)
            if self._few:
                os.fsync(folder)
            return True
        finally:
            os.close(folder)

    def _replace(self, folder: int, name: bytes, old: bytes, new: bytes, content: bytes | None) -> None:
        if versions.differ_only_in_mode(old, new):
            self._set_mode(folder, name, new)
            return
        if versions.is_folder(old):
            os.rmdir(name, dir_fd=folder)
        elif old and not content:
            os.unlink(name, dir_fd=folder)
        if content:
            self._set_mode(self._root, content, new)
            os.rename(content, name, src_dir_fd=self._root, dst_dir_fd=folder)
        elif versions.is_folder(new):
            os.mkdir(name, 0o700, dir_fd=folder)
            self._set_mode(folder, name, new)
        elif new:
            os.symlink(new[1:], name, dir_fd=folder)

    def _set_mode(self, folder: int, name: bytes, version: bytes) -> None:
        fd = os.open(name, FILE_FLAGS, dir_fd=folder)  # By descriptor, since `chmod` follows a symlink.
        try:
            os.fchmod(fd, versions.mode_of(version))
            if self._few:
                os.fsync(fd)
        finally:
            os.close(fd)

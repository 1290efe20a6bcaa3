"""What the workspace held when it was last scanned, kept so that the next scan costs one `lstat` a path.

A path whose inode and change time are as they were has not changed: no program can set a change time. The exception is
a path that changed within a tick of the clock before the scan, and so may change again unseen. That one is read again.
"""

from __future__ import annotations

import errno
import hashlib
import os
import stat
import time

from hutch.channel import versions
from hutch.channel.versions import ABSENT, SPECIAL, STAGED, UNREADABLE
from hutch.guest.calls import Refused
from hutch.guest.scan import FILE_FLAGS, Entry, walk

TYPE_CHECKING = False
if TYPE_CHECKING:
    Stamp = tuple[int, int]

_MOVED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_TOO_RECENT = (-1, -1)
_SECOND = 10**9
_LARGE_BYTES = 1024 * 1024


def _stamp(status: os.stat_result) -> Stamp:
    tick = _SECOND // 40 if status.st_ctime_ns % _SECOND else 2 * _SECOND  # Some file systems keep whole seconds.
    return (status.st_ino, status.st_ctime_ns) if time.time_ns() - status.st_ctime_ns > tick else _TOO_RECENT


def _is_staged(prefix: bytes, name: bytes) -> bool:
    """By a sync, or by a write through the API."""
    by_api = name.startswith(b".hutch-") and len(name) >= 23 and not name[7:23].strip(b"0123456789abcdef")
    return by_api or (not prefix and name.startswith(STAGED))


class _Folder:
    __slots__ = ("entries", "folders", "large", "stamp", "times")

    def __init__(self, prefix: bytes, stamp: Stamp, entries: dict[bytes, tuple[Stamp, bytes]]) -> None:
        self.stamp, self.entries = stamp, entries
        self.times = [stamp[1] for stamp, _ in entries.values()]
        self.folders = [os.fsdecode(name) for name, (_, version) in entries.items() if versions.is_folder(version)]
        self.large = [
            versions.pack(prefix + name, version, b"%d" % inode, b"%d" % changed)
            for name, ((inode, changed), version) in entries.items()
            if versions.is_file(version) and versions.size_of(version) >= _LARGE_BYTES and changed >= 0
        ]


_EMPTY = _Folder(b"", _TOO_RECENT, {})


class Tree:
    def __init__(self) -> None:
        self.token = ""
        """Names the last scan. A host that has missed one is told everything."""
        self._folders: dict[bytes, _Folder] = {}
        """By path, with a slash at its end."""
        self._recalled: dict[bytes, tuple[Stamp, bytes]] = {}

    def large_files(self) -> bytes:
        """What `recall` takes, in a later boot."""
        records, size = [], 0
        for record in (record for folder in self._folders.values() for record in folder.large):
            if (size := size + len(record)) > versions.MAX_KNOWN_BYTES:
                break
            records.append(record)
        return b"".join(records)

    def recall(self, known: bytes) -> None:
        self._recalled = {
            path: ((int(inode), int(changed)), version) for path, version, inode, changed in versions.unpack(known, 4)
        }

    def scan(self, root: int, token: str) -> list[bytes]:
        """The paths that differ from the scan that `token` names, each packed with its version."""
        before, after = self._folders, {}
        told = before if token == self.token else {}
        changes: list[bytes] = []
        count = 0
        for entry in walk(".", root):
            prefix = os.fsencode(f"{entry.path}/")[1:]
            folder = after[prefix] = self._scan_folder(entry, prefix, before.get(prefix, _EMPTY))
            entry.enter(folder.folders)
            changes += _differences(prefix, told.get(prefix, _EMPTY), folder)
            if (count := count + len(folder.entries)) > versions.MAX_PATHS:
                message = f"/workspace has over {versions.MAX_PATHS} paths, too many to sync. Move some out of it."
                raise Refused("backend_unavailable", message)
        for prefix in told.keys() - after.keys():
            changes += _differences(prefix, told[prefix], _EMPTY)
        self._folders, self.token = after, os.urandom(8).hex()
        return changes

    def _scan_folder(self, folder: Entry, prefix: bytes, before: _Folder) -> _Folder:
        try:
            fd = folder.fd()
        except OSError as error:
            if error.errno in _MOVED:  # Just now. The next scan will see what became of it.
                return before
            raise
        status, lstat = os.fstat(fd), os.lstat
        if before.stamp == (status.st_ino, status.st_ctime_ns):
            try:
                if before.times == [lstat(name, dir_fd=fd).st_ctime_ns for name in before.entries]:
                    return before
            except FileNotFoundError:
                pass
        stamp = _stamp(status)
        names = [name for name in map(os.fsencode, os.listdir(fd)) if not _is_staged(prefix, name)]
        entries = {name: self.entry(fd, prefix, name) for name in names}
        return _Folder(prefix, stamp, {name: entry for name, entry in entries.items() if entry[1]})

    def entry(self, folder: int, prefix: bytes, name: bytes) -> tuple[Stamp, bytes]:
        """The stamp and the version that `name` has now, in the open `folder`."""
        try:
            status = os.lstat(name, dir_fd=folder)
            known = self._folders.get(prefix, _EMPTY).entries.get(name) or self._recalled.get(prefix + name)
            if known and known[0] == (status.st_ino, status.st_ctime_ns):
                return known
            if len(prefix) + len(name) > versions.MAX_PATH_BYTES:
                return _stamp(status), UNREADABLE
            return _stamp(status), _version(folder, name, status)
        except FileNotFoundError:
            return _TOO_RECENT, ABSENT
        except OSError:
            return _TOO_RECENT, UNREADABLE


def _version(folder: int, name: bytes, status: os.stat_result) -> bytes:
    mode = status.st_mode & 0o777  # Never setuid: the other side may be someone's own machine.
    if stat.S_ISLNK(status.st_mode):
        return b"l" + os.readlink(name, dir_fd=folder)
    if stat.S_ISDIR(status.st_mode):
        return b"d%03o" % mode if os.access(name, os.R_OK | os.X_OK, dir_fd=folder) else UNREADABLE
    if not stat.S_ISREG(status.st_mode):
        return SPECIAL
    fd = os.open(name, FILE_FLAGS, dir_fd=folder)
    try:
        digest, size = hashlib.sha256(), 0
        while size < status.st_size and (data := os.read(fd, min(status.st_size - size, 1 << 20))):
            digest.update(data)
            size += len(data)
    finally:
        os.close(fd)
    return b"f%03o %d %b" % (mode, size, digest.hexdigest().encode())


def _differences(prefix: bytes, before: _Folder, after: _Folder) -> list[bytes]:
    if before is after:
        return []
    old = before.entries
    changed = [(name, version) for name, (_, version) in after.entries.items() if old.get(name, (0, 0))[1] != version]
    gone = [(name, ABSENT) for name in old.keys() - after.entries.keys()]
    return [versions.pack(prefix + name, version) for name, version in changed + gone]

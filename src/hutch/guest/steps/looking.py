"""Saying which paths may have changed since the last look, at a cost that goes with their number.

Every folder has an inotify watch, and the kernel's queue holds what has happened. Where that cannot be relied on, the
paths are listed with their stamps, and the host compares those with its own: in the first look, after the queue has
overflowed, and in a folder for which there is no watch left.
"""

from __future__ import annotations

import os
import stat
import time

from hutch.channel.steps import MAX_PATH_BYTES, SEEN, TREE, ancestors, is_under, pack
from hutch.guest import inotify, scan
from hutch.guest.children import read_proc
from hutch.guest.libc import libc
from hutch.guest.steps.folders import ABSENT, Folders
from hutch.guest.steps.mappings import Mappings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_MASK = inotify.CHANGES | inotify.CLOSE_WRITE
_SECOND = 10**9
_FLUSHED_WITHIN = 60 * _SECOND
_OWN_NAMES = (b".hutch-staged", b".hutch-rebuilding", b".hutch-run", b".hutch-rewind")


def _is_hutchs_own(name: bytes) -> bool:
    if not name.startswith(b".hutch-"):
        return False
    is_token = len(name) >= 23 and not name[7:23].strip(b"0123456789abcdef-")
    return is_token or name in _OWN_NAMES or name.startswith(b".hutch-sync-")


class Watcher:
    def __init__(self, roots: list[bytes]) -> None:
        self.roots = roots
        self.token = ""
        """Names the last look. A host that has not recorded that one is told everything."""
        self._tops = [root for root in roots if not any(other in ancestors(root) for other in roots)]
        mounts = {os.fsencode(place) for place in scan.mount_points()}
        self._left_out = {mount for mount in mounts if not any(is_under(root, mount) for root in roots)}
        self._fd = libc("inotify_init1", os.O_CLOEXEC | os.O_NONBLOCK)
        self._most_watches = int(read_proc("/proc/sys/fs/inotify/max_user_watches") or 8192) // 2
        """The rest are left to the Computer's own programs."""
        self._watches: dict[int, bytes] = {}
        self._renewed: set[int] = set()
        self._unwatched: set[bytes] = set()
        self._top_marks: dict[bytes, tuple[int, int] | None] = {}
        self._mappings = Mappings(roots)

    def stamp(self, status: os.stat_result) -> bytes:
        """It differs after any change. It is empty while a further change might leave it as it is."""
        tick = _SECOND // 40 if status.st_ctime_ns % _SECOND else 2 * _SECOND  # Some file systems keep whole seconds.
        if time.time_ns() - status.st_ctime_ns < (_FLUSHED_WITHIN if self._mappings.hidden else tick):
            return b""
        return b"%x.%x.%x" % (status.st_ino, status.st_ctime_ns, status.st_size)

    def _events(self) -> Iterator[tuple[int, int, bytes]]:
        for _ in range(256):  # More than the queue holds. A writer could keep it from ever being empty.
            try:
                data = os.read(self._fd, 64 * 1024)
            except OSError:
                return
            yield from inotify.events(data)
            if len(data) < 60 * 1024:
                return
        yield -1, inotify.OVERFLOW, b""

    def _replaced_tops(self) -> list[bytes]:
        """No watch is on the folder above them."""
        before, self._top_marks = self._top_marks, {}
        for top in self._tops:
            try:
                status = os.lstat(top)
                self._top_marks[top] = status.st_ino, stat.S_IFMT(status.st_mode)
            except OSError:
                self._top_marks[top] = None
        marks = self._top_marks.items()
        return [top for top, mark in marks if mark != before.get(top) or (mark and mark[1] != stat.S_IFDIR)]

    def look(self, token: str) -> Iterator[bytes]:
        """The records of a look. `self.token` names it once they have all been taken."""
        whole, self.token = not token or token != self.token, ""
        trees, touched, moved = {*self._unwatched, *self._replaced_tops()}, set(), set()
        # Mappings first: one that ends after this is then still in the next look.
        touched |= self._mappings.mapped
        whole = whole or self._mappings.hidden
        self._mappings.look()
        touched |= self._mappings.mapped
        for number, mask, name in self._events():
            if mask & inotify.OVERFLOW:
                whole = True
            elif mask & inotify.IGNORED:
                trees.update([self._watches.pop(number)] if number in self._watches else [])
            elif (folder := self._watches.get(number)) and not _is_hutchs_own(name):
                touched.add(path := folder.rstrip(b"/") + b"/" + name if name else folder)
                if mask & (inotify.CREATE | inotify.DELETE | inotify.MOVED_FROM | inotify.MOVED_TO):
                    trees.add(path)
                if mask & inotify.ISDIR and mask & inotify.MOVED_FROM:
                    moved.add(path)
        if whole or self._mappings.hidden:
            trees = set(self._tops)
        if trees or touched or self._mappings.held:
            self._unwatched, self._renewed = set(), set()
            yield from self._records(trees, touched)
            if gone := trees if whole else moved | trees.intersection(self._tops):
                self._drop_watches(gone)
        self.token = os.urandom(8).hex()

    def _records(self, trees: set[bytes], touched: set[bytes]) -> Iterator[bytes]:
        with Folders(self.roots) as folders:
            for path in sorted(trees | touched | self._mappings.held):
                above = ancestors(path)
                if not (trees.isdisjoint(above) and self._left_out.isdisjoint([path, *above])):
                    continue
                try:
                    folder, name = folders.holding(path)
                    status = os.lstat(name, dir_fd=folder)
                except OSError as error:
                    yield pack(TREE, path) if error.errno in ABSENT else pack(SEEN, path, b"")
                    continue
                if path in trees:
                    yield pack(TREE, path)
                yield pack(SEEN, path, b"" if path in touched else self.stamp(status))
                if path in trees and stat.S_ISDIR(status.st_mode):
                    yield from self._list(folders, path, touched)

    def _list(self, folders: Folders, top: bytes, touched: set[bytes]) -> Iterator[bytes]:
        """Each folder is watched before it is listed, so what changes meanwhile is in the next look."""
        pending = [top]
        while pending:
            try:
                fd = folders.open(folder := pending.pop())
                self._watch(fd, folder)
                names = os.listdir(fd)
            except OSError as error:
                if error.errno in ABSENT or isinstance(error, PermissionError):
                    continue
                raise
            prefix, records = folder.rstrip(b"/") + b"/", []
            for name in map(os.fsencode, names):
                if (path := prefix + name) in self._left_out or _is_hutchs_own(name):
                    continue
                try:
                    status = os.lstat(name, dir_fd=fd)
                except FileNotFoundError:
                    continue
                records.append(pack(SEEN, path, b"" if path in touched else self.stamp(status)))
                if stat.S_ISDIR(status.st_mode) and len(path) <= MAX_PATH_BYTES:
                    pending.append(path)
            yield b"".join(records)

    def _watch(self, fd: int, folder: bytes) -> None:
        number = libc("inotify_add_watch", self._fd, b"/proc/self/fd/%d" % fd, _MASK)
        if number >= 0 and number not in self._watches and len(self._watches) >= self._most_watches:
            libc("inotify_rm_watch", self._fd, number)
            number = -1
        if number < 0:
            self._unwatched.add(folder)
        else:
            self._watches[number] = folder
            self._renewed.add(number)

    def _drop_watches(self, trees: set[bytes]) -> None:
        """Those of folders that have left these trees."""
        for number in self._watches.keys() - self._renewed:
            if (path := self._watches[number]) in trees or not trees.isdisjoint(ancestors(path)):
                libc("inotify_rm_watch", self._fd, number)
                del self._watches[number]

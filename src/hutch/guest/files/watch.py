"""Watching files, with inotify. Each watch has a thread and an instance of its own, which end with its request.

While the host takes no more, nothing is read. The kernel's queue is then the only buffer, and says when it overflows.
"""

from __future__ import annotations

import bisect
import os
import select

from hutch.guest import inotify, scan
from hutch.guest.calls import Refused
from hutch.guest.files.paths import on_path, shown
from hutch.guest.libc import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.channel import headers
    from hutch.guest.calls import Call, Reply

_STAGED = ".hutch-"
"""Hutch's own writes pass through such names."""
_SEND_BYTES = 64 * 1024
"""With one more record of the longest path, that still fits in one piece."""
_LOOK_MS = 250


class _Watch:
    def __init__(self, call: Call[headers.Watch], fd: int, path: str) -> None:
        self._call, self._fd = call, fd
        self._top, self._only = (path, "") if os.path.isdir(path) else os.path.split(path)
        """A file is watched through its folder, since saving it often replaces it."""
        self._recursive = call.header["recursive"] and not self._only
        self._folders: dict[int, str] = {}
        """By watch descriptor: the path from the top, with a slash before each name."""
        self._in_order: list[tuple[str, int]] = []
        """The same, with a slash after each path. Sorted, so that a folder and all in it are one slice."""
        self._unsent = bytearray()
        self._last = b""

    def _tell(self, kind: str, path: str = "", is_folder: bool = False) -> None:
        """A record is a kind, `d` or `f`, and a path, with spaces between them and a NUL at the end."""
        record = f"{kind} {'d' if is_folder else 'f'} {'' if self._only else shown(path)}\0".encode()
        if record != self._last:
            self._unsent += record
            self._last = record
        if len(self._unsent) > _SEND_BYTES:
            self._send()

    def _send(self) -> None:
        self._call.write(bytes(self._unsent))
        self._unsent, self._last = bytearray(), b""

    def _add(self, start: str, is_new: bool) -> str | None:
        """Watch a folder and those in it. Returns why it could not watch them all, if so.

        Each is watched before it is listed. So what is made in a new one meanwhile is told twice rather than never.
        """
        missed = None
        for entry in scan.walk(self._top + (start or "/.")):
            if self._call.closed:
                break
            path = start + entry.path
            try:
                if len(self._folders) >= self._call.header["folders"] or len(os.fsencode(path)) >= scan.PATH_MAX:
                    missed = "limit"
                    continue
                if (
                    number := libc("inotify_add_watch", self._fd, b"/proc/self/fd/%d" % entry.fd(), inotify.CHANGES)
                ) < 0:
                    missed = "limit"
                    continue
                self._forget(number)  # A folder that has moved keeps its number.
                self._folders[number] = path
                bisect.insort(self._in_order, (f"{path}/", number))
                with os.scandir(entry.fd()) as found:
                    inside = {
                        it.name: it.is_dir(follow_symlinks=False) for it in found if not it.name.startswith(_STAGED)
                    }
            except (FileNotFoundError, NotADirectoryError):  # Its folder's watch says where it went.
                continue
            except OSError:
                missed = missed or "unreadable"
                continue
            for name, is_folder in sorted(inside.items()) if is_new else ():
                self._tell("created", f"{path}/{name}", is_folder)
            entry.enter([name for name, is_folder in inside.items() if is_folder and self._recursive])
        return missed

    def _forget(self, number: int) -> None:
        if (path := self._folders.pop(number, None)) is not None:
            del self._in_order[bisect.bisect_left(self._in_order, (f"{path}/", number))]

    def _drop(self, start: str) -> None:
        first, past = (bisect.bisect_left(self._in_order, (start + end, 0)) for end in "/0")  # `0` follows the slash.
        for _, number in self._in_order[first:past]:
            libc("inotify_rm_watch", self._fd, number)
            del self._folders[number]
        del self._in_order[first:past]

    def _watch_all(self, first_word: str) -> None:
        """`first_word` goes out once the watches stand, so that whoever then looks at the files misses nothing."""
        before, self._folders, self._in_order = self._folders, {}, []
        missed = self._add("", is_new=False)
        for number in before.keys() - self._folders.keys():
            libc("inotify_rm_watch", self._fd, number)
        self._tell(first_word)
        if missed:
            self._tell(missed)

    def _handle(self, number: int, mask: int, name: str) -> None:
        if mask & inotify.OVERFLOW:
            self._watch_all("overflow")
        elif mask & inotify.IGNORED:
            self._forget(number)
        elif name and number in self._folders and not name.startswith(_STAGED) and self._only in ("", name):
            path, is_folder = f"{self._folders[number]}/{name}", bool(mask & inotify.ISDIR)
            if mask & (inotify.CREATE | inotify.MOVED_TO):
                self._tell("created", path, is_folder)
                if is_folder and self._recursive and (missed := self._add(path, is_new=True)):
                    self._tell(missed, path, True)
            elif mask & (inotify.DELETE | inotify.MOVED_FROM):
                self._tell("removed", path, is_folder)
                if is_folder and mask & inotify.MOVED_FROM:
                    self._drop(path)
            # A file that has no name yet, as one of O_TMPFILE, is reported by its inode's number.
            elif not (name.startswith("#") and name[1:].isdigit()) or os.path.lexists(self._top + path):
                self._tell("modified", path, is_folder)

    def _top_is(self, status: os.stat_result) -> bool:
        """inotify is silent when a folder above moves, or while a removed one is some process's working folder."""
        try:
            return os.path.samestat(status, os.stat(self._top)) and "" in self._folders.values()
        except OSError:
            return False

    def run(self) -> None:
        """Until the host lets go, or the top folder is no longer at its path."""
        os.scandir(self._top).close()
        status = os.stat(self._top)
        self._watch_all("ready")
        if not self._folders:
            raise Refused("process_limit", "The machine has no inotify watch left. Raise fs.inotify.max_user_watches.")
        readable = select.poll()
        readable.register(self._fd, select.POLLIN)
        while not self._call.closed:
            self._send()
            in_place = self._top_is(status)
            if not readable.poll(_LOOK_MS if in_place else 0):
                if in_place:
                    continue
                return
            for number, mask, name in inotify.events(os.read(self._fd, 64 * 1024)):
                self._handle(number, mask, os.fsdecode(name))


@on_path
def follow(call: Call[headers.Watch], path: str) -> Reply:
    path = os.path.realpath(path, strict=True)
    if (fd := libc("inotify_init1", os.O_CLOEXEC)) < 0:
        message = "The machine has no inotify instance left. End a watcher, or raise fs.inotify.max_user_instances."
        raise Refused("process_limit", message)
    try:
        _Watch(call, fd, path).run()
    finally:
        os.close(fd)
    return {}

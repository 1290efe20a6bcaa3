"""Flattening a Computer's files into one overlay layer. A program of its own, which the host runs in a sandbox.

/upper is what the Computer wrote, `base` the snapshot beneath that, and /image what lies beneath both. Any may be
absent. The result over the image looks as all three do, so no chain of snapshots is ever more than one layer deep.
Only what has changed is copied. The rest is hard links into `base` or the `previous` snapshot, which never change.

Everything is opened from its folder's descriptor and no link is followed, so nothing in a tree can lead out of it.
"""

from __future__ import annotations

import errno
import os
import resource
import stat
import sys

from hutch.guest.scan import FILE_FLAGS, FOLDER_FLAGS, Entry, ShortPath, walk
from hutch.guest.snapshots import stand_ins

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

MAX_DEPTH = 500
_OPAQUE = "user.overlay.opaque"
KEPT_ATTRIBUTES = ("user.", "security.capability", "system.posix_acl_")


def _open_folder(folder: int | None, name: str) -> int | None:
    """The folder of this name, if there is one."""
    try:
        return None if folder is None else os.open(name, FOLDER_FLAGS, dir_fd=folder)
    except (FileNotFoundError, NotADirectoryError):
        return None


def status_of(folder: int | None, name: str) -> os.stat_result | None:
    try:
        return None if folder is None else os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return None


def attribute_names(place: int | str) -> list[str]:
    try:
        return os.listxattr(place)
    except OSError as error:
        if error.errno != errno.ENOTSUP:  # As on some network file systems.
            raise
        return []


def is_deletion(status: os.stat_result) -> bool:
    """A whiteout, or a socket, which is not kept."""
    return stat.S_ISCHR(status.st_mode) or stat.S_ISSOCK(status.st_mode)


def is_opaque(folder: int | None) -> bool:
    """It hides the folders of its name in the layers below."""
    return folder is not None and _OPAQUE in attribute_names(folder) and os.getxattr(folder, _OPAQUE) == b"y"


def hard_link(name: str, source: int, target: int) -> bool:
    try:
        os.link(name, name, src_dir_fd=source, dst_dir_fd=target, follow_symlinks=False)
    except OSError as error:
        if error.errno not in (errno.EMLINK, errno.ENOENT):
            raise
        return False
    return True


def link_within(top: int, path: str, name: str, into: int) -> None:
    """Give the file at `path` under `top` another name."""
    with ShortPath(f"/proc/self/fd/{top}{path}") as source:
        os.link(source, name, dst_dir_fd=into, follow_symlinks=False)


def _copy_range(source: int, target: int, start: int, size: int) -> int:
    """copy_file_range shares blocks where the file system can. Some builds of Python, such as conda's, lack it."""
    if hasattr(os, "copy_file_range"):
        try:
            return os.copy_file_range(source, target, size, start, start)
        except OSError as error:
            if error.errno != errno.EXDEV:  # They are on two file systems.
                raise
    os.lseek(target, start, os.SEEK_SET)
    return os.sendfile(target, source, start, size)


def _copy_bytes(source: int, target: int, status: os.stat_result) -> None:
    start, end = 0, status.st_size
    has_holes = status.st_blocks * 512 < status.st_size
    if has_holes:
        os.ftruncate(target, status.st_size)
    while start < status.st_size:
        if has_holes:
            try:
                start = os.lseek(source, start, os.SEEK_DATA)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                return
            end = os.lseek(source, start, os.SEEK_HOLE)
        if not (copied := _copy_range(source, target, start, end - start)):
            return
        start += copied


def copy_attributes(source: int, target: int, status: os.stat_result, has_mode: bool) -> None:
    if status.st_uid or status.st_gid:
        os.fchown(target, status.st_uid, status.st_gid)
    for name in attribute_names(source):
        if name.startswith(KEPT_ATTRIBUTES) and not name.startswith("user.overlay."):
            os.setxattr(target, name, os.getxattr(source, name))
    if not has_mode:
        os.fchmod(target, stat.S_IMODE(status.st_mode))
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def copy(name: str, folder: int, into: int, status: os.stat_result) -> None:
    if stat.S_ISREG(status.st_mode):
        source = os.open(name, FILE_FLAGS, dir_fd=folder)
        target = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, status.st_mode & 0o777, dir_fd=into)
        _copy_bytes(source, target, status)
        copy_attributes(source, target, status, has_mode=not status.st_mode & 0o7000)
        os.close(source)
        os.close(target)
        return
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(name, dir_fd=folder), name, dir_fd=into)
    else:
        os.mkfifo(name, stat.S_IMODE(status.st_mode), dir_fd=into)
    os.chown(name, status.st_uid, status.st_gid, dir_fd=into, follow_symlinks=False)
    os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=into, follow_symlinks=False)


def stamp(path: str, status: os.stat_result) -> str:
    """Nothing can change a file and leave its ctime alone."""
    return f"{status.st_ino} {status.st_ctime_ns} {status.st_size} {path}"


def has_exact_time(status: os.stat_result) -> bool:
    """A disk that keeps whole seconds tells too little for a stamp."""
    return bool(status.st_ctime_ns % 1_000_000_000)


def read_stamps(path: str) -> set[str]:
    if not os.path.exists(path):
        return set()
    with open(path, "rb") as file:
        return set(os.fsdecode(file.read()).split("\0"))


def write_stamps(path: str, stamps: Iterable[str]) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
        file.write(os.fsencode("\0".join(stamps)))


class Flattening:
    _keeps_stand_ins = True

    def __init__(self, top: int, known: set[str]) -> None:
        self._top, self._known = top, known
        self._first_names: dict[int, str] = {}
        self._layers: list[list[int | None]] = []
        self.stamps: list[str] = []
        """Of the files that came from `upper`. The next flattening knows by them which have not changed."""

    def run(self, layers: list[int | None]) -> None:
        """Walk the new tree while it is made. `layers` are upper, base, image and previous."""
        self._layers = [layers]
        for folder in walk(".", self._top):
            if folder.depth > MAX_DEPTH:
                where = folder.path[:200]
                raise SystemExit(f"folders are nested more than {MAX_DEPTH} deep in {where}. Remove them first.")
            folder.enter(self._open_layers(folder))

    def _open_layers(self, folder: Entry) -> Iterator[str]:
        """Hold each layer's folder of this name open while `folder` is filled."""
        above = self._layers[-1]
        upper, base, image, previous = opened = [_open_folder(layer, folder.name) for layer in above]
        if folder.depth:
            covers_a_file = base is None and status_of(above[1], folder.name) is not None
            if image is not None and (is_opaque(upper) or is_opaque(base) or covers_a_file):
                os.setxattr(folder.fd(), _OPAQUE, b"y")
                image = None
            base = None if is_opaque(upper) else base
        self._layers.append([upper, base, image, previous])
        yield from self._fill(folder, upper, base, image, previous)
        self._layers.pop()
        for fd in opened:
            if fd is not None:
                os.close(fd)

    def _fill(
        self, folder: Entry, upper: int | None, base: int | None, image: int | None, previous: int | None
    ) -> Iterator[str]:
        """Yields the name of each folder that it makes, and goes on once the walk has filled that."""
        written = self._written(folder, upper, image)
        inherited = set() if base is None else set(os.listdir(base)) - written
        for layer, names in ((upper, written), (base, inherited)):
            for name in sorted(names):
                if layer is None or not (status := status_of(layer, name)):
                    continue
                into = folder.fd()
                if stat.S_ISDIR(status.st_mode):
                    os.mkdir(name, 0o700, dir_fd=into)
                    yield name
                elif is_deletion(status):
                    if status_of(image, name):  # A whiteout that hides nothing would be listed.
                        self._hide(name, into)
                elif self._keeps_stand_ins and stand_ins.is_one(status.st_mode):
                    stand_ins.make_deletion(name, into)  # A copy would lose the bit that makes it one.
                elif layer == upper:
                    self._add_written(f"{folder.path}/{name}", name, layer, into, previous, status)
                elif not hard_link(name, layer, into):
                    copy(name, layer, into, status)
        if (source := base if upper is None else upper) is not None:
            copy_attributes(source, folder.fd(), os.fstat(source), has_mode=False)

    def _written(self, folder: Entry, upper: int | None, image: int | None) -> set[str]:
        return set() if upper is None else set(os.listdir(upper))

    def _hide(self, name: str, into: int) -> None:
        os.mknod(name, stat.S_IFCHR, 0, dir_fd=into)

    def _add_written(
        self, path: str, name: str, folder: int, into: int, previous: int | None, status: os.stat_result
    ) -> None:
        stamped = stamp(path, status)
        first = self._first_names.setdefault(status.st_ino, path) if status.st_nlink > 1 else path
        try:
            if first != path:
                link_within(self._top, first, name, into)
            elif not (previous is not None and stamped in self._known and hard_link(name, previous, into)):
                copy(name, folder, into, status)
        except FileNotFoundError:  # The guest was in the middle of a write of its own, and has renamed this.
            return
        if has_exact_time(status):
            self.stamps.append(stamped)


def write_layer(kind: type[Flattening], base: str, previous: str, previous_stamps: str, into: str, stamps: str) -> None:
    os.umask(0)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    try:
        os.mkdir(into, 0o755)
        layers = [
            os.open(path, FOLDER_FLAGS) if os.path.isdir(path) else None
            for path in ("/upper", base, "/image", previous)
        ]
        flattening = kind(os.open(into, FOLDER_FLAGS), read_stamps(previous_stamps))
        flattening.run(layers)
        write_stamps(stamps, flattening.stamps)
    except OSError as error:
        raise SystemExit(str(error)) from None


def main() -> None:
    write_layer(Flattening, *sys.argv[1:])

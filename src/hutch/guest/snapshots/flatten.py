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

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

MAX_DEPTH = 500
_OPAQUE = "user.overlay.opaque"
KEPT_ATTRIBUTES = ("user.", "security.capability", "system.posix_acl_")


def _open_folder(folder: int | None, name: str) -> int | None:
    """The folder of this name, if there is one."""
    try:
        return None if folder is None else os.open(name, FOLDER_FLAGS, dir_fd=folder)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _status(folder: int | None, name: str) -> os.stat_result | None:
    try:
        return None if folder is None else os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return None


def _is_opaque(folder: int | None) -> bool:
    """It hides the folders of its name in the layers below."""
    return folder is not None and _OPAQUE in os.listxattr(folder) and os.getxattr(folder, _OPAQUE) == b"y"


def _hard_link(name: str, source: int, target: int) -> bool:
    try:
        os.link(name, name, src_dir_fd=source, dst_dir_fd=target, follow_symlinks=False)
    except OSError as error:
        if error.errno not in (errno.EMLINK, errno.ENOENT):
            raise
        return False
    return True


def _copy_range(source: int, target: int, start: int, size: int) -> int:
    """copy_file_range shares blocks where the file system can. Some builds of Python, such as conda's, lack it."""
    if hasattr(os, "copy_file_range"):
        return os.copy_file_range(source, target, size, start, start)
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


def _copy_attributes(source: int, target: int, status: os.stat_result, has_mode: bool) -> None:
    if status.st_uid or status.st_gid:
        os.fchown(target, status.st_uid, status.st_gid)
    for name in os.listxattr(source):
        if name.startswith(KEPT_ATTRIBUTES) and not name.startswith("user.overlay."):
            os.setxattr(target, name, os.getxattr(source, name))
    if not has_mode:
        os.fchmod(target, stat.S_IMODE(status.st_mode))
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _copy(name: str, folder: int, into: int, status: os.stat_result) -> None:
    if stat.S_ISREG(status.st_mode):
        source = os.open(name, FILE_FLAGS, dir_fd=folder)
        target = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, status.st_mode & 0o777, dir_fd=into)
        _copy_bytes(source, target, status)
        _copy_attributes(source, target, status, has_mode=not status.st_mode & 0o7000)
        os.close(source)
        os.close(target)
        return
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(name, dir_fd=folder), name, dir_fd=into)
    else:
        os.mkfifo(name, stat.S_IMODE(status.st_mode), dir_fd=into)
    os.chown(name, status.st_uid, status.st_gid, dir_fd=into, follow_symlinks=False)
    os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=into, follow_symlinks=False)


class Flattening:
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
            covers_a_file = base is None and _status(above[1], folder.name) is not None
            if image is not None and (_is_opaque(upper) or _is_opaque(base) or covers_a_file):
                os.setxattr(folder.fd(), _OPAQUE, b"y")
                image = None
            base = None if _is_opaque(upper) else base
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
        written = set() if upper is None else set(os.listdir(upper))
        inherited = set() if base is None else set(os.listdir(base)) - written
        for layer, names in ((upper, written), (base, inherited)):
            for name in sorted(names):
                if layer is None or not (status := _status(layer, name)):
                    continue
                into = folder.fd()
                if stat.S_ISDIR(status.st_mode):
                    os.mkdir(name, 0o700, dir_fd=into)
                    yield name
                elif stat.S_ISCHR(status.st_mode) or stat.S_ISSOCK(status.st_mode):
                    # A deletion, or a socket, which is not kept. A whiteout that hides nothing would be listed.
                    if _status(image, name):
                        os.mknod(name, stat.S_IFCHR, 0, dir_fd=into)
                elif layer == upper:
                    self._add_written(f"{folder.path}/{name}", name, layer, into, previous, status)
                elif not _hard_link(name, layer, into):
                    _copy(name, layer, into, status)
        if (source := base if upper is None else upper) is not None:
            _copy_attributes(source, folder.fd(), os.fstat(source), has_mode=False)

    def _add_written(
        self, path: str, name: str, folder: int, into: int, previous: int | None, status: os.stat_result
    ) -> None:
        # Nothing can change a file and leave its ctime alone. A disk that keeps whole seconds tells too little.
        stamp = f"{status.st_ino} {status.st_ctime_ns} {status.st_size} {path}"
        first = self._first_names.setdefault(status.st_ino, path) if status.st_nlink > 1 else path
        try:
            if first != path:
                with ShortPath(f"/proc/self/fd/{self._top}{first}") as source:
                    os.link(source, name, dst_dir_fd=into, follow_symlinks=False)
            elif not (previous is not None and stamp in self._known and _hard_link(name, previous, into)):
                _copy(name, folder, into, status)
        except FileNotFoundError:  # The guest was in the middle of a write of its own, and has renamed this.
            return
        if status.st_ctime_ns % 1_000_000_000:
            self.stamps.append(stamp)


def main() -> None:
    base, previous, previous_stamps, into, stamps = sys.argv[1:]
    os.umask(0)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    known: set[str] = set()
    try:
        if os.path.exists(previous_stamps):
            with open(previous_stamps, "rb") as file:
                known = set(os.fsdecode(file.read()).split("\0"))
        os.mkdir(into, 0o755)
        layers = [
            os.open(path, FOLDER_FLAGS) if os.path.isdir(path) else None
            for path in ("/upper", base, "/image", previous)
        ]
        flattening = Flattening(os.open(into, FOLDER_FLAGS), known)
        flattening.run(layers)
        with open(os.open(stamps, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as output:
            output.write(os.fsencode("\0".join(flattening.stamps)))
    except OSError as error:
        raise SystemExit(str(error)) from None

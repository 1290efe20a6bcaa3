"""This machine's side of a download. The Computer wrote what arrives, so none of it is trusted.

Everything is received under a temporary name and renamed into place at the end. Nothing is ever written through a
symlink: those of the archive are made after all else, and those already in the destination are not followed.
"""

import contextlib
import errno
import os
import shutil
import tarfile
from collections.abc import Iterator

from hutch.channel import tar
from hutch.contract.errors import ComputerFileTooLargeError, InvalidRequestError
from hutch.contract.files import MAX_TRANSFER_BYTES, MAX_TRANSFER_ENTRIES

_MAX_DEPTH = 256
_MAX_PATH_BYTES = 32 * 1024
_STRIDE_BYTES = 4000
"""Of a path in one system call."""
_WRITE_BEHIND_BYTES = 8 * 1024 * 1024
_MAX_NAME_BYTES = 256 * 1024 * 1024
"""Of the folders and symlinks that are remembered until the end."""


def _temporary(folder: str) -> str:
    return os.path.join(folder, f".hutch-{os.urandom(8).hex()}")


@contextlib.contextmanager
def _short(path: str) -> Iterator[str]:
    """A path that system calls take, in place of one of any length."""
    with contextlib.ExitStack() as opened:
        while len(spelled := os.fsencode(path)) > _STRIDE_BYTES and (cut := spelled.rfind(b"/", 64, _STRIDE_BYTES)) > 0:
            opened.callback(os.close, fd := os.open(spelled[:cut], os.O_RDONLY | os.O_DIRECTORY))
            path = f"/proc/self/fd/{fd}{os.fsdecode(spelled[cut:])}"
        yield path


def _too_large() -> ComputerFileTooLargeError:
    return ComputerFileTooLargeError(
        f"One transfer holds {MAX_TRANSFER_BYTES} bytes or {MAX_TRANSFER_ENTRIES} entries. Download it in parts."
    )


def _refused(why: str) -> InvalidRequestError:
    return InvalidRequestError(f"The Computer's archive {why}, so nothing was written. Check the folder and try again.")


class FileSink:
    entries = 1

    def __init__(self, path: str, mode: int) -> None:
        if os.path.isdir(path) or path.endswith("/"):
            raise OSError(errno.EISDIR, "Is a folder; name the file to write", path)
        if os.path.exists(path) and not os.path.isfile(path):
            raise OSError(errno.EINVAL, "Not a regular file", path)
        folder = os.path.dirname(path) or "."
        os.makedirs(folder, exist_ok=True)
        self.done = self._flushed = 0
        # ext4 writes a file out within the rename that replaces another. Begun early, that overlaps the transfer.
        self._writes_behind = os.path.exists(path) and hasattr(os, "posix_fadvise")
        self._path, self._mode, self._staged = path, mode, _temporary(folder)
        try:  # With no name until it is whole, it leaves nothing behind even if this process is killed.
            fd = os.open(folder, os.O_WRONLY | os.O_TMPFILE, 0o600)
        except (OSError, AttributeError):
            fd = os.open(self._staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._file = open(fd, "wb")  # noqa: SIM115

    def feed(self, piece: bytes) -> None:
        self.done += len(piece)
        if self.done > MAX_TRANSFER_BYTES:
            raise _too_large()
        self._file.write(piece)
        if self._writes_behind and (waiting := self.done - self._flushed) >= _WRITE_BEHIND_BYTES:
            os.posix_fadvise(self._file.fileno(), self._flushed, waiting, os.POSIX_FADV_DONTNEED)
            self._flushed = self.done

    def finish(self) -> None:
        self._file.flush()
        fd = self._file.fileno()
        os.fchmod(fd, self._mode & 0o777)
        if not os.path.exists(self._staged):
            os.link(f"/proc/self/fd/{fd}", self._staged, src_dir_fd=fd)
        os.rename(self._staged, self._path)

    def close(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._staged)
        self._file.close()


class FolderSink:
    """Takes the dialect of tar that a guest writes: files, folders and symlinks, with GNU's long names."""

    def __init__(self, path: str) -> None:
        self._root = os.path.realpath(path)
        if os.path.exists(self._root) and not os.path.isdir(self._root):
            raise OSError(errno.ENOTDIR, "Not a folder, and the source is one", path)
        beside = self._root if os.path.isdir(self._root) else os.path.dirname(self._root)
        os.makedirs(beside, exist_ok=True)
        self._staged = _temporary(beside)
        os.mkdir(self._staged, 0o700)
        self.done = self.entries = self._name_bytes = 0
        self._folders: dict[str, tuple[int, float]] = {"": (0o755, -1)}
        """Modes and times, by the path from the root with its first slash."""
        self._links: dict[str, str] = {}
        self._ended = False
        self._reading = self._read()
        self._wanted = next(self._reading)

    def feed(self, piece: bytes) -> None:
        view = memoryview(piece)
        while view:
            part, view = view[: self._wanted], view[self._wanted :]
            try:
                self._wanted = self._reading.send(part)
            except tar.Malformed as error:
                raise _refused(str(error)) from None

    def _read(self) -> "tar.Reading[None]":
        while entry := (yield from tar.read_header(pax=False)):
            path = self._admit(entry)
            try:
                if entry.isdir():
                    self._folders[path] = entry.mode, entry.mtime
                    with _short(self._staged + path) as folder:
                        os.makedirs(folder, 0o700, exist_ok=True)
                elif entry.issym():
                    self._links[path] = entry.linkname
                else:
                    yield from self._file(self._staged + path, entry)
            except (FileExistsError, IsADirectoryError):
                raise _refused(f"holds {entry.name[:200]!r} twice") from None
        self._ended = True
        yield from tar.read_exactly(64 * 1024)  # Far more than the padding of any tar.
        raise _refused("goes on after its end")

    def _admit(self, entry: tarfile.TarInfo) -> str:
        parts = tar.split_name(entry.name)
        path = "".join(f"/{part}" for part in parts)
        if path.rpartition("/")[0] not in self._folders:
            raise _refused(f"names {entry.name[:200]!r}, which is not in one of its folders")
        if entry.type not in tar.TYPES.values() or entry.size < 0:
            raise _refused(f"holds {entry.name[:200]!r}, which is not a file, a folder or a symlink")
        if max(len(os.fsencode(name)) for name in (entry.name, entry.linkname)) > _MAX_PATH_BYTES + 8:
            raise _refused("has a name that is too long")
        if len(parts) > _MAX_DEPTH:
            raise _refused(f"has folders more than {_MAX_DEPTH} deep")
        self.entries += bool(path)
        self._name_bytes += 0 if entry.isreg() else len(path) + len(entry.linkname)
        too_many = self.entries > MAX_TRANSFER_ENTRIES or self._name_bytes > _MAX_NAME_BYTES
        if too_many or self.done + entry.size > MAX_TRANSFER_BYTES:
            raise _too_large()
        return path

    def _file(self, path: str, entry: tarfile.TarInfo) -> "tar.Reading[None]":
        with _short(path) as short, open(short, "xb") as file:
            end = self.done + entry.size
            while self.done < end:
                self.done += file.write((yield end - self.done))
        _set_mode_and_time(path, entry.mode, entry.mtime)
        yield from tar.read_exactly(tar.padding(entry.size))

    def finish(self) -> None:
        if not self._ended:
            raise _refused("ended early")
        for path, target in self._links.items():  # Each has a real folder above it, which `_admit` saw to.
            try:
                with _short(self._staged + path) as link:
                    os.symlink(target, link)
            except (FileExistsError, FileNotFoundError):
                raise _refused(f"holds a symlink {path[1:200]!r} that cannot be made") from None
        moves, shared = self._merge()
        for folder in {os.path.dirname(self._root + path) for path in moves}:
            with _short(folder) as short:
                if not os.access(short, os.W_OK):  # Found by a rename, it would leave half of the files replaced.
                    raise OSError(errno.EACCES, "The folder is read-only, so nothing was written", folder)
        for path in moves:
            with _short(self._staged + path) as staged, _short(self._root + path) as there:
                os.rename(staged, there)
        for path in sorted(self._folders.keys() - shared, reverse=True):
            _set_mode_and_time(self._root + path, *self._folders[path])

    def _merge(self) -> tuple[list[str], set[str]]:
        """What to rename, and the folders that are already there. Every clash is found before anything moves."""
        moves, shared, pending = [], set(), [""]
        while pending:
            there = self._root + (path := pending.pop())
            with _short(there) as short:
                exists, is_folder = os.path.lexists(short), os.path.isdir(short) and not os.path.islink(short)
            if not exists:
                moves.append(path)
            elif (path in self._folders) != is_folder:
                raise OSError(errno.EEXIST, "Only one of this and its source is a folder; move it first", there)
            elif path in self._folders:
                shared.add(path)
                with _short(self._staged + path) as staged:
                    pending += [f"{path}/{name}" for name in os.listdir(staged)]
            else:
                moves.append(path)
        return moves, shared

    def close(self) -> None:
        with contextlib.suppress(ValueError, OSError):  # A cancelled `feed` may still be at work on its thread.
            self._reading.close()
        shutil.rmtree(self._staged, ignore_errors=True)


def _set_mode_and_time(path: str, mode: int, time: float) -> None:
    with _short(path) as short:
        os.chmod(short, mode & 0o777)
        if 0 <= time < 2**40:
            os.utime(short, (time, time))

"""This machine's side of an upload: a file as its bytes, or a folder as a tar archive."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from hutch.channel import tar
from hutch.client.files_selection import excluding, ignoring
from hutch.contract.errors import ComputerFileTooLargeError
from hutch.contract.files import MAX_TRANSFER_BYTES, MAX_TRANSFER_ENTRIES

if TYPE_CHECKING:
    from hutch.client.checkouts.bases import Recorder

_PIECE_BYTES = 512 * 1024


class Source:
    """A symlink is followed only if it is `path` itself. Sockets, FIFOs and devices in a folder are left out."""

    def __init__(self, path: str, exclude: Sequence[str] = (), gitignore: bool = False) -> None:
        status = os.stat(path)
        self.path = path
        self.is_folder = stat.S_ISDIR(status.st_mode)
        self.mode = status.st_mode & 0o777
        self.done = 0
        self.total = 0 if self.is_folder else status.st_size
        self._names = ["."]
        self.recorder: Recorder | None = None
        if self.is_folder:
            self._survey(exclude, gitignore)
        elif not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "Not a regular file or a folder", path)
        if self.total > MAX_TRANSFER_BYTES or len(self._names) - 1 > MAX_TRANSFER_ENTRIES:
            raise ComputerFileTooLargeError(
                f"{path} holds more than one transfer does: {MAX_TRANSFER_BYTES} bytes or {MAX_TRANSFER_ENTRIES} "
                "entries. Send it in parts."
            )

    def _survey(self, exclude: Sequence[str], gitignore: bool) -> None:
        filters = [excluding(exclude)] if exclude else []
        filters += [ignoring(self.path)] if gitignore else []
        folders = ["."]
        while folders and len(self._names) - 1 <= MAX_TRANSFER_ENTRIES:
            folder = folders.pop()
            with os.scandir(self.path + folder[1:]) as entries:
                for entry in entries:
                    name, is_folder = f"{folder}/{entry.name}", entry.is_dir(follow_symlinks=False)
                    if any(leaves_out(name[2:], is_folder) for leaves_out in filters):
                        continue
                    self._names.append(name)
                    if is_folder:
                        folders.append(name)
                    elif entry.is_file(follow_symlinks=False):
                        self.total += entry.stat().st_size

    def pieces(self) -> Iterator[bytes]:
        """All of it, from the beginning. No piece is empty."""
        self.done = 0
        held = bytearray()
        for part in self._archive() if self.is_folder else self._content(self.path):
            if len(part) >= _PIECE_BYTES and not held:
                yield part
                continue
            held += part
            if len(held) >= _PIECE_BYTES:
                yield bytes(held)
                held.clear()
        if held:
            yield bytes(held)

    def _content(self, path: str, size: int | None = None) -> Iterator[bytes]:
        """Exactly `size` bytes if that is given, since a header has promised them."""
        left = MAX_TRANSFER_BYTES + 1 if size is None else size
        with open(path, "rb", buffering=0) as file:
            while left and (part := file.read(min(left, _PIECE_BYTES))):
                left -= len(part)
                self.done += len(part)
                yield part
        if size and left:
            raise OSError(errno.EBUSY, "It shrank while it was read", path)

    def _archive(self) -> Iterator[bytes]:
        if self.recorder:
            self.recorder.restart()
        for name in self._names:
            path = self.path + name[1:]
            try:
                status = os.stat(path, follow_symlinks=name == ".")
            except FileNotFoundError:  # Such as an editor's temporary file.
                continue
            if stat.S_IFMT(status.st_mode) in tar.TYPES:
                target = os.readlink(path) if stat.S_ISLNK(status.st_mode) else ""
                yield tar.header(name, status, status.st_mode & 0o777, target)
                if stat.S_ISREG(status.st_mode):
                    size, parts = status.st_size, self._content(path, status.st_size) if status.st_size else ()
                    yield from self.recorder.passing(name[2:], status.st_mode, size, parts) if self.recorder else parts
                    yield bytes(tar.padding(size))
                elif self.recorder and (spelled := os.fsencode(target)):
                    list(self.recorder.passing(name[2:], status.st_mode, len(spelled), [spelled]))
        yield tar.END

"""This machine's side of an upload: a file as its bytes, or a folder as a tar archive."""

import errno
import os
import stat
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO, TypeVar

from hutch.channel import tar
from hutch.client.files_selection import excluding, ignoring
from hutch.client.transport import Span, Waiting
from hutch.contract.errors import ComputerFileTooLargeError
from hutch.contract.files import MAX_TRANSFER_BYTES, MAX_TRANSFER_ENTRIES

if TYPE_CHECKING:
    from hutch.client.checkouts.bases import Recorder

T = TypeVar("T")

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

    def spans(self) -> Iterator[bytes | Span]:
        """Like `pieces`, but of a single file only the end is read."""
        if self.is_folder:
            yield from self.pieces()
            return
        self.done = 0
        with open(self.path, "rb", buffering=0) as file:
            while self.done + _PIECE_BYTES <= min(os.fstat(file.fileno()).st_size, MAX_TRANSFER_BYTES):
                self.done += _PIECE_BYTES
                yield Span(self.path, file.fileno(), _PIECE_BYTES)
            spanned = self.done
            yield from self._read(file, MAX_TRANSFER_BYTES + 1 - self.done)
            # A truncation blanks the end of a page, which may still be on its way.
            if os.fstat(file.fileno()).st_size < spanned:
                raise OSError(errno.EBUSY, "It shrank while it was read", self.path)

    def _content(self, path: str, size: int | None = None) -> Iterator[bytes]:
        """Exactly `size` bytes if that is given, since a header has promised them."""
        start = self.done
        with open(path, "rb", buffering=0) as file:
            yield from self._read(file, MAX_TRANSFER_BYTES + 1 if size is None else size)
        if size and self.done - start < size:
            raise OSError(errno.EBUSY, "It shrank while it was read", path)

    def _read(self, file: BinaryIO, most: int) -> Iterator[bytes]:
        while most and (part := file.read(min(most, _PIECE_BYTES))):
            most -= len(part)
            self.done += len(part)
            yield part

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


class SourceBody:
    """A source as a request's body, which tells `on_progress` the bytes done and the total."""

    def __init__(self, source: Source, waiting: Waiting, on_progress: Callable[[int, int], object] | None) -> None:
        self._source, self._waiting, self._on_progress = source, waiting, on_progress

    def __call__(self) -> AsyncIterator[bytes]:
        return self._reported(self._source.pieces())

    def with_spans(self) -> AsyncIterator[bytes | Span]:
        return self._reported(self._source.spans())

    async def _reported(self, pieces: Iterator[T]) -> AsyncIterator[T]:
        while piece := await self._waiting.offload(lambda: next(pieces, None)):
            yield piece
            if self._on_progress:
                self._on_progress(self._source.done, self._source.total)

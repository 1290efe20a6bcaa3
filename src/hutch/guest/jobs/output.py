"""What a guest keeps of a job's output: its latest bytes and, for a command, its first bytes and a file."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

TAIL_BYTES = 1024 * 1024
HEAD_BYTES = 65_536
SPILL_HEAD_BYTES = 7 * 1024 * 1024
"""A spill file holds this much of the start, and then the tail."""
SPILL_FOLDER = "/tmp/hutch-output"
_RESULTS_BYTES = 9 * 1024 * 1024
_SPILLS_BYTES = 64 * 1024 * 1024

_spills: dict[str, int] = {}


class Log:
    """The end of a stream. Offsets count from its first byte ever."""

    def __init__(self) -> None:
        self.tail = bytearray()
        self.total = 0

    @property
    def start(self) -> int:
        return self.total - len(self.tail)

    def append(self, data: bytes, keep_from: int) -> None:
        """Add bytes, and drop old ones that come before `keep_from`."""
        self.tail += data
        self.total += len(data)
        del self.tail[: max(0, min(self.total - TAIL_BYTES, keep_from) - self.start)]

    def read(self, offset: int, limit: int) -> tuple[int, bytes]:
        """Up to `limit` bytes from `offset`, or from the nearest byte that is kept, with the offset that they have."""
        at = min(max(offset - self.start, 0), len(self.tail))
        return self.start + at, bytes(self.tail[at : at + limit])


class Results(Log):
    """What a cell shows. Its start is kept, since half of a picture is of no use."""

    def append(self, data: bytes, keep_from: int) -> None:
        super().append(data[: _RESULTS_BYTES - self.total], 0)


class Capture(Log):
    """A command's stream. One that is too long for a reply also goes to a file, of at most 8 MiB and a line."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.head = b""
        self.path: str | None = None
        self.hand_over: Callable[[list[int]], None] | None = None
        """Gives the file to the command's user."""
        self._name = name
        self._file: int | None = None
        self._spilled = 0
        self._tried = False

    def append(self, data: bytes, keep_from: int) -> None:
        self.head += data[: HEAD_BYTES - len(self.head)]
        super().append(data, keep_from)
        if self.total > TAIL_BYTES // 2:
            self._spill(SPILL_HEAD_BYTES)

    def close(self) -> None:
        """Complete the file if the host may have to cut this stream: invalid bytes grow, and it may add lines."""
        if self.total > HEAD_BYTES // 4 and (
            self.total > HEAD_BYTES or len(self.head.decode(errors="replace").encode()) > HEAD_BYTES - 8192
        ):
            self._spill(self.total)
        if self._file is not None:
            os.close(self._file)
            self._file = None
            _retain(self.path or "", min(self.total, SPILL_HEAD_BYTES + TAIL_BYTES))

    def _spill(self, until: int) -> None:
        if self._spilled >= until:
            return
        try:
            if not self._tried:
                self._tried = True
                self._open()
            if self._file is not None:
                start = self._spilled if self._spilled < SPILL_HEAD_BYTES else max(self._spilled, until - TAIL_BYTES)
                offset, data = self.read(start, until - start)
                if offset > self._spilled:
                    data = b"\n[hutch: %d bytes left out]\n%b" % (offset - self._spilled, data)
                if os.write(self._file, data) < len(data):
                    raise OSError("the disk is full")
                self._spilled = min(until, self.total)
        except OSError:  # The reply then names no file.
            if self._file is not None:
                os.close(self._file)
                _remove(self.path or "")
            self._file = self.path = None

    def _open(self) -> None:
        try:
            os.mkdir(SPILL_FOLDER, 0o711)
        except FileExistsError:
            pass
        # Any user can put a link there first, and root must not write where that leads.
        folder = os.open(SPILL_FOLDER, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            self._file = os.open(self._name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        finally:
            os.close(folder)
        self.path = f"{SPILL_FOLDER}/{self._name}"
        if self.hand_over:
            self.hand_over([self._file])


def _retain(path: str, size: int) -> None:
    _spills[path] = size
    while sum(_spills.values()) > _SPILLS_BYTES:
        oldest = next(iter(_spills))
        del _spills[oldest]
        _remove(oldest)


def _remove(path: str) -> None:
    try:
        os.unlink(path)
    except OSError:
        pass

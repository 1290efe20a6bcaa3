"""Writing a backup to a file of this machine."""

import contextlib
import os

from hutch.client import archives
from hutch.client.archives import LocalPath, OnProgress
from hutch.client.files_receiving import FileSink
from hutch.client.transport import Transport
from hutch.contract.operation import Operation
from hutch.contract.shape import Empty


class _BackupSink(FileSink):
    """It takes any size, and is on disk before it replaces an older backup."""

    def feed(self, piece: bytes) -> None:
        self.done += self._file.write(piece)

    def finish(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        super().finish()
        folder = os.open(os.path.dirname(self._path) or ".", os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


async def save(transport: Transport, operation: Operation, path: LocalPath, on_progress: OnProgress | None) -> None:
    with contextlib.closing(_BackupSink(os.fspath(path), 0o600)) as sink:
        await archives.pour(transport, transport.stream(operation, "", Empty()), sink, on_progress)

"""Where values rest: a file for each in the home's `secrets` folder. The ledger holds only a file's random name.

A file is written before the row that names it, and removed after that row. So a crash leaves at most a file that
nothing names, which `sweep` removes.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path

from hutch.backends.store import sync_folder
from hutch.host.ledger import Ledger


class Vault:
    def __init__(self, home: Path, ledger: Ledger) -> None:
        self._folder, self._ledger = home / "secrets", ledger
        self._lock = asyncio.Lock()

    def read(self, file: str) -> bytes | None:
        """None in a home that was restored, since a backup has the ledger and not this folder."""
        try:
            return (self._folder / os.path.basename(file)).read_bytes()
        except FileNotFoundError:
            return None

    def files(self) -> set[str]:
        try:
            return set(os.listdir(self._folder))
        except FileNotFoundError:
            return set()

    @contextlib.asynccontextmanager
    async def replacing(self, query: str, key: str | int) -> AsyncIterator[None]:
        """Around a `write` with the ledger's, or the deletion of a row. `query` finds the file that the row had."""
        async with self._lock:
            old = self._ledger.one(query, key)
            yield
            if old:
                with contextlib.suppress(OSError):  # The change is made. The next tidy tries again.
                    (self._folder / os.path.basename(old[0])).unlink()

    async def write(self, content: bytes) -> str:
        await asyncio.to_thread(self._write, file := os.urandom(16).hex(), content)
        return file

    def _write(self, file: str, content: bytes) -> None:
        self._folder.mkdir(0o700, exist_ok=True)
        with open(os.open(self._folder / file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        sync_folder(self._folder)
        sync_folder(self._folder.parent)

    async def sweep(self, *_: object) -> None:
        if self._folder.exists():
            async with self._lock:
                with contextlib.suppress(OSError):
                    self._remove_unnamed()

    def _remove_unnamed(self) -> None:
        named = {file for (file,) in self._ledger.read("SELECT file FROM secrets UNION SELECT file FROM header_rules")}
        for file in self.files() - named:
            (self._folder / file).unlink()

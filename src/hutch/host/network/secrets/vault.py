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

    @contextlib.asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        """Around each `write` with the ledger's, and around the deletion of a row."""
        async with self._lock:
            yield
            with contextlib.suppress(OSError):  # The change is made. The next tidy tries again.
                self._remove_unnamed()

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
            async with self.changing():
                pass

    def _remove_unnamed(self) -> None:
        named = {file for (file,) in self._ledger.read("SELECT file FROM secrets UNION SELECT file FROM header_rules")}
        for file in set(os.listdir(self._folder)) - named:
            (self._folder / file).unlink()

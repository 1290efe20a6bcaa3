"""Backing up a live home.

Every Computer's lock is taken, and then the ledger is copied. Each Computer is let go once its files have been copied
as for a snapshot. So nothing starts between its records and its files, and what was running is `unknown` in the backup.
"""

import asyncio
import contextlib
import os
import shutil
import sqlite3
from collections.abc import AsyncIterator
from pathlib import Path

from hutch.backends import backup_file, snapshot_file
from hutch.backends.container.layers import STAMPS
from hutch.backends.vm import images as vm_images
from hutch.backends.vm import layers
from hutch.contract.errors import ComputerNotFoundError, DiskFullError
from hutch.contract.shape import Empty
from hutch.contract.snapshots import Snapshot
from hutch.host.computers.computer import Computer
from hutch.host.computers.registry import Computers
from hutch.host.core.copies import PLACE
from hutch.host.core.handlers import handles
from hutch.host.core.home import LEDGER, Home
from hutch.host.core.request import Request
from hutch.host.files.commits import Commits
from hutch.host.steps.recorder import Recorder
from hutch.host.storage.free_space import FreeSpace
from hutch.host.storage.snapshots import Snapshots, mint_id
from hutch.host.storage.sources import UNUSED_IMAGES, UNUSED_SNAPSHOTS, Sources

FORGET_THIS_MACHINE = (
    "DELETE FROM guests",
    f"DELETE FROM meta WHERE key = '{PLACE}' OR key GLOB 'disk:*'",
    "DELETE FROM tokens WHERE name IN (SELECT token FROM owned)",
    "UPDATE snapshots SET listed = 0, name = NULL WHERE id IN (SELECT snapshot FROM owned)",
    "UPDATE projects SET deleting = 'all' WHERE name IN (SELECT project FROM owned)",
    "DELETE FROM owned",
)
"""What belongs to running processes: guests, and clients' leases."""


class Backups:
    def __init__(
        self, home: Home, computers: Computers, commits: Commits, sources: Sources, snapshots: Snapshots,
        free_space: FreeSpace, recorder: Recorder,
    ) -> None:  # fmt: skip
        self._home, self._store, self._computers, self._commits = home, home.store, computers, commits
        self._sources, self._snapshots, self._free_space, self._recorder = sources, snapshots, free_space, recorder
        self._locking = asyncio.Lock()

    @handles("host.backup")
    async def back_up(self, request: Request, _: Empty) -> AsyncIterator[bytes]:
        self._free_space.require()
        store = self._store
        async with contextlib.AsyncExitStack() as kept:
            staged = kept.enter_context(store.scratch_folder())
            for name in backup_file.FOLDERS:
                store.make_folder(staged / name)
            try:
                with contextlib.closing(_connect(staged / LEDGER)) as copy:
                    await self._free_space.stop_at_floor(self._copy_computers(copy, staged, kept))
                    copy.execute(f"DELETE FROM snapshots WHERE id IN ({UNUSED_SNAPSHOTS})")
                    copy.execute("DELETE FROM build_steps")
                    copy.execute(f"DELETE FROM images WHERE digest IN ({UNUSED_IMAGES})", ["[]"])
                    stored = [store.snapshots / key for (key,) in copy.execute("SELECT id FROM snapshots")]
                    stored += [store.image_folder(key) for (key,) in copy.execute("SELECT digest FROM images")]
            except sqlite3.OperationalError as error:
                if error.sqlite_errorname != "SQLITE_FULL":
                    raise
                raise DiskFullError(f"The disk that holds {self._home.path} has no room to copy the ledger.") from None
            for name in vm_images.names(store):
                folder = vm_images.folder_of(store, name)
                store.make_folder(staged / "vm-images" / name)
                vm_images.share(folder, layers.numbers(folder), staged / "vm-images" / name)
            stored += sorted(store.volumes.iterdir())
            for name in backup_file.PRIVATE_FILES:
                with contextlib.suppress(FileNotFoundError):
                    shutil.copyfile(self._home.path / name, staged / name)
            async with contextlib.aclosing(backup_file.pack(store, staged, stored)) as file:
                async for piece in file:
                    yield piece

    async def _copy_computers(self, copy: sqlite3.Connection, staged: Path, kept: contextlib.AsyncExitStack) -> None:
        async with self._locking, contextlib.AsyncExitStack() as all_locks:
            unnamed = {key for (key,) in self._home.ledger.read("SELECT computer FROM owned")}
            locks: dict[Computer, contextlib.AsyncExitStack] = {}
            for computer in [each for each in self._computers.by_name.values() if each.id not in unnamed]:
                lock = await all_locks.enter_async_context(contextlib.AsyncExitStack())
                with contextlib.suppress(ComputerNotFoundError):
                    await lock.enter_async_context(self._commits.settled(computer))
                    computer.check_exists()
                    locks[computer] = lock
            await self._home.ledger.write()  # What was on its way to the ledger arrives first.
            await self._copy_ledger(copy, kept)
            for statement in FORGET_THIS_MACHINE:
                copy.execute(statement)
            ids = ",".join(str(computer.id) for computer in locks)
            copy.execute(f"DELETE FROM computers WHERE id NOT IN ({ids})")
            for computer in sorted(locks, key=lambda computer: not computer.guests):  # Those at work wait least.
                for backend_id in computer.plan.backends:
                    if computer.spec(backend_id).folder.exists() and self._sources.disk_format(backend_id):
                        await self._copy_disk(computer, backend_id, copy, staged, kept)
                await self._recorder.copy(computer, staged / "steps")
                await locks[computer].aclose()

    async def _copy_ledger(self, copy: sqlite3.Connection, kept: contextlib.AsyncExitStack) -> None:
        """Every image and snapshot that the copy names is held from the same moment."""
        source = _connect(self._home.path / LEDGER)
        with contextlib.closing(source):
            source.execute("BEGIN")
            keys = source.execute("SELECT id FROM snapshots UNION SELECT digest FROM images").fetchall()
            kept.push_async_callback(self._sources.reclaim)
            kept.enter_context(self._sources.holding(*[key for (key,) in keys]))
            copying = asyncio.get_running_loop().run_in_executor(None, source.backup, copy)
            try:
                await asyncio.shield(copying)
            finally:
                await asyncio.wait([copying])  # Neither may be closed under it.
        copy.executescript("PRAGMA journal_mode = MEMORY; PRAGMA secure_delete = ON")

    async def _copy_disk(
        self, computer: Computer, backend_id: str, copy: sqlite3.Connection, staged: Path,
        kept: contextlib.AsyncExitStack,
    ) -> None:  # fmt: skip
        snapshot = Snapshot(mint_id(), None, computer.name, backend_id, computer.image, None, computer.created_at)
        folder = await kept.enter_async_context(self._snapshots.making(snapshot, None))
        self._store.make_folder(folder)
        snapshot_file.label(folder, snapshot, [])  # Its processes' records are in the ledger.
        disk = self._store.snapshot_disk(snapshot.id)
        await self._snapshots.take(computer, backend_id, disk)
        if backend_id == computer.plan.backends[0]:
            row = snapshot.id, snapshot.computer, backend_id, snapshot.image, snapshot.created_at
            copy.execute("INSERT INTO snapshots (id, computer, backend, image, created_at) VALUES (?, ?, ?, ?, ?)", row)
            copy.execute("UPDATE computers SET base = ? WHERE id = ?", (snapshot.id, computer.id))
            return
        # Only the first backend starts from a snapshot, so this one's is made into a disk.
        if self._sources.disk_format(backend_id) == "qcow2":
            await asyncio.to_thread(layers.add, disk, vm_images.read(disk).manifest.disk_bytes)
        (disk / STAMPS).unlink(missing_ok=True)
        self._store.make_folder(staged / "disks" / computer.disk)
        os.rename(disk, staged / "disks" / computer.disk / backend_id)


def _connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    db.executescript("PRAGMA foreign_keys = ON; PRAGMA synchronous = OFF")
    return db

"""The free space that the host keeps for its ledger, which is called the floor. Three things protect it:

- Below the floor, operations that add to the disk are refused. Commands still run, so that `rm` can.
- Below the floor, a process that goes on writing is killed.
- Whatever gets past both, the blocks that the ledger's log will grow into were allocated beforehand.

Inodes have a floor too. No process is killed for them, since the kernel does not count who made a file.
"""

import asyncio
import contextlib
import ctypes
import os
from collections.abc import Awaitable
from pathlib import Path
from typing import TypeVar

from hutch.backends import inodes
from hutch.channel import actions, headers
from hutch.contract.errors import DiskFullError
from hutch.host.computers.computer import Computer
from hutch.host.computers.guest import Guest
from hutch.host.computers.link import Done, Link
from hutch.host.core.tasks import Tasks

T = TypeVar("T")

_MIB = 1024 * 1024
FLOOR_BYTES = 256 * _MIB
"""Or an eighth of the disk, if that is less."""
WRITE_ALLOWANCE_BYTES = _MIB
_RESERVE_BYTES = 16 * _MIB
"""As much as the log can hold before its index, which is another file, has to grow."""
_FASTEST_BYTES_PER_SECOND = 4096 * _MIB
_FALLOC_FL_KEEP_SIZE = 1


class FreeSpace:
    def __init__(self, home: Path, tasks: Tasks, spare_inodes: inodes.Reserve) -> None:
        self._home, self._tasks, self._spare_inodes = home, tasks, spare_inodes
        self._guests: dict[Guest, bool] = {}
        """Those that write to this disk, and whether each has begun to count its processes' writes."""
        self._asking: set[Guest] = set()

    def _measure(self) -> tuple[int, int]:
        """The free bytes, and the floor."""
        disk = os.statvfs(self._home)
        return disk.f_bavail * disk.f_frsize, min(FLOOR_BYTES, disk.f_blocks * disk.f_frsize // 8)

    def above_floor(self) -> int:
        """In bytes. Negative below it."""
        free, floor = self._measure()
        return free - floor

    def require(self) -> None:
        free, floor = self._measure()
        if free < floor:
            raise DiskFullError(
                f"The disk that holds {self._home} is nearly full: {free // _MIB} MiB are free, and Hutch keeps "
                f"{floor // _MIB} MiB for its ledger. Remove files, Computers, snapshots or images, and try again."
            )
        free, floor = inodes.measure(self._home)
        if free < floor:
            raise DiskFullError(
                f"The disk that holds {self._home} is nearly out of inodes: it has room for {free} more files, and "
                f"Hutch keeps {floor}. Remove files, Computers, snapshots or images, and try again."
            )

    async def reserve_inodes(self) -> None:
        self._spare_inodes.fill()

    async def stop_at_floor(self, work: Awaitable[T]) -> T:
        """Do work that fills the disk, and end it if the floor is reached. A small archive can unpack to any size."""
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=0.05))[0]:
                self.require()
            return task.result()
        finally:
            if task.cancel():
                await asyncio.gather(task, return_exceptions=True)

    async def reserve_for_ledger(self) -> None:
        """Allocate blocks past the end of the ledger's log, if the file system can. SQLite does not lock that file."""
        allocate = ctypes.CDLL(None).fallocate
        allocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64
        with contextlib.suppress(OSError), open(self._home / "ledger.db-wal", "r+b", buffering=0) as log:
            allocate(log.fileno(), _FALLOC_FL_KEEP_SIZE, 0, min(_RESERVE_BYTES, self._measure()[1] // 2))

    async def watch(self, computer: Computer, guest: Guest, link: Link) -> None:
        if guest.backend.disk_format:  # Otherwise it writes to a disk of its own.
            if not self._guests:
                self._tasks.spawn_until_done(self._watch_while_awake)
            self._guests.setdefault(guest, False)

    async def _watch_while_awake(self) -> None:
        """Look at the disk as often as it takes to see the fastest writer reach the floor."""
        with contextlib.suppress(FileNotFoundError):  # The home has been removed.
            mark = self.above_floor()
            while self._guests:
                await asyncio.sleep(min(max(mark / _FASTEST_BYTES_PER_SECOND, 0.05), 10))
                mark = self._look(mark)

    def _look(self, mark: int) -> int:
        """Below the floor, guests are asked each time that the room has shrunk by an allowance since the `mark`."""
        now = self.above_floor()
        self._guests = {guest: counting and now < 0 for guest, counting in self._guests.items() if not guest.gone}
        if now >= 0:
            return now
        if mark < 0 and mark - now < WRITE_ALLOWANCE_BYTES:
            return max(now, mark)
        for guest in self._guests.keys() - self._asking:
            self._asking.add(guest)
            self._tasks.spawn(self._stop_writers(guest))
        return now

    async def _stop_writers(self, guest: Guest) -> None:
        try:
            header = headers.StopWriters(first=not self._guests.get(guest), bytes=WRITE_ALLOWANCE_BYTES)
            if await guest.try_call(actions.USAGE_CURB, header, Done, 10) and guest in self._guests:
                self._guests[guest] = True
        finally:
            self._asking.discard(guest)

"""The floor of free disk, which keeps the ledger writable. Three things hold it up:

- Below the floor, operations that add to the disk are refused. Commands still run, so that `rm` can.
- Below the floor, a process that goes on writing is killed.
- Whatever gets past both, the blocks that the ledger's log will grow into were allocated beforehand.
"""

import asyncio
import contextlib
import ctypes
import os
from collections.abc import AsyncIterator

from hutch.contract.errors import DiskFullError, HutchError
from hutch.contract.operation import Operation
from hutch.host.core import Core
from hutch.host.guest import Guest, GuestLost
from hutch.host.link import Done, Link, LinkLost
from hutch.host.registry import on_link, on_start, on_tidy

_MIB = 1024 * 1024
FLOOR_BYTES = 256 * _MIB
"""Or an eighth of the disk, if that is less."""
WRITE_ALLOWANCE_BYTES = _MIB
_RESERVE_BYTES = 16 * _MIB
"""As much as the log can hold before its index, which is another file, has to grow."""
_FASTEST_BYTES_PER_SECOND = 4096 * _MIB
_FALLOC_FL_KEEP_SIZE = 1
_ADDING = ("files.write", "snapshots.create", "images.pull")
"""And every upload."""


def _measure(core: Core) -> tuple[int, int]:
    """The free bytes, and the floor."""
    disk = os.statvfs(core.home)
    return disk.f_bavail * disk.f_frsize, min(FLOOR_BYTES, disk.f_blocks * disk.f_frsize // 8)


def room(core: Core) -> int:
    """Free bytes above the floor. Negative below it."""
    free, floor = _measure(core)
    return free - floor


def require(core: Core) -> None:
    free, floor = _measure(core)
    if free < floor:
        raise DiskFullError(
            f"The disk that holds {core.home} is nearly full: {free // _MIB} MiB are free, and Hutch keeps "
            f"{floor // _MIB} MiB for its ledger. Remove files, Computers, snapshots or images, and try again."
        )


def admit(core: Core, operation: Operation) -> None:
    if operation.mode == "upload" or operation.name in _ADDING:
        require(core)


async def guarded(core: Core, body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """An upload's bytes, until the floor is reached."""
    async for piece in body:
        require(core)
        yield piece


@on_start
@on_tidy
async def reserve(core: Core) -> None:
    """Allocate blocks past the end of the ledger's log, if the file system can. SQLite holds no lock on that file."""
    allocate = ctypes.CDLL(None).fallocate
    allocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64
    with contextlib.suppress(OSError), open(core.home / "ledger.db-wal", "r+b", buffering=0) as log:
        allocate(log.fileno(), _FALLOC_FL_KEEP_SIZE, 0, min(_RESERVE_BYTES, _measure(core)[1] // 2))


class _Watch:
    """Looks at the disk while any guest is awake: as often as it takes to see the fastest writer reach the floor."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._guests: dict[Guest, bool] = {}
        """Whether each has begun to count its processes' writes."""
        self._asking: set[Guest] = set()

    def add(self, guest: Guest) -> None:
        if not self._guests:
            self._core.spawn(self._run())
        self._guests.setdefault(guest, False)

    async def _run(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # The home has been removed.
            mark = room(self._core)
            while self._guests:
                await asyncio.sleep(min(max(mark / _FASTEST_BYTES_PER_SECOND, 0.05), 10))
                mark = self._look(mark)

    def _look(self, mark: int) -> int:
        """Below the floor, guests are asked each time that the room has shrunk by an allowance since the `mark`."""
        now = room(self._core)
        self._guests = {guest: counting and now < 0 for guest, counting in self._guests.items() if not guest.gone}
        if now >= 0:
            return now
        if mark < 0 and mark - now < WRITE_ALLOWANCE_BYTES:
            return max(now, mark)
        for guest in self._guests.keys() - self._asking:
            self._asking.add(guest)
            self._core.spawn(self._curb(guest))
        return now

    async def _curb(self, guest: Guest) -> None:
        try:
            with contextlib.suppress(GuestLost, LinkLost, HutchError):
                header = {"first": not self._guests.get(guest), "bytes": WRITE_ALLOWANCE_BYTES}
                await (await guest.link()).call("terminal-signal", "usage.curb", header, Done, patience=10)
                if guest in self._guests:
                    self._guests[guest] = True
        finally:
            self._asking.discard(guest)


@on_link
async def watch(guest: Guest, _: Link) -> None:
    if not guest.backend_id.startswith("local-"):  # That one writes to a disk of its own.
        guest.computer.core.part(_Watch).add(guest)

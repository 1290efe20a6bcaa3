"""The host's core: it owns a home, and everything that is alive in it."""

import asyncio
import contextlib
import fcntl
import logging
import os
import time
import weakref
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from hutch.backends.backend import Backend
from hutch.backends.store import Store
from hutch.contract.errors import HostUnavailableError, HutchError, LedgerDamagedError
from hutch.contract.ids import request_id_time
from hutch.contract.limits import RESERVED_PORTS
from hutch.host import backends
from hutch.host.computer import Computer
from hutch.host.guest import Guest, GuestLost, binding_of
from hutch.host.ledger import Ledger, Statement
from hutch.host.link import LinkLost
from hutch.host.registry import on_close, on_start, on_tidy

if TYPE_CHECKING:
    from hutch.host.seam import Hooks

T = TypeVar("T")
log = logging.getLogger("hutch")

_TIDY_SECONDS = 300


@dataclass(frozen=True)
class Settings:
    reserved_ports: frozenset[int] = RESERVED_PORTS
    preview_domain: str = "localhost"
    hooks: "Hooks | None" = None


class Core:
    """Make one on a running loop and `start` it. Everything in the host then runs on that loop."""

    def __init__(self, home: Path, settings: Settings) -> None:
        self.home, self.settings = home, settings
        self.computers: dict[str, Computer] = {}
        self.address: tuple[str, int] | None = None
        """Where its server listens for TCP, if it has one."""
        self.stop_asked = asyncio.Event()
        self.requests = 0
        self.used_at = time.monotonic()
        self._closing = False
        self._tasks: set[asyncio.Task[Any]] = set()
        self._parts: dict[object, Any] = {}
        self._names: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._backends: dict[str, Backend] = {}
        self._lock = _own(home)
        try:
            self.store = Store(home)
            path = home / "ledger.db"
            if not (path.exists() and path.stat().st_size) and any(self.store.disks.iterdir()):
                raise LedgerDamagedError(
                    f"{path} is missing or empty, but {self.store.disks} holds Computers' files. Restore the ledger "
                    "from a backup, or move those files away to start afresh."
                )
            self.ledger = Ledger(path)
        except BaseException:
            os.close(self._lock)
            raise
        self.forgotten_until: int = self.ledger.meta("forgotten_until") or 0

    async def start(self) -> None:
        """Load the records and begin to adopt the guests that they name."""
        by_id = {row["id"]: Computer(self, row) for row in self.ledger.read("SELECT * FROM computers")}
        self.computers = {computer.name: computer for computer in by_id.values()}
        guests = []
        for computer_id, backend_id, binding, identity in self.ledger.read("SELECT * FROM guests"):
            computer = by_id[computer_id]
            guest = Guest(computer, backend_id, msgspec.json.decode(binding), msgspec.json.decode(identity))
            computer.guests[backend_id] = guest
            if binding_of(computer, backend_id).items() <= guest.binding.items():
                guests.append(guest)
            else:
                await guest.end()
        await on_start.reach(self)
        adoptions = [self.spawn(guest.recover()) for guest in guests]
        for guest in guests:
            guest.computer.watch_idleness()
        if adoptions:  # So that the first listing is true. A guest that is slow to answer is adopted later.
            await asyncio.wait(adoptions, timeout=1)
        self.spawn(self.store.empty_trash())
        self.spawn(self._tidy())

    async def _tidy(self) -> None:
        while True:
            with contextlib.suppress(HutchError):
                await on_tidy.reach(self)
            await asyncio.sleep(_TIDY_SECONDS)

    def backend(self, backend_id: str) -> Backend:
        if backend_id not in self._backends:
            self._backends[backend_id] = backends.make(self, backend_id)
        return self._backends[backend_id]

    def part(self, make: Callable[["Core"], T]) -> T:
        """What one part of the host keeps in memory, made on first use."""
        if make not in self._parts:
            self._parts[make] = make(self)
        part: T = self._parts[make]
        return part

    def naming(self, name: str) -> asyncio.Lock:
        """A lock for whoever decides what `name` stands for."""
        return self._names.setdefault(name, asyncio.Lock())

    def forget_until(self, request_id: str) -> Statement:
        """Goes with the deletion of expired ids up to this one."""
        self.forgotten_until = max(self.forgotten_until, request_id_time(request_id) + 1)
        return "INSERT OR REPLACE INTO meta VALUES ('forgotten_until', ?)", (self.forgotten_until,)

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Run a task that the host owns: it is cancelled when the host closes, and a fault in it is logged."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, HutchError | LinkLost | GuestLost):
            log.error("a task failed", exc_info=error)

    def check_open(self) -> None:
        if self._closing:
            raise HostUnavailableError("The host is stopping. Send the request again once one has started.")

    async def sleep_all(self) -> None:
        """Take no more requests, and put every Computer to sleep."""
        self._closing = True
        awake = [computer for computer in self.computers.values() if computer.guests or computer.lock.locked()]
        await asyncio.gather(*(computer.sleep() for computer in awake))

    async def close(self) -> None:
        """Give up the home. Guests that are awake are left for the next host to adopt."""
        self._closing = True
        await on_close.reach(self)
        while self._tasks:
            for computer in self.computers.values():
                for guest in computer.guests.values():
                    guest.detach()
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=1)
        for backend in self._backends.values():
            await backend.close()
        self.ledger.close()
        self.store.close()
        os.close(self._lock)


def _own(home: Path) -> int:
    """Take the home's lock, which the kernel frees however the host ends."""
    try:
        home.mkdir(parents=True, exist_ok=True)
        home.chmod(0o700)
        fd = os.open(home / "host.lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise HostUnavailableError(f"{home} cannot be a home: {error.strerror}. Set HUTCH_HOME to another.") from None
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        owner = os.read(fd, 20).decode(errors="replace").strip()
        os.close(fd)
        raise HostUnavailableError(
            f"Another host (pid {owner or 'unknown'}) owns {home}. Connect to it, end it with `hutch stop`, "
            "or set HUTCH_HOME to another folder.",
            homeInUse=True,
        ) from None
    with contextlib.suppress(OSError):
        os.pwrite(fd, b"%-19d\n" % os.getpid(), 0)
    return fd

"""A Computer: awake while it has a guest, and asleep otherwise."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from hutch.backends.backend import Spec
from hutch.contract.computers import ComputerInfo, Plan
from hutch.contract.errors import BackendUnavailableError, ComputerNotFoundError, HutchError
from hutch.host import backends, origins
from hutch.host.guest import Guest, GuestLost
from hutch.host.link import Link, LinkLost

if TYPE_CHECKING:
    from hutch.host.core import Core

T = TypeVar("T")


def not_found(name: str) -> ComputerNotFoundError:
    return ComputerNotFoundError(f"There is no Computer named {name!r}. Create it, or list those that there are.")


class Computer:
    def __init__(self, core: "Core", row: sqlite3.Row | dict[str, Any]) -> None:
        self.core = core
        self.id: int = row["id"]
        self.name: str = row["name"]
        self.plan = msgspec.json.decode(row["plan"], type=Plan)
        self.created_at: int = row["created_at"]
        self.disk: str = row["disk"]
        self.image: str | None = row["image"]
        self.base: str | None = row["base"]
        self.guests: dict[str, Guest] = {}
        self.lock = asyncio.Lock()
        """Held to start or stop guests. While it is held, `guest` and `link` wait."""
        self.deleted = False
        self.requests = 0
        """In flight. They keep it awake."""
        self._used_at = time.monotonic()
        self._watching: asyncio.Task[None] | None = None
        self._parts: dict[object, Any] = {}

    def part(self, make: Callable[["Computer"], T]) -> T:
        """What one part of the host keeps in memory for this Computer, made on first use."""
        if make not in self._parts:
            self._parts[make] = make(self)
        part: T = self._parts[make]
        return part

    def info(self) -> ComputerInfo:
        return ComputerInfo(self.name, "awake" if self.guests else "asleep", self.plan, self.created_at)

    def spec(self, backend_id: str) -> Spec:
        folder = self.core.store.disks / self.disk / backend_id
        return origins.spec(self.core, self.name, self.plan, backend_id, folder, self.image, self.base)

    def route(self, backend_id: str | None) -> str:
        """The backend that a request gets."""
        if backend_id is None:
            return self.plan.backends[0]
        if backend_id not in self.plan.backends and backend_id not in (known := backends.ids(self)):
            raise BackendUnavailableError(
                f"{self.name} has no backend {backend_id}, so nothing was run. It has: {', '.join(known)}."
            )
        return backend_id

    def touch(self) -> None:
        self._used_at = time.monotonic()

    async def guest(self, backend_id: str | None = None) -> Guest:
        """A guest that has just been reached, started if need be. The default is the one that holds the files."""
        backend_id = self.route(backend_id)
        self.touch()
        while True:
            guest = None if self.lock.locked() else self.guests.get(backend_id)
            # The start has a task of its own, because a caller that gives up must not leave half of a guest.
            guest = guest or await asyncio.shield(self.core.spawn(self._wake(backend_id)))
            with contextlib.suppress(GuestLost):
                await guest.link()
                return guest

    async def link(self, backend_id: str | None = None) -> Link:
        while True:
            with contextlib.suppress(GuestLost):
                return await (await self.guest(backend_id)).link()

    async def _wake(self, backend_id: str) -> Guest:
        async with self.lock:
            if self.deleted:
                raise not_found(self.name)
            self.core.check_open()
            guest = self.guests.get(backend_id) or await Guest.start(self, backend_id)
            self.watch_idleness()
            return guest

    async def sleep(self) -> None:
        async with self.lock:
            await self.stop_guests()

    async def stop_guests(self) -> None:
        """For a holder of the lock. Attached guests go first: what they changed is bound for the first."""
        for guest in sorted(self.guests.values(), key=lambda guest: not guest.attached):
            await guest.stop()
        if self._watching and self._watching is not asyncio.current_task():
            self._watching.cancel()
        self._watching = None

    def watch_idleness(self) -> None:
        self._watching = self._watching or self.core.spawn(self._sleep_when_idle())

    async def _sleep_when_idle(self) -> None:
        while True:
            await asyncio.sleep(self._used_at + self.plan.idle_seconds - time.monotonic())
            used_at = self._used_at
            if used_at + self.plan.idle_seconds > time.monotonic():
                continue
            if not (self.requests or await self._has_work()):
                async with self.lock:
                    if not self.requests and used_at == self._used_at:
                        return await self.stop_guests()
            self.touch()

    async def _has_work(self) -> bool:
        for guest in list(self.guests.values()):
            try:
                if await guest.running():
                    return True
            except (GuestLost, LinkLost):
                continue
            except HutchError:  # It is unreachable. Its recovery has a time limit of its own.
                return True
        return False

"""A Computer: awake while it has a guest, and asleep otherwise."""

import asyncio
import contextlib
import functools
import hashlib
import secrets
import sqlite3
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from hutch.backends import shortages
from hutch.backends.backend import Spec
from hutch.backends.store import Store
from hutch.contract.computers import ComputerInfo, Plan
from hutch.contract.errors import BackendUnavailableError, HostUnavailableError, HutchError
from hutch.contract.ids import mint_request_id
from hutch.contract.limits import SLEEP_GRACE_SECONDS
from hutch.contract.shape import without_added
from hutch.host.computers.backends import Backends
from hutch.host.computers.guest import Boot, Guest
from hutch.host.computers.link import Link
from hutch.host.core.clock import Clock
from hutch.host.core.errors import GuestLost, no_such_computer
from hutch.host.core.status import Status
from hutch.host.core.tasks import Tasks, survive
from hutch.host.ledger import Ledger

T = TypeVar("T")

DISCARD_GRACE_SECONDS = 1
"""From TERM to KILL in a delete or a restore, after which the files that processes would save are gone anyway."""


@dataclass
class Services:
    """What all of a host's Computers work with. `wiring.py` fills in the rest. Lists are awaited in order."""

    ledger: Ledger
    store: Store
    tasks: Tasks
    clock: Clock
    status: Status
    backends: Backends
    network_requests: Callable[["Computer"], Sequence[tuple[int, bytes]]] = lambda _: ()
    """The kernel settings that its next guest needs. There are some if it has ever had an allow list."""
    on_link: Sequence[Callable[["Computer", Guest, Link], Awaitable[None]]] = ()
    """A guest has been started, adopted or reached again. Nobody else gets the link until these have returned."""
    on_sleep: Sequence[Callable[["Computer", Guest], Awaitable[None]]] = ()
    """A guest is about to be stopped. The Computer's lock is held, so use the guest and not `computer.link`."""
    on_delete: Sequence[Callable[["Computer"], Awaitable[None]]] = ()
    """The Computer's guests have stopped, and its rows are gone."""


def make_spec(
    store: Store, name: str, plan: Plan, backend_id: str, disk: Path, image: str | None, base: str | None
) -> Spec:
    """`image` is a digest and `base` a snapshot's id. The snapshot is only for the backend that holds the files."""
    snapshot = store.snapshot_disk(base) if base and backend_id == plan.backends[0] else None
    return Spec(name, plan, disk / backend_id, store.image_folder(image) if image else None, snapshot)


class Computer:
    def __init__(self, services: Services, row: sqlite3.Row | dict[str, Any]) -> None:
        self.id: int = row["id"]
        self.name: str = row["name"]
        self.plan = msgspec.json.decode(row["plan"], type=Plan)
        changed = dict(row).get("labels")
        self.labels = msgspec.json.decode(changed, type=dict[str, str]) if changed else self.plan.labels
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
        self._services = services
        self._used_at = services.clock.monotonic()
        self._watching: asyncio.Task[None] | None = None
        self._kept_by_parts: dict[object, Any] = {}

    def info(self) -> ComputerInfo:
        state: Any = "paused" if self.paused else "awake" if self.guests else "asleep"
        first = self.plan.backends[0]
        identity = self.guests[first].identity if first in self.guests else None
        users = self._services.backends[first].users(self.spec(first), identity)
        return ComputerInfo(self.name, state, self.plan, self.created_at, users, self.labels)

    async def set_labels(self, labels: dict[str, str]) -> None:
        update = "UPDATE computers SET labels = ? WHERE id = ?", (msgspec.json.encode(labels), self.id)
        await self._services.ledger.write(update)
        self.labels = labels

    @property
    def paused(self) -> bool:
        return any(guest.paused for guest in self.guests.values())

    def check_exists(self) -> None:
        if self.deleted:
            raise no_such_computer(self.name)

    def spec(self, backend_id: str) -> Spec:
        store = self._services.store
        return make_spec(store, self.name, self.plan, backend_id, store.disks / self.disk, self.image, self.base)

    def backend_ids(self) -> list[str]:
        return self._services.backends.of_computer(self.id, self.plan)

    def route(self, backend_id: str | None) -> str:
        """The backend that a request gets."""
        if backend_id is None:
            return self.plan.backends[0]
        if backend_id not in self.plan.backends and backend_id not in (known := self.backend_ids()):
            raise BackendUnavailableError(
                f"{self.name} has no backend {backend_id}, so nothing was run. It has: {', '.join(known)}."
            )
        return backend_id

    def binding(self, backend_id: str) -> dict[str, Any]:
        """The part of a guest's binding that follows from the Computer and not from the boot."""
        plan = msgspec.json.encode(without_added(self.plan), order="sorted")
        return {
            "environment/ref": f"computer:{self.name}:{self.id}:{backend_id}",
            "plan/digest": f"sha256:{hashlib.sha256(plan).hexdigest()}",
            "guest/cid": 3 + self.id % (2**32 - 3),
        }

    def new_binding(self, backend_id: str, image_digest: str) -> dict[str, Any]:
        """The whole binding of a new boot."""
        return self.binding(backend_id) | {
            "source/generation-ref": f"generation:{mint_request_id()}",
            "image/manifest-digest": image_digest,
            "boot/nonce": secrets.token_urlsafe(32),
        }

    def touch(self) -> None:
        """Start its idle time afresh."""
        self._used_at = self._services.clock.monotonic()

    @contextlib.contextmanager
    def in_use(self, keeps_awake: bool = True) -> Iterator[None]:
        """It does not fall asleep during the block."""
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1
            if keeps_awake:
                self.touch()

    async def guest(self, backend_id: str | None = None) -> Guest:
        """A guest that has just been reached, started or resumed if need be. By default, the one with the files.

        No sleep has begun on it. So a sleep will know of any job or request that the caller starts before it awaits.
        """
        backend_id = self.route(backend_id)
        self.touch()
        while True:
            guest = (None if self.lock.locked() else self.guests.get(backend_id)) or await self._wake(backend_id)
            try:
                await guest.link()
            except GuestLost:
                continue
            try:
                if guest.paused:
                    await self.set_paused(False)
            except GuestLost as error:
                if guest.linked:
                    raise BackendUnavailableError(
                        f"{self.name} did not resume ({error}), so nothing was sent to it. Put it to sleep."
                    ) from None
                continue
            if not (guest.stopping or guest.gone):
                return guest

    async def link(self, backend_id: str | None = None) -> Link:
        return await (await self.guest(backend_id)).link()

    async def _wake(self, backend_id: str) -> Guest:
        """The caller's own task lets go of the lock, so that it gets the guest before a sleep that is waiting does."""
        await self.lock.acquire()
        # The start has a task of its own, because a caller that gives up must not leave half of a guest.
        starting = self._services.tasks.spawn(self._start_guest(backend_id))
        try:
            return await asyncio.shield(starting)
        finally:
            if starting.done():
                self.lock.release()
            else:
                starting.add_done_callback(lambda _: self.lock.release())

    async def _start_guest(self, backend_id: str) -> Guest:
        self.check_exists()
        self._services.status.check_open()
        if (guest := self.guests.get(backend_id)) is None:
            requests = self._services.network_requests(self)
            is_alone = not (self.plan.mounts or self.plan.service or requests)
            try:
                spec = msgspec.structs.replace(self.spec(backend_id), is_alone=is_alone, network_requests=requests)
                started = await self._services.backends[backend_id].start(spec)
            except (OSError, RuntimeError, MemoryError) as error:
                if not (lacking := shortages.lacking(error)):
                    raise
                raise HostUnavailableError(
                    f"The host ran out of {lacking} as it woke {self.name}. Nothing was done. Try again."
                ) from None
            binding = self.new_binding(backend_id, started.image_digest)
            guest = self.add_guest(Boot(self.id, backend_id, binding, started.identity))
            await guest.bind(started)
        self.watch_idleness()
        return guest

    def add_guest(self, boot: Boot) -> Guest:
        """It is one of `guests` until it has ended."""
        services, backend_id = self._services, boot.backend_id
        guest = self.guests[backend_id] = Guest(
            boot, services.backends[backend_id], self.spec(backend_id), services.ledger, services.tasks,
            self._linked, lambda: self.guests.pop(backend_id),
        )  # fmt: skip
        return guest

    async def _linked(self, guest: Guest, link: Link) -> None:
        for step in self._services.on_link:
            await step(self, guest, link)

    async def set_paused(self, paused: bool) -> None:
        async with self.lock:
            for guest in list(self.guests.values()):
                try:
                    await guest.set_paused(paused)
                except GuestLost:
                    if not guest.gone:
                        raise

    async def sleep(self, grace_seconds: float = SLEEP_GRACE_SECONDS) -> None:
        async with self.lock:
            await self.stop_guests(grace_seconds)

    async def stop_guests(self, grace_seconds: float) -> None:
        """For a holder of the lock. Attached guests go first, because what they changed is copied to the other."""
        for guest in sorted(self.guests.values(), key=lambda guest: not guest.attached):
            await self.stop_guest(guest, grace_seconds)
        if self._watching and self._watching is not asyncio.current_task():
            self._watching.cancel()
        self._watching = None

    async def stop_guest(self, guest: Guest, grace_seconds: float = SLEEP_GRACE_SECONDS) -> None:
        """For a holder of the lock."""

        async def end_jobs() -> None:
            for step in self._services.on_sleep:
                await survive(functools.partial(step, self, guest))

        await guest.stop(grace_seconds, end_jobs)

    def watch_idleness(self) -> None:
        self._watching = self._watching or self._services.tasks.spawn_until_done(self._sleep_when_idle)

    async def _sleep_when_idle(self) -> None:
        clock = self._services.clock
        while True:
            await clock.sleep(self._used_at + self.plan.idle_seconds - clock.monotonic())
            used_at = self._used_at
            if used_at + self.plan.idle_seconds > clock.monotonic():
                continue
            if not (self.requests or self.paused or await self._has_work()):
                async with self.lock:
                    if not self.requests and used_at == self._used_at:
                        return await self.stop_guests(SLEEP_GRACE_SECONDS)
            self.touch()

    async def _has_work(self) -> bool:
        for guest in list(self.guests.values()):
            try:
                if await guest.running():
                    return True
            except GuestLost:
                continue
            except HutchError:  # It is unreachable. Its recovery has a time limit of its own.
                return True
        return False


class PerComputer(Generic[T]):
    """What one part keeps in memory for each Computer. `kept[computer]` is made on first use.

    It is stored on the Computer, so that it goes when that does, even if a request touches it after the deletion.
    """

    def __init__(self, make: Callable[[Computer], T]) -> None:
        self._make = make

    def __getitem__(self, computer: Computer) -> T:
        if self not in computer._kept_by_parts:
            computer._kept_by_parts[self] = self._make(computer)
        kept: T = computer._kept_by_parts[self]
        return kept

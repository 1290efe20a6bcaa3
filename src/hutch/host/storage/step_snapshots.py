"""A snapshot of an earlier step, which is what `steps.fork` starts from.

The present is snapshotted, a temporary guest on that is rewound, and its files are snapshotted in turn.
"""

import contextlib
from pathlib import Path

from hutch.backends import snapshot_file
from hutch.backends.store import Store
from hutch.channel.steps import is_under
from hutch.contract.errors import BackendUnavailableError, ConflictError, InvalidRequestError
from hutch.contract.mounts import plain_target
from hutch.contract.snapshots import Snapshot
from hutch.contract.steps import SnapshotStep
from hutch.host.computers import restarts
from hutch.host.computers.backends import Backends
from hutch.host.computers.computer import Computer
from hutch.host.computers.link import Link
from hutch.host.core.clock import Clock
from hutch.host.core.errors import GuestLost
from hutch.host.core.handlers import handles
from hutch.host.core.leases import own
from hutch.host.core.receipts import Receipts
from hutch.host.core.request import Request
from hutch.host.files.commits import Commits
from hutch.host.ledger import Ledger
from hutch.host.steps import orders
from hutch.host.steps.log import Log
from hutch.host.steps.recorder import Recorder
from hutch.host.steps.recording import in_thread
from hutch.host.steps.showing import resolve
from hutch.host.storage import writing
from hutch.host.storage.free_space import FreeSpace
from hutch.host.storage.snapshots import Snapshots, check_may_name, listing, mint_id
from hutch.host.storage.temporary_guests import TemporaryGuests


class StepSnapshots:
    def __init__(
        self, ledger: Ledger, store: Store, clock: Clock, receipts: Receipts, backends: Backends, commits: Commits,
        free_space: FreeSpace, snapshots: Snapshots, temporary_guests: TemporaryGuests, recorder: Recorder,
    ) -> None:  # fmt: skip
        self._ledger, self._store, self._clock, self._receipts = ledger, store, clock, receipts
        self._backends, self._commits, self._free_space = backends, commits, free_space
        self._snapshots, self._temporary_guests, self._recorder = snapshots, temporary_guests, recorder

    @handles("steps.snapshot", accepts_itself=True)
    async def create(self, request: Request, computer: Computer, asked: SnapshotStep) -> Snapshot:
        check_may_name(request, asked.name)
        self._check_no_mount(computer)
        receipt = self._receipts.of(request, "steps.snapshot", asked)
        async with receipt.lock:
            if replayed := receipt.replay(Snapshot):
                return replayed
            async with self._snapshots.reserving(asked.name), contextlib.AsyncExitStack() as kept:
                async with self._recorder.reading(computer) as log:
                    number = await in_thread(resolve, log, asked.step)
                await request.accept()
                try:
                    snapshot, log = await self._take_present(computer, asked.name, kept)
                    work = await in_thread(lambda: orders.rewinding(log, resolve(log, number)))
                    if work.differences or work.marks:
                        snapshot = await self._rewound(computer, snapshot, log, work, kept)
                except GuestLost:
                    raise BackendUnavailableError("The guest was lost, so no snapshot was taken. Try again.") from None
                await writing.flush(self._store)
                owned = own(request.lease, "snapshot", snapshot.id)
                await self._ledger.write(listing(snapshot), *owned, *receipt.keep(snapshot))
                return snapshot

    def _check_no_mount(self, computer: Computer) -> None:
        for target in map(plain_target, computer.plan.mounts):
            if any(is_under(root.encode(), target.encode()) for root in self._recorder.of(computer).roots):
                raise InvalidRequestError(
                    f"{target} is a mount, which a fork would share, so it cannot have other files there. "
                    "Rewind instead, or copy the folder in with `hutch cp`."
                )

    async def _begin(
        self, computer: Computer, name: str | None, kept: contextlib.AsyncExitStack
    ) -> tuple[Snapshot, Path]:
        backend_id = computer.plan.backends[0]
        snapshot = Snapshot(mint_id(), name, computer.name, backend_id, computer.image, None, self._clock.now_ms())
        folder = await kept.enter_async_context(self._snapshots.making(snapshot, computer.id))
        self._store.make_folder(folder)
        snapshot_file.label(folder, snapshot, restarts.of(self._ledger, computer.id))
        return snapshot, self._store.snapshot_disk(snapshot.id)

    async def _take_present(
        self, computer: Computer, name: str | None, kept: contextlib.AsyncExitStack
    ) -> tuple[Snapshot, Log]:
        """With the steps, of which the newest has just the snapshot's files."""
        logs: list[Log] = []

        async def capture(link: Link) -> None:
            async with self._recorder.of(computer).lock:
                await self._recorder.capture(computer, link)
                logs.append(await kept.enter_async_context(self._recorder.opened(computer)))

        while not logs:
            await computer.guest()
            async with self._commits.settled(computer):
                if computer.plan.backends[0] in computer.guests:
                    snapshot, disk = await self._begin(computer, name, kept)
                    await self._free_space.stop_at_floor(
                        self._snapshots.take(computer, snapshot.backend, disk, capture)
                    )
        return snapshot, logs[-1]

    async def _rewound(
        self, computer: Computer, present: Snapshot, log: Log, work: orders.Work, kept: contextlib.AsyncExitStack
    ) -> Snapshot:
        roots = self._recorder.of(computer).roots
        async with self._temporary_guests.start(computer, present.id) as (link, spec, identity):
            await orders.stage(link, roots, log, work)
            if failure := await orders.apply(link, roots):
                raise ConflictError(f"No snapshot of that step was taken: {failure}.")
            snapshot, disk = await self._begin(computer, present.name, kept)
            self._store.make_folder(disk)
            await self._free_space.stop_at_floor(self._backends[snapshot.backend].snapshot(spec, identity, disk, None))
        return snapshot

"""All of a home's Computers: loading them, adopting their guests, and adding and removing one."""

import asyncio
import contextlib
import functools
import sqlite3

import msgspec

from hutch.backends import snapshot_file
from hutch.contract.computers import Plan
from hutch.contract.errors import HutchError
from hutch.contract.leases import Lease
from hutch.host.computers import restarts
from hutch.host.computers.computer import DISCARD_GRACE_SECONDS, Computer, Services
from hutch.host.computers.guest import Boot, Guest
from hutch.host.core.leases import own
from hutch.host.core.locks import Locks
from hutch.host.core.tasks import survive
from hutch.host.ledger import Statement, execute


def mark_for_discard(disk: str) -> Statement:
    """Commit this with the change that leaves a disk unused.

    Only marked disks are ever removed. One that is merely unknown may belong to a Computer that a damaged ledger lost.
    """
    return "INSERT OR REPLACE INTO meta VALUES (?, 'discard')", (f"disk:{disk}",)


class Computers:
    def __init__(self, services: Services) -> None:
        self.by_name: dict[str, Computer] = {}
        self.names = Locks()
        """Take one before a Computer's own lock."""
        self._services = services

    def by_id(self) -> dict[int, Computer]:
        return {computer.id: computer for computer in self.by_name.values()}

    def guests(self) -> list[Guest]:
        return [guest for computer in self.by_name.values() for guest in computer.guests.values()]

    async def load(self) -> None:
        """Read the records. A guest whose binding is not its Computer's cannot be adopted, and is ended."""
        ledger = self._services.ledger
        self.by_name.update(
            {row["name"]: Computer(self._services, row) for row in ledger.read("SELECT * FROM computers")}
        )
        by_id = self.by_id()
        for computer_id, backend_id, binding, identity in ledger.read("SELECT * FROM guests"):
            computer = by_id[computer_id]
            boot = Boot(computer_id, backend_id, msgspec.json.decode(binding), msgspec.json.decode(identity))
            guest = computer.add_guest(boot)
            if not computer.binding(backend_id).items() <= guest.binding.items():
                await guest.end()

    async def adopt_guests(self) -> None:
        adoptions = [self._services.tasks.spawn(guest.recover()) for guest in self.guests()]
        for computer in self.by_name.values():
            if computer.guests:
                computer.watch_idleness()
        if adoptions:  # So that the first listing is true. A guest that is slow to answer is adopted later.
            await asyncio.wait(adoptions, timeout=1)

    async def add(
        self, name: str, plan: Plan, disk: str, image: str | None, base: str | None, lease: Lease | None = None
    ) -> Computer:
        """For a holder of the name's lock."""
        now = self._services.clock.now_ms()
        inherited = snapshot_file.processes_of(self._services.store.snapshots / base) if base else []
        row = {"name": name, "plan": msgspec.json.encode(plan), "created_at": now}
        row |= {"disk": disk, "image": image, "base": base}

        def insert(db: sqlite3.Connection) -> int:
            columns, marks = ", ".join(row), ", ".join(f":{key}" for key in row)
            computer_id = db.execute(f"INSERT INTO computers ({columns}) VALUES ({marks})", row).lastrowid
            assert computer_id
            execute(db, own(lease, "computer", computer_id))
            if inherited:
                restarts.inherit(db, computer_id, plan.backends[0], inherited, now)
            return computer_id

        computer_id = await self._services.ledger.transact(insert)
        computer = self.by_name[name] = Computer(self._services, {**row, "id": computer_id})
        return computer

    async def delete(self, computer: Computer) -> None:
        async with self.names[computer.name], computer.lock:
            if not computer.deleted:
                await computer.stop_guests(DISCARD_GRACE_SECONDS)
                deletion = "DELETE FROM computers WHERE id = ?", (computer.id,)
                await self._services.ledger.write(deletion, mark_for_discard(computer.disk))
                computer.deleted = True
                del self.by_name[computer.name]
                await self.discard_marked_disks()
                for step in self._services.on_delete:
                    await survive(functools.partial(step, computer))

    async def delete_by_id(self, computer_id: int) -> None:
        if computer := self.by_id().get(computer_id):
            await self.delete(computer)

    async def detach_from_lease(self, computer: Computer) -> None:
        await self._services.ledger.write(("DELETE FROM owned WHERE computer = ?", (computer.id,)))

    async def discard_marked_disks(self) -> None:
        ledger, store = self._services.ledger, self._services.store
        with contextlib.suppress(HutchError, OSError):  # The marks stay until the next time.
            for (key,) in ledger.read("SELECT key FROM meta WHERE key GLOB 'disk:*'"):
                store.discard(store.disks / key.removeprefix("disk:"))
                self._services.tasks.spawn(ledger.write(("DELETE FROM meta WHERE key = ?", (key,))))

    async def sweep_store(self) -> None:
        """Discard what earlier hosts left in the store, except what a guest that may be alive uses."""
        rows = self._services.ledger.read("SELECT identity FROM guests")
        self._services.store.sweep([msgspec.json.decode(identity) for (identity,) in rows])

    async def sleep_all(self) -> None:
        """Take no more requests, and put every Computer to sleep."""
        self._services.status.stopping = True
        awake = [computer for computer in self.by_name.values() if computer.guests or computer.lock.locked()]
        await asyncio.gather(*(computer.sleep() for computer in awake))

    def detach_guests(self) -> None:
        for guest in self.guests():
            guest.detach()

"""Counting lost guests. The next request replaces one silently, though its processes and /tmp went with it.

Each boot gets a row, which only an orderly sleep removes. So no crash of the host can hide a loss.
"""

import contextlib

import msgspec

from hutch.contract.losses import Losses
from hutch.contract.shape import Empty
from hutch.host.computers.computer import Computer
from hutch.host.computers.guest import Guest
from hutch.host.core.errors import GuestLost
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request
from hutch.host.core.status import Status
from hutch.host.core.tasks import Tasks
from hutch.host.ledger import Ledger


class LostGuests:
    def __init__(self, ledger: Ledger, tasks: Tasks, status: Status) -> None:
        self._ledger, self._tasks, self._status = ledger, tasks, status

    async def record_orderly_sleep(self, computer: Computer, guest: Guest) -> None:
        if not self._status.stopping:  # To whoever was using the Computer, a host that stops is an outage.
            row = computer.id, msgspec.json.encode(guest.binding)
            self._tasks.spawn(
                self._ledger.write_when_possible(("DELETE FROM boots WHERE computer = ? AND binding = ?", row))
            )

    @handles("losses.count")
    async def count(self, request: Request, computer: Computer, _: Empty) -> Losses:
        for guest in list(computer.guests.values()):  # One that died a moment ago is not yet known to be gone.
            try:
                await guest.running()
            except GuestLost:
                with contextlib.suppress(GuestLost):
                    await guest.link()
        async with computer.lock:  # So that no guest is half asleep.
            live = {msgspec.json.encode(guest.binding) for guest in computer.guests.values() if not guest.gone}
            boots = self._ledger.read("SELECT binding FROM boots WHERE computer = ?", computer.id)
            return Losses(sum(binding not in live for (binding,) in boots))

"""Counting lost guests. The next request replaces one without a word, though its processes and /tmp went with it."""

import contextlib

from hutch.contract.losses import Losses
from hutch.contract.shape import Empty
from hutch.host.computer import Computer
from hutch.host.core import Core
from hutch.host.guest import Guest, GuestLost
from hutch.host.link import Link, LinkLost
from hutch.host.registry import handles, on_link, on_sleep, on_start
from hutch.host.request import Request


class _Tally:
    def __init__(self, _: Computer) -> None:
        self.lost = 0
        self.awake: set[Guest] = set()
        """Those that nobody has put to sleep."""

    def settle(self) -> None:
        gone = {guest for guest in self.awake if guest.gone}
        self.lost += len(gone)
        self.awake -= gone


@on_start
async def _expect_adopted(core: Core) -> None:
    for computer in core.computers.values():
        if computer.guests:
            computer.part(_Tally).awake.update(computer.guests.values())


@on_link
async def _expect(guest: Guest, _: Link) -> None:
    tally = guest.computer.part(_Tally)
    tally.settle()
    tally.awake.add(guest)


@on_sleep
async def _excuse(guest: Guest) -> None:
    guest.computer.part(_Tally).awake.discard(guest)


@handles("losses.count")
async def count(request: Request, _: Empty) -> Losses:
    tally = request.computer.part(_Tally)
    for guest in list(tally.awake):  # One that died a moment ago is not yet known to be gone.
        with contextlib.suppress(GuestLost):
            try:
                await guest.running()
            except LinkLost:
                await guest.link()
    tally.settle()
    return Losses(tally.lost)

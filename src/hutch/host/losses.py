"""Counting lost guests. The next request replaces one without a word, though its processes and /tmp went with it.

A guest counts as lost unless its sleep is on record, so no crash of the host can hide one.
"""

import contextlib

import msgspec

from hutch.contract.errors import HostUnavailableError
from hutch.contract.losses import Losses
from hutch.contract.shape import Empty
from hutch.host.guest import Guest, GuestLost
from hutch.host.link import LinkLost
from hutch.host.registry import handles, on_sleep
from hutch.host.request import Request

_EXCUSE = "DELETE FROM boots WHERE computer = ? AND binding = ?"
_BOOTS = "SELECT binding FROM boots WHERE computer = ?"


@on_sleep
async def _excuse(guest: Guest) -> None:
    core = guest.computer.core
    with contextlib.suppress(HostUnavailableError):
        core.check_open()  # A sleep because the host is stopping is an outage to whoever was using the Computer.
        core.spawn(core.ledger.write((_EXCUSE, (guest.computer.id, msgspec.json.encode(guest.binding)))))


@handles("losses.count")
async def count(request: Request, _: Empty) -> Losses:
    computer = request.computer
    for guest in list(computer.guests.values()):  # One that died a moment ago is not yet known to be gone.
        with contextlib.suppress(GuestLost):
            try:
                await guest.running()
            except LinkLost:
                await guest.link()
    async with computer.lock:  # So that no guest is half asleep.
        live = {msgspec.json.encode(guest.binding) for guest in computer.guests.values() if not guest.gone}
        return Losses(sum(binding not in live for (binding,) in request.core.ledger.read(_BOOTS, computer.id)))

"""What a Computer uses, and which of its limits hold."""

import asyncio
import contextlib

from hutch.backends.limiting import Limiting, Metering, Reading
from hutch.contract.errors import HutchError
from hutch.contract.usage import EnforcedLimits, GetUsage, Usage
from hutch.host import floor
from hutch.host.core import Core
from hutch.host.guest import Guest, GuestLost
from hutch.host.link import LinkLost
from hutch.host.registry import handles, on_start
from hutch.host.request import Request

_PATIENCE = 5


@on_start
async def settle_cgroup(core: Core) -> None:
    """Under cgroup v2 a host can divide its cgroup only while it is alone there, so before it has started anything."""
    core.backend("container")


@handles("limits.usage")
async def usage(request: Request, asked: GetUsage) -> Usage:
    computer = request.computer
    backend_id = computer.route(asked.backend)
    backend, guest = request.core.backend(backend_id), computer.guests.get(backend_id)
    limits = EnforcedLimits()
    if isinstance(backend, Limiting):
        limits = backend.limits(computer.spec(backend_id), guest.identity if guest else None)
    reading = await _read(guest) if guest else None
    memory, cpu, processes = (reading.memory_bytes, reading.cpu_ms, reading.processes) if reading else (None,) * 3
    room = max(floor.room(request.core), 0)
    return Usage(backend_id, "awake" if guest else "asleep", memory, cpu, processes, limits, room)


async def _read(guest: Guest) -> Reading | None:
    if isinstance(guest.backend, Metering) and (reading := guest.backend.meter(guest.identity)):
        return reading
    with contextlib.suppress(GuestLost, LinkLost, HutchError, TimeoutError):
        # Shielded, because giving up must not break off the guest's adoption.
        link = await asyncio.wait_for(asyncio.shield(guest.computer.core.spawn(guest.link())), _PATIENCE)
        return (await link.call("quiesce", "usage.read", {}, Reading, patience=_PATIENCE))[0]
    return None

"""Answering a guest's name server: whether a name is allowed, and exists. The guest is told no address."""

import asyncio
import contextlib
import logging

from hutch.contract.errors import HutchError
from hutch.host.computers.exchange import Exchange
from hutch.host.core.errors import GuestLost
from hutch.host.network import route
from hutch.host.network.peer import Gate
from hutch.host.network.policy import name_of

log = logging.getLogger("hutch")

_AT_ONCE = 8
"""For each guest, so that one whose names are slow to find does not take all of the host's resolver threads."""
_MAX_NAME_BYTES = 255


async def _exists(gate: Gate, name: bytes) -> bool:
    try:
        return await route.exists(gate.policy, name_of(name.decode("ascii")))
    except ValueError:
        pass
    except route.Refused as refusal:
        gate.refuse(refusal)
        with gate.logging(refusal.to) as lookup:
            lookup.allowed, lookup.note = False, str(refusal)
    except route.Declined as declined:
        gate.remark(str(declined))
    return False


async def serve(gate: Gate, exchange: Exchange) -> None:
    """For as long as the link lasts."""

    async def answer() -> None:
        with contextlib.suppress(GuestLost):
            async for piece in exchange:
                name = piece[:_MAX_NAME_BYTES]
                await exchange.send((b"+" if await _exists(gate, name) else b"-") + name)
                await asyncio.sleep(0)  # A refusal waits for nothing, and a flood of them must not hold up the host.

    with exchange:
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(_AT_ONCE):
                    group.create_task(answer())
        except* HutchError as failures:
            log.warning("a guest has no DNS: %s", failures.exceptions[0])

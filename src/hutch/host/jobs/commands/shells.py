"""`shells.describe`."""

import hashlib

import msgspec

from hutch.channel import actions, headers
from hutch.contract.shells import MAX_LEFT_RUNNING, DescribeShell, ShellState
from hutch.host.computers.computer import Computer
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request


@handles("shells.describe")
async def describe(request: Request, computer: Computer, asked: DescribeShell) -> ShellState:
    guest = await computer.guest()
    guest.require_release(2, "named shells")
    header = headers.DescribeSession(
        session=f"shell:{asked.shell}", key=(asked.request_id or "").lower(), limit=MAX_LEFT_RUNNING
    )
    state, _ = await (await guest.link()).call(actions.SESSIONS_DESCRIBE, header, ShellState)
    boot = hashlib.sha256(guest.generation.encode()).hexdigest()[:16]  # The generation itself is part of the binding.
    return msgspec.structs.replace(state, home=computer.plan.env.get("HOME", state.home), boot=boot)

"""Whether an invocation lives, for embedding code."""

from hutch.contract.errors import HostUnavailableError
from hutch.contract.seam import Invocation, Liveness
from hutch.host import history, jobs, processes
from hutch.host.command import InFlight
from hutch.host.computer import not_found
from hutch.host.core import Core


async def of(core: Core | None, name: str, invocation: Invocation) -> Liveness:
    if core is None:
        raise HostUnavailableError("This host is closed.")
    if (computer := core.computers.get(name)) is None:
        raise not_found(name)
    if invocation.kind == "process":
        return (await processes.describe(computer, invocation.id, renew=False)).state
    if command := computer.part(InFlight).get(invocation.id):
        report = await jobs.look(command.guest, command.id) if command.guest and command.running else None
        if report:
            return "exited" if report.ended else "running"
    result = history.find(computer, invocation.id, None)
    return "exited" if result and result.status in ("succeeded", "failed") else "uncertain"

"""What a Computer uses, and which of its limits hold."""

from collections.abc import Callable

from hutch.backends.backend import Reading
from hutch.channel import actions, headers
from hutch.contract.usage import GetUsage, Usage
from hutch.host.computers.backends import Backends
from hutch.host.computers.computer import Computer
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request


class UsageMeter:
    def __init__(self, backends: Backends, free_bytes: Callable[[], int]) -> None:
        self._backends, self._free_bytes = backends, free_bytes

    @handles("limits.usage")
    async def usage(self, request: Request, computer: Computer, asked: GetUsage) -> Usage:
        backend_id = computer.route(asked.backend)
        backend, guest = self._backends[backend_id], computer.guests.get(backend_id)
        limits = backend.limits(computer.spec(backend_id), guest.identity if guest else None)
        reading = backend.meter(guest.identity) if guest else None
        if guest and not reading:
            reading = await guest.try_call(actions.USAGE_READ, headers.Empty(), Reading, 5)
        memory, cpu, processes = (reading.memory_bytes, reading.cpu_ms, reading.processes) if reading else (None,) * 3
        free = max(self._free_bytes(), 0)
        return Usage(backend_id, "awake" if guest else "asleep", memory, cpu, processes, limits, free)

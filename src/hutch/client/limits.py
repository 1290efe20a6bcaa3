"""`computer.limits`."""

from hutch.client.face import Blocking, Face, blocking
from hutch.contract import usage
from hutch.contract.usage import GetUsage, Usage


class AsyncLimits(Face):
    _operations = usage.OPERATIONS

    async def usage(self, *, backend: str | None = None) -> Usage:
        """What it uses now, and which limits are enforced. This neither wakes it nor keeps it awake."""
        return await self._call("limits.usage", GetUsage(backend), Usage)


class Limits(Blocking[AsyncLimits]):
    usage = blocking(AsyncLimits.usage)

"""A sandbox's metrics. A reading is taken with each request, so one that nobody watches costs nothing."""

import collections
import math
import shutil
from typing import Any

from aiohttp import web

from hutch.contract.usage import GetUsage
from hutch.host.computers.computer import PerComputer
from hutch.host.wiring import Host
from hutch.server.e2b import wire
from hutch.server.e2b.sandboxes import Sandboxes
from hutch.server.e2b.views import MIB, Views
from hutch.server.e2b.wire import Message, reply, time_text

_KEPT_READINGS = 1000


class _Period(Message):
    start: float = 0
    end: float = math.inf


class _Meter:
    def __init__(self, since_ms: int) -> None:
        self.readings: collections.deque[dict[str, Any]] = collections.deque(maxlen=_KEPT_READINGS)
        self.at_ms, self.cpu_ms = since_ms, 0


class Metrics:
    def __init__(self, host: Host, sandboxes: Sandboxes, views: Views) -> None:
        self._host, self._sandboxes, self._views = host, sandboxes, views
        self._meters = PerComputer(lambda computer: _Meter(computer.created_at))
        self.routes: wire.Routes = {"GET /sandboxes/*/metrics": self._metrics}

    async def _metrics(self, http: web.BaseRequest, sandbox_id: str) -> web.Response:
        period, sandbox = wire.query(http, _Period), self._sandboxes.get(sandbox_id)
        usage, meter = await sandbox.call("limits.usage", GetUsage()), self._meters[sandbox.computer]
        now, (cpus, memory_mib) = self._host.clock.now_ms(), self._views.size(sandbox)
        if sandbox.running and usage.cpu_ms is not None and (now - meter.at_ms >= 1000 or not meter.readings):
            busy = max(usage.cpu_ms - meter.cpu_ms, 0) / max(now - meter.at_ms, 1) / cpus
            disk, meter.at_ms, meter.cpu_ms = shutil.disk_usage(self._host.home.path), now, usage.cpu_ms
            meter.readings.append({
                "timestamp": time_text(now), "timestampUnix": now // 1000, "cpuCount": cpus,
                "cpuUsedPct": round(min(busy, 1) * 100, 2), "memUsed": usage.memory_bytes,
                "memTotal": memory_mib * MIB, "memCache": 0, "diskUsed": disk.used, "diskTotal": disk.total,
            })  # fmt: skip
        return reply([reading for reading in meter.readings if period.start <= reading["timestampUnix"] <= period.end])

"""Describing sandboxes as E2B does."""

import math
import os
import shutil
from collections.abc import Callable
from typing import Any

from aiohttp import web

from hutch.host.wiring import Host
from hutch.server.e2b.sandboxes import Sandbox
from hutch.server.e2b.wire import time_text

ENVD_VERSION = "0.6.4"
"""Of E2B's guest daemon. The SDKs choose by it what they may send."""
MIB = 1024 * 1024


class Views:
    def __init__(self, host: Host, domain_for: Callable[[web.BaseRequest], str]) -> None:
        self._host, self._domain_for = host, domain_for

    def _identity(self, sandbox: Sandbox) -> dict[str, Any]:
        template = sandbox.record.template.name
        return {
            "sandboxID": sandbox.id, "templateID": template, "alias": template, "clientID": "hutch",
            "envdVersion": ENVD_VERSION,
        }  # fmt: skip

    def access(self, http: web.BaseRequest, sandbox: Sandbox) -> dict[str, Any]:
        tokens = {"envdAccessToken": sandbox.access_token, "trafficAccessToken": sandbox.traffic_token}
        return self._identity(sandbox) | tokens | {"domain": self._domain_for(http)}

    def size(self, sandbox: Sandbox) -> tuple[int, int]:
        """Its CPUs and MiB, as they are enforced. A container always has a limit of memory."""
        computer, backend_id = sandbox.computer, sandbox.computer.route(None)
        guest = computer.guests.get(backend_id)
        limits = self._host.backends[backend_id].limits(computer.spec(backend_id), guest.identity if guest else None)
        return math.ceil(limits.cpus.value or len(os.sched_getaffinity(0))), int(limits.memory_mib.value or 0)

    def listed(self, sandbox: Sandbox) -> dict[str, Any]:
        computer, deadline, (cpus, memory_mib) = sandbox.computer, sandbox.deadline, self.size(sandbox)
        end_at = deadline.at or computer.created_at
        return self._identity(sandbox) | {
            "state": "running" if sandbox.running else "paused", "metadata": sandbox.record.metadata,
            "startedAt": time_text(computer.created_at), "endAt": time_text(end_at),
            "cpuCount": cpus, "memoryMB": memory_mib,
            "diskSizeMB": shutil.disk_usage(self._host.home.path).total // MIB,
            "pausedRetentionSeconds": sandbox.record.retention_seconds,
            "expiresAt": time_text(end_at + deadline.keep_ms) if deadline.reached and deadline.keep_ms else None,
            "volumeMounts": [{"name": mount.volume, "path": mount.target} for mount in computer.plan.mounts],
        }  # fmt: skip

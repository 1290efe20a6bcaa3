"""How a plan's limits are enforced on this machine: a cgroup for each that can have one, or else the guest."""

import functools
import os
import re
import resource
from collections.abc import Collection, Mapping
from typing import Any

from hutch.contract.computers import Limits
from hutch.contract.errors import BackendUnavailableError
from hutch.contract.services import Ulimit
from hutch.contract.usage import EnforcedLimit, EnforcedLimits

MIB = 1024 * 1024
DEFAULT_MEMORY_MIB = 4096
DEFAULT_PROCESSES = 1024

_IN_MEMORY = ("/dev/shm", "/run")
_GET_A_CGROUP = "Leave it out of the plan, use a vm backend, or see what `hutch doctor` says about cgroups."


@functools.cache
def machine_mib() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // MIB


def _counts_per_sandbox(release: str) -> bool:
    """Before Linux 5.14, RLIMIT_NPROC counts all of the user's processes on the machine."""
    return [int(number) for number in re.findall(r"\d+", release)[:2]] >= [5, 14]


def memory_mib(asked: Limits) -> int:
    return asked.memory_mib or min(DEFAULT_MEMORY_MIB, machine_mib() // 2)


def scratch_bytes(asked: Limits) -> int:
    """The size of each of /dev/shm and /run. Killing a process frees none of it, so they get half in all."""
    return memory_mib(asked) // 4 * MIB


def processes(asked: Limits) -> int:
    return asked.processes or DEFAULT_PROCESSES


def enforced(asked: Limits, controllers: Collection[str], release: str = os.uname().release) -> EnforcedLimits:
    tasks = EnforcedLimit(processes(asked), "cgroup" if "pids" in controllers else "rlimit")
    return EnforcedLimits(
        EnforcedLimit(memory_mib(asked), "cgroup" if "memory" in controllers else "watch"),
        EnforcedLimit(asked.cpus, "cgroup") if asked.cpus and "cpu" in controllers else EnforcedLimit(),
        tasks if "pids" in controllers or _counts_per_sandbox(release) else EnforcedLimit(),
    )


def require(asked: Limits, limits: EnforcedLimits) -> None:
    """Refuse a plan that asks for a limit which would not hold."""
    for key, value, limit in (("cpus", asked.cpus, limits.cpus), ("processes", asked.processes, limits.processes)):
        if value and not limit.enforced_by:
            raise BackendUnavailableError(
                f"`limits.{key}` cannot be enforced: it needs a cgroup, and this host may not make one. "
                f"{_GET_A_CGROUP}",
                badPlan=True,
            )


def require_ulimits(asked: Mapping[Ulimit, tuple[int, int]]) -> None:
    """A sandbox inherits the host's hard limits, and cannot raise them."""
    for name, (soft, _) in asked.items():
        most = resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))[1]
        if most != resource.RLIM_INFINITY and not 0 <= soft <= most:
            raise BackendUnavailableError(
                f"`ulimits.{name}` cannot be given: the host's own hard limit is {most}. Raise that, or leave it out.",
                badPlan=True,
            )


def guest_settings(limits: EnforcedLimits, guest_tasks: int = 1) -> dict[str, Any]:
    """What the guest must enforce itself. An rlimit on memory would stop every program that reserves address space."""
    settings: dict[str, Any] = {}
    if limits.memory_mib.enforced_by == "watch":
        settings["memoryWatch"] = {"bytes": int(limits.memory_mib.value or 0) * MIB, "folders": _IN_MEMORY}
    if limits.processes.enforced_by == "rlimit":
        tasks = int(limits.processes.value or 0) + guest_tasks
        hard = resource.getrlimit(resource.RLIMIT_NPROC)[1]
        bound = tasks if hard == resource.RLIM_INFINITY else min(tasks, hard)
        settings["rlimits"] = {"RLIMIT_NPROC": (bound, bound)}
    return settings

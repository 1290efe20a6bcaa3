"""What a Computer uses now, and which of its limits really hold."""

from typing import Literal

import msgspec

from hutch.contract.operation import Operation
from hutch.contract.shape import BackendId, Input, Reply


class EnforcedLimit(Reply, frozen=True):
    """One limit as it holds. Both keys are null if nothing enforces it."""

    value: int | float | None = None
    enforced_by: Literal["cgroup", "rlimit", "vm", "tmpfs", "watch"] | None = None
    """A `watch` adds up memory at intervals, so a burst can pass it. An `rlimit` on memory holds for each process."""


class EnforcedLimits(Reply, frozen=True):
    memory_mib: EnforcedLimit = msgspec.field(default=EnforcedLimit(), name="memoryMiB")
    cpus: EnforcedLimit = EnforcedLimit()
    processes: EnforcedLimit = EnforcedLimit()
    tmp_mib: EnforcedLimit = msgspec.field(default=EnforcedLimit(), name="tmpMiB")


class GetUsage(Input, frozen=True):
    backend: BackendId | None = None


class Usage(Reply, frozen=True):
    """The three readings are null while the guest is asleep or does not answer."""

    backend: str
    state: Literal["awake", "asleep"]
    memory_bytes: int | None
    cpu_ms: int | None
    """CPU time since the guest started. Two readings give a rate."""
    processes: int | None
    """Not counting the guest."""
    limits: EnforcedLimits
    disk_free_bytes: int
    """Above the floor, on the disk that all Computers of the home share."""


OPERATIONS = (
    Operation(
        "limits.usage", GetUsage, Usage,
        "Say what a Computer uses and which limits are enforced. It neither wakes it nor keeps it awake.",
        keeps_awake=False,
    ),
)  # fmt: skip

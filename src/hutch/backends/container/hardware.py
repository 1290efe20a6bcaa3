"""What a container is shown of processors and memory. `guest/settings/hardware.py` does the part that no file can."""

import math
import os
import re
from pathlib import Path
from typing import Any

from hutch.backends.container import resource_limits
from hutch.backends.isolation.boundary import CPUS
from hutch.backends.store import Store
from hutch.contract.computers import Limits


def _cpus(asked: Limits) -> list[int]:
    """The processors to show, or none if that is all of them."""
    allowed = sorted(os.sched_getaffinity(0))
    return allowed[: math.ceil(asked.cpus)] if asked.cpus and asked.cpus <= len(allowed) - 1 else []


def _memory_bytes(asked: Limits) -> int | None:
    # Showing a limit slows each program's start a little. So the default one is shown only where it is less than the
    # quarter of the machine that Java takes for granted.
    limit, machine = resource_limits.memory_mib(asked), resource_limits.machine_mib()
    return limit * resource_limits.MIB if limit * (1 if asked.memory_mib else 4) < machine else None


def settings(asked: Limits) -> dict[str, Any]:
    cpus, memory = _cpus(asked), _memory_bytes(asked)
    return {"hardware": {"cpus": cpus, "memoryBytes": memory}} if cpus or memory else {}


def guest_tasks(asked: Limits, intercepts: bool = False) -> int:
    """The guest, and its two threads for intercepted calls."""
    return 3 if intercepts or settings(asked) else 1


def mounts(store: Store, asked: Limits, scratch: Path) -> list[str]:
    """bubblewrap's arguments for /sys, and for files in `scratch` that stand in for the kernel's."""
    # bubblewrap would make the folders above it for root alone.
    arguments = ["--tmpfs", "/sys", "--dir", os.path.dirname(CPUS), "--ro-bind-try", CPUS, CPUS, "--remount-ro", "/sys"]
    files = {"/proc/meminfo": ""} if _memory_bytes(asked) else {}
    if cpus := _cpus(asked):
        # `possible` stays true, since programs index their tables by the processor that they find themselves on.
        files |= {path: ",".join(map(str, cpus)) + "\n" for path in (f"{CPUS}/online", f"{CPUS}/present")}
        parts = [(part, re.match(r"processor\s*: (\d+)", part)) for part in _cpuinfo().split("\n\n") if part]
        files["/proc/cpuinfo"] = "".join(f"{part}\n\n" for part, found in parts if not found or int(found[1]) in cpus)
    for place, text in files.items():
        if os.path.exists(place):
            (file := scratch / os.path.basename(place)).write_text(text, "latin-1")
            file.chmod(0o644)
            os.chown(file, scratch.stat().st_uid, -1)
            arguments += ["--ro-bind" if text else "--bind", store.seen(file), place]  # The guest fills an empty one.
    return arguments


def _cpuinfo() -> str:
    return Path("/proc/cpuinfo").read_text("latin-1")

"""Showing programs the Computer's limits as the size of the machine, so that they size heaps and pools to fit."""

from __future__ import annotations

import os
import time

from hutch.guest import syscalls
from hutch.guest.children import read_proc
from hutch.guest.intercept import Request, Rule
from hutch.guest.stdlib import struct

_SYSINFO = struct.Struct("q3Q6QH2QI4x")
_MEMORY_FIELDS = slice(4, 10)
"""Total, free, shared and buffers, then swap's total and free."""
_ZERO = ("Buffers", "Cached", "SwapCached", "Active", "Inactive", "SwapTotal", "SwapFree", "Dirty", "Shmem", "Slab")
_FRESH_SECONDS = 0.25


class Memory:
    def __init__(self, total: int) -> None:
        self._total = self._free = total
        self._measured_at = -_FRESH_SECONDS
        self.rule = Rule("sysinfo", self._sysinfo)

    def refresh(self) -> None:
        """Rewrite /proc/meminfo, which is a plain file here. Only what processes hold privately counts as used."""
        if (now := time.monotonic()) < self._measured_at + _FRESH_SECONDS:
            return
        self._measured_at = now
        sizes = [read_proc(f"/proc/{name}/statm").split() for name in os.listdir("/proc") if name.isdigit()]
        used = sum([int(pages[1]) - int(pages[2]) for pages in sizes if pages]) * os.sysconf("SC_PAGE_SIZE")
        self._free = max(self._total - used, 0)
        rows = {"MemTotal": self._total, "MemFree": self._free, "MemAvailable": self._free} | dict.fromkeys(_ZERO, 0)
        text = "".join([f"{name + ':':14}{size // 1024:12} kB\n" for name, size in rows.items()])
        try:  # Its length never changes, so no reader finds it cut short.
            with open("/proc/meminfo", "r+b", buffering=0) as file:
                file.write(text.encode())
        except OSError:
            pass

    def _sysinfo(self, request: Request) -> int:
        syscalls.call("sysinfo", real := bytes(_SYSINFO.size))
        fields = list(_SYSINFO.unpack(real))
        fields[_MEMORY_FIELDS], fields[-1] = (self._total, self._free, 0, 0, 0, 0), 1  # The last is their unit.
        request.write(request.arguments[0], _SYSINFO.pack(*fields))
        return 0


def processors_rule(shown: list[int]) -> Rule:
    """Programs count the processors that they may run on. They still run on any, so that none waits for a busy one."""

    def answer(request: Request) -> int | None:
        allowed = sorted(os.sched_getaffinity(request.integer(0) or request.pid))
        size = (allowed[-1] // 64 + 1) * 8
        if len(allowed) <= len(shown) or request.integer(1) < size:
            return None
        cpus = [cpu for cpu in shown if cpu in allowed] or allowed[: len(shown)]
        request.write(request.arguments[2], sum([1 << cpu for cpu in cpus]).to_bytes(size, "little"))
        return size

    return Rule("sched_getaffinity", answer)

"""Bounding a Computer's memory where no cgroup does: add up what it holds, and kill the largest process.

It counts what the kernel could not drop: private memory, swap, page tables, shared memory and files in memory. A look
comes sooner the nearer the limit is, once a second while nothing changes, and never while no process runs.
"""

from __future__ import annotations

import os
import time

from hutch.guest.children import read_proc, signal_each
from hutch.guest.stdlib import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.guest.loop import Loop, Timer

_FASTEST_GROWTH = 4 * 2**30
"""Bytes a second. The next look comes before a Computer that grows like this would reach its limit."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_INODE_BYTES = 1024
_NAMELESS = (b"/dev/zero", b"[anon_shmem:", b"/memfd:")
"""How the mappings begin of shared memory that is in no mounted file system."""


def _field(text: bytes, key: bytes) -> int:
    start = text.find(b"\n" + key + b":")
    return int(text[start : start + 64].split()[1]) if start >= 0 else 0


def _bytes(text: bytes, *keys: bytes) -> int:
    return sum([_field(text, key) for key in keys]) * 1024


def _listed(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


class _Process:
    def __init__(self, pid: int) -> None:
        self.pid, self.folder = pid, f"/proc/{pid}"
        self.status = read_proc(f"{self.folder}/status")
        if b"\nVmSize:" not in self.status:  # A leader that has ended shows no memory, but may leave threads.
            self.folder += f"/task/{(_listed(f'{self.folder}/task') or [str(pid)])[-1]}"
            self.status = read_proc(f"{self.folder}/status")
        self.private = _bytes(self.status, b"RssAnon", b"VmSwap", b"VmPTE")
        self.shared = _bytes(self.status, b"RssShmem")

    def memory_files(self) -> dict[int, int]:
        """The size of each memfd that it has open, by inode. Nothing else shows one that is not mapped."""
        sizes = {}
        for fd in _listed(f"{self.folder}/fd"):
            try:
                if os.readlink(f"{self.folder}/fd/{fd}").startswith("/memfd:"):
                    found = os.stat(f"{self.folder}/fd/{fd}")
                    sizes[found.st_ino] = found.st_blocks * 512
            except OSError:
                pass
        return sizes

    def share(self, counted_files: dict[int, int]) -> int | None:
        """Its memory, with each page divided among those that hold it. None if it is closed to the guest."""
        if b"\nPss_Anon:" not in (rollup := read_proc(f"{self.folder}/smaps_rollup")):
            return None
        total = _bytes(rollup, b"Pss_Anon", b"SwapPss") + _bytes(self.status, b"VmPTE")
        counts = False
        for line in read_proc(f"{self.folder}/smaps").splitlines() if self.shared else ():
            words = line.split()
            if not words[0].endswith(b":"):
                counts = len(words) > 5 and words[5].startswith(_NAMELESS) and int(words[4]) not in counted_files
            elif counts and words[0] == b"Pss:":
                total += int(words[1]) * 1024
        return total

    def lends_memory_to(self, child: _Process) -> bool:
        """Between vfork and exec, a child shows its parent's memory as its own, while a thread of that waits."""
        if _field(self.status, b"VmSize") != _field(child.status, b"VmSize"):
            return False
        threads = _listed(f"/proc/{self.pid}/task")
        return any(b"\nState:\tD" in read_proc(f"/proc/{self.pid}/task/{thread}/status") for thread in threads)


def _processes() -> dict[int, _Process]:
    found = [_Process(int(name)) for name in os.listdir("/proc") if name.isdigit()]
    return {process.pid: process for process in found if process.private}


def _sizes(processes: dict[int, _Process]) -> tuple[dict[int, int], int]:
    """What each process holds, and what they hold in all."""
    opened = {pid: process.memory_files() for pid, process in processes.items()}
    files = {inode: size for sizes in opened.values() for inode, size in sizes.items()}
    held, total = {}, sum(files.values())
    closed_shared = 0
    for pid, process in processes.items():
        parent = processes.get(_field(process.status, b"PPid"))
        if parent and parent.lends_memory_to(process):
            continue
        if (share := process.share(files)) is None:
            if not read_proc(f"{process.folder}/cmdline"):
                continue  # It has ended meanwhile.
            # A server's workers, run as another user, mostly map the same shared memory. So that counts once.
            total += process.private
            closed_shared, share = max(closed_shared, process.shared), process.private + process.shared
        else:
            total += share
        held[pid] = share + sum(opened[pid].values())
    return held, total + closed_shared


class MemoryWatch:
    """`folders` are those that may be in memory."""

    def __init__(self, loop: Loop, limit: int, folders: list[str]) -> None:
        self.kills = 0
        self._loop, self._limit = loop, limit
        mounts = [line.split() for line in read_proc("/proc/self/mountinfo").splitlines()]
        in_memory = {row[2]: row[4] for row in mounts if row[-3] == b"tmpfs" and os.fsdecode(row[4]) in folders}
        self._folders = list(in_memory.values())
        self._timer: Timer | None = None
        self._pause = _SHORTEST_PAUSE
        self._estimate = self._stored_before = self._memory_files = 0
        self._memory_files_due = 0.0

    def wake(self) -> None:
        """Call this when a process is about to start."""
        self._pause = _SHORTEST_PAUSE
        if self.kills:  # What a killed process stored in its last moment is not the new process's doing.
            self._stored_before = self._stored()
        if self._timer is None or self._timer.due > time.monotonic() + self._pause:
            self._look_after(self._pause)

    def used(self) -> int:
        """Any thread may call this."""
        return self._stored() + _sizes(_processes())[1]

    def _stored(self) -> int:
        """What outlasts every process: files in memory, and System V segments."""
        total = 0
        for folder in self._folders:
            space = os.statvfs(folder)
            total += (space.f_blocks - space.f_bfree) * space.f_frsize + (space.f_files - space.f_ffree) * _INODE_BYTES
        segments = [line.split() for line in read_proc("/proc/sysvipc/shm").splitlines()[1:]]
        return total + sum([int(size) for row in segments for size in row[14:16]])  # Resident, and in swap.

    def _look_after(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.later(seconds, self._look)

    def _look(self) -> None:
        self._look_after(_LONGEST_PAUSE)  # Should this look fail, the watch goes on.
        began, listed = time.thread_time(), [name for name in os.listdir("/proc") if name.isdigit()]
        if self._timer and listed == [str(os.getpid())]:
            self._timer.cancel()
            self._timer = None
            return
        processes, stored = _processes(), self._stored()
        if time.monotonic() > self._memory_files_due:  # Going through every descriptor is too dear for each look.
            self._memory_files = sum([sum(process.memory_files().values()) for process in processes.values()])
            self._memory_files_due = time.monotonic() + max(0.1, 200 * (time.thread_time() - began))
        # Quick, and too high: a page that several processes hold counts for each.
        estimate = stored + self._memory_files + sum([each.private + each.shared for each in processes.values()])
        used = estimate if estimate <= self._limit else self._enforce(processes, stored)
        soonest = max((self._limit - used) / _FASTEST_GROWTH, _SHORTEST_PAUSE)
        changed = abs(estimate - self._estimate) > 64 * 1024
        self._pause = min(soonest if changed else max(soonest, self._pause * 2), _LONGEST_PAUSE)
        self._estimate, self._stored_before = estimate, stored
        # Watching many large processes must not take the guest's time: a tenth of it, or a hundredth while they rest.
        self._look_after(max(self._pause, (time.thread_time() - began) * (10 if changed else 100)))

    def _enforce(self, processes: dict[int, _Process], stored: int) -> int:
        """Kill the largest processes until the rest fit. Returns what was in use."""
        # No kill frees what is stored. Once that stops growing, there must be room for a command that removes it.
        room = max(self._limit - stored, 0 if stored > self._stored_before else self._limit // 8)
        held, total = _sizes(processes)
        if total > room:  # A count takes time, in which a page may change hands and be counted twice.
            held, total = _sizes(_processes())
        held.pop(os.getpid(), None)
        excess = total - room
        for pid in sorted(held, key=held.__getitem__, reverse=True):
            if excess <= 0:
                break
            self.kills += 1
            signal_each([pid], signal.SIGKILL)
            excess -= held[pid]
        return stored + total

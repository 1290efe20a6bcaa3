"""What the guest's descendants use, as /proc tells it, and ending those that fill the disk."""

from __future__ import annotations

import os

from hutch.guest.calls import Refused, threaded
from hutch.guest.children import kill_tree, living, read_proc, with_descendants
from hutch.guest.jobs.job import JOBS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.channel import headers
    from hutch.guest.calls import Call, Reply

_NOT_ON_DISK = ("/dev/", "/run/", "/proc/", "/memfd:")
_NOTE = b"[hutch: a process was killed: it went on writing while the disk was nearly full]\n"


def _number(text: bytes, key: bytes) -> int:
    words = text.split()
    return int(words[words.index(key) + 1]) if key in words else 0


def _measure(call: Call) -> Reply:
    memory = ticks = tasks = 0
    for pid in call.guest.children.everything() | {os.getpid()}:
        if fields := read_proc(f"/proc/{pid}/stat").rpartition(b")")[2].split():
            ticks += sum(map(int, fields[11:15]))  # Its own, and that of the children that it has reaped.
            tasks += 0 if pid == os.getpid() else int(fields[17])
            shares = _number(read_proc(f"/proc/{pid}/smaps_rollup"), b"Pss:") * 1024
            memory += shares or int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
    if call.guest.memory_watch:
        memory = call.guest.memory_watch.used()
    return {"memoryBytes": memory, "cpuMs": ticks * 1000 // os.sysconf("SC_CLK_TCK"), "processes": tasks}


def read(call: Call[headers.Empty]) -> None:
    try:
        threaded(_measure)(call)
    except Refused:  # At the process limit there is no thread to be had, and that is when a reading is most wanted.
        call.answer(_measure(call))


class _Writer:
    """The counters of one process when it was last looked at. They include the children that it has reaped."""

    def __init__(self, pid: int, parent: int) -> None:
        counters = read_proc(f"/proc/{pid}/io")
        self.parent = parent
        self.to_disk, self.to_anything = _number(counters, b"write_bytes:"), _number(counters, b"wchar:")
        self.charged = 0


_writers: dict[int, _Writer] = {}


def _has_file_open_to_write(pid: int) -> bool:
    try:
        for fd in os.listdir(f"/proc/{pid}/fd"):
            link = f"/proc/{pid}/fd/{fd}"
            path = os.readlink(link)
            if path.startswith("/") and not path.startswith(_NOT_ON_DISK) and os.lstat(link).st_mode & 0o200:
                return True
    except OSError:
        pass
    return False


def _charge(pids: set[int], parents: dict[int, int], first: bool) -> None:
    """Add to each process's account what it has written since the last look."""
    for pid in sorted(_writers.keys() - pids, reverse=True):  # What it wrote now shows in its parent's counters.
        ended = _writers.pop(pid)
        if parent := _writers.get(ended.parent):
            parent.to_disk += ended.to_disk
            parent.to_anything += ended.to_anything
    for pid in pids:
        now, before = _Writer(pid, parents[pid]), _writers.get(pid)
        if not first:
            written = now.to_disk - (before.to_disk if before else 0)
            if not now.to_disk and _has_file_open_to_write(pid):  # Some file systems keep no count of their own.
                written = now.to_anything - (before.to_anything if before else 0)
            now.charged = (before.charged if before else 0) + max(written, 0)
        _writers[pid] = now


def stop_writers(call: Call[headers.StopWriters]) -> None:
    """Kill each process that has written more than `bytes` to disk since the call that said `first`."""
    parents = living()
    if call.header["first"]:
        _writers.clear()
    _charge(with_descendants([os.getpid()], parents) - {os.getpid()}, parents, call.header["first"])
    over_limit = {pid for pid, writer in _writers.items() if writer.charged > call.header["bytes"]}
    if over_limit:
        for job in JOBS.values():
            if not job.ended and over_limit & call.guest.children.tree(job.tag, job.pid):
                job.logs[-1].append(_NOTE, 0)
        kill_tree(lambda: with_descendants(over_limit, living()))
    call.finish()

"""Holding every process still while a snapshot is taken."""

from __future__ import annotations

import _signal
import os
import time

from hutch.guest.calls import Refused, threaded
from hutch.guest.children import living, read_proc, signal_each

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.channel import headers
    from hutch.guest.calls import Call, Reply

_PAUSE_SECONDS = 20


def _is_stopped(pid: int) -> bool:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return True
    states = [read_proc(f"/proc/{pid}/task/{thread}/stat").rpartition(b") ")[2][:1] for thread in threads]
    return all(state in b"TtZX" for state in states)


def _stop_all(stopped: list[int]) -> None:
    """A generation at a time, parents first, so that no shell sees its job stop. `stopped` gets them in that order."""
    deadline = time.monotonic() + _PAUSE_SECONDS
    seen = {os.getpid()}
    while fresh := {pid: parent for pid, parent in living().items() if pid not in seen}:
        generation = [pid for pid, parent in fresh.items() if parent not in fresh]
        seen.update(generation)
        running = [pid for pid in generation if not _is_stopped(pid)]  # One that its user has stopped stays stopped.
        stopped += running
        signal_each(running, _signal.SIGSTOP)
        while running := [pid for pid in running if not _is_stopped(pid)]:
            if time.monotonic() > deadline:
                raise Refused("conflict", f"Process {running[0]} does not pause, so no snapshot was taken. Try again.")
            time.sleep(0.001)


def _may_write_through_memory(pid: int) -> bool:
    """Such a write marks its file as changed only if the page has been flushed since the write before."""
    lines = read_proc(f"/proc/{pid}/maps").decode(errors="replace").splitlines()
    shared = [line.split(maxsplit=5)[-1] for line in lines if line.split()[1][1::2] == "ws"]
    return not lines or any(not path.startswith(("/dev/", "/tmp/", "/run/", "/memfd:", "/SYSV")) for path in shared)


@threaded
def pause(call: Call[headers.Empty]) -> Reply:
    """Stop every process, send one byte, and let them go on when the host ends its stream, or goes away."""
    children = call.guest.children
    stopped: list[int] = []
    tag = children.new_tag()
    call.guest.set_paused(True)
    try:
        _stop_all(stopped)
        if any(_may_write_through_memory(pid) for pid in living() if pid != os.getpid()):
            os.sync()
        call.write(b"\0")
        call.read()
        return {"disturbed": children.new_tag() != tag + 1}  # A job that was on its way has begun meanwhile.
    finally:
        signal_each(reversed(stopped), _signal.SIGCONT)
        call.guest.set_paused(False)

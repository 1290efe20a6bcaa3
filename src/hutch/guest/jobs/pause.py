"""Holding every process still: while a snapshot is taken, or until the host says to resume."""

from __future__ import annotations

import os
import time

from hutch.guest.calls import Refused, threaded
from hutch.guest.children import living, read_proc, signal_each, with_descendants
from hutch.guest.stdlib import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.channel import headers
    from hutch.guest.calls import Call, Reply
    from hutch.guest.state import Guest

_PAUSE_SECONDS = 20


def _is_stopped(pid: int) -> bool:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return True
    states = [read_proc(f"/proc/{pid}/task/{thread}/stat").rpartition(b") ")[2][:1] for thread in threads]
    return all(state in b"TtZX" for state in states)


def _descendants(seen: set[int]) -> dict[int, int]:
    """The guest's that are not among those seen, with their parents."""
    parents = living()
    return {pid: parents[pid] for pid in with_descendants([os.getpid()], parents) - seen - {os.getpid()}}


def _stop_all(stopped: list[int]) -> None:
    """A generation at a time, parents first, so that no shell sees its job stop. `stopped` gets them in that order."""
    deadline = time.monotonic() + _PAUSE_SECONDS
    seen: set[int] = set()
    while fresh := _descendants(seen):
        generation = [pid for pid, parent in fresh.items() if parent not in fresh]
        seen.update(generation)
        running = [pid for pid in generation if not _is_stopped(pid)]  # One that its user has stopped stays stopped.
        stopped += running
        signal_each(running, signal.SIGSTOP)
        while running := [pid for pid in running if not _is_stopped(pid)]:
            if time.monotonic() > deadline:
                raise Refused("conflict", f"Process {running[0]} does not pause, so nothing was done. Try again.")
            time.sleep(0.001)


def _may_write_through_memory(pid: int) -> bool:
    """Such a write marks its file as changed only if the page has been flushed since the write before."""
    lines = read_proc(f"/proc/{pid}/maps").decode(errors="replace").splitlines()
    shared = [line.split(maxsplit=5)[-1] for line in lines if line.split()[1][1::2] == "ws"]
    return not lines or any(not path.startswith(("/dev/", "/tmp/", "/run/", "/memfd:", "/SYSV")) for path in shared)


def _pause(guest: Guest) -> None:
    if guest.stopped is None:
        stopped: list[int] = []
        guest.set_stopped(stopped)
        try:
            _stop_all(stopped)
        except BaseException:
            _resume(guest)
            raise


def _resume(guest: Guest) -> None:
    stopped = guest.stopped or []
    guest.set_stopped(None)
    signal_each(reversed(stopped), signal.SIGCONT)


@threaded
def pause(call: Call[headers.Empty]) -> Reply:
    call.guest.paused = True
    try:
        _pause(call.guest)
    except BaseException:
        call.guest.paused = False
        raise
    return {}


def resume(call: Call[headers.Empty]) -> None:
    call.guest.paused = False
    _resume(call.guest)
    call.finish()


@threaded
def pause_for_snapshot(call: Call[headers.Empty]) -> Reply:
    """Stop every process, send one byte, and let them go on when the host ends its stream, or goes away."""
    guest = call.guest
    tag = guest.children.new_tag()
    try:
        _pause(guest)
        guest.keep_run_folders()
        if any(_may_write_through_memory(pid) for pid in living() if pid != os.getpid()):
            os.sync()
        with guest.rebuilding:
            call.write(b"\0")
            call.read()
        return {"disturbed": guest.children.new_tag() != tag + 1}  # A job that was on its way has begun meanwhile.
    finally:
        if not guest.paused:
            _resume(guest)

"""Where a session's program is, and what a command has left running."""

from __future__ import annotations

import os

from hutch.guest.children import living, read_proc
from hutch.guest.jobs.job import FORGOTTEN, JOBS
from hutch.guest.sessions.session import SESSIONS
from hutch.guest.users.launch import Launch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.channel import headers
    from hutch.guest.calls import Call, Reply


def describe(call: Call[headers.DescribeSession]) -> None:
    guest, session = call.guest, SESSIONS.get(call.header["session"])
    start = guest.settings.get("cwd") or "/workspace"
    cwd = _folder(session.pid, start) if session and session.pid else start
    left = _left_running(call.header["key"])[: call.header["limit"]]
    home = Launch(guest, "", None).environment({}).get("HOME", "/root")
    call.finish({"cwd": cwd, "startCwd": start, "home": home, "leftRunning": left})


def _folder(pid: int, start: str) -> str:
    try:
        found = os.readlink(f"/proc/{pid}/cwd".encode()).decode(errors="replace").removesuffix(" (deleted)")
    except OSError:  # It has just exited.
        return start
    real = os.path.realpath(start)
    return start + found.removeprefix(real) if f"{found}/".startswith(f"{real}/") else found


def _left_running(key: str) -> list[Reply]:
    """The topmost of the job's processes."""
    job = JOBS.get(key) or next((job for job in FORGOTTEN if job.key == key), None)
    if not (pids := job.processes() if job else set()):
        return []
    parents = living()
    return [{"pid": pid, "command": _command(pid)} for pid in sorted(pids) if parents.get(pid) not in pids]


def _command(pid: int) -> str:
    return " ".join(read_proc(f"/proc/{pid}/cmdline").replace(b"\0", b" ").decode(errors="replace").split())[:120]

"""The actions on sessions. Their jobs are then waited for, followed and ended like any other."""

from __future__ import annotations

from hutch.guest.calls import Refused
from hutch.guest.children import signal_each
from hutch.guest.jobs.handlers import start_once
from hutch.guest.jobs.output import Results
from hutch.guest.sessions.kernel import Kernel
from hutch.guest.sessions.session import MAX_SESSIONS, SESSIONS, SessionJob
from hutch.guest.sessions.shell import Shell
from hutch.guest.stdlib import signal
from hutch.guest.users.launch import Launch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.channel import headers
    from hutch.guest.calls import Call


def run(call: Call[headers.StartJob]) -> None:
    """Queue a job in its session, unless it exists. Its timeout counts from now."""
    start_once(call, lambda: SessionJob(call.guest, call.header), _submit)


def _submit(job: SessionJob, call: Call[headers.StartJob]) -> None:
    header, name = call.header, call.header["session"]
    is_shell = name.startswith(("shell:", "bash:"))
    job.set_launch(Launch(call.guest, header["command"], header.get("user"), is_shell))
    if name not in SESSIONS:
        if len(SESSIONS) >= MAX_SESSIONS:
            raise Refused("process_limit", f"{MAX_SESSIONS} shells and code contexts are open. Exit or reset one")
        SESSIONS[name] = (Shell if is_shell else Kernel)(call.guest, name)
    session = SESSIONS[name]
    if not isinstance(session, Shell):
        job.logs.append(Results())
    elif header.get("stdin"):
        job.stdin = session.open_stdin(job)
        job.stdin.write(call.body, 0, end=header["stdin"] == "whole")
    session.submit(job)


def close(call: Call[headers.SessionName]) -> None:
    """Kill a session's program, and answer once a new job would get a new one."""
    session = SESSIONS.get(call.header["session"])
    pid = session.pid if session else None

    def look() -> None:
        if session and pid and session.pid == pid:
            signal_each([pid], signal.SIGKILL)
            call.guest.loop.later(0.002, look)
        else:
            call.finish()

    look()

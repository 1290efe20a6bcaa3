"""Ending every process in good order, before a sleep."""

from __future__ import annotations

import time

from hutch.guest.children import signal_each, terminate_tree
from hutch.guest.jobs.job import JOBS
from hutch.guest.stdlib import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.channel import headers
    from hutch.guest.calls import Call


def terminate(call: Call[headers.Terminate]) -> None:
    """TERM to every process, daemons too, and KILL to those that are left after the grace. Nothing starts again."""
    guest, deadline = call.guest, time.monotonic() + call.header["graceMs"] / 1000
    guest.terminating = True
    guest.keep_run_folders()
    for job in list(JOBS.values()):
        job.mark_ending("cancelled")
    processes = guest.children.everything()
    others = set(processes)
    for job in JOBS.values():
        if job.stop_signal != "SIGTERM":
            terminate_tree(own := job.processes(), getattr(signal, job.stop_signal))
            others -= own
    terminate_tree(others)
    # An interactive shell ignores TERM, and saves its history on HUP.
    signal_each([job.pid for job in JOBS.values() if job.kind == "terminal" and job.pid], signal.SIGHUP)
    for hang_up in guest.hang_ups:
        hang_up()
    signal_each(processes, signal.SIGCONT)

    def look(pause: float) -> None:
        if guest.children.everything() and time.monotonic() < deadline:
            guest.loop.later(pause, lambda: look(min(pause * 2, 0.05)))
        else:
            guest.children.kill_all()
            call.finish()

    if processes:
        look(0.002)
    else:
        call.finish()

"""The faults of a storm. To add one, write a function with `@strike`. It returns False if it had nothing to hit."""

import contextlib
import os
import signal
import threading

from faults import leaks

from hutch import _linux
from hutch.backends import processes

STRIKES = {}
"""Each function, with its share of the faults. A start of the host is by far the dearest."""


def strike(share):
    def register(function):
        STRIKES[function] = share
        return function

    return register


@contextlib.contextmanager
def host_down(storm):
    """The block must kill the host, which is then started again."""
    with contextlib.ExitStack() as spans:
        for record in storm.records.values():
            spans.enter_context(record.during(record.host_kills))
        yield
    storm.host.start()
    storm.relay.port = storm.host.port  # Another program may have taken the old one meanwhile.


def _pause(storm, pid):
    """The storm goes on meanwhile, so the next faults may find the process stopped."""

    def resume():
        with contextlib.suppress(ProcessLookupError):
            _linux.pidfd_send_signal(handle, signal.SIGCONT)
        os.close(handle)

    with contextlib.suppress(ProcessLookupError):
        handle = _linux.pidfd_open(pid)
        with contextlib.suppress(ProcessLookupError):
            _linux.pidfd_send_signal(handle, signal.SIGSTOP)
        threading.Timer(storm.random.uniform(0.01, 0.3), resume).start()


@strike(share=2)
def kill_host(storm):
    with host_down(storm):
        storm.host.kill()


@strike(share=5)
def kill_guest(storm):
    record = storm.records[name := storm.victim()]
    for pid in leaks.live_guests(storm.host, name):
        with record.during(record.losses), contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
            return True
    return False


@strike(share=1)
def kill_both(storm):
    with host_down(storm):
        storm.host.kill()
        kill_guest(storm)


@strike(share=1)
def kill_fork_servers(storm):
    """No guest may be lost by it, and no start refused. A host that has started no guest has none."""
    for name in leaks.names_below(storm.host.process.pid):
        with contextlib.suppress(OSError), open(f"/proc/{(pid := processes.pid_of(name))}/comm") as comm:
            # A new guest has its server's name for a moment.
            if comm.read() == "hutch-forks\n" and os.path.samefile(f"/proc/{pid}/ns/pid", "/proc/self/ns/pid"):
                processes.kill(name)


@strike(share=2)
def stop_host(storm):
    _pause(storm, storm.host.process.pid)


@strike(share=4)
def stop_guest(storm):
    for pid in (pids := leaks.live_guests(storm.host, storm.victim())):
        _pause(storm, pid)
    return bool(pids)


@strike(share=3)
def cut_connections(storm):
    storm.relay.cut()


@strike(share=3)
def swallow_replies(storm):
    storm.relay.drop_replies = 3

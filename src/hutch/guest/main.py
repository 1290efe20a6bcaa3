"""The guest's start, when it is handed a listening socket."""

import _thread
import os
import sys

import hutch.guest.jobs.handlers
import hutch.guest.settings.hardware  # noqa: F401 - a spare guest should have both loaded before its first command
from hutch.guest.agent import Agent
from hutch.guest.libc import libc
from hutch.guest.stdlib import signal

_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36
_M_ARENA_MAX = -8


def harden() -> None:
    """Put the guest out of its commands' reach, and make it the parent of their orphans."""
    # Not dumpable: its memory and descriptors cannot be opened through /proc or ptrace.
    if libc("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0) or libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("prctl failed")
    # From inside its namespace, pid 1 gets only the signals that it has a handler for.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _thread.stack_size(512 * 1024)
    try:  # Otherwise each thread gets a heap of its own, which keeps what the thread has freed.
        libc("mallopt", _M_ARENA_MAX, 1)
    except (OSError, AttributeError):  # Not glibc.
        pass
    sys.setswitchinterval(0.001)


def main() -> None:
    harden()
    os.umask(0o022)  # Not that of whichever client happened to start the host.
    agent = Agent()
    agent.listen(int(sys.argv[1]))
    agent.loop.run()

"""The guest's start, when it is handed a listening socket."""

from __future__ import annotations

import _thread
import gc
import os
import sys

import hutch.guest.jobs.handlers
import hutch.guest.settings.hardware  # noqa: F401 - a spare guest should have both loaded before its first command
from hutch.guest.agent import Agent
from hutch.guest.libc import libc
from hutch.guest.stdlib import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_OFTEN_NEEDED = (
    "files.commit", "files.lines", "files.reading", "files.tree", "jobs.terminate", "jobs.usage", "memory_watch",
    "network.relay", "overlay.git_links", "overlay.renames", "sessions.handlers", "users.default_user",
)  # fmt: skip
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
    _run(int(sys.argv[1]))


def main_of_forks(serve: Callable[[int], int]) -> None:
    """`serve` returns in each fork, with its listening socket. What is loaded before that, they all share."""
    for module in _OFTEN_NEEDED:
        __import__(f"hutch.guest.{module}")
    gc.freeze()
    listener = serve(int(sys.argv[1]))
    gc.enable()
    _run(listener)


def _run(listener: int) -> None:
    harden()
    os.umask(0o022)  # Not that of whichever client happened to start the host.
    agent = Agent()
    agent.listen(listener)
    agent.loop.run()

"""What every handler may use of the guest that it runs in."""

from __future__ import annotations

import _thread
import os
import time

from hutch.guest.children import Children
from hutch.guest.loop import Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from hutch.guest.intercept import Rule
    from hutch.guest.memory_watch import MemoryWatch

KEPT_RUN = "/.hutch-run"
"""The folders that /run had at the last sleep or snapshot."""
STAGING_PATHS = ("/workspace/.hutch-staged", "/root/.hutch-staged", "/.hutch-staged")
"""One for each lasting mount. A write's content passes through there, so a boot knows where a kill may have left it."""
REBUILDING_PATH = "/.hutch-rebuilding"
"""It exists only while `renames.py` is at work."""


class Guest:
    def __init__(self, workspace: str) -> None:
        self.loop = Loop()
        self.children = Children(self.loop)
        self.settings: dict[str, Any] = {}
        """What the backend said when the guest was bound."""
        self.env: dict[str, str] = {}
        """Variables beneath those that the host sends with each command."""
        self.intercepted: tuple[Rule, ...] = ()
        """System calls that the guest answers for every job, one rule for each."""
        self.before_launch: Callable[[], None] | None = None
        self.user_fault: str | None = None
        """Why the plan's user could not be set up."""
        self.workspace = workspace
        """Where `/workspace` really is."""
        self.memory_watch: MemoryWatch | None = None
        """Only where the kernel does not bound the Computer's memory."""
        self.rebuilding = _thread.allocate_lock()
        """Held while `renames.py` has a folder in pieces, and while a snapshot is taken."""
        self.hang_ups: set[Callable[[], None]] = set()
        """Each ends the input of a program that waits for jobs. It then exits, even if it catches TERM."""
        self.terminating = False
        """The Computer is going to sleep, so nothing more is started."""
        self.paused = False
        """The host has paused it, until it says to resume."""
        self.stopped: list[int] | None = None
        """While it is paused, or held still for a snapshot: the processes to continue afterwards, parents first."""
        self._stopped_time: tuple[float, float | None] = 0, None
        """The seconds of earlier stops, and when this one began. It is one value because another thread sets it."""

    def running_seconds(self) -> float:
        """A clock that stands still while the Computer's processes do."""
        earlier, since = self._stopped_time
        return (since or time.monotonic()) - earlier

    def set_stopped(self, stopped: list[int] | None) -> None:
        now, (earlier, since) = time.monotonic(), self._stopped_time
        self._stopped_time = earlier + now - (since or now), None if stopped is None else now
        self.stopped = stopped

    def keep_run_folders(self) -> None:
        """Called before a sleep or a snapshot. The agent does it."""

    def real_path(self, path: str) -> str:
        """Where a path of the Computer is in this guest."""
        inside = path == "/workspace" or path.startswith("/workspace/")
        return self.workspace + path.removeprefix("/workspace") if inside else path

    def exit(self) -> None:
        if os.getpid() != 1:  # The end of pid 1 ends everything by itself.
            self.children.kill_all()
        os._exit(0)

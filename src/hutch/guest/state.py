"""What every handler may use of the guest that it runs in."""

from __future__ import annotations

import os
import time

from hutch.guest.children import Children
from hutch.guest.loop import Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

ORPHAN_SECONDS = 600
STAGING_PATHS = ("/workspace/.hutch-staged", "/root/.hutch-staged", "/.hutch-staged")
"""One for each lasting mount. A write's content passes through there, so a boot knows where a kill may have left it."""


class Guest:
    def __init__(self, workspace: str) -> None:
        self.loop = Loop()
        self.children = Children(self.loop)
        self.settings: dict[str, Any] = {}
        """What the backend said when the guest was bound."""
        self.env: dict[str, str] = {}
        """Variables beneath those that the host sends with each command."""
        self.workspace = workspace
        """Where `/workspace` really is."""
        self.orphan_seconds: float = ORPHAN_SECONDS
        """How long it waits for a new host before it exits."""
        self._paused: tuple[float, float | None] = 0, None
        """The seconds that earlier pauses took, and when this one began. One value, since another thread sets it."""

    def running_seconds(self) -> float:
        """A clock that stands still while the Computer's processes are paused."""
        earlier, since = self._paused
        return (since or time.monotonic()) - earlier

    def set_paused(self, paused: bool) -> None:
        now = time.monotonic()
        self._paused = now - self.running_seconds(), now if paused else None

    def real_path(self, path: str) -> str:
        """Where a path of the Computer is in this guest."""
        inside = path == "/workspace" or path.startswith("/workspace/")
        return self.workspace + path.removeprefix("/workspace") if inside else path

    def exit(self) -> None:
        if os.getpid() != 1:  # The end of pid 1 ends everything by itself.
            self.children.kill_all()
        os._exit(0)

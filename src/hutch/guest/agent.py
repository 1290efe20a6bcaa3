"""The guest as a whole: whom it is bound to, and for how long it lives.

A guest starts unbound. The first handshake that asks to bind it fixes its binding for life. An unbound guest that
loses its connection exits at once: no host has a record of it. A bound one waits for the next host to adopt it.
"""

from __future__ import annotations

import _socket
import os
import resource
import sys

from hutch.channel.envelope import Violation
from hutch.guest.calls import Connection, Refused
from hutch.guest.children import Children
from hutch.guest.loop import READ, Loop, Timer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from hutch.guest.calls import Handler, Header
    from hutch.guest.job import Job

ORPHAN_SECONDS = 600
WAYPOINTS = ("/workspace/.hutch-staged", "/root/.hutch-staged", "/.hutch-staged")
"""One for each lasting mount. A write's content passes through there, so a boot knows where a kill may have left it."""


class Agent:
    def __init__(self, image_digest: str | None = None, workspace: str = "/workspace") -> None:
        self.loop = Loop()
        self.children = Children(self.loop)
        self.jobs: dict[str, Job] = {}
        self.binding: dict[str, Any] | None = None
        self.settings: Header = {}
        """What the backend said when the guest was bound."""
        self.env: dict[str, str] = {}
        """Variables beneath those that the host sends with each command."""
        self.workspace = workspace
        """Where `/workspace` really is."""
        self.on_bind: Callable[[Header], object] | None = None
        self.on_part: Callable[[], object] | None = None
        """Replaces the exit of an unbound guest, for a transport that is opened again, such as a serial port."""
        self.orphan_seconds: float = ORPHAN_SECONDS
        self._image_digest = image_digest
        self._host: Connection | None = None
        self._orphaned: Timer | None = None

    def listen(self, fd: int) -> None:
        """Take connections from a listening socket."""
        os.set_inheritable(fd, False)
        listener: Any = _socket.socket(fileno=fd)
        listener.setblocking(False)
        self.loop.watch(fd, READ, lambda: Connection(self, listener._accept()[0]))

    def meet(self, connection: Connection, greeting: Header) -> None:
        """Answer a handshake whose binding the channel has checked. The newest host displaces any other."""
        if self.binding is None:
            binding = connection.channel.binding or {}
            if "bind" not in greeting or self._image_digest not in (None, binding["image/manifest-digest"]):
                raise Violation("a handshake for another guest")
            self._bind(greeting["bind"])
            self.binding = binding
        before, self._host = self._host, connection
        if before:
            before.close()
        if self._orphaned:
            self._orphaned.cancel()
        connection.greet({"jobs": list(self.jobs)})

    def _bind(self, settings: Header) -> None:
        self.settings = settings
        self.env.update(settings.get("env", {}))
        for name, (soft, hard) in settings.get("rlimits", {}).items():
            resource.setrlimit(getattr(resource, name), (soft, hard))
        for fd in settings.get("descriptors", ()):
            os.set_inheritable(fd, False)
        if self.on_bind:
            self.on_bind(settings)
        for waypoint in WAYPOINTS if self.workspace == "/workspace" else ():
            if os.path.isfile(waypoint):
                try:
                    os.unlink(waypoint)
                except OSError:
                    pass

    def part(self, connection: Connection) -> None:
        if connection is self._host:
            self._host = None
            self._orphaned = self.loop.later(self.orphan_seconds, self.exit)
        if self.on_part:
            self.on_part()
        elif self.binding is None:
            self.exit()

    def handler(self, action: str) -> Handler:
        """The handler of `module.name`, from that module's HANDLERS."""
        module, _, name = action.partition(".")
        try:
            __import__(f"hutch.guest.{module}")
            found: Handler = sys.modules[f"hutch.guest.{module}"].HANDLERS[name]
        except (ModuleNotFoundError, AttributeError, KeyError):
            message = f"This guest was started by an older Hutch and lacks `{action}`. Put the Computer to sleep first."
            raise Refused("backend_unavailable", message) from None
        return found

    def real_path(self, path: str) -> str:
        """Where a path of the Computer is in this guest."""
        inside = path == "/workspace" or path.startswith("/workspace/")
        return self.workspace + path.removeprefix("/workspace") if inside else path

    def exit(self) -> None:
        if os.getpid() != 1:  # The end of pid 1 ends everything by itself.
            self.children.kill_all()
        os._exit(0)

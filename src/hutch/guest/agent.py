"""The guest's dealings with hosts: whom it is bound to, and for how long it lives.

A guest starts unbound. The first handshake that asks to bind it fixes its binding for life. An unbound guest that
loses its connection exits at once: no host has a record of it. A bound one waits for the next host to adopt it.
"""

from __future__ import annotations

import os
import resource

from hutch.channel.envelope import Violation
from hutch.channel.frames import Channel
from hutch.guest.connection import Connection
from hutch.guest.handlers import find_handler
from hutch.guest.jobs.job import JOBS
from hutch.guest.loop import READ, Timer
from hutch.guest.state import KEPT_RUN, REBUILDING_PATH, STAGING_PATHS, Guest
from hutch.guest.stdlib import accept_connection, socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_ORPHAN_SECONDS = 600
"""How long it waits for a new host before it exits."""


class Agent(Guest):
    def __init__(self, image_digest: str | None = None, workspace: str = "/workspace") -> None:
        super().__init__(workspace)
        self.binding: dict[str, Any] | None = None
        self.on_bind: Callable[[dict[str, Any]], object] | None = None
        self.on_disconnect: Callable[[], object] | None = None
        """Replaces the exit of an unbound guest, for a transport that is opened again, such as a serial port."""
        self._image_digest = image_digest
        self._host: Connection | None = None
        self._orphaned: Timer | None = None

    def listen(self, fd: int) -> None:
        """Take connections from a listening socket."""
        os.set_inheritable(fd, False)
        listener: Any = socket.socket(fileno=fd)
        listener.setblocking(False)
        self.loop.watch(fd, READ, lambda: self.serve(accept_connection(listener), Channel(self.binding)))

    def serve(self, fd: int, channel: Channel) -> None:
        """Take ownership of a descriptor on which a host has connected."""
        Connection(self, fd, channel, find_handler, self._handshake, self._disconnected)

    def _handshake(self, connection: Connection, greeting: dict[str, Any]) -> None:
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
        connection.greet({"jobs": list(JOBS), "paused": self.paused, "release": 2})

    def _bind(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.env.update(settings.get("env", {}))
        for name, (soft, hard) in settings.get("rlimits", {}).items():
            resource.setrlimit(getattr(resource, name), (soft, hard))
        for fd in settings.get("descriptors", ()):
            os.set_inheritable(fd, False)
        if watch := settings.get("memoryWatch"):
            from hutch.guest.memory_watch import MemoryWatch

            self.memory_watch = MemoryWatch(self.loop, watch["bytes"], watch["folders"])
        if shown := settings.get("hardware"):
            self._show_hardware(shown["cpus"], shown["memoryBytes"])
        if (sources := settings.get("freshFolders")) is not None and (sources or os.path.exists(KEPT_RUN)):
            from hutch.guest.settings import fresh_folders

            fresh_folders.fill(sources)
        if self.on_bind:
            self.on_bind(settings)
        if values := settings.get("extendEnv"):
            from hutch.guest.settings import variables

            variables.extend(self.env, values)
        if settings.get("lowerFolders"):
            from hutch.guest.overlay import git_links, renames

            self.intercepted += (*renames.rules(self), git_links.RULE)
        if self.workspace == "/workspace" and os.path.lexists(REBUILDING_PATH):
            from hutch.guest.overlay import renames

            try:
                renames.clear_up()
            except OSError:  # As on a full disk. The next rename of a folder tries again.
                pass
        if "user" in settings:
            from hutch.guest.users import default_user

            default_user.prepare(self, settings["user"])
        if "service" in settings:
            from hutch.guest.settings import service

            service.prepare(self, settings["service"])
        if "sudo" in settings:
            from hutch.guest.jobs import sudo

            sudo.serve(self, settings["sudo"])
        for path in STAGING_PATHS if self.workspace == "/workspace" else ():
            if os.path.isfile(path):
                try:
                    os.unlink(path)
                except OSError:
                    pass

    def _show_hardware(self, cpus: list[int], memory_bytes: int | None) -> None:
        from hutch.guest.settings import hardware

        if cpus:
            self.intercepted += (hardware.processors_rule(cpus),)
        if memory_bytes:
            memory = hardware.Memory(memory_bytes)
            self.intercepted += (memory.rule,)
            self.before_launch = memory.refresh

    def keep_run_folders(self) -> None:
        if (sources := self.settings.get("freshFolders")) is None or not os.access("/run", os.R_OK):
            return
        if os.listdir("/run") != ["lock"] or os.path.exists(KEPT_RUN):
            from hutch.guest.settings import fresh_folders

            fresh_folders.keep_run(sources)

    def _disconnected(self, connection: Connection) -> None:
        if connection is self._host:
            self._host = None
            is_temporary = self.settings.get("temporary")  # It is on no record, so no later host would end it.
            self._orphaned = self.loop.later(0 if is_temporary else _ORPHAN_SECONDS, self.exit)
        if self.on_disconnect:
            self.on_disconnect()
        elif self.binding is None:
            self.exit()

"""One SSH connection, on stdin and stdout."""

import asyncio
import contextlib
import os
import signal
import socket
import threading
from typing import Any

import asyncssh

import hutch
from hutch.ssh import forwarding
from hutch.ssh.channel import Work
from hutch.ssh.command import GOODBYE_SECONDS
from hutch.ssh.config import DEFAULT_USER
from hutch.ssh.session import Session

_VERSION = "OpenSSH_compatible Hutch"
"""Only a server with such a name is told by OpenSSH that nobody reads a command's output."""
_COPY_BYTES = 256 * 1024


class _Server(asyncssh.SSHServer):
    def __init__(self, computer: "hutch.AsyncComputer") -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._computer = computer
        self._user: str | None = None

    def _spawn(self, work: Work) -> "asyncio.Task[None]":
        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self.tasks.discard)
        return task

    def begin_auth(self, username: str) -> bool:
        """None is needed: whoever started this process has its access to the host."""
        self._user = None if username == DEFAULT_USER else username
        return False

    def session_requested(self) -> Session:
        return Session(self._spawn, self._computer, self._user)

    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> Any:
        return forwarding.open_channel(self._spawn, self._computer, self._user, dest_host, str(dest_port))

    def unix_connection_requested(self, dest_path: str) -> Any:
        return forwarding.open_channel(self._spawn, self._computer, self._user, dest_path)


def run(name: str, token: str | None) -> None:
    """Until ssh closes the connection."""
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):  # ssh's end is enough, and leaves time to tidy.
        signal.signal(number, signal.SIG_IGN)
    asyncio.run(_serve(name, token))


async def _serve(name: str, token: str | None) -> None:
    async with hutch.connect_async(token=token) as client:
        await client.info()
    async with hutch.connect_async(token=token, start=False) as client:  # So that `hutch stop` stays in force.
        server = _Server(await client.get(name))
        with contextlib.suppress(asyncssh.Error, ConnectionError):
            connection = await asyncssh.run_server(
                _stdio_as_socket(), server_factory=lambda: server, server_version=_VERSION,
                server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")], encoding=None, line_editor=False,
                agent_forwarding=False, gss_host=None, config=None,
            )  # fmt: skip
            await connection.wait_closed()
        if server.tasks:
            await asyncio.wait(server.tasks, timeout=2 * GOODBYE_SECONDS)


def _stdio_as_socket() -> socket.socket:
    ours, theirs = socket.socketpair()

    def inward() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(0, _COPY_BYTES):
                ours.sendall(data)
        ours.shutdown(socket.SHUT_RDWR)

    def outward() -> None:
        with contextlib.suppress(OSError):
            while data := ours.recv(_COPY_BYTES):
                while data:
                    data = data[os.write(1, data) :]
        ours.shutdown(socket.SHUT_RD)

    for copy in (inward, outward):
        threading.Thread(target=copy, daemon=True).start()
    return theirs

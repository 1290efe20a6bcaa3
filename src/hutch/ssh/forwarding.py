"""Connections that ssh makes from inside a Computer: for `-L`, `-D` and `-W`."""

import contextlib
import shlex
from collections.abc import AsyncGenerator

import asyncssh

from hutch.client.computer import AsyncComputer
from hutch.contract.commands import OutputChunk
from hutch.contract.errors import HutchError
from hutch.contract.operation import Socket
from hutch.ssh.channel import Channel, Spawn, alongside
from hutch.ssh.command import Command, runtime_program

_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


async def open_channel(spawn: Spawn, computer: AsyncComputer, user: str | None, *place: str) -> Channel:
    """`place` is a host and a port, or a unix socket's path."""
    try:
        if place[1:] and place[0].lower() in _LOOPBACK:
            return _ToPort(spawn, await computer.ports._connect(int(place[1])))
        command = Command(computer, f"{runtime_program('connect')} {shlex.join(place)}", user, {})
        return await _ByCommand(spawn).connect(command)
    except HutchError as error:
        raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, error.message) from None


class _ToPort(Channel):
    def __init__(self, spawn: Spawn, socket: Socket) -> None:
        super().__init__(spawn)
        self._socket = socket

    async def serve(self) -> None:
        with (
            contextlib.closing(self.ssh),
            contextlib.closing(self._socket),
            contextlib.suppress(HutchError, BrokenPipeError),
            alongside(self._send()),
        ):
            while isinstance(data := await self._socket.receive(), bytes):
                if data:
                    await self.write(data)
                else:
                    self.ssh.write_eof()

    async def _send(self) -> None:
        with contextlib.suppress(HutchError):
            while data := await self.read():
                await self._socket.send(data)
            await self._socket.send(b"")


class _ByCommand(Channel):
    """A program in the Computer connects, so its names, its allow list and the user's rights all hold."""

    _output: AsyncGenerator[OutputChunk, None]

    async def connect(self, command: Command) -> Channel:
        self._output, said = command.run(self), b""
        async for chunk in self._output:
            if chunk.stream == "stdout":
                self._first = chunk.data[1:]
                return self
            said = (said + chunk.data)[:1000]
        raise HutchError(said.decode(errors="replace").strip())

    async def serve(self) -> None:
        with contextlib.closing(self.ssh), contextlib.suppress(HutchError, BrokenPipeError):
            async with contextlib.aclosing(self._output):
                await self.write(self._first)
                async for chunk in self._output:
                    if chunk.stream == "stdout":
                        await self.write(chunk.data)

"""A service's published ports: while it is awake, the host listens on its own loopback and relays to the guest."""

import asyncio
import contextlib
import os
import socket
import struct

from hutch.contract.errors import HutchError
from hutch.contract.projects import OpenPort
from hutch.contract.services import ServicePort
from hutch.host.computers.computer import Computer, PerComputer
from hutch.host.computers.exchange import Exchange
from hutch.host.computers.guest import Guest
from hutch.host.computers.link import Link
from hutch.host.core.errors import GuestLost
from hutch.host.core.tasks import Tasks
from hutch.host.ledger import Ledger
from hutch.host.network.ports import connect

MAX_CONNECTIONS = 256
"""For each port. More wait their turn."""
_RETRY_SECONDS = 1
_READ_BYTES = 256 * 1024
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


async def _relay(connection: socket.socket, exchange: Exchange) -> None:
    loop = asyncio.get_running_loop()

    async def inward() -> None:
        while data := await loop.sock_recv(connection, _READ_BYTES):
            await exchange.send(data)
        exchange.end()

    async with asyncio.TaskGroup() as group:
        group.create_task(inward())
        async for data in exchange:
            await loop.sock_sendall(connection, data)
        connection.shutdown(socket.SHUT_WR)


class _Listener:
    def __init__(self, tasks: Tasks, guest: Guest, port: ServicePort, chosen: int | None) -> None:
        self.guest, self._port, self._chosen, self._tasks = guest, port, chosen, tasks
        self._socket = self._open()
        self.task = tasks.spawn(self._serve())
        self.task.add_done_callback(lambda _: self._socket.close() if self._socket else None)

    def _open(self) -> socket.socket | None:
        port = self._port
        for number in [port.published] if port.published else [self._chosen or 0, 0]:
            try:
                listener = socket.create_server(("127.0.0.1", number), backlog=1024)
            except OSError as error:
                self.state = OpenPort(port.target, None, f"127.0.0.1:{number}: {os.strerror(error.errno or 0)}")
            else:
                listener.setblocking(False)
                self.state = OpenPort(port.target, listener.getsockname()[1])
                return listener
        return None

    async def _serve(self) -> None:
        while not self._socket:
            await asyncio.sleep(_RETRY_SECONDS)
            self._socket = self._open()
        carried: set[asyncio.Task[None]] = set()
        try:
            while not self.guest.gone:
                if len(carried) >= MAX_CONNECTIONS:
                    await asyncio.wait(carried, return_when=asyncio.FIRST_COMPLETED)
                try:
                    connection, _ = await asyncio.get_running_loop().sock_accept(self._socket)
                except OSError:  # The host is out of descriptors.
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
                carried.add(task := self._tasks.spawn(self._carry(connection)))
                task.add_done_callback(carried.discard)
        finally:
            for task in carried:
                task.cancel()

    async def _carry(self, connection: socket.socket) -> None:
        with connection:
            try:
                connection.setblocking(False)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with connect(await self.guest.link(), self._port.target, b"") as exchange:
                    await _relay(connection, exchange)
            except* (OSError, GuestLost, HutchError):  # So that the client does not take what it got for the whole.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)


class PublishedPorts:
    def __init__(self, ledger: Ledger, tasks: Tasks) -> None:
        self._ledger, self._tasks = ledger, tasks
        self._listeners: PerComputer[list[_Listener]] = PerComputer(lambda _: [])

    def of(self, computer: Computer) -> list[OpenPort]:
        return [listener.state for listener in self._listeners[computer] if not listener.guest.gone]

    async def open(self, computer: Computer, guest: Guest, link: Link) -> None:
        """A port that is taken stops no wake or adoption. It is reported, and tried again until it is free."""
        if not (service := computer.plan.service) or not service.ports or guest.attached:
            return
        listeners = self._listeners[computer]
        if listeners and listeners[0].guest is guest:
            return
        await self.close(computer)
        whose = service.project, service.name  # Not the Computer's, which `up` may replace.
        rows = self._ledger.read("SELECT target, published FROM chosen_ports WHERE project = ? AND service = ?", *whose)
        chosen = {row["target"]: row["published"] for row in rows}
        listeners += [_Listener(self._tasks, guest, port, chosen.get(port.target)) for port in service.ports]
        news = [
            ("INSERT OR REPLACE INTO chosen_ports VALUES (?, ?, ?, ?)", (*whose, port.target, got.published))
            for port, got in zip(service.ports, self.of(computer), strict=False)
            if not port.published and got.published not in (None, chosen.get(port.target))
        ]
        if news:
            with contextlib.suppress(HutchError):  # On a full disk, it may get other ports next time.
                await self._ledger.write(*news)

    async def close(self, computer: Computer, guest: Guest | None = None) -> None:
        listeners = self._listeners[computer]
        if listeners and guest in (None, listeners[0].guest):
            tasks = [listener.task for listener in listeners]
            listeners.clear()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

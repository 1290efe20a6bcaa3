"""`ports.connect`: a caller's own TCP connection to a port in a Computer."""

import contextlib

from hutch.channel import actions, headers
from hutch.contract.errors import ComputerPortLimitError, InvalidRequestError
from hutch.contract.ports import MAX_FORWARDED_CONNECTIONS, PortReference
from hutch.host.computers.computer import Computer, PerComputer
from hutch.host.computers.exchange import Exchange
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request


class Forwarded:
    """Binary messages are the connection's bytes, and an empty one ends its direction."""

    def __init__(self, exchange: Exchange, held: contextlib.ExitStack) -> None:
        self._exchange, self._held = exchange, held
        self._sending = self._receiving = True

    async def send(self, message: bytes | str) -> None:
        if isinstance(message, str) or not self._sending:
            raise InvalidRequestError("Send only binary messages, and none after the empty one.")
        if message:
            await self._exchange.send(message)
        else:
            self._sending = False
            self._exchange.end()

    async def receive(self) -> bytes | None:
        if not self._receiving:
            await self._exchange.result(dict)
            return None
        data = await self._exchange.receive()
        self._receiving = bool(data)
        return data

    def close(self) -> None:
        self._held.close()


class Forwarding:
    def __init__(self) -> None:
        self._open = PerComputer(lambda _: set[Exchange]())

    @handles("ports.connect")
    async def connect(self, request: Request, computer: Computer, asked: PortReference) -> Forwarded:
        guest = await computer.guest()
        link, others = await guest.link(), self._open[computer]
        guest.require_release(2, "port forwarding")
        if len(others) >= MAX_FORWARDED_CONNECTIONS:
            raise ComputerPortLimitError(
                f"{computer.name} has {len(others)} forwarded connections, which is the limit. Close some."
            )
        with contextlib.ExitStack() as held:
            header = headers.Relay(port=asked.port, confirm=True)
            exchange = held.enter_context(link.open(actions.RELAY_CONNECT, header, patience=None))
            others.add(exchange)
            held.callback(others.discard, exchange)
            held.enter_context(computer.in_use())
            await exchange.receive()
            return Forwarded(exchange, held.pop_all())

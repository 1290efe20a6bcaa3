"""The host's end of one connection from an attached machine. It is the `Socket` of `backends.attach`."""

import asyncio
import itertools
import socket
from collections.abc import Awaitable, Callable
from typing import Literal

import msgspec

from hutch.backends.local import messages
from hutch.backends.local.messages import Answer, Closed, Dismissed, Hello, Leaving, Order, Welcome
from hutch.backends.local.tunnel import Tunnel
from hutch.contract.errors import BackendUnavailableError, HutchError

_ANSWER_SECONDS = 20
_LONGEST_TEXT = 512 * 1024


class Dial:
    def __init__(
        self, on_hello: Callable[["Dial", Hello], Awaitable[None]], on_leaving: Callable[["Dial", Hello], object]
    ) -> None:
        """`on_hello` raises to refuse the machine."""
        self.hello: Hello | None = None
        self.closed_at: float | None = None
        """By the loop's clock."""
        self._on_hello, self._on_leaving = on_hello, on_leaving
        self._leaving = False
        self._tunnel = Tunnel()
        self._numbers = itertools.count(1)
        self._answers: dict[int, asyncio.Future[Answer | None]] = {}

    @property
    def open(self) -> bool:
        return not self._tunnel.closed.is_set()

    async def send(self, message: bytes | str) -> None:
        self._tunnel.heard()
        if isinstance(message, bytes):
            await self._tunnel.deliver(message)
        elif self.open:
            try:
                await self._handle(messages.FROM_MACHINE.decode(message[:_LONGEST_TEXT]))
            except (msgspec.DecodeError, RecursionError) as error:
                self.dismiss(f"The host cannot read a message ({str(error)[:200]}). Use the same Hutch on both.")
            except HutchError as error:
                self.dismiss(error.message)

    async def _handle(self, said: messages.Message) -> None:
        if isinstance(said, Hello) and self.hello is None:
            if said.version != messages.VERSION:
                raise BackendUnavailableError("This host runs another version of Hutch. Use the same on both.")
            self.hello = said
            await self._on_hello(self, said)
            self._tunnel.say(Welcome())
        elif isinstance(said, Hello) or self.hello is None:
            raise BackendUnavailableError("A machine says hello first, and once.")
        elif isinstance(said, Answer) and (waiting := self._answers.get(said.number)) and not waiting.done():
            waiting.set_result(said)
        elif isinstance(said, Closed):
            self._tunnel.hang_up(said.number)
        elif isinstance(said, Leaving) and not self._leaving:
            self._leaving = True
            self._on_leaving(self, self.hello)

    async def receive(self) -> bytes | str | None:
        return await self._tunnel.next()

    async def order(
        self, do: Literal["start", "connect", "stop"], boot: str = "", stream: socket.socket | None = None
    ) -> Answer | None:
        """None if the connection ends first. `stream` is joined to the guest's, and is no longer the caller's."""
        number = next(self._numbers)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        try:
            if stream:
                await self._tunnel.carry(number, stream)
            self._tunnel.say(Order(number, do, boot))
            return await asyncio.wait_for(answer, _ANSWER_SECONDS) if self.open else None
        except TimeoutError:
            self.close()
            return None
        finally:
            del self._answers[number]

    def dismiss(self, reason: str) -> None:
        """Close, and tell the machine not to dial again."""
        self._tunnel.say(Dismissed(reason[:4096]))
        self.close()

    def close(self) -> None:
        self._tunnel.close()
        self.closed_at = self.closed_at or asyncio.get_running_loop().time()
        for answer in self._answers.values():
            if not answer.done():
                answer.set_result(None)

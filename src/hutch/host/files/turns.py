"""Taking turns at a Computer's files.

Each operation costs its guest a thread and some buffers, which count towards the Computer's memory. So only a few of a
kind are at work at once, and the others wait here, in order. No kind waits for another.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Literal, Self, TypeVar

from hutch.channel import actions
from hutch.host.computers.computer import Computer, PerComputer
from hutch.host.computers.link import PATIENCE, H

T = TypeVar("T")
Kind = Literal["quick", "search", "tree", "transfer"]

AT_ONCE: dict[Kind, int] = {"quick": 8, "search": 4, "tree": 4, "transfer": 8}
_SLICE_SECONDS = 0.1

_places = PerComputer(lambda _: {kind: asyncio.Semaphore(count) for kind, count in AT_ONCE.items()})


async def call(
    computer: Computer, kind: Kind, action: "actions.Action[H]", header: H, shape: type[T], body: bytes = b"",
    *, patience: float = PATIENCE,
) -> tuple[T, bytes]:  # fmt: skip
    """`Link.call`, once it is this operation's turn."""
    async with _places[computer][kind]:
        link = await computer.link()
        return await link.call(action, header, shape, body, patience=patience)


class TransferTurn:
    """A transfer keeps its turn while it waits for the guest, and for no more than a slice of time otherwise.

    So a client that is slow, or has stopped, holds up nobody. Its guest meanwhile empties the transfer's window.
    """

    def __init__(self, computer: Computer) -> None:
        self._places = _places[computer]["transfer"]
        self._loop = asyncio.get_running_loop()
        self._held = False
        self._slice_ends = 0.0

    async def __aenter__(self) -> Self:
        await self._take()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._give_up()

    async def _take(self) -> None:
        if not self._held:
            await self._places.acquire()
            self._held, self._slice_ends = True, self._loop.time() + _SLICE_SECONDS

    def _give_up(self) -> None:
        if self._held:
            self._held = False
            self._places.release()

    @contextlib.asynccontextmanager
    async def waiting_for_client(self) -> AsyncIterator[None]:
        if (left := self._slice_ends - self._loop.time()) <= 0:
            self._give_up()
        timer = self._loop.call_later(max(left, 0), self._give_up)
        try:
            yield
        finally:
            timer.cancel()
        await self._take()

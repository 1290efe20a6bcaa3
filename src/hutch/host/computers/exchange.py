"""One operation that is open on a link, with its two streams. Nothing that arrives is trusted."""

import asyncio
import collections
import contextlib
import math
import socket
from collections.abc import AsyncIterator
from typing import Any, Literal, Protocol, Self, TypeVar

import msgspec

from hutch.channel import payloads
from hutch.channel.envelope import Violation
from hutch.channel.frames import Message
from hutch.contract.errors import DiskFullError, HutchError, OutcomeUnknownError
from hutch.contract.shape import Reply
from hutch.host.computers.lane import Lane
from hutch.host.core.errors import GuestLost

T = TypeVar("T")

_LANE_AFTER_BYTES = 256 * 1024
"""A shorter stream is not worth a socket."""
LATE_SECONDS = 0.5
"""A timer this late means that the host itself stood still, and the answer may be waiting unread."""
# The errors that a guest may pass on to a caller. It cannot, say, make a client believe that its token was refused.
_GUEST_CODES = frozenset(
    "invalid_request not_found conflict file_not_found file_conflict file_too_large file_range not_text "  # noqa: SIM905
    "process_limit disk_full backend_unavailable".split()
)


class Carrier(Protocol):
    """What an exchange needs of its link."""

    exchanges: dict[str, "Exchange"]
    closed: bool
    congested: bool

    def send(self, kind: str, operation: str, operation_kind: str, payload: bytes) -> None: ...

    def make_way(self) -> bool: ...

    def offer(self, operation: str, operation_kind: str, lane: socket.socket) -> bool: ...

    def drop(self, violation: str) -> GuestLost: ...


class _Failure(Reply, frozen=True):
    outcome: Literal["refused", "unknown"]
    code: str
    message: str
    details: dict[str, Any] = {}

    def error(self) -> HutchError:
        message = self.message[:8192]
        if self.code in ("ENOSPC", "EDQUOT"):
            return DiskFullError(f"The Computer's disk is full ({message}). Remove something and try again.")
        if self.outcome == "unknown":
            return OutcomeUnknownError(f"The guest failed partway ({message}). Check what took effect.")
        details = self.details if len(msgspec.json.encode(self.details)) <= 8192 else {}
        code = self.code if self.code in _GUEST_CODES else "backend_unavailable"
        return HutchError.from_json({**details, "code": code, "message": message})


class Exchange:
    """One open operation. Leaving its `with` block before the result abandons it.

    Waits raise GuestLost, or the guest's error. One task may send while another receives.
    """

    def __init__(self, link: Carrier, operation: str, kind: str, patience: float | None, bulk: bool) -> None:
        self._link, self._names, self.patience = link, (operation, kind), patience
        self._pieces: collections.deque[bytes | Lane] = collections.deque()
        self._lane: Lane | None = None
        self._until_offer = _LANE_AFTER_BYTES if bulk else math.inf
        self._answer: Message | None = None
        self._credit = self._allowance = payloads.WINDOW_BYTES
        self._consumed = 0
        self._waiters: list[asyncio.Future[bool]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._link.exchanges.pop(self._names[0], None):
            self._link.send("chunk", *self._names, payloads.ABANDON)
            self.wake()
        self._until_offer = math.inf
        if self._lane:
            self._lane.close()

    def deliver(self, message: Message) -> None:
        kind, data = message.payload[:1], message.payload[1:]
        if message.kind != "chunk":
            self._answer = message
            del self._link.exchanges[self._names[0]]
        elif kind == payloads.CREDIT:
            self._credit = min(self._credit + int.from_bytes(data[:4]), payloads.WINDOW_BYTES)
        elif kind in (payloads.OFFER, payloads.SWITCH):
            if not self._lane:
                raise Violation("a lane that it was not offered")
            self._lane.accepted = True
            if kind == payloads.SWITCH and not self._lane.receiving:
                self._lane.receiving = True
                self._pieces.append(self._lane)
        elif (self._allowance <= 0 and data) or len(data) > payloads.PIECE_BYTES:
            raise Violation("more data than the window allows")
        elif not (self._pieces and not self._pieces[-1]):  # Nothing follows the end.
            self._allowance -= payloads.cost(data)
            self._pieces.append(data)
        self.wake()

    def wake(self, by_guest: bool = True) -> None:
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_result(by_guest)

    async def _change(self) -> None:
        if self._names[0] not in self._link.exchanges:
            raise GuestLost("the connection to the guest closed")
        loop = asyncio.get_running_loop()
        self._waiters.append(waiter := loop.create_future())
        timer = loop.call_later(self.patience, self.wake, False) if self.patience else None
        due = loop.time() + (self.patience or 0)
        try:
            if not await waiter and loop.time() < due + LATE_SECONDS:
                raise GuestLost(f"the guest was silent for {self.patience:.0f} s")
        finally:
            if timer:
                timer.cancel()

    async def send(self, data: bytes) -> None:
        """Send any amount, waiting for credit. What is sent after a result is dropped; after an error, it raises."""
        rest = memoryview(data)
        while rest:
            if self._answer:
                self._raise_failure(self._answer)
                return
            if self._lane and self._lane.accepted and self._names[0] in self._link.exchanges:
                rest = await self._send_in(self._lane, rest)
            elif self._credit <= 0 or self._link.congested or self._link.closed:
                await self._change()
            else:
                piece, rest = rest[: payloads.PIECE_BYTES].tobytes(), rest[payloads.PIECE_BYTES :]
                self._count(piece)
                self._credit -= payloads.cost(piece)
                self._link.send("chunk", *self._names, payloads.DATA + piece)

    async def _send_in(self, lane: Lane, data: memoryview) -> memoryview:
        if not lane.sending:
            lane.sending = True
            self._link.send("chunk", *self._names, payloads.SWITCH)
        if rest := lane.send(data):
            with lane.watched(for_room=True):
                await self._change()
        else:
            await asyncio.sleep(0)  # A stream whose both ends are fast would otherwise keep the loop to itself.
        return rest

    def _count(self, piece: bytes) -> None:
        """Offer a lane once a stream has proved long. Without one, it stays in frames."""
        self._until_offer -= len(piece)
        if self._until_offer < 0 and not self._answer and self._link.make_way():
            self._until_offer = _LANE_AFTER_BYTES
            with contextlib.suppress(OSError):
                lane = Lane(self.wake)
                with lane.far_end:
                    if self._link.offer(*self._names, lane.far_end):
                        self._lane, self._until_offer = lane, math.inf
                    else:
                        lane.close()

    def end(self) -> None:
        """Tell the guest that it has all of the data."""
        if self._lane:
            self._lane.end()
        if not self._answer:
            self._link.send("chunk", *self._names, payloads.END)

    async def receive(self) -> bytes:
        """The next piece; empty once the guest has ended its stream or given its result."""
        while not self._pieces or isinstance(data := self._pieces[0], Lane):
            if self._lane and self._pieces:
                if piece := await self._receive_from(self._lane):
                    return piece
                self._pieces.popleft()
            elif self._answer:
                self._raise_failure(self._answer)
                return b""
            else:
                await self._change()
        if data:
            self._pieces.popleft()
            self._count(data)
            self._consumed += payloads.cost(data)
            if self._consumed >= payloads.GRANT_BYTES and not self._answer:
                self._link.send("chunk", *self._names, payloads.CREDIT + self._consumed.to_bytes(4))
                self._allowance += self._consumed
                self._consumed = 0
        return data

    async def _receive_from(self, lane: Lane) -> bytes:
        await asyncio.sleep(0)  # As in `_send_in`.
        while not lane.closed:
            if (data := lane.receive()) is not None:
                return data
            with lane.watched(for_room=False):
                await self._change()
        raise GuestLost("the operation was abandoned")

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while data := await self.receive():
            yield data

    async def result(self, shape: type[T]) -> tuple[T, bytes]:
        """The result's header, checked against `shape`, and its body."""
        while not self._answer:
            await self._change()
        self._raise_failure(self._answer)
        return self._read(self._answer, shape)

    def _raise_failure(self, answer: Message) -> None:
        if answer.kind == "error":
            raise self._read(answer, _Failure)[0].error()

    def _read(self, answer: Message, shape: type[T]) -> tuple[T, bytes]:
        header, body = payloads.split(answer.payload)
        try:
            return msgspec.json.decode(header, type=shape), body
        except (ValueError, RecursionError) as error:
            raise self._link.drop(f"a malformed {answer.kind}: {str(error)[:200]}") from None

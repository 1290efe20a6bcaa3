"""The host's end of a connection to a guest. Nothing that arrives on it is trusted."""

import asyncio
import contextlib
import hashlib
import itertools
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec
import pybase64

from hutch.channel import payloads
from hutch.channel.actions import Action
from hutch.channel.codecs import Codecs
from hutch.channel.envelope import MAX_PAYLOAD_BYTES, Violation
from hutch.channel.frames import Channel
from hutch.contract.errors import InvalidRequestError
from hutch.contract.shape import Reply
from hutch.host.computers import users
from hutch.host.computers.exchange import LATE_SECONDS, Exchange
from hutch.host.computers.lane import refuse_descriptors
from hutch.host.core.errors import GuestLost

T = TypeVar("T")
H = TypeVar("H", bound=Mapping[str, object])
"""The header of an action's request."""

PATIENCE = 120.0
"""Seconds for which a guest may leave an operation without a sign, unless the caller says otherwise."""
_UNSENT_BYTES = 4 * payloads.WINDOW_BYTES

_CODECS = Codecs(
    loads=msgspec.json.decode,
    b64encode=pybase64.b64encode,
    b64decode=lambda text: pybase64.b64decode(text, validate=True),
    sha256=lambda data: hashlib.sha256(data).hexdigest(),
)


class Done(Reply, frozen=True):
    """The header of a result that says nothing."""


class Greeting(Reply, frozen=True):
    paused: bool = False
    release: int = 1
    """Counts the releases in which the guest gained something."""


def _greeting(payload: bytes) -> Greeting:
    try:
        return msgspec.json.decode(payload or b"{}", type=Greeting)
    except (ValueError, RecursionError):
        raise Violation("a malformed handshake") from None


class Link(asyncio.Protocol):
    def __init__(self, binding: dict[str, Any], has_lanes: bool) -> None:
        self._has_lanes = has_lanes
        self.exchanges: dict[str, Exchange] = {}
        self.closed = False
        self.congested = False
        self.violation: str | None = None
        """The rule that the guest broke, if that is why the link closed."""
        self.greeting: Greeting | None = None
        """The guest's answer to the handshake."""
        self.timed_out = False
        """It was closed because the guest had not."""
        self.on_close: Callable[[], object] | None = None
        self._channel = Channel(binding, _CODECS)
        self._busy = 0
        self._numbers = itertools.count(1)
        self._settled = asyncio.Event()
        self._transport: asyncio.Transport

    @classmethod
    async def over(
        cls, stream: socket.socket, binding: dict[str, Any], greeting: dict[str, Any], patience: float,
        *, has_lanes: bool = False,
    ) -> "Link":  # fmt: skip
        """Exchange handshakes. The link that comes back is already closed if the guest's did not match or come."""
        link = cls(binding, has_lanes)
        refuse_descriptors(stream)
        link._transport, _ = await asyncio.get_running_loop().create_connection(lambda: link, sock=stream)
        link._transport.set_write_buffer_limits(_UNSENT_BYTES)
        link._transport.write(link._channel.handshake(greeting))
        due = asyncio.get_running_loop().time() + patience
        try:
            async with asyncio.timeout_at(due):
                await link._settled.wait()
        except TimeoutError:
            link.timed_out = asyncio.get_running_loop().time() < due + LATE_SECONDS
            link.close()
        except asyncio.CancelledError:
            link.close()
            raise
        return link

    def check_user(self, user: object) -> None:
        users.check_guest(bool(self.greeting and self.greeting.release >= 2), user)

    def open(self, action: "Action[H]", header: H, body: bytes = b"", *, patience: float | None = PATIENCE) -> Exchange:
        """Send a request, which must fit in 1 MiB."""
        if self.closed:
            raise GuestLost("the connection to the guest closed")
        self.check_user(header.get("user"))
        operation = str(next(self._numbers))
        payload = b"%b\n%b" % (msgspec.json.encode({"do": action.name, **header}), body)
        if len(payload) > MAX_PAYLOAD_BYTES:
            raise InvalidRequestError(f"The request is too large for a guest, at {len(payload)} bytes. Send less.")
        self.send("request", operation, action.kind, payload)
        bulk = action.bulk and self._has_lanes and bool(self.greeting and self.greeting.release >= 2)
        exchange = self.exchanges[operation] = Exchange(self, operation, action.kind, patience, bulk)
        return exchange

    async def call(
        self, action: "Action[H]", header: H, shape: type[T], body: bytes = b"",
        *, patience: float | None = PATIENCE,
    ) -> tuple[T, bytes]:  # fmt: skip
        """An operation with no stream."""
        with self.open(action, header, body, patience=patience) as exchange:
            return await exchange.result(shape)

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Around requests that belong together, so that `drain` does not end between two of them."""
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1

    async def drain(self, seconds: float) -> None:
        """Wait up to that long for the requests that have an end in sight, which are those with a patience."""
        for _ in range(round(seconds / 0.005)):
            if self.closed or not (self._busy or any(exchange.patience for exchange in self.exchanges.values())):
                return
            await asyncio.sleep(0.005)

    def send(self, kind: str, operation: str, operation_kind: str, payload: bytes) -> None:
        if not self.closed and not self._transport.is_closing():
            self._transport.write(self._channel.message(kind, operation, operation_kind, payload))
            if self._transport.get_write_buffer_size() > 256 * payloads.WINDOW_BYTES:
                self.drop("it does not read its requests")

    def make_way(self) -> bool:
        """Whether all has been sent, as it must before a descriptor. If not, streams wait until it has."""
        if self.closed or self._transport.is_closing():
            return False
        if waiting := self._transport.get_write_buffer_size():
            self._transport.set_write_buffer_limits(0)
        return not waiting

    def offer(self, operation: str, operation_kind: str, lane: socket.socket) -> bool:
        """Hand the guest its end of a lane, once `make_way` allows. False if the descriptor did not go."""
        piece = b"%b%d" % (payloads.OFFER, os.fstat(lane.fileno()).st_ino)
        line, sent = self._channel.message("chunk", operation, operation_kind, piece), 0
        with contextlib.suppress(OSError), self._transport.get_extra_info("socket").dup() as stream:
            sent = socket.send_fds(stream, [line], [lane.fileno()])
        self._transport.write(line[sent:])  # The line has its sequence number, so it goes in any case.
        return sent > 0

    def data_received(self, data: bytes) -> None:
        try:
            for message in self._channel.feed(data):
                if message.fault or message.kind == "request":
                    raise Violation(f"a {message.fault or 'guest-made'} {message.kind}")
                if message.kind == "handshake":
                    self.greeting = _greeting(message.payload)
                    self._settled.set()
                elif exchange := self.exchanges.get(message.operation):
                    exchange.deliver(message)
        except Violation as violation:
            self.drop(str(violation))

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        self._transport.set_write_buffer_limits(_UNSENT_BYTES)
        for exchange in self.exchanges.values():
            exchange.wake()

    def connection_lost(self, error: Exception | None) -> None:
        self.close()

    def drop(self, violation: str) -> GuestLost:
        """Close the link because the guest broke a rule. Its owner will end that guest."""
        self.violation = self.violation or violation
        self.close()
        return GuestLost(f"the guest was dropped for {violation}")

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._transport.abort()
        self._settled.set()
        exchanges, self.exchanges = self.exchanges, {}
        for exchange in exchanges.values():
            exchange.wake()
        if self.on_close:
            self.on_close()

"""The two sides of a connection through the proxy, and what it needs of its Computer."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol

import h11

from hutch.host.network.connections import Connection
from hutch.host.network.parsing import guarded_connection
from hutch.host.network.policy import Destination, Policy
from hutch.host.network.route import Declined, Refused

PATIENCE = 60
"""Seconds for a request to arrive, and for a server to say more to a client that has hung up."""

Headers = list[tuple[bytes, bytes]]
Write = Callable[[bytes], Awaitable[None]]


class Gate(Protocol):
    policy: Policy

    def is_crowded(self) -> bool:
        """Whether a connection that is kept open for another request might keep a new one waiting."""

    def refuse(self, refusal: Refused) -> str:
        """Note a refusal, and give the advice that goes with it."""

    def remark(self, text: str) -> None:
        """Note why a connection failed, when its client cannot be told."""

    def fail(self, connection: Connection, text: str) -> None:
        """The same, in the log too."""

    def logging(self, to: Destination) -> contextlib.AbstractContextManager[Connection]:
        """Around a connection, or a look-up that is refused."""


class Peer:
    """One side of the proxy, as HTTP or as bytes."""

    def __init__(self, role: Any, read: Callable[[], Awaitable[bytes]], write: Write, end: Callable[[], None]) -> None:
        self.http = guarded_connection(role)
        self._read, self.write, self.end = read, write, end
        self._reads = 0
        self._ahead = b""
        self._queued: list[bytes] = []

    async def read(self) -> bytes:
        data, self._ahead = self._ahead or await self._read(), b""
        self._reads += 1
        return data

    async def peek(self, length: int) -> bytes:
        """What the next `read` gives: at least that much, unless the peer has ended."""
        while len(self._ahead) < length and (data := await self._read()):
            self._ahead += data
        return self._ahead

    def stop_parsing(self) -> None:
        """What came after the last message is read as bytes."""
        self._ahead = self.http.trailing_data[0]

    async def falls_silent(self) -> None:
        """Raises once nothing has come for a while."""
        reads = None
        while reads != self._reads:
            reads = self._reads
            await asyncio.sleep(PATIENCE)
        raise TimeoutError

    async def next(self) -> Any:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.read())
        return event

    def queue(self, event: h11.Event) -> None:
        self._queued += self.http.send_with_data_passthrough(event) or ()

    async def flush(self) -> None:
        queued, self._queued = self._queued, []
        if queued:
            await self.write(b"".join(queued))

    async def send(self, *events: h11.Event) -> None:
        for event in events:
            self.queue(event)
        await self.flush()

    async def pass_body(self, to: "Peer") -> None:
        while isinstance(event := await self.next(), h11.Data):
            await to.send(event)
        await to.send(h11.EndOfMessage())

    async def pass_bytes(self, to: "Peer") -> None:
        while data := await self.read():
            await to.write(data)

    async def decline(self, declined: Declined, advice: str = "") -> bool:
        """False if it is too late. The reason is also in the status line, which is all that most programs show."""
        if self.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return False
        said = f"Hutch: {declined}" + (advice and f". {advice}")
        body = f"{said}\n".encode()
        headers = [("Content-Type", "text/plain"), ("Content-Length", str(len(body))), ("Connection", "close")]
        await self.send(h11.Response(status_code=declined.status, reason=said.encode(), headers=headers))
        with contextlib.suppress(h11.LocalProtocolError):  # The answer to a HEAD has no body.
            await self.send(h11.Data(body), h11.EndOfMessage())
        return True


async def alongside(main: Coroutine[Any, Any, None], other: Coroutine[Any, Any, None]) -> None:
    """Run both, until `main` returns or either fails."""
    try:
        async with asyncio.TaskGroup() as group:
            task = group.create_task(other)
            await main
            task.cancel()
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def until_first_ends(*works: Coroutine[Any, Any, object]) -> int:
    """Run them, until one returns or fails. Gives its index."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work) for work in works]
            done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return min(map(tasks.index, done))


async def client_speaks_first(client: Peer, server: Peer) -> bool:
    return await until_first_ends(client.peek(1), server.peek(1)) == 0


async def join(client: Peer, server: Peer) -> None:
    """Pass bytes both ways. Each direction ends by itself."""
    sent = asyncio.Event()

    async def send() -> None:
        await client.pass_bytes(server)
        server.end()
        sent.set()
        await server.falls_silent()

    async def receive() -> None:
        await server.pass_bytes(client)
        client.end()
        await sent.wait()

    await alongside(receive(), send())

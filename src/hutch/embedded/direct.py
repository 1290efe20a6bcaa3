"""The SDK's transport to a host in the same process."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from hutch.client.transport import Body, Waiting, drive
from hutch.contract.errors import HostUnavailableError
from hutch.contract.leases import Lease
from hutch.contract.operation import Operation, Socket
from hutch.contract.seam import Carriage
from hutch.contract.shape import checked, decode, encode
from hutch.host.core.request import Principal, Request
from hutch.host.wiring import Host

T = TypeVar("T")
_END = object()


@dataclasses.dataclass
class Direct:
    waiting: Waiting
    principal: Principal
    host: Host | None = None
    loop: asyncio.AbstractEventLoop | None = None
    context: Any = None
    accept: Callable[[], Any] | None = None
    place: str = "this process"

    async def there(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` on the host's loop."""
        if self.loop is None or self.loop.is_closed():
            work.close()
            raise HostUnavailableError("This host is not open. Use it inside its `with` block.")
        if not self.waiting.blocks:
            return await work
        with contextlib.suppress(RuntimeError):
            if asyncio.get_running_loop() is self.loop:
                work.close()
                raise HostUnavailableError(
                    "A coroutine hook may not wait on a blocking Host. Make it a plain function."
                )
        future = asyncio.run_coroutine_threadsafe(work, self.loop)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise HostUnavailableError("The host was closed before it could answer.") from None
        finally:
            future.cancel()

    def open_host(self) -> Host:
        if self.host is None:
            raise HostUnavailableError("This host is not open. Use it inside its `with` block.")
        return self.host

    def _request(self, name: str, carriage: Carriage | None, key: str | None = None) -> Request:
        return Request(self.principal, name, key, carriage and checked(carriage), self.context, self.accept)

    async def call(
        self, operation: Operation, name: str, asked: Any,
        *, carriage: Carriage | None = None, body: Body | None = None, key: str | None = None,
        lease: Lease | None = None,
    ) -> Any:  # fmt: skip
        request = self._request(name, carriage, key)
        request.lease = lease
        request.body = None if body is None else self._pieces(body)
        return await self.there(self.open_host().dispatcher.call(operation, request, _as_sent(operation, asked)))

    async def _pieces(self, body: Body) -> AsyncIterator[bytes]:
        if isinstance(body, bytes):
            if body:
                yield body
            return
        pieces = body()

        async def following() -> bytes | None:
            return await anext(pieces, None)

        # A blocking caller's source blocks, which it must not do on the host's loop.
        while (
            piece := await (asyncio.to_thread(drive, following()) if self.waiting.blocks else following())
        ) is not None:
            if piece:
                yield piece

    async def stream(
        self, operation: Operation, name: str, asked: Any,
        *, carriage: Carriage | None = None, resume: Callable[[], Any] | None = None,
    ) -> AsyncGenerator[Any, None]:  # fmt: skip
        items = self.open_host().dispatcher.stream(operation, self._request(name, carriage), _as_sent(operation, asked))
        turn = asyncio.Lock()  # A step that was interrupted here may still be winding up there.

        async def step() -> Any:
            async with turn:
                return await anext(items, _END)

        async def finish() -> None:
            async with turn:
                await items.aclose()

        try:
            while (item := await self.there(step())) is not _END:
                yield item
        finally:
            with contextlib.suppress(HostUnavailableError):
                await self.there(finish())

    async def socket(self, operation: Operation, name: str, asked: Any) -> Socket:
        return _FarSocket(self, await self.call(operation, name, asked))

    def local_home(self) -> str:
        return str(self.open_host().home.path)

    def for_thread(self) -> "Direct":
        return dataclasses.replace(self, waiting=Waiting(), accept=None)

    async def close(self) -> None:
        """It has no connections."""


def _as_sent(operation: Operation, asked: Any) -> Any:
    """The input, by the same rules as one that came over HTTP."""
    return decode(encode(checked(asked)), operation.input)


class _FarSocket:
    def __init__(self, direct: Direct, peer: Socket) -> None:
        self._direct, self._peer = direct, peer

    async def send(self, message: bytes | str) -> None:
        await self._direct.there(self._peer.send(message))

    async def receive(self) -> bytes | str | None:
        return await self._direct.there(self._peer.receive())

    def close(self) -> None:
        if self._direct.loop and not self._direct.loop.is_closed():
            self._direct.loop.call_soon_threadsafe(self._peer.close)

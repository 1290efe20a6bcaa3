"""What carries the SDK's operations to a host, and the two ways of waiting for one."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

from hutch.contract.leases import Lease
from hutch.contract.operation import Operation, Socket
from hutch.contract.seam import Carriage

T = TypeVar("T")
Body = bytes | Callable[[], AsyncIterator[bytes]]
"""An upload's bytes. A function is called again for each retry, and must then start from the beginning."""


class Span(NamedTuple):
    """The next `size` bytes of an open file, left unread so that the kernel can send them."""

    path: str
    fd: int
    size: int


@runtime_checkable
class FileBody(Protocol):
    """A body from this machine's files."""

    def with_spans(self) -> AsyncIterator[bytes | Span]:
        """The same bytes as a call gives. Each span must be consumed before the next piece is asked for."""


def drive(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that blocks where another would suspend, and so needs no event loop."""
    try:
        work.send(None)
    except StopIteration as finished:
        value: T = finished.value
        return value
    work.close()
    raise RuntimeError("the blocking client was given something that needs an event loop")


class Waiting:
    """The blocking way, for coroutines that `drive` runs."""

    blocks = True

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def offload(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function that blocks."""
        return function(*arguments)

    def in_background(self, work: Coroutine[Any, Any, None]) -> Callable[[], object]:
        """Start work that handles its own errors. Returns a function that stops it, as far as that can be done."""
        import threading

        threading.Thread(target=drive, args=(work,), name="hutch-client", daemon=True).start()
        return lambda: None

    async def side_by_side(self, works: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        """The first error is raised at once. The other works are then stopped, as far as that can be done."""
        if len(works) == 1:
            return [await works[0]]
        import concurrent.futures

        async def settle(work: Coroutine[Any, Any, T], outcome: concurrent.futures.Future[T]) -> None:
            try:
                outcome.set_result(await work)
            except BaseException as error:
                outcome.set_exception(error)

        outcomes = [concurrent.futures.Future[T]() for _ in works]
        for work, outcome in zip(works, outcomes, strict=True):
            self.in_background(settle(work, outcome))
        for outcome in concurrent.futures.as_completed(outcomes):
            outcome.result()
        return [outcome.result() for outcome in outcomes]


class AsyncWaiting(Waiting):
    """The asyncio way. Importing asyncio takes longer than a command, so it is imported on first use."""

    blocks = False

    async def sleep(self, seconds: float) -> None:
        import asyncio

        await asyncio.sleep(seconds)

    async def offload(self, function: Callable[..., T], *arguments: Any) -> T:
        import asyncio

        return await asyncio.to_thread(function, *arguments)

    def in_background(self, work: Coroutine[Any, Any, None]) -> Callable[[], object]:
        import asyncio

        return asyncio.create_task(work).cancel

    async def side_by_side(self, works: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        import asyncio

        tasks = [asyncio.create_task(work) for work in works]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


class Transport(Protocol):
    """`name` is a Computer's, or empty. Every method raises the contract's errors, and no other."""

    place: str
    """The URL or the home that it leads to."""
    waiting: Waiting

    async def call(
        self, operation: Operation, name: str, asked: Any,
        *, carriage: Carriage | None = None, body: Body | None = None, key: str | None = None,
        lease: Lease | None = None,
    ) -> Any:  # fmt: skip
        """`key` is the Idempotency-Key. One is minted if the operation needs it. `lease` owns what it creates."""

    def stream(
        self, operation: Operation, name: str, asked: Any,
        *, carriage: Carriage | None = None, resume: Callable[[], Any] | None = None,
    ) -> AsyncGenerator[Any, None]:  # fmt: skip
        """Events or bytes. If the stream is cut, it goes on with the input from `resume`, or is `host_unavailable`."""

    async def socket(self, operation: Operation, name: str, asked: Any) -> Socket:
        """One thread or task may send on it while another receives. If it is cut, both raise `host_unavailable`."""

    def local_home(self) -> str | None:
        """The host's home, if this process can reach that very folder."""

    def for_thread(self) -> "Transport":
        """A blocking transport to the same host, which starts none and soon gives up."""

    async def close(self) -> None: ...

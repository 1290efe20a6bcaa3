"""What the SDK's groups of methods share, and how each gets its blocking twin."""

import functools
import importlib
import os
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, TypeVar, cast

from hutch.client.transport import Body, Transport, drive
from hutch.contract.errors import HostUnavailableError
from hutch.contract.leases import Lease
from hutch.contract.operation import Operation
from hutch.contract.seam import Carriage

P = ParamSpec("P")
A = TypeVar("A")
R = TypeVar("R")
W = TypeVar("W")

_DOWNLOAD_TRIES = 5


def resolve(path: str | os.PathLike[str]) -> str:
    """A path inside a Computer. A relative one starts at /workspace."""
    text = os.fspath(path)
    return "/workspace" if text == "." else os.path.join("/workspace", text.removeprefix("./"))


async def whole(download: Callable[[], AsyncGenerator[R, None]]) -> list[R]:
    """All of a stream that only reads. Nobody has seen a part of it, so one that is cut off can begin again."""
    tries = 0
    while True:
        pieces, tries = [], tries + 1
        try:
            async for piece in download():
                pieces.append(piece)
            return pieces
        except HostUnavailableError:
            if not pieces or tries == _DOWNLOAD_TRIES:  # Before the first piece, the transport has tried again.
                raise


def user_text(user: str | int | None) -> str | None:
    """A user as a request spells it."""
    return str(user) if type(user) is int else cast("str | None", user)


class Face:
    """Methods for the `_operations` of one Computer, or of the host if `name` is empty."""

    _operations: ClassVar[tuple[Operation, ...]]

    def __init__(self, transport: Transport, name: str = "") -> None:
        self._transport, self._name = transport, name

    def _operation(self, name: str) -> Operation:
        return next(operation for operation in self._operations if operation.name == name)

    async def _call(
        self, operation: str, asked: Any, reply: type[R],
        *, carriage: Carriage | None = None, body: Body | None = None, lease: Lease | None = None,
        key: str | None = None,
    ) -> R:  # fmt: skip
        row = self._operation(operation)
        got: R = await self._transport.call(row, self._name, asked, carriage=carriage, body=body, key=key, lease=lease)
        return got


class Blocking(Generic[A]):
    """The blocking twin of an object whose transport blocks."""

    def __init__(self, inner: A) -> None:
        self._inner = inner


def blocking(method: Callable[Concatenate[A, P], Coroutine[Any, Any, R]]) -> Callable[Concatenate[Blocking[A], P], R]:
    return blocking_as(lambda value: value, method)


def blocking_as(
    twin: Callable[[R], W], method: Callable[Concatenate[A, P], Coroutine[Any, Any, R]]
) -> Callable[Concatenate[Blocking[A], P], W]:
    """For a method that returns an object which has a `twin` itself."""

    @functools.wraps(method)
    def call(self: Blocking[A], /, *arguments: P.args, **keywords: P.kwargs) -> W:
        return twin(drive(method(self._inner, *arguments, **keywords)))

    return call


def blocking_iterator(
    method: Callable[Concatenate[A, P], AsyncGenerator[R, None]],
) -> Callable[Concatenate[Blocking[A], P], Generator[R, None, None]]:
    @functools.wraps(method)
    def iterate(self: Blocking[A], /, *arguments: P.args, **keywords: P.kwargs) -> Generator[R, None, None]:
        items = method(self._inner, *arguments, **keywords)
        try:
            while True:
                yield drive(items.__anext__())
        except StopAsyncIteration:
            return
        finally:
            drive(items.aclose())

    return iterate


class Group(Generic[R]):
    """An attribute such as `computer.files`. Its module is imported on first use, since `hutch run` needs few."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, owner: "Face | Blocking[Any]", _: object = None) -> R:
        if owner is None:  # Looked up on the class, as `help` does.
            return self
        module = importlib.import_module(f"hutch.client.{self._name}")
        if isinstance(owner, Blocking):
            group: R = getattr(module, self._name.title())(getattr(owner._inner, self._name))
        else:
            group = getattr(module, f"Async{self._name.title()}")(owner._transport, owner._name)
        owner.__dict__[self._name] = group
        return group

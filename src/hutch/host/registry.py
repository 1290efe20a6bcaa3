"""How each part of the host joins in: as the handler of an operation, or at a moment in the host's life."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, ParamSpec, TypeVar

if TYPE_CHECKING:
    from hutch.host.computer import Computer
    from hutch.host.core import Core
    from hutch.host.guest import Guest
    from hutch.host.link import Link
    from hutch.host.request import Request

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[["Request", Any], Any])


class Handler(NamedTuple):
    function: Callable[["Request", Any], Any]
    careful: bool


HANDLERS: dict[str, Handler] = {}


def handles(operation: str, *, careful: bool = False) -> Callable[[F], F]:
    """Declare `function(request, input)`: a coroutine, or an async generator if the operation's reply is a stream.

    Before an operation that has an effect, the host calls `request.accept()` and, for one that must run once, keeps a
    receipt. A `careful` handler does both itself, because only it knows when its first lasting effect comes.
    """

    def declare(function: F) -> F:
        HANDLERS[operation] = Handler(function, careful)
        return function

    return declare


class Moment(Generic[P]):
    """A decorator that collects coroutine functions, which `reach` awaits in turn."""

    def __init__(self) -> None:
        self._functions: list[Callable[P, Awaitable[None]]] = []

    def __call__(self, function: Callable[P, Awaitable[None]]) -> Callable[P, Awaitable[None]]:
        self._functions.append(function)
        return function

    async def reach(self, *args: P.args, **kwargs: P.kwargs) -> None:
        for function in self._functions:
            await function(*args, **kwargs)


on_start: "Moment[[Core]]" = Moment()
"""The records are loaded, and no guest has been adopted or request served."""
on_link: "Moment[[Guest, Link]]" = Moment()
"""A guest has been started, adopted or reached again. Nobody else gets the link until this returns."""
on_sleep: "Moment[[Guest]]" = Moment()
"""A guest is about to be stopped. Its Computer's lock is held, so use the guest and not `computer.link`."""
on_delete: "Moment[[Computer]]" = Moment()
"""A Computer's guests have stopped and its rows are gone."""
on_tidy: "Moment[[Core]]" = Moment()
"""Soon after the start, and every few minutes: drop what need not be kept."""
on_close: "Moment[[Core]]" = Moment()

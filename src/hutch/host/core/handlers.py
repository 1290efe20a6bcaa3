"""How a function or a method says which operation it performs."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class Handler(NamedTuple):
    function: Callable[..., Any]
    accepts_itself: bool


def handles(operation: str, *, accepts_itself: bool = False) -> Callable[[F], F]:
    """Mark `function(request, computer, input)`, or `function(request, input)` if the subject is no existing Computer.

    It is a coroutine, or an async generator if the reply is a stream. Before an operation that has an effect, dispatch
    calls `request.accept()` and, if the request has an Idempotency-Key, keeps a receipt. A handler that
    `accepts_itself` sees to both, because only it knows when its first lasting effect comes.
    """

    def mark(function: F) -> F:
        vars(function)["handles"] = operation, accepts_itself
        return function

    return mark


def handlers_in(*parts: object) -> dict[str, Handler]:
    """The marked methods of objects, and the marked functions of modules, by operation."""
    handlers = {}
    for member in (getattr(part, name) for part in parts for name in dir(part)):
        if callable(member) and (mark := getattr(member, "handles", None)):
            handlers[mark[0]] = Handler(member, mark[1])
    return handlers

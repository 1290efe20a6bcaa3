"""The one way into the host: check who asks, find the Computer, and call the operation's handler."""

import asyncio
import contextlib
import errno
import time
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from hutch.contract.errors import (
    BackendUnavailableError,
    DiskFullError,
    ForbiddenError,
    HostUnavailableError,
    OutcomeUnknownError,
)
from hutch.contract.operation import Operation
from hutch.contract.shape import Name, convert
from hutch.host import floor, parts, receipts  # noqa: F401 - `parts` fills HANDLERS
from hutch.host.computer import not_found
from hutch.host.guest import GuestLost
from hutch.host.link import LinkLost
from hutch.host.registry import HANDLERS
from hutch.host.request import Request

_WATCHING = frozenset({
    "computers.get", "commands.list", "commands.status", "commands.follow", "processes.list", "processes.scopes",
    "processes.logs", "ports.list", "terminals.list", "limits.usage", "network.get", "backends.list",
})  # fmt: skip
"""Operations that do not keep a Computer awake."""


async def call(operation: Operation, request: Request, asked: Any) -> Any:
    """Perform an operation that has one reply. Once one with an effect has begun, the caller cannot cancel it."""
    if operation.effect == "reads" or operation.mode != "call":
        return await _call(operation, request, asked)
    task = request.core.spawn(_call(operation, request, asked))
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        if task.cancelled():
            raise HostUnavailableError("The host stopped before it could answer. Send the request again.") from None
        raise


async def _call(operation: Operation, request: Request, asked: Any) -> Any:
    handler, careful = HANDLERS[operation.name]
    with _admitted(operation, request):
        if not careful and operation.effect != "reads" and operation.mode == "call" and request.key:
            return await receipts.once(
                request, operation.name, asked, operation.output, lambda: handler(request, asked)
            )
        if not careful and operation.effect != "reads":
            await request.accept()
        return await handler(request, asked)


async def stream(operation: Operation, request: Request, asked: Any) -> AsyncGenerator[Any, None]:
    """Perform an operation whose reply is events or bytes."""
    handler, careful = HANDLERS[operation.name]
    with _admitted(operation, request):
        if not careful and operation.effect != "reads":
            await request.accept()
        async with contextlib.aclosing(handler(request, asked)) as items:
            async for item in items:
                yield item


def _authorize(operation: Operation, request: Request) -> None:
    principal = request.principal
    if operation.admin and principal.computers is not None:
        raise ForbiddenError(f"A token that is limited to named Computers may not call {operation.name}.")
    if not principal.carriage and (request.carriage or operation.name == "commands.input"):
        raise ForbiddenError("This token may not send `env` or `stdin`. Create one with --carriage.")
    if operation.subject == "name":
        convert(request.name, Name)
        if not principal.sees(request.name):
            raise ForbiddenError(f"This token is limited to: {', '.join(sorted(principal.computers or ()))}.")
    elif operation.subject == "computer":
        computer = request.core.computers.get(request.name)
        if computer is None or not principal.sees(request.name):  # The same answer, so that it tells nothing.
            raise not_found(convert(request.name, Name))
        request.computer = computer


@contextlib.contextmanager
def _admitted(operation: Operation, request: Request) -> Iterator[None]:
    """Count the request while it lasts, and put what goes wrong below into the contract's terms."""
    core = request.core
    core.check_open()
    _authorize(operation, request)
    floor.admit(core, operation)
    request.body = request.body and floor.guarded(core, request.body)
    computer = request.computer if operation.subject == "computer" else None
    core.requests += 1
    if computer:
        computer.requests += 1
    try:
        yield
    except (LinkLost, GuestLost) as error:
        lost = f"The guest was lost during {operation.name} ({str(error) or 'it ended'})."
        if operation.effect == "reads":
            raise BackendUnavailableError(f"{lost} Try again.") from None
        raise OutcomeUnknownError(f"{lost} It may have taken effect: check before you repeat it.") from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise DiskFullError(f"The disk that holds {core.home} is full. Free some space and try again.") from None
    finally:
        core.requests -= 1
        core.used_at = time.monotonic()
        if computer:
            computer.requests -= 1
            if operation.name not in _WATCHING:
                computer.touch()

"""The one way into the host: apply the policy in an operation's row, find the Computer, and call the handler."""

import asyncio
import contextlib
import errno
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from hutch.backends import shortages
from hutch.contract.errors import (
    BackendUnavailableError,
    DiskFullError,
    ForbiddenError,
    HostUnavailableError,
    HutchError,
    OutcomeUnknownError,
)
from hutch.contract.operation import Operation
from hutch.contract.shape import Name, convert
from hutch.host.core.errors import GuestLost, no_such_computer
from hutch.host.core.handlers import Handler
from hutch.host.core.receipts import Receipts
from hutch.host.core.request import Request
from hutch.host.core.status import Status
from hutch.host.core.tasks import Tasks


class Subject(Protocol):
    """A Computer, as far as dispatch knows it."""

    def in_use(self, keeps_awake: bool) -> contextlib.AbstractContextManager[None]: ...


class Dispatcher:
    def __init__(
        self, handlers: Mapping[str, Handler], home: Path, status: Status, tasks: Tasks, receipts: Receipts,
        find_computer: Callable[[str], Subject | None], require_free_space: Callable[[], None],
    ) -> None:  # fmt: skip
        self.handlers = handlers
        self._home, self._status, self._tasks, self._receipts = home, status, tasks, receipts
        self._find_computer, self._require_free_space = find_computer, require_free_space

    async def call(self, operation: Operation, request: Request, asked: Any) -> Any:
        """Perform an operation that has one reply. Once one with an effect has begun, the caller cannot cancel it."""
        if operation.effect == "reads" or operation.mode != "call":
            return await self._call(operation, request, asked)
        task = self._tasks.spawn(self._call(operation, request, asked))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            if task.cancelled():
                raise HostUnavailableError("The host stopped before it could answer. Send the request again.") from None
            raise

    async def _call(self, operation: Operation, request: Request, asked: Any) -> Any:
        handler, accepts_itself = self.handlers[operation.name]
        with self._admitted(operation, request) as subject:
            if not accepts_itself and operation.effect != "reads":
                if operation.mode == "call" and request.key:

                    async def run() -> Any:
                        # In here, so that the receipt stays if the outcome is unknown.
                        with self._machine_faults(operation, repeatable=operation.effect != "once"):
                            return await handler(request, *subject, asked)

                    return await self._receipts.once(request, operation.name, asked, operation.output, run)
                await request.accept()
            return await handler(request, *subject, asked)

    async def stream(self, operation: Operation, request: Request, asked: Any) -> AsyncGenerator[Any, None]:
        """Perform an operation whose reply is events or bytes."""
        handler, accepts_itself = self.handlers[operation.name]
        with self._admitted(operation, request) as subject:
            if not accepts_itself and operation.effect != "reads":
                await request.accept()
            async with contextlib.aclosing(handler(request, *subject, asked)) as items:
                async for item in items:
                    yield item

    @contextlib.contextmanager
    def _admitted(self, operation: Operation, request: Request) -> Iterator[tuple[Subject, ...]]:
        """Count the request while it lasts, and put what goes wrong below into the contract's terms."""
        self._status.check_open()
        computer = self._authorize(operation, request)
        request.body = request.body and self._while_there_is_room(request.body)
        try:
            with (
                self._machine_faults(operation, repeatable=operation.effect != "once" or bool(request.key)),
                self._status.in_use(),
                computer.in_use(operation.keeps_awake) if computer else contextlib.nullcontext(),
            ):
                if operation.adds_to_disk:
                    self._check_floor(operation, request)
                yield (computer,) if computer else ()
        except GuestLost as error:
            lost = f"The guest was lost during {operation.name} ({error})."
            if operation.effect == "reads":
                raise BackendUnavailableError(f"{lost} Try again.") from None
            raise OutcomeUnknownError(f"{lost} It may have taken effect: check before you repeat it.") from None

    def _check_floor(self, operation: Operation, request: Request) -> None:
        """A call may have a receipt. It is checked just before its first effect, so that a replay gets its reply."""
        on_accept = request.on_accept

        def check_and_accept() -> Any:
            self._require_free_space()
            return on_accept() if on_accept else None

        if operation.mode == "call":
            request.on_accept = check_and_accept
        else:
            self._require_free_space()

    @contextlib.contextmanager
    def _machine_faults(self, operation: Operation, repeatable: bool) -> Iterator[None]:
        """Say what has gone wrong with the host's machine. `repeatable`: the same request could not act twice."""
        try:
            yield
        except (OSError, MemoryError, RuntimeError) as error:
            if explained := self._explain(error, operation, repeatable):
                raise explained from None
            raise

    def _explain(self, error: Exception, operation: Operation, repeatable: bool) -> HutchError | None:
        number = error.errno if isinstance(error, OSError) else None
        if shortages.is_disk_full(error):
            return DiskFullError(f"The disk that holds {self._home} is full. Free some space and try again.")
        if number == errno.EIO:
            cause = f"The disk that holds {self._home} gave an I/O error during {operation.name}."
        elif lacking := shortages.lacking(error):
            cause = f"The host ran out of {lacking} during {operation.name}."
        else:
            return None
        if operation.effect == "reads":
            return HostUnavailableError(f"{cause} Nothing was changed. Try again.")
        if repeatable and number != errno.EIO:
            return HostUnavailableError(f"{cause} It may be partly done. The same request is safe to send again.")
        return OutcomeUnknownError(f"{cause} It may have taken effect: check before you repeat it.")

    def _authorize(self, operation: Operation, request: Request) -> Subject | None:
        principal = request.principal
        if operation.access != "any" and principal.computers is not None:
            raise ForbiddenError(f"A token that is limited to named Computers may not call {operation.name}.")
        if operation.access == "owner" and principal.token:
            raise ForbiddenError(f"Only the home's owner and the host's own token may call {operation.name}.")
        if not principal.carriage and (request.carriage or operation.needs_carriage):
            raise ForbiddenError("This token may not send `env` or `stdin`. Create one with --carriage.")
        if operation.subject == "name":
            convert(request.name, Name)
            if not principal.sees(request.name):
                raise ForbiddenError(f"This token is limited to: {', '.join(sorted(principal.computers or ()))}.")
        elif operation.subject == "computer":
            computer = self._find_computer(request.name)
            if computer is None or not principal.sees(request.name):  # One answer, so that a name cannot be probed.
                raise no_such_computer(convert(request.name, Name))
            return computer
        return None

    async def _while_there_is_room(self, body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        async for piece in body:
            self._require_free_space()
            yield piece

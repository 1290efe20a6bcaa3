"""The hooks by which embedding code lends something to an invocation for just as long as it lives.

Every `open` gets its `close`. A row in the ledger's `leases` says that one is owed: it is on disk before `open` runs
and stays until `close` has returned, so neither a crash nor a hook that fails can lose it.
"""

import asyncio
import concurrent.futures
import contextlib
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from hutch.contract.errors import BackendUnavailableError, HutchError
from hutch.contract.seam import Carriage, CloseReason, Invocation
from hutch.contract.shape import encode
from hutch.host.core.tasks import Tasks
from hutch.host.ledger import Ledger, Statement

log = logging.getLogger("hutch")


@dataclass(frozen=True)
class Hooks:
    """A hook may be a plain function, which gets a thread, or a coroutine function, which runs on the host's loop."""

    open: Callable[[Invocation, Any], Carriage | Awaitable[Carriage | None] | None] | None = None
    """Just before a new invocation is dispatched. If it raises or times out, nothing is run."""
    renew: Callable[[Invocation, Any], object] | None = None
    """When a caller observes the invocation and the guest has just confirmed that it lives."""
    close: Callable[[Invocation, Any, CloseReason], object] | None = None
    """After every `open`. It is called again until it returns in time, so it must be safe to repeat."""
    timeout_ms: int = 10_000


class HookCaller:
    def __init__(self, hooks: Hooks | None, ledger: Ledger, tasks: Tasks) -> None:
        self.ledger, self.tasks = ledger, tasks
        self.closing: set[asyncio.Task[None]] = set()
        self._hooks = hooks

    def session(self, computer_id: int, invocation: Invocation, context: Any) -> "HookSession | None":
        return HookSession(self, self._hooks, computer_id, invocation, context) if self._hooks else None

    async def close_inherited(self) -> None:
        """Call `close` for each invocation that an earlier host left open."""
        if self._hooks:
            await self.ledger.write(("UPDATE leases SET reason = 'reconstructed' WHERE reason IS NULL", ()))
            for computer_id, name, kind, context, reason in self.ledger.read("SELECT * FROM leases"):
                if session := self.session(computer_id, Invocation(name, kind), msgspec.json.decode(context)):
                    session.close_later(reason)

    async def let_closes_finish(self) -> None:
        if self.closing:
            await asyncio.wait(self.closing, timeout=2)


class HookSession:
    """The calls to the hooks for one invocation."""

    def __init__(
        self, caller: HookCaller, hooks: Hooks, computer_id: int, invocation: Invocation, context: Any
    ) -> None:
        self._caller, self._hooks, self._invocation, self._context = caller, hooks, invocation, encode(context)
        self._row = computer_id, invocation.id
        self._renewing: asyncio.Task[None] | None = None
        self._ended = False

    def beginning(self) -> Statement:
        """To commit with the invocation's record."""
        row = *self._row, self._invocation.kind, self._context
        return "INSERT OR REPLACE INTO leases VALUES (?, ?, ?, ?, NULL)", row

    def ending(self, reason: CloseReason) -> Statement:
        """To commit with the invocation's end. Call `close` after it."""
        return "UPDATE leases SET reason = ? WHERE computer = ? AND id = ?", (reason, *self._row)

    async def open(self, carriage: Carriage | None) -> Carriage | None:
        """The caller's carriage with the hook's on top."""
        if not self._hooks.open:
            return carriage
        try:
            lent = await self._run(self._hooks.open, late=lambda: self.close_later("refused_start"))
            if lent is not None and not isinstance(lent, Carriage):
                raise TypeError("`open` must return a Carriage or None")
        except HutchError:
            raise
        except Exception as error:  # Its text could hold a secret, so only the embedding code gets it, as the cause.
            raise BackendUnavailableError(
                f"The `open` hook failed ({type(error).__name__}). Nothing was run."
            ) from error
        if not (lent and carriage):
            return lent or carriage
        return Carriage(
            carriage.env | lent.env, carriage.stdin if lent.stdin is None else lent.stdin, carriage.open_stdin
        )

    async def renew(self) -> None:
        """Observers share a renewal that is under way, and none waits for more than a second."""
        if self._hooks.renew and not self._ended:
            if not self._renewing or self._renewing.done():
                self._renewing = self._caller.tasks.spawn(self._renew(self._hooks.renew))
            await asyncio.wait([self._renewing], timeout=1)

    async def _renew(self, hook: Callable[..., object]) -> None:
        try:
            await self._run(hook)
        except Exception as error:
            log.warning("the renew hook of %s failed: %s", self._invocation.id, type(error).__name__)

    async def close(self, reason: CloseReason) -> None:
        """Waits up to a second, so that a reply usually follows a prompt `close` and never waits for a stuck one."""
        self._ended = True
        await asyncio.wait([self.close_later(reason)], timeout=1)

    def close_later(self, reason: CloseReason) -> "asyncio.Task[None]":
        closings = self._caller.closing
        closings.add(task := self._caller.tasks.spawn(self._close(reason)))
        task.add_done_callback(closings.discard)
        return task

    async def _close(self, reason: CloseReason) -> None:
        if self._renewing:
            await asyncio.wait([self._renewing])
        pause = 0.1
        while self._hooks.close:
            try:
                await self._run(self._hooks.close, reason)
                break
            except Exception as error:
                log.warning("the close hook of %s failed: %s", self._invocation.id, type(error).__name__)
            await asyncio.sleep(pause := min(pause * 2, 300))
        delete = "DELETE FROM leases WHERE computer = ? AND id = ? AND reason IS NOT NULL"
        await self._caller.ledger.write_when_possible((delete, self._row))

    async def _run(self, hook: Callable[..., Any], *more: Any, late: Callable[[], object] | None = None) -> Any:
        """A hook that awaits a cancelled task raises CancelledError, which must not pass for the host's closing."""
        try:
            return await self._run_in_time(hook, more, late)
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError("the hook was cancelled") from error

    async def _run_in_time(
        self, hook: Callable[..., Any], more: tuple[Any, ...], late: Callable[[], object] | None
    ) -> Any:
        """Call a hook within the time limit. A thread cannot be stopped: `late` is called if it returns after all."""
        arguments = self._invocation, msgspec.json.decode(self._context), *more
        async with asyncio.timeout(self._hooks.timeout_ms / 1000):
            if inspect.iscoroutinefunction(hook):
                return await hook(*arguments)
            done: concurrent.futures.Future[Any] = concurrent.futures.Future()
            done.set_running_or_notify_cancel()
            threading.Thread(target=_call, args=(done, hook, arguments), name="hutch-hook", daemon=True).start()
            returned = asyncio.wrap_future(done)
            try:
                result = await asyncio.shield(returned)
            except asyncio.CancelledError:
                returned.add_done_callback(lambda _: returned.exception() or (late and late()))
                raise
            return await result if inspect.isawaitable(result) else result


def _call(done: "concurrent.futures.Future[Any]", hook: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    with contextlib.suppress(RuntimeError):  # The host's loop has closed meanwhile.
        try:
            result = hook(*arguments)
        except Exception as error:
            done.set_exception(error)
        else:
            done.set_result(result)

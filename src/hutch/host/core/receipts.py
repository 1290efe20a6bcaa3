"""Receipts: how an operation that is not harmless to repeat runs once, however often its request is sent."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

import msgspec

from hutch.contract.errors import HutchError, InvalidRequestError, OutcomeUnknownError, RequestConflictError
from hutch.contract.shape import without_added
from hutch.host.core.admission import AdmissionWindow, digest_of
from hutch.host.core.locks import Locks
from hutch.host.core.request import Request
from hutch.host.core.tasks import Tasks
from hutch.host.ledger import Ledger, Statement

T = TypeVar("T")

_KEPT_REPLIES = 10_000


class _Row(NamedTuple):
    digest: bytes
    reply: bytes | None


class Receipt:
    """One request's receipt. With no Idempotency-Key there is nothing to keep, and every method does nothing."""

    def __init__(
        self, find: Callable[[str], _Row | None], window: AdmissionWindow, lock: asyncio.Lock, key: str | None,
        digest: bytes,
    ) -> None:  # fmt: skip
        self.lock = lock
        """Hold it from `replay` to `keep`, so that a retry waits for the first request."""
        self._find, self._window, self._key, self.digest = find, window, key, digest

    def replay(self, shape: type[T]) -> T | None:
        """The reply that the first request got; None if this is the first."""
        if not self._key:
            return None
        if (row := self._find(self._key)) is None:
            self._window.check_not_future(self._key, "Idempotency-Key")
            if self._window.has_expired(self._key):
                raise InvalidRequestError("`Idempotency-Key` is more than 24 hours old, so nothing was done.")
            return None
        if row.digest != self.digest:
            raise RequestConflictError("This Idempotency-Key was used for another request. Mint a new one.")
        if row.reply is None:
            raise OutcomeUnknownError("This request was begun, and its outcome is not known. Check what took effect.")
        return msgspec.json.decode(row.reply, type=shape)

    def keep(self, reply: Any) -> list[Statement]:
        """Statements that record the reply, or with None that the operation has begun."""
        row = self._key, self.digest, None if reply is None else msgspec.json.encode(reply)
        return [("INSERT OR REPLACE INTO receipts VALUES (?, ?, ?)", row)] if self._key else []

    def void(self) -> list[Statement]:
        """Statements that record that nothing happened after all."""
        return [("DELETE FROM receipts WHERE key = ?", (self._key,))] if self._key else []


class Receipts:
    def __init__(self, ledger: Ledger, tasks: Tasks, window: AdmissionWindow) -> None:
        self._ledger, self._tasks, self._window = ledger, tasks, window
        self._locks = Locks()
        self._unwritten: dict[str, _Row | None] = {}
        """Outcomes that the ledger would not take, where it says only that the request was begun. None is void."""

    def _find(self, key: str) -> _Row | None:
        if key in self._unwritten:
            return self._unwritten[key]
        row = self._ledger.one("SELECT digest, reply FROM receipts WHERE key = ?", key)
        return _Row(*row) if row else None

    def of(self, request: Request, operation: str, asked: Any) -> Receipt:
        digest = digest_of(operation, request.name, request.principal.token, without_added(asked))
        lock = self._locks[request.key] if request.key else asyncio.Lock()
        return Receipt(self._find, self._window, lock, request.key, digest)

    async def once(
        self, request: Request, operation: str, asked: Any, shape: type[T], run: Callable[[], Awaitable[T]],
        resume: Callable[[], Awaitable[T]] | None = None,
    ) -> T:  # fmt: skip
        """Run a handler between two writes of its receipt. A refusal voids the receipt; any other error leaves it.

        `resume` is for a handler that can find out what became of a request that was begun. It runs in place of `run`.
        """
        receipt, key = self.of(request, operation, asked), request.key or ""
        async with receipt.lock:
            try:
                if (reply := receipt.replay(shape)) is not None:
                    return reply
            except OutcomeUnknownError:
                if resume is None:
                    raise
                run = resume
            await request.accept()
            await self._ledger.write(*receipt.keep(None))
            self._unwritten.pop(key, None)
            try:
                reply = await run()
            except (HutchError, OSError) as error:
                if not isinstance(error, OutcomeUnknownError):
                    await self._conclude(key, receipt, None, receipt.void())
                raise
            await self._conclude(key, receipt, _Row(receipt.digest, msgspec.json.encode(reply)), receipt.keep(reply))
            return reply

    async def _conclude(self, key: str, receipt: Receipt, row: _Row | None, statements: list[Statement]) -> None:
        """The caller gets the true outcome even if the ledger fails now. It is written when the ledger is back."""

        async def write_late() -> None:
            async with receipt.lock:  # So that a retry of a voided request is not under way.
                if self._unwritten.get(key, False) is row:
                    await self._ledger.write(*statements)
                    del self._unwritten[key]

        try:
            await self._ledger.write(*statements)
        except HutchError:
            self._unwritten[key] = row
            self._tasks.spawn_until_done(write_late)

    async def forget_old(self) -> None:
        ledger = self._ledger
        if newest := ledger.read("SELECT max(key) FROM receipts WHERE key < ?", self._window.oldest_id())[0][0]:
            await ledger.write(self._window.close_behind(newest), ("DELETE FROM receipts WHERE key <= ?", (newest,)))
        stale = "rowid <= (SELECT max(rowid) FROM receipts) - ? AND reply IS NOT NULL"
        if ledger.one(f"SELECT 1 FROM receipts WHERE {stale} LIMIT 1", _KEPT_REPLIES):
            await ledger.write((f"UPDATE receipts SET reply = NULL WHERE {stale}", (_KEPT_REPLIES,)))

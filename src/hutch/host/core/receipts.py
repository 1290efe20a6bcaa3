"""Receipts: how an operation that is not harmless to repeat runs once, however often its request is sent."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec

from hutch.contract.errors import InvalidRequestError, OutcomeUnknownError, RequestConflictError
from hutch.contract.shape import without_added
from hutch.host.core.admission import AdmissionWindow, digest_of
from hutch.host.core.errors import GuestLost
from hutch.host.core.locks import Locks
from hutch.host.core.request import Request
from hutch.host.ledger import Ledger, Statement

T = TypeVar("T")

_KEPT_REPLIES = 10_000


class Receipt:
    """One request's receipt. With no Idempotency-Key there is nothing to keep, and every method does nothing."""

    def __init__(
        self, ledger: Ledger, window: AdmissionWindow, lock: asyncio.Lock, key: str | None, digest: bytes
    ) -> None:
        self.lock = lock
        """Hold it from `replay` to `keep`, so that a retry waits for the first request."""
        self._ledger, self._window, self._key, self._digest = ledger, window, key, digest

    def replay(self, shape: type[T]) -> T | None:
        """The reply that the first request got; None if this is the first."""
        if not self._key:
            return None
        row = self._ledger.one("SELECT digest, reply FROM receipts WHERE key = ?", self._key)
        if row is None:
            self._window.check_not_future(self._key, "Idempotency-Key")
            if self._window.has_expired(self._key):
                raise InvalidRequestError("`Idempotency-Key` is more than 24 hours old, so nothing was done.")
            return None
        if row["digest"] != self._digest:
            raise RequestConflictError("This Idempotency-Key was used for another request. Mint a new one.")
        if row["reply"] is None:
            raise OutcomeUnknownError("This request was begun, and its outcome is not known. Check what took effect.")
        return msgspec.json.decode(row["reply"], type=shape)

    def keep(self, reply: Any) -> list[Statement]:
        """Statements that record the reply, or with None that the operation has begun."""
        row = self._key, self._digest, None if reply is None else msgspec.json.encode(reply)
        return [("INSERT OR REPLACE INTO receipts VALUES (?, ?, ?)", row)] if self._key else []

    def void(self) -> list[Statement]:
        """Statements that record that nothing happened after all."""
        return [("DELETE FROM receipts WHERE key = ?", (self._key,))] if self._key else []


class Receipts:
    def __init__(self, ledger: Ledger, window: AdmissionWindow) -> None:
        self._ledger, self._window = ledger, window
        self._locks = Locks()

    def of(self, request: Request, operation: str, asked: Any) -> Receipt:
        digest = digest_of(operation, request.name, request.principal.token, without_added(asked))
        lock = self._locks[request.key] if request.key else asyncio.Lock()
        return Receipt(self._ledger, self._window, lock, request.key, digest)

    async def once(
        self, request: Request, operation: str, asked: Any, shape: type[T], run: Callable[[], Awaitable[T]]
    ) -> T:
        """Run a handler between two writes of its receipt. An error other than an unknown outcome voids the receipt."""
        receipt = self.of(request, operation, asked)
        async with receipt.lock:
            if (reply := receipt.replay(shape)) is not None:
                return reply
            await request.accept()
            await self._ledger.write(*receipt.keep(None))
            try:
                reply = await run()
            except (OutcomeUnknownError, GuestLost):
                raise
            except Exception:
                await self._ledger.write(*receipt.void())
                raise
            await self._ledger.write(*receipt.keep(reply))
            return reply

    async def forget_old(self) -> None:
        ledger = self._ledger
        if newest := ledger.read("SELECT max(key) FROM receipts WHERE key < ?", self._window.oldest_id())[0][0]:
            await ledger.write(self._window.close_behind(newest), ("DELETE FROM receipts WHERE key <= ?", (newest,)))
        stale = "rowid <= (SELECT max(rowid) FROM receipts) - ? AND reply IS NOT NULL"
        if ledger.one(f"SELECT 1 FROM receipts WHERE {stale} LIMIT 1", _KEPT_REPLIES):
            await ledger.write((f"UPDATE receipts SET reply = NULL WHERE {stale}", (_KEPT_REPLIES,)))

"""Receipts: how an operation that is not harmless to repeat runs once, however often its request is sent."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from hutch.contract.errors import InvalidRequestError, OutcomeUnknownError, RequestConflictError
from hutch.contract.ids import now_ms, request_id_from, request_id_time
from hutch.contract.limits import ADMISSION_WINDOW_MS, MAX_CLOCK_LEAD_MS
from hutch.host.ledger import Statement
from hutch.host.link import LinkLost
from hutch.host.registry import on_tidy
from hutch.host.request import Request

if TYPE_CHECKING:
    from hutch.host.core import Core

T = TypeVar("T")

_KEPT_REPLIES = 10_000


def digest_of(*parts: Any) -> bytes:
    """Tells one input from another under the same id."""
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).digest()[:12]


def window_start(core: "Core") -> int:
    """Ids minted before this are expired. It never moves back behind an id that was forgotten, whatever the clock."""
    return max(now_ms() - ADMISSION_WINDOW_MS, core.forgotten_until)


def check_not_future(request_id: str, field: str) -> None:
    if request_id_time(request_id) > now_ms() + MAX_CLOCK_LEAD_MS:
        raise InvalidRequestError(f"`{field}` is more than five minutes in the future. Check the caller's clock.")


class Receipt:
    """One request's receipt. With no Idempotency-Key there is nothing to keep, and every method does nothing."""

    def __init__(self, request: Request, operation: str, asked: Any) -> None:
        self._core = request.core
        self._key = request.key
        self._digest = digest_of(operation, request.name, request.principal.token, asked)

    def replay(self, shape: type[T]) -> T | None:
        """The reply that the first request got; None if this is the first."""
        if not self._key:
            return None
        row = self._core.ledger.one("SELECT digest, reply FROM receipts WHERE key = ?", self._key)
        if row is None:
            check_not_future(self._key, "Idempotency-Key")
            if request_id_time(self._key) < window_start(self._core):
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


async def once(request: Request, operation: str, asked: Any, shape: type[T], run: Callable[[], Awaitable[T]]) -> T:
    """Run a handler between two writes of its receipt. An error other than an unknown outcome voids the receipt."""
    core, receipt = request.core, Receipt(request, operation, asked)
    async with core.naming(f"key:{request.key}"):
        if (reply := receipt.replay(shape)) is not None:
            return reply
        await request.accept()
        await core.ledger.write(*receipt.keep(None))
        try:
            reply = await run()
        except (OutcomeUnknownError, LinkLost, asyncio.CancelledError):
            raise
        except Exception:
            await core.ledger.write(*receipt.void())
            raise
        await core.ledger.write(*receipt.keep(reply))
        return reply


@on_tidy
async def _forget_old_receipts(core: "Core") -> None:
    oldest = request_id_from(window_start(core), bytes(10))
    if newest := core.ledger.read("SELECT max(key) FROM receipts WHERE key < ?", oldest)[0][0]:
        await core.ledger.write(core.forget_until(newest), ("DELETE FROM receipts WHERE key <= ?", (newest,)))
    stale = "rowid <= (SELECT max(rowid) FROM receipts) - ? AND reply IS NOT NULL"
    if core.ledger.one(f"SELECT 1 FROM receipts WHERE {stale} LIMIT 1", _KEPT_REPLIES):
        await core.ledger.write((f"UPDATE receipts SET reply = NULL WHERE {stale}", (_KEPT_REPLIES,)))

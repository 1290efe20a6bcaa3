"""Tokens. Only their hashes are stored; they are random enough that a plain SHA-256 serves."""

import asyncio
import contextlib
import hashlib
import secrets
from collections.abc import Iterator
from typing import Any

import msgspec

from hutch.contract.errors import ConflictError, ForbiddenError
from hutch.contract.shape import Empty
from hutch.contract.tokens import CreatedToken, CreateToken, RevokeToken, TokenInfo, TokenList, TokenRevoked
from hutch.host.core.clock import Clock
from hutch.host.core.handlers import handles
from hutch.host.core.leases import own
from hutch.host.core.locks import Locks
from hutch.host.core.receipts import Receipts
from hutch.host.core.request import Principal, Request
from hutch.host.ledger import Ledger


def hash_of(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


class Tokens:
    def __init__(self, ledger: Ledger, clock: Clock, receipts: Receipts) -> None:
        self._ledger, self._clock, self._receipts = ledger, clock, receipts
        self._names = Locks()
        self._serving: dict[asyncio.Task[Any], str] = {}
        """The tasks that serve a token's requests now, and that token's name."""

    def _all(self, where: str = "", *parameters: Any) -> list[TokenInfo]:
        rows = self._ledger.read(f"SELECT info FROM tokens {where} ORDER BY name", *parameters)
        return [msgspec.json.decode(row[0], type=TokenInfo) for row in rows]

    def _is_valid(self, info: TokenInfo) -> bool:
        return info.expires_at is None or info.expires_at > self._clock.now_ms()

    def principal_of(self, token: str) -> Principal | None:
        for info in filter(self._is_valid, self._all("WHERE hash = ?", hash_of(token))):
            computers = None if info.computers is None else frozenset(info.computers)
            return Principal(info.budget, computers, info.carriage, info.name, info.expires_at)
        return None

    @contextlib.contextmanager
    def cut_off_when_revoked(self, principal: Principal) -> Iterator[None]:
        """Cancel the present task if the principal's token is revoked or expires meanwhile."""
        if not (principal.token and (task := asyncio.current_task())):
            yield
            return
        self._serving[task], expires_at = principal.token, principal.expires_at
        expiry = expires_at and self._clock.call_later((expires_at - self._clock.now_ms()) / 1000, task.cancel)
        try:
            yield
        finally:
            del self._serving[task]
            if expiry:
                expiry.cancel()

    @handles("tokens.create", accepts_itself=True)
    async def create(self, request: Request, asked: CreateToken) -> CreatedToken:
        """A receipt may not hold the secret. So a retry gets a new one, and the one that was lost stops working."""
        if asked.budget.maximum_time_ms > (makers := request.principal.budget.maximum_time_ms):
            raise ForbiddenError(
                f"A token's budget may not exceed its maker's, {makers} ms. Make it on the home's socket."
            )
        receipt = self._receipts.of(request, "tokens.create", asked)
        async with self._names[asked.name]:
            existing = next(filter(self._is_valid, self._all("WHERE name = ?", asked.name)), None)
            if existing != receipt.replay(TokenInfo):
                raise ConflictError(
                    f"The token name {asked.name!r} is or was in use. Revoke it, or choose another name."
                )
            now = self._clock.now_ms()
            expires_at = asked.ttl_ms and now + asked.ttl_ms
            info = existing or TokenInfo(asked.name, asked.computers, asked.budget, asked.carriage, now, expires_at)
            token = f"hutch_{secrets.token_urlsafe(32)}"
            await request.accept()
            row = asked.name, hash_of(token), msgspec.json.encode(info)
            insert = "INSERT OR REPLACE INTO tokens VALUES (?, ?, ?)", row
            await self._ledger.write(insert, *own(request.lease, "token", asked.name), *receipt.keep(info))
        return CreatedToken(**msgspec.structs.asdict(info), token=token)

    @handles("tokens.list")
    async def list_tokens(self, request: Request, _: Empty) -> TokenList:
        return TokenList(list(filter(self._is_valid, self._all())))

    @handles("tokens.revoke")
    async def revoke(self, request: Request, asked: RevokeToken) -> TokenRevoked:
        return TokenRevoked(asked.name, await self.delete(asked.name))

    async def delete(self, name: str) -> bool:
        deleted = await self._ledger.transact(
            lambda db: db.execute("DELETE FROM tokens WHERE name = ?", [name]).rowcount
        )
        for task, served in self._serving.items():
            if served == name:
                task.cancel()
        return bool(deleted)

    async def forget_expired(self) -> None:
        for info in self._all():
            if not self._is_valid(info):
                await self._ledger.write(("DELETE FROM tokens WHERE info = ?", (msgspec.json.encode(info),)))

"""Tokens. Only their hashes are stored; they are random enough that a plain SHA-256 serves."""

import asyncio
import contextlib
import hashlib
import secrets
from collections.abc import Iterator
from typing import Any

import msgspec

from hutch.contract.errors import ConflictError, ForbiddenError
from hutch.contract.ids import now_ms
from hutch.contract.shape import Empty
from hutch.contract.tokens import CreatedToken, CreateToken, RevokeToken, TokenInfo, TokenList, TokenRevoked
from hutch.host.core import Core
from hutch.host.receipts import Receipt
from hutch.host.registry import handles, on_tidy
from hutch.host.request import Principal, Request


class _Users(dict["asyncio.Task[Any]", str]):
    """The tasks that serve a token's requests now, and that token's name."""

    def __init__(self, core: Core) -> None:
        super().__init__()


def hash_of(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _all(core: Core, where: str = "", *parameters: Any) -> list[TokenInfo]:
    rows = core.ledger.read(f"SELECT info FROM tokens {where} ORDER BY name", *parameters)
    return [msgspec.json.decode(row[0], type=TokenInfo) for row in rows]


def _is_valid(info: TokenInfo) -> bool:
    return info.expires_at is None or info.expires_at > now_ms()


def principal_of(core: Core, token: str) -> Principal | None:
    for info in filter(_is_valid, _all(core, "WHERE hash = ?", hash_of(token))):
        computers = None if info.computers is None else frozenset(info.computers)
        return Principal(info.budget, computers, info.carriage, info.name, info.expires_at)
    return None


@contextlib.contextmanager
def cut_off_when_revoked(core: Core, principal: Principal) -> Iterator[None]:
    """Cancel the present task if the principal's token is revoked or expires meanwhile."""
    if not (principal.token and (task := asyncio.current_task())):
        yield
        return
    users, expires_at = core.part(_Users), principal.expires_at
    users[task] = principal.token
    expiry = expires_at and asyncio.get_running_loop().call_later((expires_at - now_ms()) / 1000, task.cancel)
    try:
        yield
    finally:
        del users[task]
        if expiry:
            expiry.cancel()


def _check_may_manage(request: Request) -> None:
    if request.principal.token:
        raise ForbiddenError("Only the home's owner and the host's own token may manage tokens.")


@handles("tokens.create", careful=True)
async def create(request: Request, asked: CreateToken) -> CreatedToken:
    """A receipt may not hold the secret. So a retry gets a new one, and the one that nobody received stops working."""
    _check_may_manage(request)
    core, own = request.core, request.principal.budget.maximum_time_ms
    if asked.budget.maximum_time_ms > own:
        raise ForbiddenError(f"A token's budget may not exceed its maker's, {own} ms. Make it on the home's socket.")
    receipt = Receipt(request, "tokens.create", asked)
    async with core.naming(f"token:{asked.name}"):
        existing = next(filter(_is_valid, _all(core, "WHERE name = ?", asked.name)), None)
        if existing != receipt.replay(TokenInfo):
            raise ConflictError(f"The token name {asked.name!r} is or was in use. Revoke it, or choose another name.")
        expires_at = asked.ttl_ms and now_ms() + asked.ttl_ms
        info = existing or TokenInfo(asked.name, asked.computers, asked.budget, asked.carriage, now_ms(), expires_at)
        token = f"hutch_{secrets.token_urlsafe(32)}"
        await request.accept()
        row = asked.name, hash_of(token), msgspec.json.encode(info)
        await core.ledger.write(("INSERT OR REPLACE INTO tokens VALUES (?, ?, ?)", row), *receipt.keep(info))
    return CreatedToken(**msgspec.structs.asdict(info), token=token)


@handles("tokens.list")
async def list_tokens(request: Request, _: Empty) -> TokenList:
    _check_may_manage(request)
    return TokenList(list(filter(_is_valid, _all(request.core))))


@handles("tokens.revoke")
async def revoke(request: Request, asked: RevokeToken) -> TokenRevoked:
    _check_may_manage(request)
    core = request.core
    deleted = await core.ledger.transact(
        lambda db: db.execute("DELETE FROM tokens WHERE name = ?", [asked.name]).rowcount
    )
    for task, name in core.part(_Users).items():
        if name == asked.name:
            task.cancel()
    return TokenRevoked(asked.name, bool(deleted))


@on_tidy
async def _forget_expired(core: Core) -> None:
    for info in _all(core):
        if not _is_valid(info):
            await core.ledger.write(("DELETE FROM tokens WHERE info = ?", (msgspec.json.encode(info),)))

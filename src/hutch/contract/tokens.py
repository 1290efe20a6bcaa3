"""Tokens: limited keys to a host's TCP address."""

from typing import Annotated

from msgspec import Meta

from hutch.contract.operation import Operation
from hutch.contract.seam import ORDINARY_BUDGET, Budget
from hutch.contract.shape import Empty, Input, Name, Reply


class CreateToken(Input, frozen=True):
    name: Name
    computers: Annotated[tuple[Name, ...], Meta(max_length=1024, description="Null means every Computer.")] | None
    budget: Budget = ORDINARY_BUDGET
    carriage: Annotated[bool, Meta(description="Whether it may send `env` and `stdin`.")] = False
    ttl_ms: Annotated[int, Meta(ge=1, le=2**40)] | None = None


class TokenInfo(Reply, frozen=True):
    name: str
    computers: tuple[str, ...] | None
    budget: Budget
    carriage: bool
    created_at: int
    expires_at: int | None


class CreatedToken(TokenInfo, frozen=True):
    token: Annotated[str, Meta(description="Shown once. The host keeps only its hash.")]


class TokenList(Reply, frozen=True):
    tokens: list[TokenInfo]


class RevokeToken(Input, frozen=True):
    name: Name


class TokenRevoked(Reply, frozen=True):
    name: str
    revoked: bool


OPERATIONS = (
    Operation(
        "tokens.create", CreateToken, CreatedToken, "Create a token that is limited to named Computers.",
        effect="once", subject="host", access="owner", leased=True,
    ),
    Operation("tokens.list", Empty, TokenList, "List tokens, without their secrets.", subject="host", access="owner"),
    Operation(
        "tokens.revoke", RevokeToken, TokenRevoked, "Revoke a token, and close the connections that use it.",
        effect="repeatable", subject="host", destructive=True, access="owner",
    ),
)  # fmt: skip

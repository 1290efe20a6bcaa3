"""`client.tokens`."""

from collections.abc import Sequence

from hutch.client.face import Blocking, Face, blocking
from hutch.client.leases import HeldLease
from hutch.contract import tokens
from hutch.contract.seam import ORDINARY_BUDGET, Budget
from hutch.contract.shape import Empty
from hutch.contract.tokens import CreatedToken, CreateToken, RevokeToken, TokenList, TokenRevoked


class AsyncTokens(Face):
    _operations = tokens.OPERATIONS

    async def create(
        self, name: str, *, computers: Sequence[str] | None, budget: Budget = ORDINARY_BUDGET, carriage: bool = False,
        ttl_ms: int | None = None, temporary: bool = False,
    ) -> CreatedToken:  # fmt: skip
        """A token that reaches only the named `computers`, or every one if that is None. Its secret is shown once.

        A `temporary` one is revoked when this process ends, however it ends.
        """
        names = None if computers is None else (computers,) if isinstance(computers, str) else tuple(computers)
        asked = CreateToken(name, names, budget, carriage, ttl_ms)
        if not temporary:
            return await self._call("tokens.create", asked, CreatedToken)
        held = HeldLease(self._transport)
        async with held.ended_on_failure():
            return await self._call("tokens.create", asked, CreatedToken, lease=held.lease)

    async def list(self) -> TokenList:
        return await self._call("tokens.list", Empty(), TokenList)

    async def revoke(self, name: str) -> TokenRevoked:
        return await self._call("tokens.revoke", RevokeToken(name), TokenRevoked)


class Tokens(Blocking[AsyncTokens]):
    create = blocking(AsyncTokens.create)
    list = blocking(AsyncTokens.list)
    revoke = blocking(AsyncTokens.revoke)

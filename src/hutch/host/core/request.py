"""Who is asking, and what came with the request besides its input."""

import inspect
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from hutch.contract.leases import Lease
from hutch.contract.seam import ORDINARY_BUDGET, OWNER_BUDGET, Budget, Carriage


@dataclass(frozen=True, slots=True)
class Principal:
    budget: Budget = ORDINARY_BUDGET
    computers: frozenset[str] | None = None
    """The only Computers that it can see, if it is limited."""
    carriage: bool = True
    token: str | None = None
    """The name of its token, if that can be revoked."""
    expires_at: int | None = None
    is_owner: bool = False
    """It came with no token at all: by the home's socket, or from the host's own process."""

    def sees(self, name: str) -> bool:
        return self.computers is None or name in self.computers


OWNER = Principal(OWNER_BUDGET, is_owner=True)


@dataclass(slots=True)
class Request:
    principal: Principal
    name: str = ""
    """The Computer's, unless the operation acts on the host."""
    key: str | None = None
    """The Idempotency-Key."""
    carriage: Carriage | None = None
    context: Any = None
    on_accept: Callable[[], Any] | None = None
    body: AsyncIterator[bytes] | None = None
    """An upload's bytes. It raises if they are cut off."""
    lease: Lease | None = None
    """It owns what the request creates."""

    async def accept(self) -> None:
        """Call this just before the first lasting effect. Only the first call reaches the embedding code."""
        on_accept, self.on_accept = self.on_accept, None
        if on_accept and inspect.isawaitable(accepting := on_accept()):
            await accepting

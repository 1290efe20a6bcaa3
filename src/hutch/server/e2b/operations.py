"""Performing the host's operations for whoever has the home's E2B key, and making credentials from that key."""

import hmac
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any, TypeVar

from hutch.contract.errors import InvalidRequestError
from hutch.contract.seam import Budget, Carriage
from hutch.contract.shape import Empty, checked
from hutch.contract.table import OPERATIONS
from hutch.host.core.request import Principal, Request
from hutch.host.wiring import Host

T = TypeVar("T")
LONGEST_MS = 2_000_000_000
"""23 days: what a command with no timeout gets. A guest's timer holds little more."""
_PRINCIPAL = Principal(Budget(LONGEST_MS))
_NOTHING = Empty()


def same(given: str | None, expected: str) -> bool:
    return hmac.compare_digest((given or "").encode(errors="replace"), expected.encode())


def made(shape: Callable[..., T], *fields: Any, **named: Any) -> T:
    """An operation's input, from a request's text, and held to the contract."""
    try:
        return checked(shape(*fields, **named))
    except ValueError as error:
        raise InvalidRequestError(f"{error}.") from None


class Operations:
    """Inputs are not checked here. Whoever makes one from a request's text does so with `made`."""

    def __init__(self, host: Host, key: str) -> None:
        self.host, self.key = host, key

    def token(self, purpose: str, subject: str) -> str:
        """It follows from the key, so it is never stored, and is the same after a restart."""
        return hmac.digest(self.key.encode(), f"{purpose}:{subject}".encode(errors="replace"), "sha256").hex()

    async def call(
        self, operation: str, name: str = "", asked: Any = _NOTHING, *, carriage: Carriage | None = None,
        body: AsyncIterator[bytes] | None = None,
    ) -> Any:  # fmt: skip
        request = Request(_PRINCIPAL, name, carriage=carriage, body=body)
        return await self.host.dispatcher.call(OPERATIONS[operation], request, asked)

    def stream(
        self, operation: str, name: str, asked: Any, carriage: Carriage | None = None
    ) -> AbstractAsyncContextManager[AsyncGenerator[Any, None]]:
        request = Request(_PRINCIPAL, name, carriage=carriage)
        return aclosing(self.host.dispatcher.stream(OPERATIONS[operation], request, asked))

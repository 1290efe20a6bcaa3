"""Tickets for downloads. A browser streams a reply to disk only if it follows a link, and a link has no headers."""

import secrets
import time
from typing import Any, NamedTuple

from hutch.contract.errors import NotFoundError
from hutch.contract.operation import Operation

PREFERENCE = "ticket"
"""With `Prefer: ticket`, a download is answered with the path at which one GET gets it."""
PATH = "/v1/tickets/"
_SECONDS = 60
_MOST = 256


class Ticket(NamedTuple):
    token: str
    """It is checked again, so a ticket does not outlast it."""
    operation: Operation
    name: str
    asked: Any


class Tickets:
    def __init__(self) -> None:
        self._issued: dict[str, tuple[float, Ticket]] = {}

    def issue(self, ticket: Ticket) -> str:
        if len(self._issued) >= _MOST:
            del self._issued[next(iter(self._issued))]
        self._issued[path := PATH + secrets.token_urlsafe(32)] = time.monotonic() + _SECONDS, ticket
        return path

    def redeem(self, path: str) -> Ticket:
        found = self._issued.pop(path, None)
        if found is None or found[0] < time.monotonic():
            raise NotFoundError(f"A ticket works once, within {_SECONDS} seconds. Ask for the download again.")
        return found[1]

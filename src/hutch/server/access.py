"""Who a request on TCP comes from."""

import hmac
import os
import secrets
from pathlib import Path

from aiohttp import web

from hutch.contract.errors import ForbiddenError, UnauthorizedError
from hutch.host.core.request import Principal
from hutch.host.core.tokens import Tokens, hash_of
from hutch.server.tickets import Tickets

SUBPROTOCOL = "hutch"
_BEARER_SUBPROTOCOL = "hutch.bearer."
"""A browser cannot set a WebSocket's headers, so it offers `hutch` and this with its token appended."""


def kept_token(home: Path) -> str:
    """The home's own token, made on first use."""
    path = home / "token"
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+") as file:
        if not (token := file.read().strip()):
            file.write((token := secrets.token_urlsafe(32)) + "\n")
        return token


class Authenticator:
    def __init__(self, tokens: Tokens, token: str) -> None:
        self._tokens, self._hash = tokens, hash_of(token)
        self.tickets = Tickets()

    def admit(self, request: web.BaseRequest, token: str = "") -> Principal:
        """By `token`, or else by the one that the request presents."""
        origin = request.headers.get("Origin")
        if origin is not None and origin.partition("://")[2].lower() != request.host.lower():
            raise ForbiddenError("Pages of another origin may not call this host.")
        if token := token or presented(request):
            if hmac.compare_digest(hash_of(token), self._hash):
                return Principal()
            if principal := self._tokens.principal_of(token):
                return principal
        raise UnauthorizedError(
            "Send `Authorization: Bearer TOKEN`, with the host's HUTCH_TOKEN, the `token` file in its home, or a token "
            "from `hutch token create` that has not expired or been revoked."
        )


def presented(request: web.BaseRequest) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token.strip()
    return request.headers.get("Sec-WebSocket-Protocol", "").partition(_BEARER_SUBPROTOCOL)[2].split(",")[0].strip()

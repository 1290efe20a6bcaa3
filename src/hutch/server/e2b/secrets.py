"""Secrets, which are Hutch's own. One that is made here has no hosts, so it goes only where a rule names it."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta

from hutch.contract.errors import ConflictError, InvalidRequestError, NotFoundError
from hutch.contract.network import SetHeaderRules
from hutch.contract.secrets import DeleteSecret, SecretInfo, SetSecret
from hutch.host.core.locks import Locks
from hutch.host.network.secrets.store import info_of
from hutch.server.e2b import wire
from hutch.server.e2b.network import Rule
from hutch.server.e2b.operations import Operations, made
from hutch.server.e2b.wire import Message, reply, time_text

_PLACEHOLDER = re.compile(r"\$\{(e2b\.)?secrets\.[^{}]*\}")
_RANDOMIZED = "hutch.e2b.randomized"
"""A label of those that are not to be found by their names."""


class _Set(Message):
    value: str
    name: str = ""
    metadata: dict[str, str] | None = None
    randomized_placeholder: bool | None = None


class _List(Message):
    limit: Annotated[int, Meta(ge=1)] = 100
    next_token: str = ""


class Secrets:
    def __init__(self, operations: Operations) -> None:
        self._operations, self._changing = operations, Locks()
        self.routes: wire.Routes = {
            "POST /secrets": self._create,
            "GET /secrets": self._list,
            "GET /secrets/*": self._get,
            "POST /secrets/*": self._update,
            "DELETE /secrets/*": self._delete,
        }

    async def _all(self) -> dict[str, SecretInfo]:
        return {secret.name: secret for secret in (await self._operations.call("secrets.list")).secrets}

    def _find(self, name: str) -> SecretInfo:
        if not (secret := info_of(self._operations.host.home.ledger, name)):
            raise NotFoundError(f"The secret {name[:128]!r} was not found.")
        return secret

    def _placeholder(self, secret: SecretInfo) -> str:
        if _RANDOMIZED not in secret.labels:
            return f"${{e2b.secrets.{secret.name}}}"
        return f"${{e2b.secrets.v2.{self._operations.token('secret', f'{secret.name}:{secret.created_at}')[:32]}}}"

    async def header_rules(self, rules: Mapping[str, list[Rule]]) -> SetHeaderRules:
        names = {self._placeholder(secret): name for name, secret in (await self._all()).items()} if rules else {}

        def refer(found: re.Match[str]) -> str:
            if found[0] not in names:
                raise InvalidRequestError(f"A rule has {found[0][:200]}, which is no secret's placeholder. Create it.")
            return f"${{secrets.{names[found[0]]}}}"

        headers = {
            host: {name: _PLACEHOLDER.sub(refer, text) for rule in its for name, text in rule.transform.headers.items()}
            for host, its in rules.items()
        }
        return made(SetHeaderRules, headers)

    def _described(self, secret: SecretInfo) -> dict[str, Any]:
        return {
            "secretID": secret.name, "name": secret.name, "currentVersion": secret.version,
            "metadata": {key: value for key, value in secret.labels.items() if key != _RANDOMIZED},
            "createdAt": time_text(secret.created_at), "updatedAt": time_text(secret.updated_at),
            "placeholder": self._placeholder(secret), "randomizedPlaceholder": _RANDOMIZED in secret.labels,
        }  # fmt: skip

    async def _create(self, http: web.BaseRequest) -> web.Response:
        asked = await wire.read(http, _Set)
        labels = (asked.metadata or {}) | ({_RANDOMIZED: ""} if asked.randomized_placeholder else {})
        new = made(SetSecret, asked.name, asked.value, (), labels=labels)
        async with self._changing[new.name]:
            if info_of(self._operations.host.home.ledger, new.name):
                raise ConflictError(f"There is a secret {new.name} already. Update it.")
            return reply(self._described(await self._operations.call("secrets.set", "", new)), 201)

    async def _update(self, http: web.BaseRequest, name: str) -> web.Response:
        asked = await wire.read(http, _Set)
        async with self._changing[name]:
            old = self._find(name)
            kept = {key: value for key, value in old.labels.items() if asked.metadata is None or key == _RANDOMIZED}
            new = made(SetSecret, name, asked.value, old.hosts, old.headers, (asked.metadata or {}) | kept)
            return reply(self._described(await self._operations.call("secrets.set", "", new)))

    async def _list(self, http: web.BaseRequest) -> web.Response:
        asked = wire.query(http, _List)
        found = [secret for name, secret in (await self._all()).items() if name > asked.next_token]
        return wire.page(found, asked.limit, lambda secret: secret.name, self._described)

    async def _get(self, http: web.BaseRequest, name: str) -> web.Response:
        return reply(self._described(self._find(name)))

    async def _delete(self, http: web.BaseRequest, name: str) -> web.Response:
        async with self._changing[name]:
            await self._operations.call("secrets.delete", "", DeleteSecret(self._find(name).name))
        return reply()

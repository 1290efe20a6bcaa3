"""`client.secrets`."""

from collections.abc import Mapping, Sequence

from hutch.client.face import Blocking, Face, blocking
from hutch.contract import secrets
from hutch.contract.secrets import (
    DEFAULT_SECRET_HEADERS,
    DeleteSecret,
    SecretDeleted,
    SecretInfo,
    SecretList,
    SetSecret,
)
from hutch.contract.shape import Empty, convert


def _several(texts: Sequence[str]) -> Sequence[str]:
    return (texts,) if isinstance(texts, str) else texts


class AsyncSecrets(Face):
    _operations = secrets.OPERATIONS

    async def set(
        self, name: str, value: str, *, hosts: Sequence[str], headers: Sequence[str] = DEFAULT_SECRET_HEADERS,
        labels: Mapping[str, str] | None = None,
    ) -> SecretInfo:  # fmt: skip
        """Store or replace a secret. The proxy puts it in those `headers` only, and only on TLS to those `hosts`."""
        given = {"name": name, "value": value, "hosts": _several(hosts), "headers": _several(headers)}
        asked = convert(given | {"labels": dict(labels or {})}, SetSecret)
        return await self._call("secrets.set", asked, SecretInfo)

    async def list(self) -> list[SecretInfo]:
        """Every secret, by name, without its value."""
        return (await self._call("secrets.list", Empty(), SecretList)).secrets

    async def delete(self, name: str) -> SecretDeleted:
        return await self._call("secrets.delete", DeleteSecret(name), SecretDeleted)


class Secrets(Blocking[AsyncSecrets]):
    set = blocking(AsyncSecrets.set)
    list = blocking(AsyncSecrets.list)
    delete = blocking(AsyncSecrets.delete)

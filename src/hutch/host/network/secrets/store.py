"""The home's secrets, and each Computer's header rules."""

from collections.abc import Callable

import msgspec

from hutch.contract.computers import Plan, secret_variables
from hutch.contract.errors import ForbiddenError, InvalidRequestError, NotFoundError
from hutch.contract.secrets import DeleteSecret, SecretDeleted, SecretInfo, SecretList, SetSecret
from hutch.contract.shape import Empty
from hutch.host.computers.computer import Computer
from hutch.host.core.clock import Clock
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request
from hutch.host.ledger import Ledger
from hutch.host.network.secrets.grants import Rules, Secret, matcher_of, stand_in_of
from hutch.host.network.secrets.vault import Vault

_SECRETS_FILE = "SELECT file FROM secrets WHERE name = ?"


def info_of(ledger: Ledger, name: str) -> SecretInfo | None:
    """As it was set, so `has_value` says nothing."""
    row = ledger.one("SELECT info FROM secrets WHERE name = ?", name)
    return msgspec.json.decode(row[0], type=SecretInfo) if row else None


class Secrets:
    """Its handlers keep no receipt, because a request's hash would let a reader of the ledger test guesses."""

    def __init__(self, ledger: Ledger, clock: Clock, vault: Vault) -> None:
        self._ledger, self._clock, self._vault = ledger, clock, vault
        self._loaded: dict[str, Secret] = {}
        self.on_change: Callable[[], None] = lambda: None

    def get(self, name: str) -> Secret | None:
        """Each is read when it is first needed."""
        if name not in self._loaded:
            for info, file in self._ledger.read("SELECT info, file FROM secrets WHERE name = ?", name):
                self._loaded[name] = Secret(msgspec.json.decode(info, type=SecretInfo), self._vault.read(file))
        return self._loaded.get(name)

    def _find(self, name: str) -> Secret:
        if not (secret := self.get(name)):
            raise NotFoundError(f"There is no secret {name!r}. Store it with `hutch secret set`.")
        return secret

    def check_plan(self, plan: Plan) -> None:
        for name in secret_variables(plan).values():
            if not self._find(name).info.hosts:
                raise InvalidRequestError(f"The secret {name} has no `hosts`, so only a header rule can use it.")

    @handles("secrets.set", accepts_itself=True)
    async def set(self, request: Request, asked: SetSecret) -> SecretInfo:
        matcher_of(asked.hosts)
        value = asked.value.encode()
        async with self._vault.replacing(_SECRETS_FILE, asked.name):
            before, now = self.get(asked.name), self._clock.now_ms()
            version = before.info.version + (before.value != value) if before else 1
            info = SecretInfo(
                asked.name, asked.hosts, asked.headers, asked.labels, stand_in_of(asked.name), version,
                before.info.created_at if before else now, now,
            )  # fmt: skip
            await request.accept()
            row = asked.name, msgspec.json.encode(info), await self._vault.write(value)
            await self._ledger.write(("INSERT OR REPLACE INTO secrets VALUES (?, ?, ?)", row))
            self._loaded[asked.name] = Secret(info, value)
            self.on_change()
        return info

    @handles("secrets.list")
    async def list_secrets(self, request: Request, _: Empty) -> SecretList:
        rows, files = self._ledger.read("SELECT info, file FROM secrets ORDER BY name"), self._vault.files()
        found = [(msgspec.json.decode(info, type=SecretInfo), file in files) for info, file in rows]
        return SecretList([msgspec.structs.replace(info, has_value=has_value) for info, has_value in found])

    @handles("secrets.delete")
    async def delete(self, request: Request, asked: DeleteSecret) -> SecretDeleted:
        async with self._vault.replacing(_SECRETS_FILE, asked.name):
            deleted = self.get(asked.name) is not None
            await self._ledger.write(("DELETE FROM secrets WHERE name = ?", (asked.name,)))
            self._loaded.pop(asked.name, None)
            self.on_change()
        return SecretDeleted(asked.name, deleted)

    def rules_of(self, computer: Computer) -> Rules:
        if not (row := self._ledger.one("SELECT hosts, file FROM header_rules WHERE computer = ?", computer.id)):
            return Rules({})
        if content := self._vault.read(row["file"]):
            return Rules(msgspec.json.decode(content))
        return Rules({}, lost=msgspec.json.decode(row["hosts"]))

    def check_rules(self, request: Request, rules: Rules) -> None:
        for _, name in rules.named_secrets():
            if request.principal.token:  # A secret with no hosts would go to a server of the caller's choice.
                raise ForbiddenError("Only the home's owner and the host's own token may name a secret in a rule.")
            self._find(name)

    async def keep_rules(self, computer: Computer, rules: Rules) -> None:
        """A rule's text may be a secret too, so it rests as one does."""
        async with self._vault.replacing("SELECT file FROM header_rules WHERE computer = ?", computer.id):
            if rules.headers:
                file = await self._vault.write(msgspec.json.encode(rules.headers))
                row = computer.id, msgspec.json.encode(list(rules.headers)), file
                await self._ledger.write(("INSERT OR REPLACE INTO header_rules VALUES (?, ?, ?)", row))
            else:
                await self._ledger.write(("DELETE FROM header_rules WHERE computer = ?", (computer.id,)))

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


class Secrets:
    """Its handlers keep no receipt, because a request's hash would let a reader of the ledger test guesses."""

    def __init__(self, ledger: Ledger, clock: Clock, vault: Vault) -> None:
        self._ledger, self._clock, self._vault = ledger, clock, vault
        self._loaded: dict[str, Secret] | None = None
        self.on_change: Callable[[], None] = lambda: None

    def by_name(self) -> dict[str, Secret]:
        if self._loaded is None:
            rows = self._ledger.read("SELECT name, info, file FROM secrets")
            self._loaded = {
                name: Secret(msgspec.json.decode(info, type=SecretInfo), self._vault.read(file))
                for name, info, file in rows
            }
        return self._loaded

    def _find(self, name: str) -> Secret:
        if name not in self.by_name():
            raise NotFoundError(f"There is no secret {name!r}. Store it with `hutch secret set`.")
        return self.by_name()[name]

    def check_plan(self, plan: Plan) -> None:
        for name in secret_variables(plan).values():
            if not self._find(name).info.hosts:
                raise InvalidRequestError(f"The secret {name} has no `hosts`, so only a header rule can use it.")

    @handles("secrets.set", accepts_itself=True)
    async def set(self, request: Request, asked: SetSecret) -> SecretInfo:
        matcher_of(asked.hosts)
        value = asked.value.encode()
        async with self._vault.changing():
            before, now = self.by_name().get(asked.name), self._clock.now_ms()
            version = before.info.version + (before.value != value) if before else 1
            info = SecretInfo(
                asked.name, asked.hosts, asked.headers, asked.labels, stand_in_of(asked.name), version,
                before.info.created_at if before else now, now,
            )  # fmt: skip
            await request.accept()
            row = asked.name, msgspec.json.encode(info), await self._vault.write(value)
            await self._ledger.write(("INSERT OR REPLACE INTO secrets VALUES (?, ?, ?)", row))
            self.by_name()[asked.name] = Secret(info, value)
            self.on_change()
        return info

    @handles("secrets.list")
    async def list_secrets(self, request: Request, _: Empty) -> SecretList:
        secrets = sorted(self.by_name().values(), key=lambda secret: secret.name)
        return SecretList([msgspec.structs.replace(secret.info, has_value=bool(secret.value)) for secret in secrets])

    @handles("secrets.delete")
    async def delete(self, request: Request, asked: DeleteSecret) -> SecretDeleted:
        async with self._vault.changing():
            secrets = self.by_name()
            await self._ledger.write(("DELETE FROM secrets WHERE name = ?", (asked.name,)))
            deleted = secrets.pop(asked.name, None) is not None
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
        async with self._vault.changing():
            if rules.headers:
                file = await self._vault.write(msgspec.json.encode(rules.headers))
                row = computer.id, msgspec.json.encode(list(rules.headers)), file
                await self._ledger.write(("INSERT OR REPLACE INTO header_rules VALUES (?, ?, ?)", row))
            else:
                await self._ledger.write(("DELETE FROM header_rules WHERE computer = ?", (computer.id,)))

"""The secrets and rules of one Computer."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from hutch.contract.computers import secret_variables
from hutch.host.computers.computer import Computer
from hutch.host.computers.guest import Guest
from hutch.host.computers.link import Link
from hutch.host.core.clock import Clock
from hutch.host.network.authority import Authority
from hutch.host.network.connections import Connection
from hutch.host.network.policy import Destination
from hutch.host.network.secrets import grants
from hutch.host.network.secrets.store import Secrets

if TYPE_CHECKING:
    from hutch.host.network.peer import Write

_KEPT_GRANTS = 256


class Holdings:
    def __init__(self, computer: Computer, secrets: Secrets, authority: Authority, clock: Clock) -> None:
        self._secrets, self.authority, self._clock = secrets, authority, clock
        variables = secret_variables(computer.plan)
        self.env = {variable: grants.stand_in_of(name) for variable, name in variables.items()}
        self._given = {grants.stand_in_of(name).encode(): name for name in variables.values()}
        self.rules = secrets.rules_of(computer)
        self._grants: dict[Destination, grants.Grant] = {}

    def _has_any(self) -> bool:
        return bool(self._given or self.rules.headers)

    def grant_at(self, to: Destination) -> grants.Grant:
        """The same object until a secret or a rule changes."""
        if to not in self._grants:
            if len(self._grants) >= _KEPT_GRANTS:
                self._grants.clear()
            self._grants[to] = grants.grant_at(to, self._given.values(), self.rules, self._secrets.get)
        return self._grants[to]

    def forget_grants(self) -> None:
        self._grants.clear()

    def is_outdated(self, connection: Connection) -> bool:
        """A tunnel's next request gets a new value, so most can stay open after a change.

        Not one that is being passed on unread and should now be opened, nor one that used a secret that it has lost.
        """
        if connection.has_grant is None:
            return False
        grant = self.grant_at(connection.to)
        return connection.has_grant != bool(grant) or not connection.secrets <= grant.secrets().keys()

    async def install_trust(self, guest: Guest, link: Link) -> None:
        if self._has_any() and not guest.backend.has_own_network(guest.identity):
            from hutch.host.network.secrets import trust  # Slow to import.

            await trust.install(link, self.authority.certificate(), guest.backend.patience)

    def watching(self, connection: Connection, write: "Write") -> "Write":
        """`write`, which now notes the stand-ins that it is given."""
        if not self._given:
            return write
        from hutch.host.network.secrets.swapping import stand_ins_in

        async def watched(data: bytes) -> None:
            if names := stand_ins_in(data, self._given):
                connection.stand_ins.update(names)
                connection.stand_in_at = self._clock.now_ms()
            await write(data)

        return watched


def unswapped(connections: Iterable[Connection], since_ms: int) -> list[str]:
    """A remark for each stand-in that has gone out as it was."""
    remarks = (
        f"the stand-in for {name} went to {connection.to} as it was. It is swapped only in that secret's headers, "
        "on TLS to its hosts, while it has a value"
        for connection in connections
        if connection.stand_in_at >= since_ms
        for name in connection.stand_ins
    )
    return list(dict.fromkeys(remarks))

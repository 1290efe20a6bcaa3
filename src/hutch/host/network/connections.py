"""What is noted of each connection out of a Computer, for `network.log`."""

from dataclasses import dataclass, field

from hutch.contract.network import NetworkConnection
from hutch.host.network.policy import Destination


@dataclass
class Connection:
    to: Destination
    """As the Computer named it."""
    started_at: int
    ended_at: int | None = None
    allowed: bool = True
    sent: int = 0
    received: int = 0
    secrets: set[str] = field(default_factory=set)
    stand_ins: set[str] = field(default_factory=set)
    """The secrets whose stand-ins went out as they were."""
    stand_in_at: int = 0
    note: str | None = None
    has_grant: bool | None = None
    """For a tunnel: whether a secret or a rule was for its host when it began. None if that cannot matter."""

    def describe(self) -> NetworkConnection:
        return NetworkConnection(
            *self.to, self.allowed, self.started_at, self.ended_at, self.sent, self.received, sorted(self.secrets),
            sorted(self.stand_ins), self.note,
        )  # fmt: skip

"""The hosts that a Computer may reach, the headers that it sends them, and the log of its connections."""

from typing import Annotated

from msgspec import Meta

from hutch.contract.operation import Operation
from hutch.contract.secrets import MAX_SECRET_LENGTH, HostEntry, check_header_names, check_header_text
from hutch.contract.shape import Empty, HeaderName, Input, Name, Reply

MAX_ALLOW_ENTRIES = 256

_Entries = Annotated[tuple[HostEntry, ...], Meta(max_length=MAX_ALLOW_ENTRIES)]


class UpdateNetwork(Input, frozen=True):
    """Applied as one step, in this order."""

    allow: Annotated[_Entries, Meta(description="Replaces the whole list.")] | None = None
    add: _Entries = ()
    remove: _Entries = ()


_Headers = Annotated[dict[HeaderName, Annotated[str, Meta(max_length=MAX_SECRET_LENGTH)]], Meta(max_length=32)]


class SetHeaderRules(Input, frozen=True):
    rules: Annotated[
        dict[HostEntry, _Headers],
        Meta(max_length=64, description="For each host, the headers to set. A value may hold `${secrets.NAME}`."),
    ] = {}
    copy_from: Annotated[Name, Meta(description="Take this Computer's rules instead, as a fork does.")] | None = None

    def __post_init__(self) -> None:
        if self.rules and self.copy_from:
            raise ValueError("give `rules` or `copyFrom`, and not both")
        for headers in self.rules.values():
            check_header_names(headers)
            for name, text in headers.items():
                check_header_text(text, f"the value of {name}")

    def __repr__(self) -> str:
        return f"SetHeaderRules({list(self.rules)}, {self.copy_from!r})"


class NetworkRefusal(Reply, frozen=True):
    host: str
    port: int
    """0 if a look-up of the name was refused."""
    reason: str
    count: int
    last_at: int
    entry: str | None = None
    """What to add to the list for it. None for a look-up of the host's machine, which needs a port."""
    lifted: bool = False
    """The list has changed since, and that reason no longer holds."""


class NetworkState(Reply, frozen=True):
    allow: list[str]
    refused: list[NetworkRefusal]
    """The latest destinations that the proxy refused since the host started, newest first."""
    rules: dict[str, list[str]] = {}
    """For each host, the names of the headers that are set. Their values are never shown."""


class NetworkConnection(Reply, frozen=True):
    host: str
    port: int
    """0 for a look-up that was refused."""
    allowed: bool
    started_at: int
    ended_at: int | None
    sent_bytes: int
    received_bytes: int
    secrets: list[str]
    """Those whose values were sent."""
    stand_ins: list[str]
    """Those whose stand-ins were seen to go out as they were."""
    note: str | None
    """Why it was refused, failed or got no secret."""


class NetworkLog(Reply, frozen=True):
    connections: list[NetworkConnection]
    """The latest since the host started, oldest first."""


OPERATIONS = (
    Operation(
        "network.get", Empty, NetworkState, "List the hosts that a Computer may reach, and recent refusals.",
        keeps_awake=False,
    ),
    Operation(
        "network.update", UpdateNetwork, NetworkState, "Change the hosts that a Computer may reach, at once.",
        effect="repeatable", access="unlimited",
    ),
    Operation(
        "network.set_rules", SetHeaderRules, NetworkState, "Replace the headers that the proxy sets for each host.",
        effect="repeatable", access="unlimited",
    ),
    Operation("network.log", Empty, NetworkLog, "List a Computer's recent connections.", keeps_awake=False),
)  # fmt: skip

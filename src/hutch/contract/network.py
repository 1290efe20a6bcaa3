"""The hosts that a Computer may reach."""

from typing import Annotated

from msgspec import Meta

from hutch.contract.operation import Operation
from hutch.contract.shape import Empty, Input, Reply

MAX_ALLOW_ENTRIES = 256

_Entries = Annotated[tuple[Annotated[str, Meta(min_length=1, max_length=261)], ...], Meta(max_length=MAX_ALLOW_ENTRIES)]


class UpdateNetwork(Input, frozen=True):
    """Applied as one step, in this order."""

    allow: Annotated[_Entries, Meta(description="Replaces the whole list.")] | None = None
    add: _Entries = ()
    remove: _Entries = ()


class NetworkRefusal(Reply, frozen=True):
    host: str
    port: int
    """0 if a look-up of the name was refused."""
    reason: str
    count: int
    last_at: int


class NetworkState(Reply, frozen=True):
    allow: list[str]
    refused: list[NetworkRefusal]
    """The latest destinations that the proxy refused since the host started, newest first."""


OPERATIONS = (
    Operation(
        "network.get", Empty, NetworkState, "List the hosts that a Computer may reach, and recent refusals.",
        keeps_awake=False,
    ),
    Operation(
        "network.update", UpdateNetwork, NetworkState, "Change the hosts that a Computer may reach, at once.",
        effect="repeatable", access="unlimited",
    ),
)  # fmt: skip

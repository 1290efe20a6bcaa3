"""Serving E2B's protocol."""

from typing import Annotated

from msgspec import Meta

from hutch.contract.network import MAX_ALLOW_ENTRIES
from hutch.contract.operation import Operation
from hutch.contract.shape import Input, Reply

_ALLOW = "The most that any sandbox may reach from now on. At first that is *."
_Allow = Annotated[tuple[Annotated[str, Meta(min_length=1, max_length=261)], ...], Meta(max_length=MAX_ALLOW_ENTRIES)]


class ServeE2b(Input, frozen=True):
    allow: Annotated[_Allow, Meta(description=_ALLOW)] | None = None
    stay: Annotated[bool, Meta(description="This host is not to exit for being unused.")] = False


class E2bAccess(Reply, frozen=True):
    env: Annotated[dict[str, str], Meta(description="The variables that point E2B's SDKs at this host.")]
    authority: Annotated[str, Meta(description="The root to trust for its https:// addresses, in PEM.")]
    allow: list[str]


OPERATIONS = (
    Operation(
        "e2b.serve", ServeE2b, E2bAccess, "Serve E2B's protocol on loopback from now on, and say how to reach it.",
        effect="repeatable", subject="host", access="owner",
    ),
)  # fmt: skip

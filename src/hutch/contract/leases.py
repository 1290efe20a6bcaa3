"""Leases: how a host knows that the client that owns something is still there."""

from typing import Annotated

from msgspec import Meta

from hutch.contract.operation import Operation
from hutch.contract.shape import Empty, Input

LEASE_HEADER = "Hutch-Lease"
"""What a request with this header creates belongs to that lease. Its value is `ID`, or `ID locked`."""
RENEW_SECONDS = 60
UNRENEWED_SECONDS = 24 * 3600
"""A client on another machine cannot be told from one that is suspended, so it gets this long."""
MOST_RENEWED = 10_000
OWN_BITS = 20
"""The low bits of an id. The others are the same for all leases of one process."""
HOLD_SECONDS = 45
"""Less than proxies let a connection lie idle."""
HUNG_UP_SECONDS = 30
"""After a client has hung up on `leases.hold`, it has this long to come back."""

LeaseId = Annotated[int, Meta(ge=0, lt=2**53, description="Chosen at random by the client.")]


class Lease(Input, frozen=True):
    id: LeaseId
    locked: bool = False
    """It lasts while a process locks the byte `id` of the home's folder. Otherwise it lasts while it is renewed."""


class LeaseIds(Input, frozen=True):
    ids: Annotated[list[LeaseId], Meta(max_length=MOST_RENEWED)]


class LeaseReference(Input, frozen=True):
    id: LeaseId


OPERATIONS = (
    Operation(
        "leases.renew", LeaseIds, Empty, "Keep what these leases own for another 24 hours.",
        effect="repeatable", subject="host",
    ),
    Operation(
        "leases.end", LeaseReference, Empty, "Delete what a lease owns, and what is still being made for it.",
        effect="repeatable", subject="host", destructive=True,
    ),
    Operation(
        "leases.hold", LeaseReference, Empty, "Stay connected for 45 s. Hanging up sooner ends this process's leases.",
        mode="events", subject="host",
    ),
    Operation(
        "leases.detach", Empty, Empty, "Take a Computer from its lease, so that it stays until it is deleted.",
        effect="repeatable", keeps_awake=False,
    ),
)  # fmt: skip

"""What a backend that enforces limits has besides `Backend`. One without it is reported as enforcing none."""

from typing import Annotated, Protocol, runtime_checkable

from msgspec import Meta

from hutch.backends.backend import Identity, Spec
from hutch.contract.shape import Reply
from hutch.contract.usage import EnforcedLimits

_Count = Annotated[int, Meta(ge=0, le=2**53)]


class Reading(Reply, frozen=True):
    memory_bytes: _Count
    cpu_ms: _Count
    processes: _Count


@runtime_checkable
class Limiting(Protocol):
    def limits(self, spec: Spec, identity: Identity | None) -> EnforcedLimits:
        """The limits that hold for that guest or, with no identity, that would hold for a new one."""


@runtime_checkable
class Metering(Protocol):
    def meter(self, identity: Identity) -> Reading | None:
        """A reading taken from outside the guest. With None, or with no such method, the guest is asked."""

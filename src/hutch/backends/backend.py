"""What every backend does."""

import socket
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import msgspec

from hutch.contract.computers import Plan, Users
from hutch.contract.errors import BackendUnavailableError
from hutch.contract.services import Service
from hutch.contract.shape import Offset, Reply
from hutch.contract.usage import EnforcedLimits

Identity = dict[str, Any]
"""JSON by which a backend finds one boot of a guest again, from any later host. Pid reuse must not fool it."""
StopAtFloor = Callable[[Coroutine[Any, Any, None]], Coroutine[Any, Any, None]]
"""Does work that fills the home's disk, and ends it with `disk_full` if too little is free. On any event loop."""


class Spec(msgspec.Struct, frozen=True):
    """One Computer, as one of its backends needs to know it."""

    name: str
    plan: Plan
    folder: Path
    """Where this backend keeps the Computer's files. It does not exist before the first boot."""
    image: Path | None = None
    """The folder of its imported image, or None for `host`."""
    snapshot: Path | None = None
    """The folder of the snapshot that its files start from. It is there, unchanged, for as long as `folder` is."""
    is_alone: bool = False
    """No other Computer has a way to put data before its guest, which may therefore share others' memory layout."""
    network_requests: Sequence[tuple[int, bytes]] = ()
    """What `configure_network` is going to be asked. A backend may do it while the guest boots."""


class Started(msgspec.Struct, frozen=True):
    stream: socket.socket
    """Connected to the new guest, which exits if this closes before a handshake has bound it."""
    identity: Identity
    image_digest: str
    settings: dict[str, Any]
    """For the guest, in the handshake that binds it."""


class Reading(Reply, frozen=True):
    memory_bytes: Offset
    cpu_ms: Offset
    processes: Offset


class State(NamedTuple):
    usable: bool
    detail: str
    """For people: where it is, or what is wrong with it."""


class GuestGone(Exception):
    """That boot has ended for certain."""


def refuse_mounts(plan: Plan, backend: str) -> None:
    if plan.mounts:
        raise BackendUnavailableError(
            f"{backend} cannot have the plan's `mounts`: only `container` can. Copy the files in with `hutch cp`.",
            badPlan=True,
        )
    for key in ("networks", "tmpfs", "read_only", "cap_drop") if plan.service else ():
        if getattr(plan.service, key):
            raise BackendUnavailableError(
                f"{backend} cannot have a service's `{key}`: only `container` can.", badPlan=True
            )


class Backend(Protocol):
    """Every method raises `backend_unavailable`, with the fix, for what it cannot do now."""

    patience: float
    """Seconds that a guest gets to answer a handshake."""
    disk_format: Literal["folders", "qcow2"] | None
    """How it keeps a Computer's files in the home, and so whose snapshots it can use. None if it keeps none there."""
    may_be_away: bool = False
    """Its guests are across a network, so a stream that is cut or silent says nothing about them."""
    has_lanes: bool = False
    """Its stream is a unix socket with the guest itself at the other end, which can be handed a descriptor."""
    has_users: bool = True
    """Otherwise all runs there as the one user that its guest has."""
    freezes_own_disk: bool = False
    """Otherwise the host has the guest pause its processes for a snapshot."""

    def state(self, name: str) -> State:
        """Whether the Computer of this name could start a guest here now."""

    def has_own_network(self, identity: Identity) -> bool:
        """That guest uses its machine's network, and gets no proxy."""
        return False

    async def configure_network(self, identity: Identity, requests: list[tuple[int, bytes]]) -> bool:
        """Send netlink requests, each with its protocol, in that guest's network. False if only the guest can."""
        return False

    async def join_networks(
        self, spec: Spec, identity: Identity, project: Sequence[tuple[Service, Identity | None]]
    ) -> None:
        """Connect a service's guest to those of the other services that are awake and share a network with it."""
        return

    def limits(self, spec: Spec, identity: Identity | None) -> EnforcedLimits:
        """The limits that hold for that guest or, with no identity, that would hold for a new one."""
        return EnforcedLimits()

    def users(self, spec: Spec, identity: Identity | None) -> Users:
        """Those of that guest or, with no identity, of a new one."""
        return "real"

    def meter(self, identity: Identity) -> Reading | None:
        """A reading taken from outside the guest. With None, the guest is asked."""
        return None

    async def check(self, spec: Spec) -> None:
        """Refuse a plan that cannot be honoured here. Called before a Computer is recorded."""

    async def start(self, spec: Spec) -> Started: ...

    async def connect(self, spec: Spec, identity: Identity) -> socket.socket:
        """A new stream to a guest that was started before. Raises GuestGone if it has ended."""

    async def stop(self, spec: Spec, identity: Identity) -> str:
        """End a guest and all within it, if it lives, and free what it held. Returns what it last printed."""

    async def snapshot(self, spec: Spec, identity: Identity | None, into: Path, previous: Path | None) -> None:
        """Fill the empty folder `into` with the files as they are at one moment. The host syncs it afterwards.

        `identity` is None if the Computer is asleep. `previous` is the folder of its last snapshot, whose files may be
        shared by hard links. Deleting any other snapshot's folder must leave `into` whole.
        """

    async def close(self) -> None:
        """Release what the backend holds for itself. Guests are left running."""

"""What every backend does."""

import socket
from pathlib import Path
from typing import Any, Protocol

import msgspec

from hutch.contract.computers import Plan

Identity = dict[str, Any]
"""JSON by which a backend finds one boot of a guest again, from any later host. Pid reuse must not fool it."""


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


class Started(msgspec.Struct, frozen=True):
    stream: socket.socket
    """Connected to the new guest, which exits if this closes before a handshake has bound it."""
    identity: Identity
    image_digest: str
    settings: dict[str, Any]
    """For the guest, in the handshake that binds it."""


class GuestGone(Exception):
    """That boot has ended for certain."""


class Backend(Protocol):
    """Every method raises `backend_unavailable`, with the fix, for what it cannot do now."""

    patience: float
    """Seconds that a guest gets to answer a handshake."""

    async def check(self, spec: Spec) -> None:
        """Refuse a plan that cannot be honoured here. Called before a Computer is recorded."""

    async def start(self, spec: Spec) -> Started: ...

    async def connect(self, spec: Spec, identity: Identity) -> socket.socket:
        """A new stream to a guest that was started before. Raises GuestGone if it has ended."""

    async def stop(self, spec: Spec, identity: Identity) -> str:
        """End a guest and all within it, if it lives, and free what it held. Returns its last words, for an error."""

    async def snapshot(self, spec: Spec, identity: Identity | None, into: Path, previous: Path | None) -> None:
        """Fill the empty folder `into` with the files as they are at one moment. The host syncs it afterwards.

        `identity` is None if the Computer is asleep. `previous` is the folder of its last snapshot, whose files may be
        shared by hard links. Deleting any other snapshot's folder must leave `into` whole.
        """

    async def close(self) -> None:
        """Release what the backend holds for itself. Guests are left running."""

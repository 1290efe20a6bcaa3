"""The places where a Computer's commands can run."""

from typing import Annotated, Literal

from msgspec import Meta

from hutch.contract.operation import Operation
from hutch.contract.shape import BackendId, Empty, Input, Offset, Reply

MAX_BACKENDS = 16
"""Of one Computer, those of its plan included."""

_STATES = "`awake`: its guest runs. `asleep`: a request would start it. `unreachable`: a request would fail."


class BackendInfo(Reply, frozen=True):
    id: str
    state: Annotated[Literal["awake", "asleep", "unreachable"], Meta(description=_STATES)]
    default: Annotated[bool, Meta(description="It holds the files, and runs what names no backend.")]
    detail: Annotated[str, Meta(description="For people: where it is, or what is wrong with it.")]


class BackendList(Reply, frozen=True):
    backends: list[BackendInfo]


class AttachBackend(Input, frozen=True):
    created_at: Annotated[Offset, Meta(description="The Computer's, so that a later one of its name is not joined.")]


class DetachBackend(Input, frozen=True):
    id: BackendId


class BackendDetached(Reply, frozen=True):
    id: str
    detached: bool


OPERATIONS = (
    Operation(
        "backends.list", Empty, BackendList, "List a Computer's backends and their state. Wakes nothing.",
        keeps_awake=False,
    ),
    Operation(
        "backends.attach", AttachBackend, Empty, "Offer the caller's machine as a backend, as `hutch attach` does.",
        effect="repeatable", mode="socket",
    ),
    Operation(
        "backends.detach", DetachBackend, BackendDetached, "End what runs on a local backend, and forget it.",
        effect="repeatable", destructive=True,
    ),
)  # fmt: skip

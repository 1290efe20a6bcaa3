"""A Computer's deadline: the time at which the host deletes it, pauses it or puts it to sleep."""

from typing import Annotated, Literal

from msgspec import Meta

from hutch.contract.operation import Operation
from hutch.contract.shape import Empty, Input, Reply

DeadlineAction = Literal["delete", "pause", "sleep"]
_Duration = Annotated[int, Meta(ge=0, le=2**42)]


class SetDeadline(Input, frozen=True):
    after_ms: Annotated[_Duration, Meta(description="From now. Null removes the deadline.")] | None
    action: DeadlineAction = "delete"
    keep_ms: Annotated[_Duration, Meta(description="Delete it this long after the pause or the sleep.")] | None = None


class Deadline(Reply, frozen=True):
    at: Annotated[int, Meta(description="Null if there is none.")] | None = None
    action: DeadlineAction = "delete"
    keep_ms: int | None = None
    reached: bool = False


OPERATIONS = (
    Operation(
        "deadline.set", SetDeadline, Deadline, "Have a Computer deleted, paused or put to sleep at a later time.",
        effect="repeatable", destructive=True, access="unlimited", keeps_awake=False,
    ),
    Operation("deadline.get", Empty, Deadline, "Describe a Computer's deadline.", keeps_awake=False),
)  # fmt: skip

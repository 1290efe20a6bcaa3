"""Whether a Computer's machine failed under it, so that a harness need not score what ran there."""

from typing import Annotated

from msgspec import Meta

from hutch.contract.operation import Operation
from hutch.contract.shape import Empty, Reply


class Losses(Reply, frozen=True):
    guests: Annotated[int, Meta(description="Guests that failed, or were ended because the host stopped.")]


OPERATIONS = (
    Operation(
        "losses.count", Empty, Losses, "Count a Computer's lost guests, also those lost between two requests.",
        keeps_awake=False,
    ),
)  # fmt: skip

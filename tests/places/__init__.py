"""The places where the behaviour suite runs."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Place(NamedTuple):
    name: str
    host: Any
    computer: Callable
    """Takes a plan's keys. Returns a context manager for a new Computer whose commands run in this place."""

"""Globs, whose faults refuse the request."""

from __future__ import annotations

from hutch.channel import globs
from hutch.guest.calls import Refused


class Glob(globs.Glob):
    def __init__(self, pattern: str, anywhere: bool = False) -> None:
        try:
            super().__init__(pattern, anywhere)
        except globs.Malformed as error:
            raise Refused("invalid_request", str(error)) from None

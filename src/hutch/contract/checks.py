"""What works on a host's machine."""

from hutch.contract.shape import Reply


class Check(Reply, frozen=True):
    name: str
    works: bool
    needed: bool
    """No Computer runs without it."""
    detail: str
    """For people: what was tried, or what is lost without it and how to get it."""


class CheckList(Reply, frozen=True):
    checks: list[Check]

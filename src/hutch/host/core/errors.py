"""Errors that many parts of the host raise."""

from hutch.contract.errors import ComputerNotFoundError


class GuestLost(Exception):
    """The guest ended, or the link to it closed or fell silent. What it had been asked to do may have been done.

    A link may come back: where it matters whether the guest itself has ended, look at `Guest.gone`. Callers never see
    this error, because dispatch puts it into the contract's terms.
    """


def no_such_computer(name: str) -> ComputerNotFoundError:
    return ComputerNotFoundError(f"There is no Computer named {name!r}. Create it, or list those that there are.")

"""Errors that many parts of the host raise."""

import logging
from pathlib import Path

from hutch.contract.errors import ComputerNotFoundError, HutchError

log = logging.getLogger("hutch")


class GuestLost(Exception):
    """The guest ended, or the link to it closed or fell silent. What it had been asked to do may have been done.

    A link may come back: where it matters whether the guest itself has ended, look at `Guest.gone`. Callers never see
    this error, because dispatch puts it into the contract's terms.
    """


def no_such_computer(name: str) -> ComputerNotFoundError:
    return ComputerNotFoundError(f"There is no Computer named {name!r}. Create it, or list those that there are.")


def logged_fault(work: str, home: Path) -> HutchError:
    """Log the exception that is being handled, and return what the caller is told of it."""
    log.exception("%s failed", work)
    return HutchError(f"A fault in Hutch. The host's log has the details: see {home}.")

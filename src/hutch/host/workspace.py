"""Keeping /workspace the same on an attached backend as on the one that holds the files."""

from hutch.contract.errors import BackendUnavailableError
from hutch.host.guest import Guest


async def push(guest: Guest) -> None:
    """Before a command or process starts on an attached guest. If this raises, it is not started."""
    raise BackendUnavailableError("Commands run only on a Computer's first backend.")


async def pull(guest: Guest) -> list[str]:
    """After it has exited. Returns lines to tell the caller, such as conflicts. Raises if changes are left behind."""
    raise BackendUnavailableError("Commands run only on a Computer's first backend.")

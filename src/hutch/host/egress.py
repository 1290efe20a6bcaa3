"""A Computer's way out to the network."""

from hutch.host.guest import Guest


def environment(guest: Guest) -> dict[str, str]:
    """Variables for every command, process and terminal, beneath the plan's own."""
    return {}

"""Telling a new guest the plan's user, and never naming a user to a guest that cannot be one."""

from typing import Any

from hutch.backends import runtime
from hutch.backends.backend import Backend
from hutch.contract.computers import Plan
from hutch.contract.errors import BackendUnavailableError

ROOT = (None, "root", "0")


def guest_settings(plan: Plan, backend: Backend) -> dict[str, Any]:
    settings = {"user": plan.user, "sudo": plan.sudo and runtime.guest_command("sudo_command")}
    return {key: value for key, value in settings.items() if value and backend.has_users}


def check_backend(plan: Plan, backend: Backend, user: str | None) -> None:
    if (user := user or plan.user) not in ROOT and not backend.has_users:
        raise BackendUnavailableError(
            f"An attached machine has only one user, so nothing was run there as {user}. Give `user` as root."
        )


def check_guest(knows_users: bool, user: object) -> None:
    """A guest of the first release would pass over `user`, and act as root."""
    if user not in ROOT and not knows_users:
        raise BackendUnavailableError(
            f"This guest was started by an older Hutch and cannot act as {user}. Put the Computer to sleep first."
        )

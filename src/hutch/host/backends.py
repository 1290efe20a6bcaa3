"""Which backend an id names, and which backends a Computer has."""

from typing import TYPE_CHECKING

from hutch.backends.backend import Backend
from hutch.backends.container.backend import ContainerBackend
from hutch.contract.errors import BackendUnavailableError

if TYPE_CHECKING:
    from hutch.host.computer import Computer
    from hutch.host.core import Core


def make(core: "Core", backend_id: str) -> Backend:
    if backend_id == "container":
        return ContainerBackend(core.store)
    raise BackendUnavailableError(f"There is no backend {backend_id}.")


def ids(computer: "Computer") -> list[str]:
    """Those of its plan, and then those that have attached themselves."""
    rows = computer.core.ledger.read("SELECT backend FROM attachments WHERE computer = ?", computer.id)
    return list(dict.fromkeys([*computer.plan.backends, *(row[0] for row in rows)]))

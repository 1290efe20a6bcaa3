"""Which backend an id names, and which backends a Computer has."""

from typing import TYPE_CHECKING

from hutch.backends.backend import Backend
from hutch.backends.container.backend import ContainerBackend
from hutch.backends.local.backend import LocalBackend

if TYPE_CHECKING:
    from hutch.host.computer import Computer
    from hutch.host.core import Core

_KNOWN = "SELECT 1 FROM local_backends WHERE id = ?"


def make(core: "Core", backend_id: str) -> Backend:
    if backend_id == "container":
        return ContainerBackend(core.store)
    if backend_id.startswith("vm-"):
        from hutch.backends.vm.backend import VmBackend  # Slow to import, and most hosts never need it.

        return VmBackend(core.store, backend_id.removeprefix("vm-"))
    return LocalBackend(backend_id, lambda: bool(core.ledger.one(_KNOWN, backend_id)))


def ids(computer: "Computer") -> list[str]:
    """Those of its plan, and then those that have attached themselves."""
    rows = computer.core.ledger.read("SELECT backend FROM attachments WHERE computer = ?", computer.id)
    return list(dict.fromkeys([*computer.plan.backends, *(row[0] for row in rows)]))

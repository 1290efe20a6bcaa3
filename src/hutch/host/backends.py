"""Which backend an id names."""

from typing import TYPE_CHECKING

from hutch.backends.backend import Backend
from hutch.backends.container.backend import ContainerBackend
from hutch.contract.errors import BackendUnavailableError

if TYPE_CHECKING:
    from hutch.host.core import Core


def make(core: "Core", backend_id: str) -> Backend:
    if backend_id == "container":
        return ContainerBackend(core.store)
    raise BackendUnavailableError(f"There is no backend {backend_id}.")

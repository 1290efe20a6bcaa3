"""Which backend an id names. No other code reads an id: it asks the backend."""

from collections.abc import Callable

from hutch.backends.backend import Backend, StopAtFloor
from hutch.backends.container.backend import ContainerBackend
from hutch.backends.local.backend import LocalBackend
from hutch.backends.store import Store


def make(store: Store, backend_id: str, has_attached: Callable[[], bool], stop_at_floor: StopAtFloor) -> Backend:
    """`has_attached` says whether a machine with this id has ever attached to the host."""
    kind, _, name = backend_id.partition("-")
    if kind == "container":
        return ContainerBackend(store, stop_at_floor)
    if kind == "vm":
        from hutch.backends.vm.backend import VmBackend  # Slow to import, and most hosts never need it.

        return VmBackend(store, name, stop_at_floor)
    return LocalBackend(backend_id, has_attached)

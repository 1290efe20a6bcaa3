"""A guest that is started from a snapshot for one piece of work. It is on no record, and its disk goes with it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from hutch.backends.backend import Identity, Spec
from hutch.backends.store import Store
from hutch.backends.threads import uninterrupted
from hutch.contract.errors import BackendUnavailableError
from hutch.host.computers.backends import Backends
from hutch.host.computers.computer import Computer, make_spec
from hutch.host.computers.link import Link
from hutch.host.storage.sources import Sources


class TemporaryGuests:
    def __init__(self, store: Store, backends: Backends, sources: Sources) -> None:
        self._store, self._backends, self._sources = store, backends, sources

    @contextlib.asynccontextmanager
    async def start(self, computer: Computer, snapshot_id: str) -> AsyncIterator[tuple[Link, Spec, Identity]]:
        backend_id = computer.plan.backends[0]
        backend = self._backends[backend_id]
        with self._sources.holding(snapshot_id, computer.image), self._store.scratch_folder() as disk:
            spec = make_spec(self._store, computer.name, computer.plan, backend_id, disk, computer.image, snapshot_id)
            starting = asyncio.ensure_future(backend.start(spec))

            async def stop() -> None:
                started = await starting
                await backend.stop(spec, started.identity)

            try:
                started = await asyncio.shield(starting)
                binding = computer.new_binding(backend_id, started.image_digest)
                greeting = {"bind": started.settings | {"temporary": True}}
                link = await Link.over(started.stream, binding, greeting, backend.patience)
                with contextlib.closing(link):
                    if link.closed:
                        raise BackendUnavailableError(f"A guest did not start from {snapshot_id}. Try again.")
                    yield link, spec, started.identity
            finally:
                await uninterrupted(stop())  # No later host would know of it.

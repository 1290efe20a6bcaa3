"""The container backend's side of `Backend`."""

import asyncio
import socket
from pathlib import Path

from hutch.backends.backend import Identity, Spec, Started
from hutch.backends.container import root, sandbox
from hutch.backends.store import Store
from hutch.contract.errors import BackendUnavailableError

_SCRATCH_BYTES = 1024**3


class ContainerBackend:
    patience = 30.0

    def __init__(self, store: Store) -> None:
        self._store = store

    async def check(self, spec: Spec) -> None:
        limits = spec.plan.limits
        if limits.memory_mib or limits.cpus or limits.processes:
            raise BackendUnavailableError("This backend cannot enforce `limits`. Leave them out of the plan.")

    async def start(self, spec: Spec) -> Started:
        return await asyncio.to_thread(self._start, spec)

    def _start(self, spec: Spec) -> Started:
        fresh = not spec.folder.exists()
        tree = root.prepare(self._store, spec, _SCRATCH_BYTES)
        stream, identity = sandbox.launch(self._store, tree.arguments)
        if fresh:
            root.make_durable(spec.folder)  # While the guest boots.
        return Started(stream, identity, tree.image_digest, {"env": tree.env})

    async def connect(self, spec: Spec, identity: Identity) -> socket.socket:
        return sandbox.connect(self._store, identity)

    async def stop(self, spec: Spec, identity: Identity) -> str:
        return await sandbox.stop(self._store, identity)

    async def snapshot(self, spec: Spec, identity: Identity | None, into: Path, previous: Path | None) -> None:
        raise BackendUnavailableError("This backend takes no snapshots.")

    async def close(self) -> None:
        """It holds nothing."""

"""The container backend's side of `Backend`."""

import asyncio
import contextlib
import socket
from collections.abc import Sequence
from pathlib import Path

import msgspec

from hutch.backends import processes, shortages, threads
from hutch.backends.backend import Backend, Identity, Reading, Spec, Started, State, StopAtFloor
from hutch.backends.container import cgroups, copies, hardware, layers, mounts, resource_limits, root, sandbox, users
from hutch.backends.container.spare import Spare
from hutch.backends.isolation import forking, stage
from hutch.backends.store import Store
from hutch.contract.computers import Users
from hutch.contract.errors import BackendUnavailableError
from hutch.contract.services import Service
from hutch.contract.usage import EnforcedLimits

_KEPT_WRITABLE = ("/etc/hosts", "/etc/hostname")
"""Of a read-only service, since its guest rewrites them."""


class ContainerBackend(Backend):
    patience = 30.0
    disk_format = "folders"
    has_lanes = True

    def __init__(self, store: Store, stop_at_floor: StopAtFloor) -> None:
        self._store, self._stop_at_floor = store, stop_at_floor
        self._forks = forking.of(store)
        self._cgroups = cgroups.find()
        cgroups.sweep(self._cgroups)
        self._spare = Spare(store, self._launch, self._stop)
        self._unwanted: list[asyncio.Task[Started]] = []
        self._routing_sockets: dict[str, socket.socket] = {}

    def state(self, name: str) -> State:
        return State(True, "a sandbox on the host")

    def limits(self, spec: Spec, identity: Identity | None) -> EnforcedLimits:
        if identity:  # The host that started it may have had other means than this one.
            return msgspec.convert(identity["limits"], EnforcedLimits)
        return resource_limits.enforced(spec.plan.limits, self._cgroups)

    def users(self, spec: Spec, identity: Identity | None) -> Users:
        known: Users | None = identity.get("users") if identity else None
        return known or users.kind(self._store, spec)

    async def configure_network(self, identity: Identity, requests: list[tuple[int, bytes]]) -> bool:
        if not identity.get("hasNetwork"):
            await threads.run(stage.of(self._store).configure_network, identity["process"], requests)
        return True

    async def join_networks(
        self, spec: Spec, identity: Identity, project: Sequence[tuple[Service, Identity | None]]
    ) -> None:
        if (service := spec.plan.service) and (service.networks or service.hostname):
            from hutch.backends.container import networks  # Few hosts need it.

            others = [(other, known.get("process") if known else None) for other, known in project]
            await threads.run(networks.join, self._store, self._routing_sockets, service, identity["process"], others)
        if service and service.read_only:  # Not sooner: the guest has now made the service's user and working folder.
            await threads.run(stage.of(self._store).seal, identity["process"], _KEPT_WRITABLE)

    def meter(self, identity: Identity) -> Reading | None:
        if not (reading := cgroups.meter(identity["cgroup"])):
            return None
        guests_own = processes.thread_count(identity["process"])
        return msgspec.structs.replace(reading, processes=max(reading.processes + 1 - guests_own, 0))

    async def check(self, spec: Spec) -> None:
        await self._check_machine(spec)
        if spec.plan.mounts:
            await threads.run(mounts.binds, self._store, spec)

    async def _check_machine(self, spec: Spec) -> None:
        resource_limits.require(spec.plan.limits, self.limits(spec, None))
        if spec.plan.service:
            resource_limits.require_ulimits(spec.plan.service.ulimits)
        if users.are_wanted(spec):
            await threads.run(users.require, self._store, spec)

    async def start(self, spec: Spec) -> Started:
        await self._check_machine(spec)
        started = await self._boot(spec)
        if spec.plan.mounts or (spec.plan.service and spec.plan.service.tmpfs):
            try:
                await threads.run(mounts.attach, self._store, spec, started.identity)
            except BaseException:
                await self._abandon(started)
                raise
        return started

    async def _boot(self, spec: Spec) -> Started:
        if spec.folder.exists():
            self._store.discard(spec.folder / root.SCRATCH)  # Of a guest whose end no host saw.
            return await self._launch_in_thread(spec)
        if started := await self._spare.claim(spec):
            return started
        started = await self._launch_in_thread(spec)
        try:
            await threads.run(root.make_durable, spec.folder)  # While the guest boots.
        except (OSError, asyncio.CancelledError):
            await self._abandon(started)
            raise
        if not (copies.find(spec.folder) and (spec.image or spec.snapshot)):  # A spare would take as much disk again.
            self._spare.prepare(spec)
        return started

    async def _abandon(self, started: Started) -> None:
        """To the end, even if the host closes meanwhile: no later one would know of it."""
        started.stream.close()
        await threads.uninterrupted(self._stop(started.identity))

    async def _launch_in_thread(self, spec: Spec) -> Started:
        """A thread cannot be cancelled. If the host closes meanwhile, the guest that it starts is ended."""
        launching = asyncio.create_task(threads.run(self._launch, spec))
        try:
            return await asyncio.shield(launching)
        except asyncio.CancelledError:
            self._unwanted.append(launching)
            raise

    def _launch(self, spec: Spec) -> Started:
        has_users = users.are_wanted(spec)
        # A build's overlay can be mounted only once, which would leave bubblewrap no second try.
        if self._forks.are_usable(has_users) and spec.is_alone and not root.is_for_building(spec.folder):
            try:
                with self._forks.begun(has_users) as fork:
                    return self._launch_as(spec, fork)
            except forking.Failed as failure:
                self._forks.note(has_users, failure)
        return self._launch_as(spec, None)

    def _launch_as(self, spec: Spec, fork: forking.Fork | None) -> Started:
        """Start a guest within its limits."""
        asked, limits = spec.plan.limits, self.limits(spec, None)
        # The `host` image alone has too few folders to be worth slower renames.
        is_layered = bool(spec.image or spec.snapshot)
        guest_tasks = hardware.guest_tasks(asked, intercepts=is_layered)
        self._store.inodes.draw()
        tree = root.prepare(self._store, spec, resource_limits.scratch_bytes(asked), self._stop_at_floor)
        settings = tree.settings | resource_limits.guest_settings(limits, guest_tasks) | hardware.settings(asked)
        settings |= {"users": users.kind(self._store, spec), "rootOnly": not users.are_wanted(spec)}
        if is_layered:
            settings["lowerFolders"] = any(isinstance(part, stage.Overlay) for part in tree.arguments)
        with contextlib.ExitStack() as opened, contextlib.ExitStack() as undo:
            with cgroups.faults():
                group = cgroups.create(self._cgroups)
                undo.callback(cgroups.remove, group)
                tasks = min(resource_limits.processes(asked) + guest_tasks, cgroups.MOST_TASKS)
                cgroups.limit(group, resource_limits.memory_mib(asked) * resource_limits.MIB, asked.cpus, tasks)
            fds = []
            if events := cgroups.memory_events(group):
                fds.append(opened.enter_context(open(events, "rb", buffering=0)).fileno())
            stream, identity, kept = sandbox.launch(
                self._store, tree.arguments, fds, users=users.are_wanted(spec), cgroup=group, fork=fork
            )
            undo.pop_all()
        if kept:
            settings |= {"descriptors": kept, "memoryEvents": f"/proc/self/fd/{kept[0]}"}
        identity |= {"cgroup": group, "limits": msgspec.to_builtins(limits), "users": settings["users"]}
        if spec.network_requests:
            with contextlib.suppress(OSError, BackendUnavailableError):  # `configure_network` will meet it again.
                sandbox.wait_until_built(identity)
                stage.of(self._store).configure_network(identity["process"], list(spec.network_requests))
                identity["hasNetwork"] = True
        return Started(stream, identity, tree.image_digest, settings)

    async def connect(self, spec: Spec, identity: Identity) -> socket.socket:
        return sandbox.connect(self._store, identity)

    async def stop(self, spec: Spec, identity: Identity) -> str:
        said = await self._stop(identity)
        with contextlib.suppress(OSError):  # On a full disk. The next start tries again.
            self._store.discard(spec.folder / root.SCRATCH)
        return said

    async def _stop(self, identity: Identity) -> str:
        said = await sandbox.stop(self._store, identity)
        if routing := self._routing_sockets.pop(identity["process"], None):
            routing.close()
        if identity["cgroup"]:
            await shortages.wait_out(lambda: threads.run(cgroups.remove, identity["cgroup"]))
        return said

    async def snapshot(self, spec: Spec, identity: Identity | None, into: Path, previous: Path | None) -> None:
        await layers.take(self._store, spec, into, previous, self._stop_at_floor)

    async def close(self) -> None:
        for started in await asyncio.gather(*self._unwanted, return_exceptions=True):
            if isinstance(started, Started):
                await self._abandon(started)
        await self._spare.close()
        while self._routing_sockets:
            self._routing_sockets.popitem()[1].close()

"""The VM backend's side of `Backend`."""

import asyncio
import contextlib
import logging
import math
import os
import socket
from pathlib import Path

from hutch.backends import processes, threads
from hutch.backends.backend import Backend, GuestGone, Identity, Spec, Started, State
from hutch.backends.isolation.host_image import ENV
from hutch.backends.store import Store, sync_folder
from hutch.backends.vm import accelerator, images, layers, qemu, templates
from hutch.contract.errors import BackendUnavailableError
from hutch.contract.usage import EnforcedLimit, EnforcedLimits

DEFAULT_MEMORY_MIB, DEFAULT_CPUS, DEFAULT_PROCESSES = 1024, 1, 1024
_MAX_PROCESSORS = 255
_CPU_PERIOD = 100_000
_LAST_QEMU = "qemu"


def _limits(spec: Spec) -> tuple[int, float, int]:
    asked = spec.plan.limits
    return asked.memory_mib or DEFAULT_MEMORY_MIB, asked.cpus or DEFAULT_CPUS, asked.processes or DEFAULT_PROCESSES


def _machine(spec: Spec, chosen: str) -> qemu.Machine:
    memory, cpus, _ = _limits(spec)
    # The kernel, its tables of pages and the guest come on top, so that commands get all of the limit.
    return qemu.Machine(chosen, (memory + memory // 32 + 160) // 2 * 2, math.ceil(cpus))


def state(store: Store) -> State:
    """Whether a VM could start now, and how it would run or why it would not."""
    try:
        qemu.program()
        return State(True, str(accelerator.choose(store)))
    except BackendUnavailableError as error:
        return State(False, str(error))


class VmBackend(Backend):
    patience = 60.0
    disk_format = "qcow2"
    freezes_own_disk = True

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name
        self._booting = asyncio.Lock()

    def state(self, name: str) -> State:
        return state(self._store)

    def limits(self, spec: Spec, identity: Identity | None) -> EnforcedLimits:
        memory, cpus, count = _limits(spec)
        return EnforcedLimits(
            EnforcedLimit(memory, "vm"),
            EnforcedLimit(cpus, "cgroup" if cpus % 1 else "vm"),
            EnforcedLimit(count, "cgroup"),
            EnforcedLimit(memory // 2, "tmpfs"),
        )

    async def check(self, spec: Spec) -> None:
        qemu.program()
        machine = _machine(spec, accelerator.choose(self._store).accelerator)
        present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20
        if machine.memory_mib > present or machine.processors > _MAX_PROCESSORS:
            raise BackendUnavailableError(
                f"A VM here can have at most {_MAX_PROCESSORS} CPUs and this machine's {present} MiB, and this one "
                f"would need {machine.processors} and {machine.memory_mib}. Lower the plan's `limits`.",
                badPlan=True,
            )
        origin = self._origin(spec)
        layers.check(origin.folder, origin.manifest.disk_bytes)
        if origin.folder == spec.snapshot:
            await asyncio.to_thread(images.verify, origin)

    def _origin(self, spec: Spec) -> images.Image:
        """What a new disk starts from. A plan's image and snapshot are for its first backend."""
        holds_files = spec.plan.backends[0] == f"vm-{self._name}"
        if holds_files and spec.snapshot:
            if not (spec.snapshot / images.MANIFEST).is_file():
                raise BackendUnavailableError(
                    "That snapshot is not of a VM. Start it on the `container` backend.", badPlan=True
                )
            return images.read(spec.snapshot)
        if holds_files and spec.image:
            raise BackendUnavailableError(
                "A VM boots its own image, so `image` cannot be honoured. Leave it out and give `hutch vm build` the "
                "packages, or put `container` first in `backends`.",
                badPlan=True,
            )
        if not (folder := images.folder_of(self._store, self._name)).exists():
            raise BackendUnavailableError(
                f"There is no VM image named {self._name!r}. Build it: hutch vm build {self._name}", badPlan=True
            )
        return images.read(folder)

    def _disk(self, spec: Spec) -> images.Image:
        """The Computer's disk, made if it is missing. From then on it needs neither its image nor its snapshot."""
        if not spec.folder.exists():
            origin = self._origin(spec)
            layers.check(origin.folder, origin.manifest.disk_bytes)
            with self._store.scratch_folder() as scratch:
                images.share(origin.folder, layers.numbers(origin.folder), scratch)
                layers.add(scratch, origin.manifest.disk_bytes)
                self._store.make_folder(spec.folder.parent)
                scratch.rename(spec.folder)
            sync_folder(spec.folder.parent)
            sync_folder(spec.folder.parent.parent)
        self._store.runtime()
        return images.read(spec.folder)

    async def _claim(self, spec: Spec) -> images.Image:
        """The disk, with no QEMU on it. A host that died while it started one has left it unrecorded."""
        with contextlib.suppress(FileNotFoundError, ValueError, IndexError):
            await processes.end((spec.folder / _LAST_QEMU).read_text())
        self._store.inodes.draw()
        return await threads.run(self._disk, spec)

    async def _booted(self, spec: Spec, image: images.Image) -> qemu.Machine:
        """A machine for which there is a template."""
        store, choice = self._store, accelerator.choose(self._store)
        machine = _machine(spec, choice.accelerator)
        if choice.settled and templates.path_of(store, image, machine).exists():
            return machine
        async with self._booting:
            if not accelerator.choose(store).settled:
                await self._probe(spec, image)
            machine = _machine(spec, accelerator.choose(store).accelerator)
            if not templates.path_of(store, image, machine).exists():
                await templates.make(store, image, machine)
            return machine

    async def _probe(self, spec: Spec, image: images.Image) -> None:
        try:
            await templates.make(self._store, image, _machine(spec, "kvm"), accelerator.PROBE_SECONDS)
        except BackendUnavailableError as error:
            if not images.was_built_here(self._store, image):  # A stranger's kernel must not take KVM from every VM.
                raise BackendUnavailableError(
                    "This VM's kernel did not boot under KVM, which has not been probed yet. Start a VM of an "
                    f"image in `hutch vm ls` first, or set {accelerator.SETTING}. {error}"
                ) from None
            await templates.make(self._store, image, _machine(spec, "tcg"))  # If this fails, KVM is not to blame.
            accelerator.record(self._store, works=False)
            logging.getLogger("hutch").warning("VMs will be emulated, because KVM failed its probe: %s", error)
        else:
            accelerator.record(self._store, works=True)

    async def _resume(self, spec: Spec, image: images.Image, tries: int = 2) -> tuple[socket.socket, Identity]:
        machine = await self._booted(spec, image)
        identity = await threads.run(templates.resume, self._store, image, machine)
        try:
            (spec.folder / _LAST_QEMU).write_text(identity["process"])
            return await asyncio.wait_for(qemu.greet(self._store, identity), self.patience), identity
        except BaseException as error:
            said = await qemu.kill(self._store, identity)
            if not isinstance(error, GuestGone | TimeoutError):
                raise
        if tries == 1 or "-blockdev" in said:
            raise BackendUnavailableError(f"The VM did not start. {said or 'It did not answer.'}")
        self._store.discard(templates.path_of(self._store, image, machine))  # The fault is not in its disk.
        return await self._resume(spec, image, tries - 1)

    async def start(self, spec: Spec) -> Started:
        try:
            image = await self._claim(spec)
            stream, identity = await self._resume(spec, image)
        except FileNotFoundError as error:
            raise BackendUnavailableError(f"{error.filename} was removed while the VM started. Try again.") from None
        memory, cpus, count = _limits(spec)
        cgroup = {"memory.max": f"{memory}M", "pids.max": str(count)}
        cgroup |= {"cpu.max": f"{round(cpus * _CPU_PERIOD)} {_CPU_PERIOD}"} if cpus % 1 else {}
        settings = {"env": ENV, "cgroup": cgroup, "tmpMiB": memory // 2, "memoryEvents": "/proc/vmstat"}
        return Started(stream, identity, image.digest, settings)

    async def connect(self, spec: Spec, identity: Identity) -> socket.socket:
        try:
            return await asyncio.wait_for(qemu.greet(self._store, identity), self.patience)
        except TimeoutError:
            raise BackendUnavailableError("The VM does not answer. Try again, or put the Computer to sleep.") from None

    async def stop(self, spec: Spec, identity: Identity) -> str:
        """What commands wrote is in the VM's memory until it has flushed, so it gets the time to halt by itself."""
        with (
            contextlib.suppress(GuestGone, TimeoutError, BackendUnavailableError),
            qemu.connect(self._store, identity, "control") as control,
        ):
            await asyncio.wait_for(qemu.order(control, "halt"), self.patience)
        return await qemu.kill(self._store, identity)

    async def snapshot(self, spec: Spec, identity: Identity | None, into: Path, previous: Path | None) -> None:
        from hutch.backends.vm import snapshots  # Its monitor is slow to import.

        try:
            if identity and processes.is_alive(identity["process"]):
                frozen = await snapshots.of_running(self._store, images.read(spec.folder), identity)
            else:
                frozen = await snapshots.of_sleeping(self._store, await self._claim(spec))
        except (GuestGone, TimeoutError):
            raise BackendUnavailableError("The VM ended or fell silent during the snapshot. Try again.") from None
        await asyncio.to_thread(images.share, spec.folder, frozen, into)

    async def close(self) -> None:
        """It holds nothing."""

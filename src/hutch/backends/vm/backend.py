"""The VM backend's side of `Backend`."""

import asyncio
import contextlib
import logging
import math
import os
import socket
from pathlib import Path

from hutch.backends import processes, threads
from hutch.backends.backend import Backend, GuestGone, Identity, Spec, Started, State, StopAtFloor, refuse_mounts
from hutch.backends.images import image_folder
from hutch.backends.isolation.host_image import ENV
from hutch.backends.store import Store, sync_folder
from hutch.backends.vm import accelerator, images, imported, layers, qemu, templates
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

    def __init__(self, store: Store, name: str, stop_at_floor: StopAtFloor) -> None:
        self._store, self._name, self._stop_at_floor = store, name, stop_at_floor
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
        refuse_mounts(spec.plan, spec.folder.name)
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
        elif self._imported(spec):
            imported.require_tools()

    def _holds_files(self, spec: Spec) -> bool:
        """A plan's image and snapshot are for its first backend."""
        return spec.plan.backends[0] == f"vm-{self._name}"

    def _imported(self, spec: Spec) -> Path | None:
        """The folder of the imported image that is this VM's root."""
        return spec.image if self._holds_files(spec) else None

    def _origin(self, spec: Spec) -> images.Image:
        """What a new disk starts from. Under an imported image, it lends only its kernel and its size."""
        if self._holds_files(spec) and spec.snapshot:
            if not (spec.snapshot / images.MANIFEST).is_file():
                raise BackendUnavailableError(
                    "That snapshot is not of a VM. Start it on the `container` backend.", badPlan=True
                )
            return images.read(spec.snapshot)
        if not (folder := images.folder_of(self._store, self._name)).exists():
            raise BackendUnavailableError(
                f"There is no VM image named {self._name!r}. Build it: hutch vm build {self._name}", badPlan=True
            )
        return images.read(folder)

    def _make_disk(self, folder: Path, origin: images.Image, root: Path | None) -> None:
        """`root` takes the place of the origin's layers. From then on the disk needs neither."""
        with self._store.scratch_folder() as scratch:
            if root:
                images.link_or_copy(root, layers.path_of(scratch, 0))
            else:
                layers.check(origin.folder, origin.manifest.disk_bytes)
            images.share(origin.folder, [] if root else layers.numbers(origin.folder), scratch)
            layers.add(scratch, origin.manifest.disk_bytes)
            self._store.make_folder(folder.parent)
            scratch.rename(folder)
        sync_folder(folder.parent)
        sync_folder(folder.parent.parent)

    async def _claim(self, spec: Spec) -> images.Image:
        """The disk, made if it is missing, with no QEMU on it. A host that died as it started one left no record."""
        with contextlib.suppress(FileNotFoundError, ValueError, IndexError):
            await processes.end((spec.folder / _LAST_QEMU).read_text())
        self._store.inodes.draw()
        await threads.run(self._store.runtime)
        while not spec.folder.exists():
            origin, root = self._origin(spec), None
            if (image := self._imported(spec)) and not spec.snapshot:
                root = await imported.first_layer(self._store, image, origin.manifest.disk_bytes, self._stop_at_floor)
            if self._origin(spec) == origin:  # Otherwise the VM image was rebuilt meanwhile, maybe with another size.
                await threads.run(self._make_disk, spec.folder, origin, root)
        return images.read(spec.folder)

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
        if folder := self._imported(spec):
            described = image_folder.describe(folder)
            settings |= {"env": ENV | described.env, "cwd": described.working_dir}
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

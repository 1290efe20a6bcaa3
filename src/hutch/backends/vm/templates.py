"""Templates: a VM saved just after its boot, before it has seen a disk or a host. Every start resumes a copy of one.

It travels to and from QEMU over a socket, which every version takes: 7.2 has no `file:`, and 11 takes no file as `fd:`.
"""

import asyncio
import contextlib
import ctypes
import hashlib
import mmap
import os
import shlex
import signal
import socket
import threading
import time
from pathlib import Path
from typing import BinaryIO

from hutch import _linux
from hutch.backends import runtime, threads
from hutch.backends.backend import GuestGone, Identity
from hutch.backends.store import Store
from hutch.backends.vm import images, initramfs, layers, qemu
from hutch.contract.errors import BackendUnavailableError

BOOT_SECONDS = 120
_KEPT = 8
_HINT_SECONDS = 0.3
"""A save is throttled for this long, while the guest reports its free pages. One reported late only costs space."""
_KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 reboot=t cryptomgr.notests init_on_alloc=0 lsm=landlock preempt=none"
_EMULATED_OPTIONS = (
    "mitigations=off",  # An emulated processor does not speculate.
    "tsc=reliable no_timer_check nosoftlockup",  # Its timers disagree whenever this machine is busy.
    "norandmaps",  # QEMU keeps translated code by its address. Random ones would have every command translated anew.
    "clearcpuid=112 transparent_hugepage=never",  # Clearing memory is slow, and slower still with `rep stos` (bit 112).
)
_READ_TSC = bytes.fromhex("0f31 48c1e220 4809d0 c3")  # rdtsc; shl rdx, 32; or rax, rdx; ret


def path_of(store: Store, image: images.Image, machine: qemu.Machine) -> Path:
    recipe = (image.digest, store.runtime().name, machine.arguments(), qemu.stamp(), _KERNEL_OPTIONS, _EMULATED_OPTIONS)
    return store.path / "vm-templates" / hashlib.sha256(repr(recipe).encode()).hexdigest()


def _tsc_khz() -> int:
    """The rate of this processor's counter, which an emulated guest sees as its own and keeps time by.

    Left to measure it, the guest's kernel hangs or errs when this machine is busy. No file states it.
    """
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC) as page:
        page.write(_READ_TSC)
        read = ctypes.PYFUNCTYPE(ctypes.c_uint64)(ctypes.addressof(ctypes.c_char.from_buffer(page)))

        def moment() -> tuple[int, int, int]:
            tries = [(time.monotonic_ns(), read(), time.monotonic_ns()) for _ in range(50)]
            return min(tries, key=lambda reading: reading[2] - reading[0])  # The one that was not interrupted.

        first = moment()
        time.sleep(0.05)
        last = moment()
    return (last[1] - first[1]) * 1_000_000 // (last[0] - first[0])


def boot(store: Store, image: images.Image, machine: qemu.Machine, disk: Path) -> Identity:
    """Start a VM cold, on the layers in the folder `disk`. It ends with this host."""
    images.verify(image)
    options = _KERNEL_OPTIONS
    if machine.accelerator == "tcg":
        options += f" {' '.join(_EMULATED_OPTIONS)} tsc_early_khz={_tsc_khz()}"
    init, *arguments = runtime.guest_command("vm.init")
    options += f" rdinit={init} -- {shlex.join(arguments)}".replace("'", '"')
    with open(_linux.memory_file("initramfs"), "w+b") as file:
        file.write(initramfs.assemble(image, store.runtime()))
        file.seek(0)
        booting = ["-initrd", "/initramfs", "-append", options]
        lent = ["--die-with-parent", "--ro-bind-data", str(file.fileno()), "/initramfs"]
        return qemu.launch(store, machine, disk, image.folder / images.KERNEL, booting, [file.fileno()], lent)


async def make(store: Store, image: images.Image, machine: qemu.Machine, seconds: float = BOOT_SECONDS) -> None:
    """Boot a VM on a blank disk, within `seconds`, and save it."""
    with store.scratch_folder() as scratch:
        await threads.run(layers.add, scratch, image.manifest.disk_bytes)
        identity = await threads.run(boot, store, image, machine, scratch)
        failure = None
        try:
            with qemu.connect(store, identity, "control") as control:
                await asyncio.wait_for(qemu.order(control, "ping"), seconds)
            with (scratch / "template").open("wb") as file:
                await asyncio.wait_for(_save(store, identity, file), BOOT_SECONDS)
                await asyncio.to_thread(os.fsync, file.fileno())
        except GuestGone:
            failure = "The VM's boot failed."
        except TimeoutError:
            failure = f"The VM did not boot within {seconds:.0f} s."
        finally:
            said = await qemu.kill(store, identity)
        if failure:
            raise BackendUnavailableError(f"{failure} {said}")
        path = path_of(store, image, machine)
        store.make_folder(path.parent)
        (scratch / "template").rename(path)
    for unused in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-_KEPT]:
        store.discard(unused)


async def _save(store: Store, identity: Identity, file: BinaryIO) -> None:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        receiving = asyncio.create_task(threads.run(_receive, ours, file))
        try:
            await _migrate(store, identity, theirs)
        finally:
            ours.shutdown(socket.SHUT_RD)  # What has been sent can still be read.
            await receiving


def _receive(stream: socket.socket, file: BinaryIO) -> None:
    try:
        while piece := stream.recv(1 << 20):
            file.write(piece)
    except OSError as error:
        stream.shutdown(socket.SHUT_RD)  # So that QEMU gives up too.
        raise BackendUnavailableError(f"The booted VM could not be saved: {error.strerror}.") from None


async def _migrate(store: Store, identity: Identity, stream: socket.socket) -> None:
    from hutch.backends.vm.monitor import monitor  # Slow to import, and no ordinary start needs it.

    async with monitor(store, identity) as vm:
        await vm.ask_with_fd(stream, "getfd", {"fdname": "template"})
        await vm.ask("migrate-set-parameters", {"max-bandwidth": 2**20, "downtime-limit": 1})
        await vm.ask("migrate", {"uri": "fd:template"})
        await asyncio.sleep(_HINT_SECONDS)
        await vm.ask("migrate-set-parameters", {"max-bandwidth": 2**40, "downtime-limit": 60_000})
        while (progress := await vm.ask("query-migrate"))["status"] not in ("completed", "failed"):
            await asyncio.sleep(0.02)
    if progress["status"] == "failed":
        raise BackendUnavailableError(f"The booted VM could not be saved: {progress.get('error-desc')}.")


def resume(store: Store, image: images.Image, machine: qemu.Machine) -> Identity:
    """Start a copy of the template on the disk in the image's folder."""
    path = path_of(store, image, machine)
    file = path.open("rb")
    with contextlib.suppress(OSError):
        os.utime(file.fileno())
    ours, theirs = socket.socketpair()
    with theirs:
        threading.Thread(target=_send, args=(file, ours), name="template", daemon=True).start()
        resuming = ["-incoming", f"fd:{theirs.fileno()}"]
        return qemu.launch(store, machine, image.folder, image.folder / images.KERNEL, resuming, [theirs.fileno()])


def _send(file: BinaryIO, stream: socket.socket) -> None:
    """If this fails, or the host dies meanwhile, QEMU finds the template cut short and exits."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])  # A program that embeds the host may not ignore it.
    with file, stream, contextlib.suppress(OSError):
        stream.sendfile(file)

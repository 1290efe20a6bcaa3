"""One run of QEMU: what confines it, its sockets, and its end.

QEMU is the only thing between a guest's kernel and this machine, so it is confined as if it had been taken over. It
runs as sandboxes' user under its own seccomp filter, in a sandbox that has no network, no /proc and none of the home.
Its disk and sockets come as descriptors, and all that it shares with other Computers is read-only.
"""

import asyncio
import contextlib
import functools
import os
import platform
import shutil
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from hutch._home import socket_address
from hutch.backends import processes
from hutch.backends.backend import GuestGone, Identity
from hutch.backends.container import diagnosis
from hutch.backends.store import Store, is_root
from hutch.backends.vm import images, layers
from hutch.contract.errors import BackendUnavailableError

KVM = "/dev/kvm"
_SOCKETS = ("channel", "control", "monitor")
_CONFINEMENT = (
    "--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--cap-drop", "ALL",
    "--as-pid-1", "--new-session", "--clearenv", "--dev", "/dev", "--chdir", "/",
)  # fmt: skip
_LENT = ("/usr", "/lib", "/lib64", "/etc/ld.so.cache")
_MACHINE = (
    "-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
    "-M", "microvm,rtc=on", "-nodefaults", "-no-user-config", "-nic", "none", "-display", "none", "-no-reboot",
    "-device", "virtio-serial-device,max_ports=3",
    "-device", "virtserialport,chardev=channel,nr=1",
    "-device", "virtserialport,chardev=control,nr=2",
    "-mon", "monitor,mode=control",
)  # fmt: skip
_PROCESSORS = {
    "kvm": ("-accel", "kvm", "-cpu", "host"),
    # x86-64-v2, which binary packages now assume, and no more: emulated AVX is slower than none.
    "tcg": ("-accel", "tcg,tb-size=256", "-cpu", "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+rdrand,+arat"),
}

_launched: dict[str, "subprocess.Popen[bytes]"] = {}
"""bubblewrap's outer processes that are this host's children, to be reaped."""


class Machine(NamedTuple):
    """All that a saved boot depends on, besides the image and the programs."""

    accelerator: str
    memory_mib: int
    processors: int

    def arguments(self) -> list[str]:
        return [*_MACHINE, *_PROCESSORS[self.accelerator], "-m", str(self.memory_mib), "-smp", str(self.processors)]


def program() -> Path:
    if platform.machine() != "x86_64":
        raise BackendUnavailableError("VMs need an x86-64 machine. Use the `container` backend here.")
    if not (found := shutil.which("qemu-system-x86_64")):
        raise BackendUnavailableError("QEMU is not installed. Install it: sudo apt-get install qemu-system-x86")
    return Path(found).resolve()


@functools.cache
def _processor() -> list[str]:
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    return [line for line in lines if line.startswith(("model", "flags"))]


def stamp() -> str:
    """Changes with QEMU, this machine's kernel and its processor."""
    found = program().stat()
    return repr((found.st_size, found.st_mtime_ns, os.uname().release, _processor()))


def launch(
    store: Store, machine: Machine, folder: Path, kernel: Path, arguments: Sequence[str], fds: Sequence[int] = (),
    lent: Sequence[str] = (),
) -> Identity:  # fmt: skip
    """Start QEMU on the disk in `folder`, with more `arguments` and with `lent` for bubblewrap. Does not wait."""
    qemu, boot = program(), os.urandom(12).hex()
    if not (bwrap := shutil.which("bwrap")):
        raise BackendUnavailableError(diagnosis.NOT_INSTALLED)
    outer = [*store.launcher()]
    lent = [*lent, "--ro-bind", store.seen(kernel), f"/{images.KERNEL}"]
    if machine.accelerator == "kvm":
        outer += [f"-G{group}"] if is_root() and (group := os.stat(KVM).st_gid) else []
        lent += ["--dev-bind", KVM, KVM]
    prefix = qemu.parent.parent
    for path in (
        *_LENT,
        *(str(prefix / name) for name in ("bin", "lib", "share/qemu") if prefix.parts[1:2] != ("usr",)),
    ):
        lent += ["--ro-bind-try", path, path]
    with contextlib.ExitStack() as stack:
        passed, inner = [*fds], [str(qemu), *machine.arguments(), *arguments]
        for name in _SOCKETS:
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            with socket_address(store.run / f"{boot}.{name}") as address:
                listener.bind(address)
            listener.listen()
            passed.append(listener.fileno())
            inner += ["-chardev", f"socket,id={name},fd={listener.fileno()},server=on,wait=off"]
        numbers = layers.numbers(folder)
        for below, number in zip([None, *numbers], numbers, strict=False):
            for mode in layers.modes(number == numbers[-1]):
                passed.append(stack.enter_context(layers.path_of(folder, number).open(mode, 0)).fileno())
                inner += ["-add-fd", f"fd={passed[-1]},set={number}"]
            inner += ["-blockdev", msgspec.json.encode(layers.node(number, below, number == numbers[-1])).decode()]
        # By default QEMU would stop the VM, silently, when this machine's disk is full.
        inner += ["-device", f"virtio-blk-device,drive=layer{numbers[-1]},werror=report"]
        reader, writer = os.pipe()
        info = stack.enter_context(open(reader, "rb"))
        try:
            argv = [*outer, bwrap, *_CONFINEMENT, *lent, "--remount-ro", "/", "--info-fd", str(writer), *inner]
            _launched[boot] = subprocess.Popen(
                argv, executable=shutil.which(argv[0]), env={}, cwd="/", start_new_session=True,
                stdin=subprocess.DEVNULL, stdout=(log := stack.enter_context(open(store.run / f"{boot}.log", "wb"))),
                stderr=log, pass_fds=(*passed, writer),
            )  # fmt: skip
        finally:
            os.close(writer)
        told = info.read()
    if told and (process := processes.name_of(msgspec.json.decode(told)["child-pid"])):
        return {"boot": boot, "process": process, "accelerator": machine.accelerator}
    raise BackendUnavailableError(f"QEMU did not start. {_clear(store, boot)}")


def connect(store: Store, identity: Identity, name: str) -> socket.socket:
    if not processes.is_alive(identity["process"]):
        raise GuestGone
    stream = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        with socket_address(store.run / f"{identity['boot']}.{name}") as address:
            stream.connect(address)
    except OSError as error:
        stream.close()
        if isinstance(error, ConnectionRefusedError | FileNotFoundError):
            raise GuestGone from None
        raise BackendUnavailableError(f"The VM takes no connection ({error.strerror}). Try again.") from None
    return stream


async def _await_echo(stream: socket.socket, words: bytes) -> None:
    """Send a line that ends in a token, and drop all that comes until the guest has echoed that."""
    loop, token = asyncio.get_running_loop(), b"%b\n" % os.urandom(16).hex().encode()
    heard = b""
    try:
        await loop.sock_sendall(stream, b"%b %b" % (words, token))
        while not heard.endswith(token):
            if not (data := await loop.sock_recv(stream, 65_536)):
                raise GuestGone
            heard = heard[-len(token) :] + data
            await asyncio.sleep(0)  # A guest that never stops talking must not keep the loop.
    except ConnectionError:
        raise GuestGone from None


async def greet(store: Store, identity: Identity) -> socket.socket:
    """The channel, at a clean start (see `guest/vm_ports.py`). The guest has taken the time and a fresh seed."""
    stream = connect(store, identity, "channel")
    try:
        with connect(store, identity, "control") as control:  # Only an awake guest is told the time, or it would lag.
            await order(control, "ping")
        await _await_echo(stream, b"\0%f %b" % (time.time(), os.urandom(32).hex().encode()))
    except BaseException:
        stream.close()
        raise
    return stream


async def order(control: socket.socket, word: str) -> None:
    """Wait until the guest has carried out an order. Raises GuestGone."""
    await _await_echo(control, b"\n" + word.encode())


async def kill(store: Store, identity: Identity) -> str:
    """Returns what QEMU said."""
    await processes.end(identity["process"])
    return await asyncio.to_thread(_clear, store, identity["boot"])


def _clear(store: Store, boot: str) -> str:
    if outer := _launched.pop(boot, None):
        outer.wait()
    said = b""
    with contextlib.suppress(FileNotFoundError), open(store.run / f"{boot}.log", "rb") as log:
        said = os.pread(log.fileno(), 3000, max(0, log.seek(0, os.SEEK_END) - 3000))
    for name in (*_SOCKETS, "log"):
        (store.run / f"{boot}.{name}").unlink(missing_ok=True)
    return diagnosis.explain(said.decode(errors="replace").strip())

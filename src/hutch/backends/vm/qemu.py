"""One run of QEMU: what confines it, its sockets, and its end.

QEMU is the only thing between a guest's kernel and this machine, so it is confined as if it had been taken over. It
runs as sandboxes' user under its own seccomp filter, in a sandbox that has no network, no /proc and none of the home.
Its disk and sockets come as descriptors. All that it shares with other Computers is read-only, but for the layers that
were frozen while it ran: a descriptor cannot be taken back.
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
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from hutch import _linux
from hutch._home import socket_address
from hutch.backends import ids, processes, shortages, threads
from hutch.backends.backend import GuestGone, Identity
from hutch.backends.isolation import diagnosis
from hutch.backends.store import Store, is_root
from hutch.backends.vm import layers
from hutch.contract.errors import BackendUnavailableError

KVM = "/dev/kvm"
_SOCKETS = ("channel", "control", "monitor")
_LOG_BYTES = 65_536
_FLAGS = (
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
    # The guest says which pages are free: a template leaves them out, and this machine gets them back.
    "-object", "iothread,id=hints",
    "-device", "virtio-balloon-device,free-page-hint=on,iothread=hints,free-page-reporting=on",
    "-qmp", "chardev:monitor", "-serial", "stdio",
    "-kernel", "/kernel",  # Also where it is not booted: it brings a ROM, without which a saved boot would not fit.
)  # fmt: skip
_PROCESSORS = {
    "kvm": ("-accel", "kvm", "-cpu", "host"),
    # x86-64-v2, which binary packages now assume, and no more: emulated AVX is slower than none.
    "tcg": ("-accel", "tcg,tb-size=256", "-cpu", "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+rdrand,+arat"),
}

_launched: dict[str, tuple["subprocess.Popen[bytes]", int]] = {}
"""bubblewrap's outer processes that are this host's children, to be reaped, and their logs."""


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


def _confinement(store: Store, machine: Machine, kernel: Path) -> list[str]:
    if not (bwrap := shutil.which("bwrap")):
        raise BackendUnavailableError(diagnosis.NOT_INSTALLED)
    user, lent = store.launcher(), ["--ro-bind", store.seen(kernel), "/kernel"]
    if machine.accelerator == "kvm":
        user = [*user, f"-G{group}"] if is_root() and (group := os.stat(KVM).st_gid) else user
        lent += ["--dev-bind", KVM, KVM]
    prefix = program().parent.parent
    own = [] if prefix.is_relative_to("/usr") else [str(prefix / name) for name in ("bin", "lib", "share/qemu")]
    for path in (*_LENT, *own):
        lent += ["--ro-bind-try", path, path]
    return [*user, *ids.in_profile(), bwrap, *_FLAGS, *lent]


def _listeners(store: Store, boot: str, files: contextlib.ExitStack, fds: list[int]) -> Iterator[str]:
    for name in _SOCKETS:
        listener = files.enter_context(socket.socket(socket.AF_UNIX))
        with socket_address(store.run / f"{boot}.{name}") as address:
            listener.bind(address)
        listener.listen()
        fds.append(listener.fileno())
        yield from ("-chardev", f"socket,id={name},fd={fds[-1]},server=on,wait=off")


def _disk(folder: Path, files: contextlib.ExitStack, fds: list[int]) -> Iterator[str]:
    numbers = layers.numbers(folder)
    for below, number in zip([None, *numbers], numbers, strict=False):
        writable = number == numbers[-1]
        for mode in layers.modes(writable):
            fds.append(files.enter_context(layers.path_of(folder, number).open(mode)).fileno())
            yield from ("-add-fd", f"fd={fds[-1]},set={number}")
        yield from ("-blockdev", msgspec.json.encode(layers.node(number, below, writable)).decode())
    # By default QEMU would stop the VM, silently, when this machine's disk is full.
    yield from ("-device", f"virtio-blk-device,drive=layer{numbers[-1]},werror=report")


def _bounded_log() -> int:
    """For QEMU's messages and the VM's console. It cannot grow, however much a guest prints."""
    return _linux.memory_file("log", size=_LOG_BYTES)


def launch(
    store: Store, machine: Machine, folder: Path, kernel: Path, arguments: Sequence[str], fds: Sequence[int] = (),
    lent: Sequence[str] = (),
) -> Identity:  # fmt: skip
    """Start QEMU on the disk in `folder`, with more `arguments` and with `lent` for bubblewrap. Does not wait."""
    boot = os.urandom(12).hex()
    with contextlib.ExitStack() as files:
        reader, only_writer = os.pipe()
        # Open for reading too, so that SIGPIPE cannot kill bubblewrap and leave its child waiting.
        writer = os.open(f"/proc/self/fd/{only_writer}", os.O_RDWR)
        os.close(only_writer)
        info, passed = files.enter_context(open(reader, "rb")), [*fds, writer]
        try:
            argv = [
                *_confinement(store, machine, kernel), *lent, "--remount-ro", "/", "--info-fd", str(writer),
                str(program()), *machine.arguments(), *arguments,
                *_disk(folder, files, passed), *_listeners(store, boot, files, passed),
            ]  # fmt: skip
            files.callback(os.close, log := _bounded_log())
            outer = subprocess.Popen(
                argv, executable=shutil.which(argv[0]), env={}, cwd="/", start_new_session=True,
                stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=passed,
            )  # fmt: skip
            _launched[boot] = outer, os.dup(log)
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
            await asyncio.sleep(0)  # A guest that never stops talking must not block the event loop.
    except ConnectionError:
        raise GuestGone from None


async def greet(store: Store, identity: Identity) -> socket.socket:
    """The channel, at a clean start (see `guest/vm/ports.py`). The guest has taken the time and a fresh seed."""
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
    """Returns what QEMU and the VM's console said."""
    await processes.end(identity["process"])
    return await shortages.wait_out(lambda: threads.run(_clear, store, identity["boot"]))


def _clear(store: Store, boot: str) -> str:
    said = b""
    if boot in _launched:
        outer, log = _launched.pop(boot)
        outer.wait()
        said = os.pread(log, _LOG_BYTES, 0).rstrip(b"\0")[-3000:]
        os.close(log)
    for name in _SOCKETS:
        (store.run / f"{boot}.{name}").unlink(missing_ok=True)
    return diagnosis.explain(said.decode(errors="replace").replace("\r", "").strip())

"""One run of bubblewrap with a guest inside: its start, its socket and its end."""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
from collections.abc import Sequence

import msgspec

from hutch._home import socket_address
from hutch.backends import processes, runtime
from hutch.backends.backend import GuestGone, Identity
from hutch.backends.container import boundary, diagnosis
from hutch.backends.store import Store
from hutch.contract.errors import BackendUnavailableError

_launched: dict[str, "subprocess.Popen[bytes]"] = {}
"""bubblewrap's outer processes that are this host's children, to be reaped."""


def launch(store: Store, arguments: Sequence[str], fds: Sequence[int] = ()) -> tuple[socket.socket, Identity]:
    """Start a guest, and connect to it without waiting for it. Blocks for a few milliseconds.

    The guest inherits its listening socket, whose path it cannot see, and `fds`.
    """
    if not (bwrap := shutil.which("bwrap")):
        raise BackendUnavailableError(diagnosis.NOT_INSTALLED)
    boot = os.urandom(12).hex()
    with contextlib.ExitStack() as stack:
        rules = stack.enter_context(open(os.memfd_create("seccomp"), "w+b", buffering=0))
        rules.write(boundary.seccomp_program())
        rules.seek(0)
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        with socket_address(store.run / f"{boot}.sock") as address:
            listener.bind(address)
        listener.listen()
        stream = _connect(store, boot)
        reader, writer = os.pipe()
        info = stack.enter_context(open(reader, "rb"))
        try:
            argv = [
                *store.launcher(), bwrap, *boundary.FLAGS, *arguments,
                "--seccomp", str(rules.fileno()), "--info-fd", str(writer), "--chdir", "/",
                *runtime.guest_command("main"), str(listener.fileno()),
            ]  # fmt: skip
            _launched[boot] = subprocess.Popen(
                argv, executable=shutil.which(argv[0]), env={}, cwd="/", start_new_session=True,
                stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL,
                stderr=stack.enter_context(open(store.run / f"{boot}.log", "wb")),
                pass_fds=(rules.fileno(), writer, listener.fileno(), *fds),
            )  # fmt: skip
        finally:
            os.close(writer)
        told = info.read()
    if told and (name := processes.name_of(msgspec.json.decode(told)["child-pid"])):
        return stream, {"boot": boot, "process": name}
    stream.close()
    raise BackendUnavailableError(_clear(store, boot))


def _connect(store: Store, boot: str) -> socket.socket:
    stream = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        with socket_address(store.run / f"{boot}.sock") as address:
            stream.connect(address)
    except OSError:
        stream.close()
        raise
    return stream


def connect(store: Store, identity: Identity) -> socket.socket:
    if processes.is_alive(identity["process"]):
        with contextlib.suppress(ConnectionRefusedError, FileNotFoundError):
            return _connect(store, identity["boot"])
    raise GuestGone


async def stop(store: Store, identity: Identity) -> str:
    """The kernel ends all else in the sandbox before its pid 1 has gone."""
    await processes.end(identity["process"])
    return await asyncio.to_thread(_clear, store, identity["boot"])


def _clear(store: Store, boot: str) -> str:
    """Remove what an ended sandbox has left, and explain its last words."""
    if outer := _launched.pop(boot, None):
        try:
            outer.wait(2)
        except subprocess.TimeoutExpired:
            outer.kill()
            outer.wait()
    said = b""
    with contextlib.suppress(FileNotFoundError), open(store.run / f"{boot}.log", "rb") as log:
        said = log.read(2000)
    for suffix in ("sock", "log"):
        (store.run / f"{boot}.{suffix}").unlink(missing_ok=True)
    return diagnosis.explain(said.decode(errors="replace").strip())

"""One sandbox with a guest inside: its start, its socket and its end."""

import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

from hutch._home import socket_address
from hutch.backends import processes, runtime, shortages, threads
from hutch.backends.backend import GuestGone, Identity
from hutch.backends.container import cgroups
from hutch.backends.isolation import bubblewrap, diagnosis, forking, stage
from hutch.backends.store import Store
from hutch.contract.errors import BackendUnavailableError

_launched: dict[str, "subprocess.Popen[bytes]"] = {}
"""bubblewrap's outer processes that are this host's children, to be reaped."""


class Launched(NamedTuple):
    stream: socket.socket
    identity: Identity
    fds: Sequence[int]
    """The numbers that the guest has for those that it was given."""


def launch(
    store: Store, tree: stage.Tree, fds: Sequence[int] = (),
    *, users: bool = False, cgroup: cgroups.Folders | None = None, fork: forking.Fork | None = None,
) -> Launched:  # fmt: skip
    """Start a guest, and connect to it without waiting for it. Blocks for a few milliseconds.

    The guest inherits its listening socket, whose path it cannot see, and `fds`. It runs nothing until it is bound, so
    it joins its cgroup as it boots.
    """
    boot = os.urandom(12).hex()
    with contextlib.ExitStack() as undo, socket.socket(socket.AF_UNIX) as listener:
        undo.callback(_abandon, store, boot)
        with socket_address(store.run / f"{boot}.sock") as address:
            listener.bind(address)
        listener.listen()
        stream = undo.enter_context(_connect(store, boot))  # An unbound guest exits when it is closed.
        with open(store.run / f"{boot}.log", "wb", buffering=0) as log:
            if fork:
                name, kept = _by_fork(fork, tree, log, listener.fileno(), fds, cgroup or {})
            else:
                name, kept = _by_bubblewrap(store, boot, tree, log, (listener.fileno(), *fds), users), fds
                cgroups.join(cgroup or {}, processes.pid_of(name))
        undo.pop_all()
    return Launched(stream, {"boot": boot, "process": name}, kept)


def _by_fork(
    fork: forking.Fork, tree: stage.Tree, log: IO[bytes], listener: int, fds: Sequence[int], cgroup: cgroups.Folders
) -> tuple[processes.ProcessName, Sequence[int]]:
    with cgroups.entrances(cgroup) as (entrances, others):
        name = fork.build(tree, (log.fileno(), listener, *fds), entrances)
    cgroups.join(others, processes.pid_of(name))
    return name, fork.wait()[1:]


def _by_bubblewrap(
    store: Store, boot: str, tree: stage.Tree, log: IO[bytes], fds: Sequence[int], users: bool
) -> processes.ProcessName:
    command = [*runtime.guest_command("main"), str(fds[0])]
    _launched[boot], name = bubblewrap.start(store, tree, command, stderr=log, fds=fds, users=users, fakes_chown=users)
    if name is None:
        raise BackendUnavailableError(_clear(store, boot))
    return name


def wait_until_built(identity: Identity) -> None:
    """Until bubblewrap has left the machine's files behind and become the guest. Raises OSError if it does not.

    A forked guest is built by the time that it is launched.
    """
    name, deadline = identity["process"], time.monotonic() + 30
    with open(f"/proc/{processes.pid_of(name)}/comm", "rb", buffering=0) as comm:
        while os.pread(comm.fileno(), 16, 0) != b"hutch-guest\n":
            if time.monotonic() > deadline or not processes.is_alive(name):
                raise ProcessLookupError
            time.sleep(0.002)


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
    """Kill the sandbox's pid 1. By the time that it has gone, the kernel has ended every other process there."""
    await processes.end(identity["process"])
    try:
        return await shortages.wait_out(lambda: threads.run(_clear, store, identity["boot"]))
    except OSError:  # It has ended all the same.
        store.leftovers.update(_files(store, identity["boot"]))
        return ""


def _abandon(store: Store, boot: str) -> None:
    """Clear up after a start that failed, once the guest's stream has been closed, on which it exits."""
    try:
        _clear(store, boot)
    except OSError:
        store.leftovers.update(_files(store, boot))


def _files(store: Store, boot: str) -> list[Path]:
    return [store.run / f"{boot}.{suffix}" for suffix in ("sock", "log")]


def _clear(store: Store, boot: str) -> str:
    """Remove what an ended sandbox has left, and explain what it last wrote to stderr."""
    if outer := _launched.pop(boot, None):
        bubblewrap.reap(outer)
    said = b""
    with contextlib.suppress(FileNotFoundError), open(store.run / f"{boot}.log", "rb") as log:
        said = log.read(2000)
    for path in _files(store, boot):
        path.unlink(missing_ok=True)
    return diagnosis.explain(said.decode(errors="replace").strip())

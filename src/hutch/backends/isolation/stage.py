"""The host's side of the set-up stage: what it can be asked to mount, and the process that runs `set_up.py`."""

import contextlib
import errno
import marshal
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hutch.backends import ids, processes
from hutch.backends.isolation import set_up
from hutch.backends.store import Store
from hutch.contract.errors import BackendUnavailableError

_DENIALS = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOSYS)


class Tmpfs(NamedTuple):
    place: str
    size: int
    mode: int = 0o1777

    def file_system(self, store: Store) -> tuple[str, str]:
        return "tmpfs", f"size={self.size},mode={self.mode:o}"

    def by_bubblewrap(self, store: Store) -> list[str]:
        return ["--perms", f"{self.mode:o}", "--size", str(self.size), "--tmpfs", self.place]


class Overlay(NamedTuple):
    place: str
    lowers: Sequence[Path]
    """From the bottom up. Like the other two, they are folders of the store."""
    upper: Path | None = None
    """With none it is read-only, and needs two lower layers."""
    work: Path | None = None
    volatile: bool = False
    """Nothing written to it is ever synced, and it cannot be mounted again."""

    def file_system(self, store: Store) -> tuple[str, str]:
        lowers = ":".join(str(lower.relative_to(store.path)) for lower in reversed(self.lowers))
        # Without `userxattr` the mount succeeds, and replacing a lower folder later fails.
        options = f"lowerdir={lowers},userxattr"
        if self.upper and self.work:
            options += f",upperdir={self.upper.relative_to(store.path)},workdir={self.work.relative_to(store.path)}"
        return "overlay", options + ",volatile" * self.volatile

    def by_bubblewrap(self, store: Store) -> list[str]:
        sources = [word for lower in self.lowers for word in ("--overlay-src", store.seen(lower))]
        if self.upper and self.work:
            return [*sources, "--overlay", store.seen(self.upper), store.seen(self.work), self.place]
        return [*sources, "--ro-overlay", self.place]


class Bind(NamedTuple):
    """A folder or a file of the machine, for a sandbox that has been built."""

    source: str
    """With no symlink in it."""
    target: str
    read_only: bool
    owner: tuple[int, int] | None
    """For a root host: the user and group on disk that the sandbox's root stands for."""


Tree = Sequence[str | Tmpfs | Overlay]
"""A sandbox's files: bubblewrap's arguments, in order, and among them the mounts that old versions cannot make."""


class Denied(BackendUnavailableError):
    """This machine does not let the stage into a sandbox's namespaces."""


class Stage:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self.denial: str | None = None
        """Set once the stage has been denied. From then on bubblewrap makes the mounts, as far as its version can."""
        store.make_folder(store.path / set_up.MOUNTS)

    def split(self, tree: Tree) -> tuple[list[str], list[tuple[str, str]]]:
        """bubblewrap's arguments, and the mounts to `run` first."""
        arguments: list[str] = []
        mounts: list[tuple[str, str]] = []
        denied = self.denial
        for part in tree:
            if isinstance(part, str):
                arguments.append(part)
            elif denied:
                arguments += part.by_bubblewrap(self._store)
            else:
                arguments += [
                    "--bind",
                    self._store.seen(self._store.path / set_up.MOUNTS / str(len(mounts))),
                    part.place,
                ]
                mounts.append(part.file_system(self._store))
        return arguments, mounts

    def run(self, pid: int, mounts: list[tuple[str, str]]) -> None:
        """Set up the namespaces of a sandbox's first process, which has its ids and is waiting."""
        request = {"as_root": ids.is_root(), "store": self._store.seen(self._store.path), "mounts": mounts}
        try:
            self._do(pid, set_up.NAMESPACES, marshal.dumps(request))
        except Denied as denied:
            self.denial = denied.message
            raise

    def configure_network(self, process: processes.ProcessName, requests: list[tuple[int, bytes]]) -> None:
        """Send netlink requests, each with its protocol, in the network of a running sandbox's first process."""
        self._do(processes.pid_of(process), set_up.NETWORK_NAMESPACES, marshal.dumps({"requests": requests}), process)

    def open_network(self, process: processes.ProcessName, hostname: str | None) -> socket.socket:
        """A routing socket in the network of a running sandbox's first process. Its host name is set on the way."""
        request = marshal.dumps({"hostname": hostname})
        (fd,) = self._do(processes.pid_of(process), set_up.SERVICE_NAMESPACES, request, process)
        return socket.socket(fileno=fd)

    def _do(self, pid: int, namespaces: Sequence[str], request: bytes, process: str | None = None) -> list[int]:
        """Returns the descriptors that came with the answer."""
        try:
            code, doing, fds = self._ask(pid, namespaces, request, process)
        except OSError as error:
            code, doing = error.errno or errno.EIO, set_up.JOINING if error.filename else "start"
        if code:
            said = f"The set-up stage could not {doing}: {os.strerror(code)}"
            raise Denied(said) if doing == set_up.JOINING and code in _DENIALS else BackendUnavailableError(said)
        return fds

    def _ask(
        self, pid: int, namespaces: Sequence[str], request: bytes, process: str | None
    ) -> tuple[int, str, list[int]]:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours:
            with theirs, contextlib.ExitStack() as opened:
                fds = [theirs.fileno()]
                for name in namespaces:
                    fds.append(os.open(f"/proc/{pid}/ns/{name}", os.O_RDONLY))
                    opened.callback(os.close, fds[-1])
                if process and not processes.is_alive(process):  # The pid may be another's by now.
                    return errno.ESRCH, set_up.JOINING, []
                with self._lock:
                    socket.send_fds(self._requests(), [request], fds)
            answer, fds, _, _ = socket.recv_fds(ours, 4096, 1)
        code, _, doing = answer.decode().partition(" ")
        return (int(code), doing, fds) if code else (errno.ESRCH, "finish", [])

    def bind(self, process: processes.ProcessName, bind: Bind, reserved: tuple[str, ...]) -> None:
        """Mount a folder in the sandbox of this first process, anywhere but under the `reserved` folders."""
        request = bind._asdict() | {"reserved": reserved, "sandbox_id": ids.SANDBOX_ID if ids.is_root() else None}
        self._do(processes.pid_of(process), set_up.BIND_NAMESPACES, marshal.dumps(request), process)

    def add_tmpfs(self, process: processes.ProcessName, tmpfs: Tmpfs, reserved: tuple[str, ...]) -> None:
        """Like `bind`, for a new file system in memory."""
        request: dict[str, Any] = {
            "target": tmpfs.place,
            "options": tmpfs.file_system(self._store)[1],
            "reserved": reserved,
        }
        request["as_root"] = ids.is_root()
        self._do(processes.pid_of(process), set_up.BIND_NAMESPACES, marshal.dumps(request), process)

    def seal(self, process: processes.ProcessName, writable: tuple[str, ...]) -> None:
        """Make a sandbox's root read-only, but for these files and what is mounted on it."""
        self._do(processes.pid_of(process), set_up.BIND_NAMESPACES, marshal.dumps({"writable": writable}), process)

    def _requests(self) -> socket.socket:
        if not self._running or self._running[0].poll() is not None:
            self._end()
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs, contextlib.ExitStack() as undo:
                undo.enter_context(ours)
                process = subprocess.Popen(
                    [sys.executable, "-ISB", set_up.__file__],
                    cwd="/", start_new_session=True, stdin=theirs.fileno(), stdout=subprocess.DEVNULL,
                )  # fmt: skip
                undo.pop_all()
            self._running = process, ours
        return self._running[1]

    def _end(self) -> None:
        if self._running:
            (process, requests), self._running = self._running, None
            requests.close()
            process.kill()
            process.wait()

    def close(self) -> None:
        with self._lock:
            self._end()


def of(store: Store) -> Stage:
    return store.once(_open)


def _open(store: Store) -> Stage:
    return store.closing.enter_context(contextlib.closing(Stage(store)))

"""The host's side of `fork_server.py`. Where that cannot work, bubblewrap starts the same sandbox, only more slowly."""

import contextlib
import logging
import marshal
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from hutch import _linux
from hutch.backends import processes, runtime
from hutch.backends.isolation import boundary, bubblewrap, host_image, stage
from hutch.backends.store import Store
from hutch.contract.services import CAPABILITIES

T = TypeVar("T")
log = logging.getLogger("hutch")

_ARGUMENT_COUNTS = {"--bind": 2, "--ro-bind": 2, "--ro-bind-try": 2, "--perms": 3}
"""Any other has one. `--perms` is taken together with the `--dir` that follows it."""


class Failed(Exception):
    """The fork has gone, and ran nothing."""


class _Server:
    def __init__(self, store: Store, users: bool) -> None:
        seen = store.seen(store.path)
        tree = [
            *host_image.lent_mounts(), "--ro-bind", store.seen(store.runtime()), runtime.MOUNT,
            "--ro-bind-try", boundary.CPUS, boundary.CPUS, "--bind", "/proc", "/proc", "--dev", "/dev",
            "--bind", seen, seen,
        ]  # fmt: skip
        self.requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, contextlib.ExitStack() as undo:
            undo.enter_context(self.requests)
            self._stderr = undo.enter_context(open(_linux.memory_file("stderr"), "w+b", buffering=0))
            command = [*runtime.fork_server_command(), str(theirs.fileno())]
            self._outer, self._name = bubblewrap.start_fork_server(
                store, tree, command, self._stderr, theirs.fileno(), users
            )
            undo.pop_all()

    def last_words(self) -> str:
        self._stderr.seek(0)
        return self._stderr.read(4000).decode(errors="replace").strip().rpartition("\n")[2]

    def close(self) -> None:
        self.requests.close()
        self._stderr.close()
        if self._name:
            processes.kill(self._name)
        self._outer.wait()


class Fork:
    """One that the server has been asked for. It makes its namespaces while the host prepares its files."""

    def __init__(self, forks: "Forks", store: Store, users: bool, channel: socket.socket) -> None:
        self._forks, self._store, self._users, self._channel = forks, store, users, channel
        self._name: processes.ProcessName | None = None

    def build(self, tree: stage.Tree, fds: Sequence[int], cgroups: Sequence[int]) -> processes.ProcessName:
        """Have it build its sandbox. `fds` are the guest's stderr, its listening socket, and any that it is to keep.

        First it writes 0 to each of `cgroups`.
        """
        if not (name := processes.name_of(self._receive(int))):
            raise self._failure(self._channel.recv(4096))
        self._name = name
        request = {
            "store": self._store.seen(self._store.path), "tree": list(self._steps(tree)),
            "descriptors": len(fds) + len(cgroups), "cgroups": len(cgroups), "hostname": boundary.HOSTNAME,
            "capabilities": list(CAPABILITIES.values()) if self._users else [],
            "seccomp": boundary.seccomp_program(ignore_chown=not self._users),
        }  # fmt: skip
        with contextlib.suppress(ConnectionError):
            socket.send_fds(self._channel, [marshal.dumps(request)], [*fds, *cgroups])
        return name

    def wait(self) -> list[int]:
        """Until it is a guest. Returns the numbers that its listening socket and the others have there."""
        numbers = self._receive(list)
        self._name, self._forks.has_worked = None, True
        return numbers

    def _steps(self, tree: stage.Tree) -> Iterator[Sequence[Any]]:
        parts = iter(tree)
        for part in parts:
            if isinstance(part, str):
                yield part, *[next(parts) for _ in range(_ARGUMENT_COUNTS.get(part, 1))]
            else:
                yield "mount", *part.file_system(self._store), part.place

    def _receive(self, kind: type[T]) -> T:
        try:
            message = self._channel.recv(4096)
        except ConnectionError:
            message = b""
        if message and isinstance(said := marshal.loads(message), kind):
            return said
        raise self._failure(message)

    def _failure(self, message: bytes) -> Failed:
        self.close()
        code, doing = marshal.loads(message) if message else (None, "")
        return self._forks.failure(self._users, code, doing)

    def close(self) -> None:
        """End it, unless it has become a guest. Then nothing of the Computer's is still mounted."""
        self._channel.close()
        if self._name:
            processes.kill(self._name)
            self._name = None


class Forks:
    """A host's servers: one for the sandboxes that have users, and one for the rest."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._servers: dict[bool, _Server] = {}
        self.has_worked = False
        self.denial: str | None = None
        """Why this machine allows no forks."""

    @contextlib.contextmanager
    def begun(self, users: bool) -> Iterator[Fork | None]:
        if self.denial:
            yield None
            return
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with contextlib.closing(Fork(self, self._store, users, ours)) as fork:
            with theirs, self._lock:
                if not self._ask(users, theirs):
                    if ended := self._servers.pop(users, None):
                        ended.close()
                    self._servers[users] = _Server(self._store, users)
                    self._ask(users, theirs)
            yield fork

    def _ask(self, users: bool, channel: socket.socket) -> bool:
        with contextlib.suppress(KeyError, ConnectionError):
            return bool(socket.send_fds(self._servers[users].requests, [b"."], [channel.fileno()]))
        return False

    def failure(self, users: bool, code: int | None, doing: str) -> Failed:
        """With no `code`, the fork or its server ended without a word."""
        with self._lock:
            last_words = self._servers[users].last_words() if users in self._servers else ""
        said = f"it could not {doing or 'make its sandbox'}: {os.strerror(code)}" if code else last_words or "it ended"
        log.warning("A guest was not forked, so bubblewrap starts it: %s", said)
        if not self.has_worked and (code in stage.DENIALS or last_words):
            self.denial = said
            self.close()
        return Failed(said)

    def close(self) -> None:
        with self._lock:
            while self._servers:
                self._servers.popitem()[1].close()


def of(store: Store) -> Forks:
    return store.once(_open)


def _open(store: Store) -> Forks:
    stage.of(store)  # It makes the folder that a fork's root is first mounted on.
    return store.closing.enter_context(contextlib.closing(Forks(store)))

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
"""Any other has one. `--perms` is taken together with the option that follows it."""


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
        with contextlib.ExitStack() as passed, contextlib.ExitStack() as undo:
            self._requests, theirs = _socket_pair(undo, passed)
            self._stderr = undo.enter_context(open(_linux.memory_file("stderr"), "w+b", buffering=0))
            command = [*runtime.fork_server_command(), str(theirs.fileno())]
            self._outer, _ = bubblewrap.start_fork_server(store, tree, command, self._stderr, theirs.fileno(), users)
            undo.pop_all()

    def ask(self, fds: list[int]) -> bool:
        """False if it has ended."""
        with contextlib.suppress(ConnectionError):
            return bool(socket.send_fds(self._requests, [b"."], fds))
        return False

    def last_words(self) -> str:
        return os.pread(self._stderr.fileno(), 4000, 0).decode(errors="replace").strip().rpartition("\n")[2]

    def close(self) -> None:
        """This needs no new descriptor. A program that embeds the host may have forked, and so copied the socket."""
        with self._requests, self._stderr:
            self._requests.shutdown(socket.SHUT_RDWR)
        bubblewrap.reap(self._outer)


class Fork:
    """One that a server is asked for. It makes its namespaces while the host prepares its files."""

    def __init__(
        self, forks: "Forks", store: Store, users: bool, answer: socket.socket, channel: socket.socket
    ) -> None:
        self._forks, self._store, self._users, self._answer, self._channel = forks, store, users, answer, channel
        self._unfinished: processes.ProcessName | None = None

    def build(self, tree: stage.Tree, fds: Sequence[int], cgroups: Sequence[int] = ()) -> processes.ProcessName:
        """Have it build its sandbox. `fds` are the guest's stderr, its listening socket, and any that it is to keep.

        First it writes 0 to each of `cgroups`.
        """
        if not (name := processes.name_of(self._receive(self._answer, int))):
            raise self._failure(_next_message(self._channel))
        self._unfinished = name
        request = {
            "store": self._store.seen(self._store.path), "tree": list(self._steps(tree)),
            "descriptors": len(fds) + len(cgroups), "cgroups": len(cgroups), "hostname": boundary.HOSTNAME,
            "capabilities": list(CAPABILITIES.values()) if self._users else [],
            "seccomp": boundary.seccomp_program(ignore_chown=not self._users),
        }  # fmt: skip
        with contextlib.suppress(ConnectionError):  # `wait` will say why it ended.
            socket.send_fds(self._channel, [marshal.dumps(request)], [*fds, *cgroups])
        return name

    def wait(self) -> list[int]:
        """Until it is a guest. Returns the numbers that its listening socket and the others have there."""
        numbers = self._receive(self._channel, list)
        self._unfinished, self._forks.has_worked = None, True
        return numbers

    def _steps(self, tree: stage.Tree) -> Iterator[Sequence[Any]]:
        parts = iter(tree)
        for part in parts:
            if isinstance(part, str):
                yield part, *[next(parts) for _ in range(_ARGUMENT_COUNTS.get(part, 1))]
            else:
                yield "mount", *part.file_system(self._store), part.place

    def _receive(self, source: socket.socket, kind: type[T]) -> T:
        if isinstance(said := _next_message(source), kind):
            return said
        raise self._failure(said)

    def _failure(self, said: tuple[int, str] | None) -> Failed:
        self.end_unless_finished()
        return self._forks.failure(self._users, *(said or (None, "")))

    def end_unless_finished(self) -> None:
        """Afterwards it has nothing of the Computer's mounted."""
        if self._unfinished:
            processes.kill(self._unfinished)
            self._unfinished = None


def _next_message(source: socket.socket) -> Any:
    """None at the end. A fork closes its socket before it is a guest, so nothing here comes from a Computer."""
    with contextlib.suppress(ConnectionError, EOFError):
        return marshal.loads(source.recv(1 << 16))
    return None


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
        """None once forks have been denied. A fork that has not become a guest by the end of the block is ended."""
        if self.denial:
            yield None
            return
        with contextlib.ExitStack() as ours:
            with contextlib.ExitStack() as theirs:
                (answer, answering), (channel, forks_end) = (_socket_pair(ours, theirs) for _ in range(2))
                self._ask(users, [answering.fileno(), forks_end.fileno()])
            fork = Fork(self, self._store, users, answer, channel)
            ours.callback(fork.end_unless_finished)
            yield fork

    def _ask(self, users: bool, fds: list[int]) -> None:
        with self._lock:
            if users in self._servers:
                if self._servers[users].ask(fds):
                    return
                self._servers.pop(users).close()
            self._servers[users] = _Server(self._store, users)
            self._servers[users].ask(fds)

    def failure(self, users: bool, code: int | None, doing: str) -> Failed:
        """With no `code`, the fork or its server ended without a word."""
        with self._lock:
            last_words = self._servers[users].last_words() if users in self._servers else ""
        said = f"could not {doing or 'make a sandbox'}: {os.strerror(code)}" if code else f"failed. {last_words}"
        said = f"The fork server {said}".strip()
        if not self.has_worked and (code in stage.DENIALS or last_words):
            self.denial = said
            self.close()
        elif not self.denial:
            log.warning("bubblewrap starts a guest instead. %s", said)
        return Failed(said)

    def close(self) -> None:
        with self._lock:
            while self._servers:
                self._servers.popitem()[1].close()


def _socket_pair(ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> tuple[socket.socket, socket.socket]:
    first, second = socket.socketpair(type=socket.SOCK_SEQPACKET)
    return ours.enter_context(first), theirs.enter_context(second)


def of(store: Store) -> Forks:
    return store.once(_open)


def _open(store: Store) -> Forks:
    stage.of(store)  # It makes the folder that a fork's root is first mounted on.
    return store.closing.enter_context(contextlib.closing(Forks(store)))

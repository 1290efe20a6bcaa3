"""The host's side of `fork_server.py`. Where that cannot work, bubblewrap starts the same sandbox, only more slowly."""

import contextlib
import logging
import marshal
import os
import resource
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from hutch import _linux
from hutch.backends import processes, runtime
from hutch.backends.isolation import boundary, bubblewrap, host_image, stage
from hutch.backends.store import Store, sync_folder
from hutch.contract.errors import BackendUnavailableError
from hutch.contract.services import CAPABILITIES

T = TypeVar("T")
log = logging.getLogger("hutch")

SETTING = "HUTCH_FORK_SERVER"
_PATIENCE_SECONDS = 20
_DENIED_SECONDS = 600
"""The cause may have been a shortage."""
_LIMITS = sorted({number for name, number in vars(resource).items() if name.startswith("RLIMIT_")})


class Failed(Exception):
    """The fork has gone, and ran nothing."""


def _is_switched_on(store: Store) -> bool:
    """The home remembers the setting, since any client may start the next host."""
    mark, value = store.path / "no-fork-server", os.environ.get(SETTING)
    if value == "off":
        mark.touch()
        sync_folder(store.path)
    elif value == "on":
        mark.unlink(missing_ok=True)
    elif value:
        raise BackendUnavailableError(f"{SETTING} is {value!r}. Set it to on or off.")
    return not mark.exists()


def _inherited() -> object:
    """What a guest gets from its host, and a fork from the host as it was when the server started."""
    host = os.getpid()
    return list(map(resource.getrlimit, _LIMITS)), os.sched_getaffinity(host), os.getpriority(os.PRIO_PROCESS, host)


def _socket_pair(ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> tuple[socket.socket, socket.socket]:
    """Ours is shut down as well as closed: a program that embeds the host may have forked, and so copied it."""
    first, second = socket.socketpair(type=socket.SOCK_SEQPACKET)
    theirs.enter_context(second)
    ours.callback(ours.enter_context(first).shutdown, socket.SHUT_RDWR)
    first.settimeout(_PATIENCE_SECONDS)
    return first, second


class _Server:
    def __init__(self, store: Store, users: bool) -> None:
        self.inherited = _inherited()
        seen = store.seen(store.path)
        tree = [
            *host_image.lent_mounts(), "--ro-bind", store.seen(store.runtime()), runtime.MOUNT,
            "--ro-bind-try", boundary.CPUS, boundary.CPUS, "--bind", "/proc", "/proc", "--dev", "/dev",
            "--bind", seen, seen,
        ]  # fmt: skip
        with contextlib.ExitStack() as passed, contextlib.ExitStack() as opened:
            self._requests, theirs = _socket_pair(opened, passed)
            self._stderr = opened.enter_context(open(_linux.memory_file("stderr"), "w+b", buffering=0))
            command = [*runtime.fork_server_command(), str(fd := theirs.fileno())]
            self._outer, self._name = bubblewrap.start_fork_server(store, tree, command, self._stderr, fd, users)
            self._opened = opened.pop_all()

    def ask(self, fds: list[int]) -> bool:
        """False if it has ended, or hangs."""
        with contextlib.suppress(ConnectionError, TimeoutError):
            return bool(socket.send_fds(self._requests, [b"."], fds))
        return False

    def last_words(self) -> str:
        with contextlib.suppress(OSError, ValueError):  # Another thread has closed it.
            return os.pread(self._stderr.fileno(), 4000, 0).decode(errors="replace").strip().rpartition("\n")[2]
        return ""

    def kill(self) -> None:
        with contextlib.suppress(OSError):  # With no descriptor to spare. It exits when it is closed, unless it hangs.
            if self._name:
                processes.kill(self._name)

    def close(self) -> None:
        self._opened.close()
        self.kill()
        bubblewrap.reap(self._outer)


class Fork:
    """One that a server has been asked for. It is made while the host prepares its files."""

    def __init__(self, store: Store, users: bool, server: _Server, answer: socket.socket, channel: socket.socket):
        self._store, self._users, self._server, self._answer, self._channel = store, users, server, answer, channel
        self._unfinished: processes.ProcessName | None = None

    def build(self, tree: stage.Tree, fds: Sequence[int], cgroups: Sequence[int] = ()) -> processes.ProcessName:
        """Have it build its sandbox. `fds` are the guest's stderr, its listening socket, and any that it is to keep.

        First it writes 0 to each of `cgroups`.
        """
        name = processes.name_of(self._receive(self._answer, int))
        request = {
            "store": self._store.seen(self._store.path), "tree": list(self._words(tree)),
            "descriptors": len(fds) + len(cgroups), "cgroups": len(cgroups), "hostname": boundary.HOSTNAME,
            "capabilities": list(CAPABILITIES.values()) if self._users else [],
            "seccomp": boundary.seccomp_program(ignore_chown=not self._users),
        }  # fmt: skip
        with contextlib.suppress(ConnectionError):
            # Only if this arrives was the fork alive when it was named. Otherwise its pid may be another's by now.
            if name and socket.send_fds(self._channel, [marshal.dumps(request)], [*fds, *cgroups]):
                self._unfinished = name
                return name
        raise Failed("A forked guest ended before it had its sandbox.")

    def wait(self) -> list[int]:
        """Until it is a guest. Returns the numbers that its listening socket and the others have there."""
        numbers = self._receive(self._channel, list)
        self._unfinished = None
        return numbers

    def _words(self, tree: stage.Tree) -> Iterator[str]:
        for part in tree:
            yield from [part] if isinstance(part, str) else ["mount", *part.file_system(self._store), part.place]

    def _receive(self, source: socket.socket, kind: type[T]) -> T:
        """A fork closes its socket before it is a guest, so nothing here comes from a Computer."""
        try:
            said: Any = marshal.loads(source.recv(1 << 16))
        except (ConnectionError, EOFError):
            raise Failed(f"The fork server, or its fork, ended. {self._server.last_words()}".strip()) from None
        except TimeoutError:
            self._server.kill()
            self.end_unless_finished()  # Before its cgroup is removed.
            raise Failed("The fork server, or its fork, did not answer.") from None
        if isinstance(said, kind):
            return said
        raise Failed(f"The fork server could not {said[1] or 'make a sandbox'}: {os.strerror(said[0])}")

    def end_unless_finished(self) -> None:
        """Afterwards it has nothing of the Computer's mounted."""
        if self._unfinished:
            processes.kill(self._unfinished)


class Forks:
    """A host's servers: one for the sandboxes that have users, and one for the rest."""

    def __init__(self, store: Store) -> None:
        self._store, self.is_switched_on = store, _is_switched_on(store)
        self._lock = threading.Lock()
        self._servers: dict[bool, _Server] = {}
        self._denied_until = {False: 0.0, True: 0.0}

    def are_usable(self, users: bool) -> bool:
        return self.is_switched_on and time.monotonic() >= self._denied_until[users]

    @contextlib.contextmanager
    def begun(self, users: bool) -> Iterator[Fork]:
        """A fork that has not become a guest by the end of the block is ended."""
        with contextlib.ExitStack() as ours:
            with contextlib.ExitStack() as theirs:
                (answer, answering), (channel, forks_end) = _socket_pair(ours, theirs), _socket_pair(ours, theirs)
                server = self._ask(users, [answering.fileno(), forks_end.fileno()])
            fork = Fork(self._store, users, server, answer, channel)
            ours.callback(fork.end_unless_finished)
            yield fork

    def _ask(self, users: bool, fds: list[int]) -> _Server:
        with self._lock:
            if not ((server := self._servers.get(users)) and server.inherited == _inherited() and server.ask(fds)):
                self._end(users)
                server = self._servers[users] = _Server(self._store, users)
                server.ask(fds)
            return server

    def note(self, users: bool, failure: Failed) -> None:
        """If the fault was not that one start's, no more are tried for a while."""
        if not self.try_one(users):
            log.warning("bubblewrap starts a guest instead. %s", failure)

    def try_one(self, users: bool) -> str | None:
        """Why even the plainest sandbox cannot be forked."""
        tree: stage.Tree = [stage.Tmpfs("/", 4096), "--proc", "/proc", "--dev", "/dev"]
        try:
            with self.begun(users) as fork, open(os.devnull, "wb") as nothing:
                fork.build(tree, [nothing.fileno()] * 2)  # A guest that has no socket to listen on exits.
                fork.wait()
        except Failed as failure:
            log.info("bubblewrap starts every guest for now. %s", failure)
            self._denied_until[users] = time.monotonic() + _DENIED_SECONDS
            with self._lock:
                self._end(users)
            return str(failure)
        self._denied_until[users] = 0
        return None

    def _end(self, users: bool) -> None:
        if server := self._servers.pop(users, None):
            server.close()

    def close(self) -> None:
        with self._lock:
            for users in list(self._servers):
                self._end(users)


def of(store: Store) -> Forks:
    return store.once(_open)


def _open(store: Store) -> Forks:
    return store.closing.enter_context(contextlib.closing(Forks(store)))

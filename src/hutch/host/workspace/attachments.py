"""Listing a Computer's backends, and the coming and going of local ones."""

import functools
import sqlite3

from hutch.backends.backend import refuse_mounts
from hutch.backends.local import messages
from hutch.backends.local.backend import LocalBackend
from hutch.backends.local.dial import Dial
from hutch.contract.backends import (
    MAX_BACKENDS,
    AttachBackend,
    BackendDetached,
    BackendInfo,
    BackendList,
    DetachBackend,
)
from hutch.contract.errors import ComputerNotFoundError, ConflictError, InvalidRequestError
from hutch.contract.shape import Empty
from hutch.host.computers.backends import Backends
from hutch.host.computers.computer import Computer, PerComputer
from hutch.host.computers.registry import Computers
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request
from hutch.host.core.tasks import Tasks
from hutch.host.ledger import Ledger
from hutch.host.workspace.sync import Workspaces

_ROW = "FROM attachments WHERE computer = ? AND backend = ?"
_FORGET_LARGE = "DELETE FROM large_files WHERE computer = ? AND backend = ?"
_FORGET_AGREED = "DELETE FROM agreed WHERE computer = ? AND backend = ?"


async def _end_stray_guest(computer: Computer, backend_id: str, dial: Dial) -> None:
    """The Computer may have gone to sleep while the machine was away."""
    if backend_id not in computer.guests and not computer.lock.locked():  # Otherwise a start may be on its way.
        await dial.order("stop")


class Attachments:
    def __init__(
        self, ledger: Ledger, tasks: Tasks, backends: Backends, computers: Computers, workspaces: Workspaces
    ) -> None:
        self._ledger, self._tasks, self._backends = ledger, tasks, backends
        self._computers, self._workspaces = computers, workspaces
        self._dialled: PerComputer[set[str]] = PerComputer(lambda _: set())
        """The ids that have dialled in this host's life. A deleted Computer's rows are gone before they are told."""

    def _local(self, backend_id: str) -> LocalBackend:
        if not isinstance(backend := self._backends[backend_id], LocalBackend):
            raise InvalidRequestError(f"{backend_id} is not a local backend. Only those can be detached.")
        return backend

    @handles("backends.list")
    async def list_backends(self, request: Request, computer: Computer, _: Empty) -> BackendList:
        found = []
        for backend_id in computer.backend_ids():
            usable, detail = self._state(computer, backend_id)
            awake, default = backend_id in computer.guests, backend_id == computer.plan.backends[0]
            found.append(
                BackendInfo(
                    backend_id, "unreachable" if not usable else "awake" if awake else "asleep", default, detail
                )
            )
        return BackendList(found)

    def _state(self, computer: Computer, backend_id: str) -> tuple[bool, str]:
        usable, detail = self._backends[backend_id].state(computer.name)
        if row := self._ledger.one(f"SELECT machine, folder, confined {_ROW}", computer.id, backend_id):
            return usable, f"{row['machine']}:{row['folder']}, {'confined' if row['confined'] else 'unconfined'}"
        return usable or backend_id in computer.guests, detail

    @handles("backends.attach")
    async def attach(self, request: Request, computer: Computer, asked: AttachBackend) -> Dial:
        if asked.created_at != computer.created_at:
            raise ComputerNotFoundError(f"{computer.name} was deleted, and this is a new one. Attach an empty folder.")
        refuse_mounts(computer.plan, "An attached machine")
        return Dial(
            functools.partial(self._welcome, computer),
            lambda dial, hello: self._tasks.spawn(self._leave(computer, dial, hello)),
        )

    async def _welcome(self, computer: Computer, dial: Dial, hello: messages.Hello) -> None:
        backend_id = messages.backend_id(hello.key)
        key = computer.id, backend_id

        def record(db: sqlite3.Connection) -> None:
            if not db.execute(f"SELECT 1 {_ROW} AND epoch = ?", (*key, hello.epoch)).fetchone():
                db.execute(_FORGET_AGREED, key)
            row = *key, hello.epoch, hello.machine, hello.folder, hello.confined
            db.execute("INSERT OR REPLACE INTO attachments VALUES (?, ?, ?, ?, ?, ?)", row)
            db.execute("INSERT OR IGNORE INTO local_backends VALUES (?)", (backend_id,))

        async with self._computers.names[computer.name]:
            if computer.deleted:
                raise ComputerNotFoundError(f"{computer.name} was deleted.")
            if hello.again and not self._ledger.one(f"SELECT 1 {_ROW}", *key):
                raise ConflictError(f"It was detached from {computer.name} on the host.")
            if len({backend_id, *computer.backend_ids()}) > MAX_BACKENDS:
                raise ConflictError(
                    f"{computer.name} has {MAX_BACKENDS} backends. "
                    f"Remove one: hutch backends {computer.name} --detach ID"
                )
            await self._ledger.transact(record)
            self._dialled[computer].add(backend_id)
            self._local(backend_id).take(computer.name, dial)
        self._tasks.spawn(_end_stray_guest(computer, backend_id, dial))

    async def _leave(self, computer: Computer, dial: Dial, hello: messages.Hello) -> None:
        backend_id = messages.backend_id(hello.key)
        async with computer.lock:
            if dial.open:
                await self._dismiss(computer, backend_id, messages.FAREWELL)

    async def _dismiss(self, computer: Computer, backend_id: str, reason: str) -> None:
        """For a holder of the Computer's lock."""
        if guest := computer.guests.get(backend_id):
            await computer.stop_guest(guest)
        if self._workspaces.is_behind(computer, backend_id):
            reason += f" {messages.BEHIND}"
        self._local(backend_id).dismiss(computer.name, reason)

    @handles("backends.detach")
    async def detach(self, request: Request, computer: Computer, asked: DetachBackend) -> BackendDetached:
        key = computer.id, asked.id
        self._local(asked.id)  # Refuses any other.
        async with self._computers.names[computer.name], computer.lock:
            if not self._ledger.one(f"SELECT 1 {_ROW}", *key):
                return BackendDetached(asked.id, False)
            await self._dismiss(computer, asked.id, f"It was detached from {computer.name} on the host.")
            await self._ledger.write((f"DELETE {_ROW}", key), (_FORGET_AGREED, key), (_FORGET_LARGE, key))
        return BackendDetached(asked.id, True)

    async def dismiss_all(self, computer: Computer) -> None:
        for backend_id in self._dialled[computer]:
            self._local(backend_id).dismiss(computer.name, f"{computer.name} was deleted.")

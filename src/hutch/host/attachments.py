"""Listing a Computer's backends, and the coming and going of local ones."""

import functools
import sqlite3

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
from hutch.host import backends, workspace
from hutch.host.computer import Computer
from hutch.host.registry import handles, on_delete
from hutch.host.request import Request

_ROW = "FROM attachments WHERE computer = ? AND backend = ?"
_FORGET_LARGE = "DELETE FROM large_files WHERE computer = ? AND backend = ?"
_FORGET_AGREED = "DELETE FROM agreed WHERE computer = ? AND backend = ?"


class _Dialled(set[str]):
    """The ids that have dialled a Computer in this host's life. Its rows are gone by the time they are dismissed."""

    def __init__(self, computer: Computer) -> None:
        super().__init__()


def _local(computer: Computer, backend_id: str) -> LocalBackend:
    backend = computer.core.backend(backend_id)
    assert isinstance(backend, LocalBackend)
    return backend


@handles("backends.list")
async def list_backends(request: Request, _: Empty) -> BackendList:
    computer, found = request.computer, []
    for backend_id in backends.ids(computer):
        usable, detail = _state(computer, backend_id)
        awake, default = backend_id in computer.guests, backend_id == computer.plan.backends[0]
        found.append(
            BackendInfo(backend_id, "unreachable" if not usable else "awake" if awake else "asleep", default, detail)
        )
    return BackendList(found)


def _state(computer: Computer, backend_id: str) -> tuple[bool, str]:
    if backend_id == "container":
        return True, "a sandbox on the host"
    if backend_id.startswith("vm-"):
        from hutch.backends.vm.backend import VmBackend

        vm = computer.core.backend(backend_id)
        assert isinstance(vm, VmBackend)
        usable, detail = vm.state()
        return usable or backend_id in computer.guests, detail
    row = computer.core.ledger.one(f"SELECT machine, folder, confined {_ROW}", computer.id, backend_id)
    if row is None:
        return False, f"not attached yet: run `hutch attach {computer.name}` on its machine"
    detail = f"{row['machine']}:{row['folder']}, {'confined' if row['confined'] else 'unconfined'}"
    return _local(computer, backend_id).dial(computer.name) is not None, detail


@handles("backends.attach")
async def attach(request: Request, asked: AttachBackend) -> Dial:
    computer = request.computer
    if asked.created_at != computer.created_at:
        raise ComputerNotFoundError(f"{computer.name} was deleted, and this is a new one. Attach an empty folder.")
    return Dial(
        functools.partial(_welcome, computer), lambda dial, hello: computer.core.spawn(_leave(computer, dial, hello))
    )


async def _welcome(computer: Computer, dial: Dial, hello: messages.Hello) -> None:
    core, backend_id = computer.core, messages.backend_id(hello.key)
    key = computer.id, backend_id

    def record(db: sqlite3.Connection) -> None:
        if not db.execute(f"SELECT 1 {_ROW} AND epoch = ?", (*key, hello.epoch)).fetchone():
            db.execute(_FORGET_AGREED, key)
        row = *key, hello.epoch, hello.machine, hello.folder, hello.confined
        db.execute("INSERT OR REPLACE INTO attachments VALUES (?, ?, ?, ?, ?, ?)", row)
        db.execute("INSERT OR IGNORE INTO local_backends VALUES (?)", (backend_id,))

    async with core.naming(computer.name):
        if computer.deleted:
            raise ComputerNotFoundError(f"{computer.name} was deleted.")
        if hello.again and not core.ledger.one(f"SELECT 1 {_ROW}", *key):
            raise ConflictError(f"It was detached from {computer.name} on the host.")
        if len({backend_id, *backends.ids(computer)}) > MAX_BACKENDS:
            raise ConflictError(
                f"{computer.name} has {MAX_BACKENDS} backends. Remove one: hutch backends {computer.name} --detach ID"
            )
        await core.ledger.transact(record)
        computer.part(_Dialled).add(backend_id)
        _local(computer, backend_id).take(computer.name, dial)
    core.spawn(_end_stray_guest(computer, backend_id, dial))


async def _end_stray_guest(computer: Computer, backend_id: str, dial: Dial) -> None:
    """The Computer may have gone to sleep while the machine was away."""
    if backend_id not in computer.guests and not computer.lock.locked():  # Otherwise a start may be on its way.
        await dial.order("stop")


async def _leave(computer: Computer, dial: Dial, hello: messages.Hello) -> None:
    backend_id = messages.backend_id(hello.key)
    async with computer.lock:
        if dial.open:
            await _dismiss(computer, backend_id, messages.FAREWELL)


async def _dismiss(computer: Computer, backend_id: str, reason: str) -> None:
    """For a holder of the Computer's lock."""
    if guest := computer.guests.get(backend_id):
        await guest.stop()
    if workspace.is_behind(computer, backend_id):
        reason += f" {messages.BEHIND}"
    _local(computer, backend_id).dismiss(computer.name, reason)


@handles("backends.detach")
async def detach(request: Request, asked: DetachBackend) -> BackendDetached:
    computer, key = request.computer, (request.computer.id, asked.id)
    if not asked.id.startswith("local-"):
        raise InvalidRequestError(f"{asked.id} is not a local backend. Only those can be detached.")
    async with computer.core.naming(computer.name), computer.lock:
        if not computer.core.ledger.one(f"SELECT 1 {_ROW}", *key):
            return BackendDetached(asked.id, False)
        await _dismiss(computer, asked.id, f"It was detached from {computer.name} on the host.")
        await computer.core.ledger.write((f"DELETE {_ROW}", key), (_FORGET_AGREED, key), (_FORGET_LARGE, key))
    return BackendDetached(asked.id, True)


@on_delete
async def _dismiss_all(computer: Computer) -> None:
    for backend_id in computer.part(_Dialled):
        _local(computer, backend_id).dismiss(computer.name, f"{computer.name} was deleted.")

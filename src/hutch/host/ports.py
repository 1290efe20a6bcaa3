"""Which ports are admitted for preview, the previews themselves, and who is visiting them.

A preview outlives its port's admission: when a server is started again, the page that a person has open works again.
Only its expiry, `ports.remove`, the Computer's deletion and the end of the token that made it end it.
"""

import asyncio
import base64
import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hutch.contract.errors import ComputerPortLimitError, ComputerPortReservedError, ConflictError, NotFoundError
from hutch.contract.ids import now_ms
from hutch.contract.limits import MAX_PREVIEW_PORTS
from hutch.contract.ports import (
    DEFAULT_PREVIEW_TTL_MS,
    MAX_PREVIEW_CONNECTIONS,
    MAX_PREVIEWS,
    PortExposed,
    PortList,
    PortReference,
    PortRemoved,
    Preview,
    PreviewPort,
)
from hutch.contract.shape import Empty
from hutch.host import tokens
from hutch.host.computer import Computer
from hutch.host.core import Core
from hutch.host.registry import handles, on_close, on_delete, on_tidy
from hutch.host.request import Principal, Request


class Target(NamedTuple):
    """Where a preview leads."""

    computer: Computer
    port: int
    expires_at: int
    token: str | None


class _Ports:
    def __init__(self, computer: Computer) -> None:
        self.changing = asyncio.Lock()
        self.visits: dict[Callable[[], object], Target] = {}
        """By the function that cuts each off."""


def _exposed(computer: Computer) -> set[int]:
    return {port for (port,) in computer.core.ledger.read("SELECT port FROM ports WHERE computer = ?", computer.id)}


def _admitted(computer: Computer) -> set[int]:
    claims = "SELECT port FROM processes WHERE computer = ? AND ended_at IS NULL AND port IS NOT NULL"
    return _exposed(computer) | {port for (port,) in computer.core.ledger.read(claims, computer.id)}


def _check_unreserved(core: Core, port: int) -> None:
    if port in core.settings.reserved_ports:
        reserved = ", ".join(map(str, sorted(core.settings.reserved_ports)))
        raise ComputerPortReservedError(f"Port {port} is reserved. Use a port other than {reserved}.")


def check_admissible(computer: Computer, port: int) -> None:
    """Raises `port_reserved` or `port_limit`."""
    _check_unreserved(computer.core, port)
    if len(_admitted(computer) - {port}) >= MAX_PREVIEW_PORTS:
        raise ComputerPortLimitError(
            f"{computer.name} has {MAX_PREVIEW_PORTS} preview ports, which is the limit. Remove one first."
        )


def backend_of(computer: Computer, port: int) -> str | None:
    """The backend on which a port is previewed; None if it is not admitted."""
    if port in computer.core.settings.reserved_ports:  # It may have been admitted under other settings.
        return None
    claim = "SELECT backend FROM processes WHERE computer = ? AND port = ? AND ended_at IS NULL"
    if row := computer.core.ledger.one(claim, computer.id, port):
        return str(row[0])
    return computer.plan.backends[0] if port in _exposed(computer) else None


def released(computer: Computer, port: int) -> None:
    """A process that claimed `port` has exited, and that is on disk."""
    if backend_of(computer, port) is None:
        _cut(computer, lambda target: target.port == port)


def _cut(computer: Computer, which: Callable[[Target], bool]) -> None:
    for cut, target in list(computer.part(_Ports).visits.items()):
        if which(target):
            cut()


@handles("ports.expose", careful=True)
async def expose(request: Request, asked: PortReference) -> PortExposed:
    computer = request.computer
    async with computer.part(_Ports).changing:
        check_admissible(computer, asked.port)
        await request.accept()
        insert = "INSERT OR IGNORE INTO ports SELECT id, ? FROM computers WHERE id = ?"
        await request.core.ledger.write((insert, (asked.port, computer.id)))
    return PortExposed(asked.port, True)


@handles("ports.remove")
async def remove(request: Request, asked: PortReference) -> PortRemoved:
    computer = request.computer
    deletions = [f"DELETE FROM {table} WHERE computer = ? AND port = ?" for table in ("ports", "previews")]
    async with computer.part(_Ports).changing:
        rows = await request.core.ledger.transact(
            lambda db: sum(db.execute(deletion, (computer.id, asked.port)).rowcount for deletion in deletions)
        )
        _cut(computer, lambda target: target.port == asked.port)
    return PortRemoved(asked.port, rows > 0)


@handles("ports.list")
async def list_ports(request: Request, _: Empty) -> PortList:
    return PortList(sorted(_admitted(request.computer)))


@handles("ports.preview", careful=True)
async def preview(request: Request, asked: PreviewPort) -> Preview:
    core, computer = request.core, request.computer
    async with computer.part(_Ports).changing:
        _check_unreserved(core, asked.port)
        if backend_of(computer, asked.port) is None:
            raise NotFoundError(
                f"Port {asked.port} is not admitted for preview. Start the server as a process with `port` set to "
                f"{asked.port}, or expose the port."
            )
        if core.address is None:
            raise ConflictError("This host listens on no address, so it cannot serve a preview. Give it `listen`.")
        live = "SELECT count(*) FROM previews WHERE computer = ? AND expires_at > ?"
        if core.ledger.read(live, computer.id, now_ms())[0][0] >= MAX_PREVIEWS:
            raise ComputerPortLimitError(
                f"{computer.name} has {MAX_PREVIEWS} previews, which is the limit. Use one of them, or remove a port."
            )
        await request.accept()
        label = base64.b32encode(os.urandom(20)).decode().lower()
        expires_at = now_ms() + (asked.ttl_ms or DEFAULT_PREVIEW_TTL_MS)
        expires_at = min(expires_at, request.principal.expires_at or expires_at)
        insert = (  # The Computer or the token may have gone meanwhile.
            "INSERT INTO previews SELECT ?1, id, ?2, ?3, ?4 FROM computers "
            "WHERE id = ?5 AND (?4 IS NULL OR ?4 IN (SELECT name FROM tokens))"
        )
        await core.ledger.write((insert, (_hash(label), asked.port, expires_at, request.principal.token, computer.id)))
    return Preview(f"http://{label}.{core.settings.preview_domain}:{core.address[1]}/", expires_at)


def _hash(label: str) -> bytes:
    return hashlib.sha256(label.encode(errors="replace")).digest()


def find(core: Core, label: str) -> Target | None:
    """Where the preview with this label leads, if it has not ended."""
    columns = "name, port, expires_at, token FROM previews JOIN computers ON id = computer"
    row = core.ledger.one(f"SELECT {columns} WHERE hash = ? AND expires_at > ?", _hash(label), now_ms())
    computer = core.computers.get(row[0]) if row else None
    return Target(computer, *row[1:]) if row and computer else None


@contextlib.contextmanager
def visit(target: Target, cut: Callable[[], object]) -> Iterator[None]:
    """Count a request or a WebSocket, which keeps the Computer awake. `cut` is called if it may not go on."""
    computer, core = target.computer, target.computer.core
    visits = computer.part(_Ports).visits
    if len(visits) >= MAX_PREVIEW_CONNECTIONS:
        raise ComputerPortLimitError(f"This Computer's previews have {len(visits)} connections, which is the limit.")
    visits[cut] = target
    expiry = asyncio.get_running_loop().call_later((target.expires_at - now_ms()) / 1000, cut)
    core.requests += 1
    computer.requests += 1
    try:
        with tokens.cut_off_when_revoked(core, Principal(token=target.token)):
            yield
    finally:
        expiry.cancel()
        del visits[cut]
        core.requests -= 1
        computer.requests -= 1
        core.used_at = time.monotonic()
        computer.touch()


@on_tidy
async def drop_expired(core: Core) -> None:
    now = now_ms()
    if core.ledger.one("SELECT 1 FROM previews WHERE expires_at <= ? LIMIT 1", now):
        await core.ledger.write(("DELETE FROM previews WHERE expires_at <= ?", (now,)))
    for computer in core.computers.values():  # A timer runs late after the machine has been suspended.
        if computer.requests:
            _cut(computer, lambda target: target.expires_at <= now)


@on_delete
async def cut_visits(computer: Computer) -> None:
    _cut(computer, lambda _: True)


@on_close
async def cut_all_visits(core: Core) -> None:
    for computer in core.computers.values():
        await cut_visits(computer)

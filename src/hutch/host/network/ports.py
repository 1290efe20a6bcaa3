"""Which ports are admitted for preview, the previews themselves, and who is visiting them.

A preview outlives its port's admission: when a server is started again, the page that a person has open works again.
Only its expiry, `ports.remove`, the Computer's deletion and the end of the token that made it end it.
"""

import asyncio
import base64
import contextlib
import functools
import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hutch.channel import actions, headers
from hutch.contract.errors import ComputerPortLimitError, ComputerPortReservedError, ConflictError, NotFoundError
from hutch.contract.limits import MAX_PREVIEW_PORTS
from hutch.contract.ports import (
    DEFAULT_PREVIEW_TTL_MS,
    MAX_PREVIEW_CONNECTIONS,
    MAX_PREVIEWS,
    LivePreview,
    PortExposed,
    PortList,
    PortReference,
    PortRemoved,
    Preview,
    PreviewList,
    PreviewPort,
    PreviewReference,
)
from hutch.contract.shape import Empty
from hutch.host.computers.computer import Computer, PerComputer
from hutch.host.computers.exchange import Exchange
from hutch.host.computers.link import Link
from hutch.host.computers.registry import Computers
from hutch.host.core.clock import Clock
from hutch.host.core.handlers import handles
from hutch.host.core.request import Principal, Request
from hutch.host.core.status import Status
from hutch.host.core.tokens import Tokens
from hutch.host.ledger import Ledger


class Target(NamedTuple):
    """Where a preview leads."""

    computer: Computer
    port: int
    expires_at: int
    token: str | None
    id: str = ""


_ID = "lower(hex(substr(hash, 1, 8)))"


class _Visits:
    def __init__(self) -> None:
        self.changing = asyncio.Lock()
        self.open: dict[Callable[[], object], Target] = {}
        """By the function that cuts each off."""


def _hash(label: str) -> bytes:
    return hashlib.sha256(label.encode(errors="replace")).digest()


def connect(link: Link, port: int, first: bytes) -> Exchange:
    """A connection to a port in the Computer, with its first bytes. It fails with `not_found` if nothing listens."""
    return link.open(actions.RELAY_CONNECT, headers.Relay(port=port), first, patience=None)


class Ports:
    def __init__(
        self, ledger: Ledger, clock: Clock, status: Status, tokens: Tokens, computers: Computers,
        reserved: frozenset[int], domain: str,
    ) -> None:  # fmt: skip
        self.domain = domain
        """Each preview is a name under it."""
        self._ledger, self._clock, self._status, self._tokens = ledger, clock, status, tokens
        self._computers, self._reserved = computers, reserved
        self._visits = PerComputer(lambda _: _Visits())
        self._rows = functools.lru_cache(1024)(lambda _commits, *query: ledger.one(*query))

    def _row(self, sql: str, *parameters: object) -> sqlite3.Row | None:
        """For what each request of a preview asks. A row is read anew after any commit, so a revocation is seen."""
        return self._rows(self._ledger.commits, sql, *parameters)

    def _exposed(self, computer: Computer) -> set[int]:
        return {port for (port,) in self._ledger.read("SELECT port FROM ports WHERE computer = ?", computer.id)}

    def _admitted(self, computer: Computer) -> set[int]:
        claims = "SELECT port FROM processes WHERE computer = ? AND ended_at IS NULL AND port IS NOT NULL"
        return self._exposed(computer) | {port for (port,) in self._ledger.read(claims, computer.id)}

    def _check_unreserved(self, port: int) -> None:
        if port in self._reserved:
            reserved = ", ".join(map(str, sorted(self._reserved)))
            raise ComputerPortReservedError(f"Port {port} is reserved. Use a port other than {reserved}.")

    def check_admissible(self, computer: Computer, port: int) -> None:
        """Raises `port_reserved` or `port_limit`."""
        self._check_unreserved(port)
        if len(self._admitted(computer) - {port}) >= MAX_PREVIEW_PORTS:
            raise ComputerPortLimitError(
                f"{computer.name} has {MAX_PREVIEW_PORTS} preview ports, which is the limit. Remove one first."
            )

    def backend_of(self, computer: Computer, port: int) -> str | None:
        """The backend on which a port is previewed; None if it is not admitted."""
        if port in self._reserved:  # It may have been admitted under other settings.
            return None
        claim = "SELECT backend FROM processes WHERE computer = ? AND port = ? AND ended_at IS NULL"
        if row := self._row(claim, computer.id, port):
            return str(row[0])
        exposed = self._row("SELECT 1 FROM ports WHERE computer = ? AND port = ?", computer.id, port)
        return computer.plan.backends[0] if exposed else None

    def release(self, computer: Computer, port: int) -> None:
        """A process that claimed `port` has exited, and that is on disk."""
        if self.backend_of(computer, port) is None:
            self._cut(computer, lambda target: target.port == port)

    def _cut(self, computer: Computer, which: Callable[[Target], bool]) -> None:
        for cut, target in list(self._visits[computer].open.items()):
            if which(target):
                cut()

    @handles("ports.expose", accepts_itself=True)
    async def expose(self, request: Request, computer: Computer, asked: PortReference) -> PortExposed:
        async with self._visits[computer].changing:
            self.check_admissible(computer, asked.port)
            await request.accept()
            insert = "INSERT OR IGNORE INTO ports SELECT id, ? FROM computers WHERE id = ?"
            await self._ledger.write((insert, (asked.port, computer.id)))
        return PortExposed(asked.port, True)

    @handles("ports.remove")
    async def remove(self, request: Request, computer: Computer, asked: PortReference) -> PortRemoved:
        deletions = [f"DELETE FROM {table} WHERE computer = ? AND port = ?" for table in ("ports", "previews")]
        async with self._visits[computer].changing:
            rows = await self._ledger.transact(
                lambda db: sum(db.execute(deletion, (computer.id, asked.port)).rowcount for deletion in deletions)
            )
            self._cut(computer, lambda target: target.port == asked.port)
        return PortRemoved(asked.port, rows > 0)

    @handles("ports.list")
    async def list_ports(self, request: Request, computer: Computer, _: Empty) -> PortList:
        return PortList(sorted(self._admitted(computer)))

    @handles("ports.preview", accepts_itself=True)
    async def preview(self, request: Request, computer: Computer, asked: PreviewPort) -> Preview:
        async with self._visits[computer].changing:
            self._check_unreserved(asked.port)
            if self.backend_of(computer, asked.port) is None:
                raise NotFoundError(
                    f"Port {asked.port} is not admitted for preview. Start the server as a process with `port` set to "
                    f"{asked.port}, or expose the port."
                )
            if self._status.address is None:
                raise ConflictError("This host listens on no address, so it cannot serve a preview. Give it `listen`.")
            live = "SELECT count(*) FROM previews WHERE computer = ? AND expires_at > ?"
            if self._ledger.read(live, computer.id, self._clock.now_ms())[0][0] >= MAX_PREVIEWS:
                raise ComputerPortLimitError(
                    f"{computer.name} has {MAX_PREVIEWS} previews, which is the limit. "
                    "Use one of them, or remove a port."
                )
            await request.accept()
            label = base64.b32encode(os.urandom(20)).decode().lower()
            expires_at = self._clock.now_ms() + (asked.ttl_ms or DEFAULT_PREVIEW_TTL_MS)
            expires_at = min(expires_at, request.principal.expires_at or expires_at)
            insert = (  # The Computer or the token may have gone meanwhile.
                "INSERT INTO previews SELECT ?1, id, ?2, ?3, ?4 FROM computers "
                "WHERE id = ?5 AND (?4 IS NULL OR ?4 IN (SELECT name FROM tokens))"
            )
            await self._ledger.write(
                (insert, (_hash(label), asked.port, expires_at, request.principal.token, computer.id))
            )
        return Preview(f"{self._status.scheme}://{label}.{self.domain}:{self._status.address[1]}/", expires_at)

    @handles("ports.previews")
    async def list_previews(self, request: Request, computer: Computer, _: Empty) -> PreviewList:
        live = (
            f"SELECT {_ID}, port, expires_at, token FROM previews WHERE computer = ? AND expires_at > ? ORDER BY 2, 3"
        )
        return PreviewList([LivePreview(*row) for row in self._ledger.read(live, computer.id, self._clock.now_ms())])

    @handles("ports.revoke")
    async def revoke(self, request: Request, computer: Computer, asked: PreviewReference) -> Empty:
        await self._ledger.write((f"DELETE FROM previews WHERE computer = ? AND {_ID} = ?", (computer.id, asked.id)))
        self._cut(computer, lambda target: target.id == asked.id)
        return Empty()

    def find(self, label: str) -> Target | None:
        """Where the preview with this label leads, if it has not ended."""
        columns = f"name, port, expires_at, token, {_ID} FROM previews JOIN computers ON id = computer"
        row = self._row(f"SELECT {columns} WHERE hash = ?", _hash(label))
        computer = self._computers.by_name.get(row[0]) if row and row[2] > self._clock.now_ms() else None
        return Target(computer, *row[1:]) if row and computer else None

    @contextlib.contextmanager
    def visit(self, target: Target, cut: Callable[[], object]) -> Iterator[None]:
        """Count a request or a WebSocket, which keeps the Computer awake. `cut` is called if it may not go on."""
        computer = target.computer
        visits = self._visits[computer].open
        if len(visits) >= MAX_PREVIEW_CONNECTIONS:
            raise ComputerPortLimitError(
                f"This Computer's previews have {len(visits)} connections, which is the limit."
            )
        visits[cut] = target
        expiry = self._clock.call_later((target.expires_at - self._clock.now_ms()) / 1000, cut)
        try:
            with (
                self._status.in_use(),
                computer.in_use(),
                self._tokens.cut_off_when_revoked(Principal(token=target.token)),
            ):
                yield
        finally:
            expiry.cancel()
            del visits[cut]

    async def drop_expired(self) -> None:
        now = self._clock.now_ms()
        if self._ledger.one("SELECT 1 FROM previews WHERE expires_at <= ? LIMIT 1", now):
            await self._ledger.write(("DELETE FROM previews WHERE expires_at <= ?", (now,)))
        for computer in self._computers.by_name.values():  # A timer runs late after the machine has been suspended.
            if computer.requests:
                self._cut(computer, lambda target: target.expires_at <= now)

    async def cut_visits(self, computer: Computer) -> None:
        self._cut(computer, lambda _: True)

    async def cut_all_visits(self) -> None:
        for computer in self._computers.by_name.values():
            await self.cut_visits(computer)

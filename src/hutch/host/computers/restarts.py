"""The processes that a Computer starts at each wake, as its snapshots pass them on to forks and restores."""

import sqlite3

import msgspec

from hutch.contract.ids import mint_process_id
from hutch.contract.processes import StartProcess
from hutch.contract.shape import without_added
from hutch.host.core.admission import digest_of
from hutch.host.ledger import Ledger


def digest(asked: StartProcess, backend_id: str) -> bytes:
    """Of a process's input. What the first release lacked counts only when it is set, so its digests still match."""
    added = {name: value for name in asked._added if (value := getattr(asked, name))}
    return digest_of(asked.command, asked.cwd, asked.port, backend_id, *[added] if added else [])


def of(ledger: Ledger, computer_id: int) -> list[StartProcess]:
    rows = ledger.read("SELECT restart FROM processes WHERE computer = ? AND restart IS NOT NULL", computer_id)
    return [msgspec.json.decode(asked, type=StartProcess) for (asked,) in rows]


def inherit(db: sqlite3.Connection, computer_id: int, backend_id: str, wanted: list[StartProcess], now: int) -> None:
    """Make these the Computer's only ones. A record that it has for the same request goes on being that process's."""
    db.execute("UPDATE processes SET restart = NULL WHERE computer = ? AND restart IS NOT NULL", (computer_id,))
    for asked in wanted:
        db.execute(
            "INSERT INTO processes (id, computer, scope, request, digest, command, cwd, port, backend, restart, "
            "started_at, ended_at, sync, user) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?11, ?11, 'synced', ?12) "
            "ON CONFLICT (computer, scope, request) DO UPDATE SET digest = excluded.digest, "
            "command = excluded.command, cwd = excluded.cwd, port = excluded.port, restart = excluded.restart, "
            "user = excluded.user",
            (mint_process_id(), computer_id, asked.request_scope, asked.request_id, digest(asked, backend_id),
             asked.command, asked.cwd, asked.port, backend_id, msgspec.json.encode(without_added(asked)), now,
             asked.user),
        )  # fmt: skip

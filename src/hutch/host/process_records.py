"""The ledger's records of processes, and how long each part of them is kept."""

import sqlite3
from typing import Any

from hutch.contract.errors import ComputerProcessNotFoundError
from hutch.contract.ids import now_ms
from hutch.contract.limits import ADMISSION_WINDOW_MS, MAX_PROCESS_RECORDS
from hutch.host.computer import Computer
from hutch.host.core import Core
from hutch.host.ledger import Statement
from hutch.host.receipts import digest_of
from hutch.host.registry import on_tidy

KEPT_RECORDS = 1024
"""Of one Computer, over all scopes."""
KEPT_LOG_BYTES = 64 * 1024 * 1024
"""Of one Computer's newest exited processes."""

COLUMNS = "id, scope, request, digest, command, cwd, port, backend, started_at, ended_at, exit_code, sync"


def get(computer: Computer, process_id: str) -> sqlite3.Row:
    where = "id = ? AND computer = ?"
    if row := computer.core.ledger.one(f"SELECT {COLUMNS} FROM processes WHERE {where}", process_id, computer.id):
        return row
    raise ComputerProcessNotFoundError("There is no such process, or its record is no longer kept. List them.")


def of_scope(computer: Computer, scope: str) -> list[sqlite3.Row]:
    query = f"SELECT {COLUMNS} FROM processes WHERE computer = ? AND scope = ? ORDER BY rowid"
    return computer.core.ledger.read(query, computer.id, scope)


def by_request(computer: Computer, scope: str, request: str) -> sqlite3.Row | None:
    """None if the request is new. One whose record was dropped is `process_not_found`."""
    ledger, where = computer.core.ledger, "computer = ? AND scope = ? AND request = ?"
    if row := ledger.one(f"SELECT {COLUMNS} FROM processes WHERE {where}", computer.id, scope, request):
        return row
    spent = "SELECT 1 FROM spent_processes WHERE computer = ? AND request = ?"
    if ledger.one(spent, computer.id, digest_of(scope, request)):
        raise ComputerProcessNotFoundError(
            "This request started a process whose record is no longer kept. Use a new `requestId` to start another."
        )
    return None


def insert(db: sqlite3.Connection, row: dict[str, Any], more: list[Statement]) -> None:
    """Record a process, and drop what that pushes past a limit."""
    db.execute(f"INSERT INTO processes ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", [*row.values()])
    for sql, parameters in more:
        db.execute(sql, parameters)
    for where, kept in (
        ("computer = :computer AND scope = :scope", MAX_PROCESS_RECORDS),
        ("computer = :computer", KEPT_RECORDS),
    ):
        excess = f"max(0, (SELECT count(*) FROM processes WHERE {where}) - {kept})"
        oldest = f"SELECT id, scope, request FROM processes WHERE {where} AND ended_at IS NOT NULL ORDER BY rowid"
        for process_id, scope, request in db.execute(f"{oldest} LIMIT {excess}", row).fetchall():
            db.execute("DELETE FROM processes WHERE id = ?", (process_id,))
            if request is not None:
                spent = row["computer"], digest_of(scope, request), now_ms()
                db.execute("INSERT OR REPLACE INTO spent_processes VALUES (?, ?, ?)", spent)
    db.execute(
        "UPDATE processes SET log = NULL WHERE id IN (SELECT id FROM (SELECT id, sum(length(log)) "
        "OVER (ORDER BY rowid DESC) AS bytes FROM processes WHERE computer = ? AND log IS NOT NULL) WHERE bytes > ?)",
        (row["computer"], KEPT_LOG_BYTES),
    )


@on_tidy
async def _forget_expired(core: Core) -> None:
    expired, oldest = "FROM spent_processes WHERE dropped_at < ?", now_ms() - ADMISSION_WINDOW_MS
    if core.ledger.one(f"SELECT 1 {expired} LIMIT 1", oldest):
        await core.ledger.write((f"DELETE {expired}", (oldest,)))

"""The ledger's records of processes, and how long each part of them is kept."""

import sqlite3
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from hutch.contract.errors import ComputerProcessNotFoundError
from hutch.contract.limits import ADMISSION_WINDOW_MS, MAX_PROCESS_RECORDS
from hutch.contract.processes import Restart, StartProcess
from hutch.host.core.admission import digest_of
from hutch.host.core.clock import Clock
from hutch.host.ledger import Ledger

KEPT_RECORDS = 1024
"""Of one Computer, over all scopes."""
KEPT_LOG_BYTES = 64 * 1024 * 1024
"""Of one Computer's newest exited processes."""

_DROPPABLE = "ended_at IS NOT NULL AND restart IS NULL"
_SELECT = (
    "SELECT id, computer, scope, request, digest, command, cwd, port, backend, started_at, ended_at, exit_code, sync, "
    "restart, context, boot, restarts, user, stopped FROM processes"
)


class Exit(NamedTuple):
    ended_at: int
    exit_code: int | None
    sync: str
    log_total: int
    log: bytes | None
    restarts: int
    """In its guest, after failures."""
    stopped: bool


def request_of(row: Mapping[str, Any] | sqlite3.Row) -> StartProcess | None:
    """It is kept only for a process that is to be started again."""
    return msgspec.json.decode(row["restart"], type=StartProcess) if row["restart"] else None


def restart_of(row: Mapping[str, Any] | sqlite3.Row) -> Restart | None:
    return asked.restart if (asked := request_of(row)) else None


def insert(db: sqlite3.Connection, row: dict[str, Any]) -> None:
    """Record a process, and drop what that pushes past a limit."""
    db.execute(f"INSERT INTO processes ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", [*row.values()])
    for where, kept in (
        ("computer = :computer AND scope = :scope", MAX_PROCESS_RECORDS),
        ("computer = :computer", KEPT_RECORDS),
    ):
        excess = f"max(0, (SELECT count(*) FROM processes WHERE {where}) - {kept})"
        oldest = f"SELECT id, scope, request FROM processes WHERE {where} AND {_DROPPABLE} ORDER BY rowid"
        for process_id, scope, request in db.execute(f"{oldest} LIMIT {excess}", row).fetchall():
            remove(db, process_id)
            if request is not None:
                spent = row["computer"], digest_of(scope, request), row["started_at"]
                db.execute("INSERT OR REPLACE INTO spent_processes VALUES (?, ?, ?)", spent)
    db.execute(
        "UPDATE processes SET log = NULL WHERE id IN (SELECT id FROM (SELECT id, sum(length(log)) "
        "OVER (ORDER BY rowid DESC) AS bytes FROM processes WHERE computer = ? AND log IS NOT NULL) WHERE bytes > ?)",
        (row["computer"], KEPT_LOG_BYTES),
    )


def end(db: sqlite3.Connection, process_id: str, seen: Exit) -> None:
    db.execute(
        "UPDATE processes SET ended_at = coalesce(ended_at, ?), exit_code = ?, sync = ?, "
        "log_total = max(log_total, ?), log = coalesce(?, log), restarts = restarts + ?, stopped = ? "
        "WHERE id = ?",
        (*seen, process_id),
    )


def reopen(db: sqlite3.Connection, process_id: str, boot: str, now: int) -> None:
    """For its run in a new boot. One that was inherited from a snapshot has had no run here yet."""
    db.execute(
        "UPDATE processes SET started_at = ?, ended_at = NULL, exit_code = NULL, sync = NULL, log = NULL, "
        "log_total = 0, stopped = 0, restarts = restarts + (boot IS NOT NULL), boot = ? WHERE id = ?",
        (now, boot, process_id),
    )


def never_sent(db: sqlite3.Connection, process_id: str, now: int) -> None:
    """Keep the record of one that is to be started again, and leave this boot free to start it."""
    db.execute("UPDATE processes SET ended_at = ?, sync = 'synced', boot = NULL WHERE id = ?", (now, process_id))


def lose(db: sqlite3.Connection, process_id: str, now: int) -> None:
    db.execute(
        "UPDATE processes SET ended_at = coalesce(ended_at, ?), sync = 'unknown' WHERE id = ?", (now, process_id)
    )


def remove(db: sqlite3.Connection, process_id: str) -> None:
    db.execute("DELETE FROM processes WHERE id = ?", (process_id,))


class ProcessRecords:
    def __init__(self, ledger: Ledger, clock: Clock) -> None:
        self._ledger, self._clock = ledger, clock

    def get(self, computer_id: int, process_id: str) -> sqlite3.Row:
        if row := self._ledger.one(f"{_SELECT} WHERE id = ? AND computer = ?", process_id, computer_id):
            return row
        raise ComputerProcessNotFoundError("There is no such process, or its record is no longer kept. List them.")

    def of_scope(self, computer_id: int, scope: str) -> list[sqlite3.Row]:
        return self._ledger.read(f"{_SELECT} WHERE computer = ? AND scope = ? ORDER BY rowid", computer_id, scope)

    def scopes(self, computer_id: int) -> list[str]:
        rows = self._ledger.read("SELECT DISTINCT scope FROM processes WHERE computer = ? ORDER BY scope", computer_id)
        return [scope for (scope,) in rows]

    def by_request(self, computer_id: int, scope: str, request: str) -> sqlite3.Row | None:
        """None if the request is new. One whose record was dropped is `process_not_found`."""
        where = "computer = ? AND scope = ? AND request = ?"
        if row := self._ledger.one(f"{_SELECT} WHERE {where}", computer_id, scope, request):
            return row
        spent = "SELECT 1 FROM spent_processes WHERE computer = ? AND request = ?"
        if self._ledger.one(spent, computer_id, digest_of(scope, request)):
            raise ComputerProcessNotFoundError(
                "This request started a process whose record is no longer kept. Use a new `requestId` to start another."
            )
        return None

    def restarted(self, computer_id: int) -> list[sqlite3.Row]:
        """Those that are started at each wake."""
        return self._ledger.read(f"{_SELECT} WHERE computer = ? AND restart IS NOT NULL", computer_id)

    async def stop_restarting(self, process_id: str) -> None:
        await self._ledger.write(("UPDATE processes SET restart = NULL WHERE id = ?", (process_id,)))

    def unfinished(self) -> list[sqlite3.Row]:
        return self._ledger.read(f"{_SELECT} WHERE ended_at IS NULL OR sync = 'pending'")

    async def forget_expired(self) -> None:
        expired, oldest = "FROM spent_processes WHERE dropped_at < ?", self._clock.now_ms() - ADMISSION_WINDOW_MS
        if self._ledger.one(f"SELECT 1 {expired} LIMIT 1", oldest):
            await self._ledger.write((f"DELETE {expired}", (oldest,)))

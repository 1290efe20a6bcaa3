"""The ledger's records of commands, and how long each part of them is kept."""

import sqlite3
import uuid
from typing import NamedTuple

import msgspec

from hutch.contract.commands import CommandList, CommandOutput, CommandRecord, CommandResult, ListCommands, OutputChunk
from hutch.contract.errors import RequestConflictError
from hutch.contract.history import HistoryReason
from hutch.host.core.admission import AdmissionWindow
from hutch.host.jobs.commands import transcripts
from hutch.host.jobs.commands.shown import Shown
from hutch.host.ledger import Ledger

KEPT_COMMANDS = 10_000
KEPT_OUTPUT_BYTES = 32 * 1024 * 1024
"""Of each Computer's newest commands, counting their text and their output."""

CANCELLED_UNSTARTED = CommandOutput("cancelled", 130, "", "[hutch: cancelled]\n", False)

_ANY_INPUT = b""
"""The digest of an id that was cancelled before its command came."""
_ONE = "computer = ? AND request = ?"
_FIND = (
    "SELECT digest, status, output FROM commands WHERE computer = ?1 AND request = ?2 "
    "UNION ALL SELECT digest, status, NULL FROM spent WHERE computer = ?1 AND request = ?2"
)
_NEWEST = (
    "SELECT max(request) FROM ("
    "SELECT (SELECT max(request) FROM commands WHERE computer = computers.id) AS request FROM computers "
    "UNION ALL SELECT (SELECT max(request) FROM spent WHERE computer = computers.id) FROM computers)"
)


class Asked(NamedTuple):
    request_id: str
    digest: bytes
    command: str
    cwd: str | None
    backend_id: str
    timeout_ms: int
    session: str | None = None
    shell: str = ""
    """Not recorded, since only the host that accepts a command sends it."""
    user: str | None = None
    """Not recorded either."""
    login: bool = False
    start_in: str | None = None


def packed(request_id: str) -> bytes:
    return bytes.fromhex(request_id.replace("-", ""))


def unpacked(request: bytes) -> str:
    return str(uuid.UUID(bytes=request))


def check_same(request_id: str, recorded: bytes, digest: bytes | None) -> None:
    if digest is not None and digest != recorded:
        raise RequestConflictError(f"Request {request_id} was made before with another input. Mint a new id for this.")


def insert(db: sqlite3.Connection, computer_id: int, asked: Asked, now: int) -> None:
    db.execute(
        "INSERT INTO commands (computer, request, number, digest, command, cwd, backend, timeout_ms, session, "
        "status, started_at) VALUES (?1, ?2, "
        "(SELECT coalesce(max(number), 0) + 1 FROM commands WHERE computer = ?1), ?, ?, ?, ?, ?, ?, 'running', ?)",
        (computer_id, packed(asked.request_id), asked.digest, asked.command, asked.cwd, asked.backend_id,
         asked.timeout_ms, asked.session, now),
    )  # fmt: skip


def end(
    db: sqlite3.Connection,
    computer_id: int,
    result: CommandResult,
    reason: HistoryReason,
    now: int,
    transcript: bytes = b"",
) -> None:
    code, output = (result.output.exit_code, msgspec.json.encode(result.output)) if result.output else (None, None)
    db.execute(
        f"UPDATE commands SET status = ?, exit_code = ?, reason = ?, ended_at = ?, output = ?, transcript = ? "
        f"WHERE {_ONE}",
        (result.status, code, reason, now, output, transcript or None, computer_id, packed(result.request_id)),
    )


def keep_shown(db: sqlite3.Connection, computer_id: int, request_id: str, shown: bytes) -> None:
    db.execute(f"UPDATE commands SET shown = ? WHERE {_ONE}", (shown, computer_id, packed(request_id)))


def used_before(ledger: Ledger, computer_id: int, asked: Asked) -> bool:
    """Whether an earlier command ran in its session, on its backend."""
    return bool(ledger.one(
        f"SELECT 1 FROM commands WHERE computer = ? AND session = ? AND backend = ? "
        f"AND number < (SELECT number FROM commands WHERE {_ONE}) LIMIT 1",
        computer_id, asked.session, asked.backend_id, computer_id, packed(asked.request_id),
    ))  # fmt: skip


def remove(db: sqlite3.Connection, computer_id: int, request_id: str) -> None:
    db.execute(f"DELETE FROM commands WHERE {_ONE}", (computer_id, packed(request_id)))


def forbid(db: sqlite3.Connection, computer_id: int, request_id: str) -> None:
    """Record that an id is cancelled, whatever its command turns out to be. A row in `commands` comes first."""
    db.execute(
        "INSERT OR IGNORE INTO spent SELECT id, ?, ?, 'failed' FROM computers WHERE id = ?",
        (packed(request_id), _ANY_INPUT, computer_id),
    )


def trim(db: sqlite3.Connection, computer_id: int) -> None:
    """Reduce all but the newest commands to what keeps them from running again."""
    cut = db.execute(
        "SELECT number FROM (SELECT number, row_number() OVER newest AS place, "
        "  sum(length(command) + coalesce(length(output), 0) + coalesce(length(shown), 0) "
        "    + coalesce(length(transcript), 0)) OVER newest AS bytes "
        "  FROM commands WHERE computer = ? WINDOW newest AS (ORDER BY number DESC)) "
        "WHERE place > ? OR bytes > ? LIMIT 1",
        (computer_id, KEPT_COMMANDS, KEPT_OUTPUT_BYTES),
    ).fetchone()
    if cut:
        old = "FROM commands WHERE computer = ? AND number <= ? AND status != 'running'"
        db.execute(
            f"INSERT OR REPLACE INTO spent SELECT computer, request, digest, status {old}", (computer_id, cut[0])
        )
        db.execute(f"DELETE {old}", (computer_id, cut[0]))


class History:
    def __init__(self, ledger: Ledger, window: AdmissionWindow) -> None:
        self._ledger, self._window = ledger, window
        self._newest: bytes | None = None
        """No record has a later id, since an id is recorded only after `find` has called it new.

        Ids sort by time, so nearly every new one is known for new without a read of the ledger.
        """

    def find(self, computer_id: int, request_id: str, digest: bytes | None) -> CommandResult | None:
        """What is known of a request that is not in flight; None if it is new and may be run."""
        if self._newest is None:
            self._newest = self._ledger.read(_NEWEST)[0][0] or b""
        request = packed(request_id)
        row = None if request > self._newest else self._ledger.one(_FIND, computer_id, request)
        if row is None:
            if self._window.has_expired(request_id):
                return CommandResult(request_id, "expired", None)
            self._window.check_not_future(request_id, "requestId")
            self._newest = max(self._newest, request)
            return None
        if row["digest"] == _ANY_INPUT:
            return CommandResult(request_id, "failed", CANCELLED_UNSTARTED)
        check_same(request_id, row["digest"], digest)
        output = msgspec.json.decode(row["output"], type=CommandOutput) if row["output"] else None
        return CommandResult(request_id, "unknown" if row["status"] == "running" else row["status"], output)

    def chunks(self, computer_id: int, result: CommandResult, offsets: list[int]) -> list[OutputChunk]:
        if result.output is None:
            return []
        row = self._ledger.one(f"SELECT transcript FROM commands WHERE {_ONE}", computer_id, packed(result.request_id))
        return transcripts.chunks(result.output, row[0] if row else None, offsets)

    def shown(self, computer_id: int, request_id: str) -> Shown:
        row = self._ledger.one(f"SELECT shown FROM commands WHERE {_ONE}", computer_id, packed(request_id))
        return msgspec.json.decode(row[0], type=Shown) if row and row[0] else Shown()

    def page(self, computer_id: int, asked: ListCommands) -> CommandList:
        rows = self._ledger.read(
            "SELECT number, request, command, cwd, backend, status, exit_code, replace(reason, 'sleep', 'cancelled'), "
            "started_at, ended_at, session "
            "FROM commands WHERE computer = ? AND number < ? ORDER BY number DESC LIMIT ?",
            computer_id, 2**53 if asked.before is None else asked.before, asked.limit + 1,
        )  # fmt: skip
        records = [CommandRecord(unpacked(row[1]), *row[2:]) for row in rows[: asked.limit]]
        return CommandList(records, rows[asked.limit - 1]["number"] if len(rows) > asked.limit else None)

    def unfinished(self) -> list[tuple[int, Asked]]:
        """Those with no end, each with its Computer's id."""
        rows = self._ledger.read(
            "SELECT computer, request, digest, command, cwd, backend, timeout_ms, session FROM commands "
            "WHERE status = 'running'"
        )
        return [(row[0], Asked(unpacked(row[1]), *row[2:])) for row in rows]

    async def forget_expired(self) -> None:
        oldest = packed(self._window.oldest_id())
        expired = "FROM spent WHERE computer IN (SELECT id FROM computers) AND request < ?"
        if newest := self._ledger.read(f"SELECT max(request) {expired}", oldest)[0][0]:
            await self._ledger.write(self._window.close_behind(unpacked(newest)), (f"DELETE {expired}", (oldest,)))

"""The ledger's records of commands, and how long each part of them is kept."""

import sqlite3
import uuid

import msgspec

from hutch.contract.commands import CommandList, CommandOutput, CommandRecord, CommandResult, ListCommands
from hutch.contract.errors import RequestConflictError
from hutch.contract.ids import request_id_from, request_id_time
from hutch.host.computer import Computer
from hutch.host.core import Core
from hutch.host.receipts import window_start
from hutch.host.registry import on_tidy

KEPT_COMMANDS = 10_000
KEPT_OUTPUT_BYTES = 32 * 1024 * 1024
"""Of each Computer's newest commands, counting their text and their output."""


def packed(request_id: str) -> bytes:
    return bytes.fromhex(request_id.replace("-", ""))


def unpacked(request: bytes) -> str:
    return str(uuid.UUID(bytes=request))


def check_same(request_id: str, recorded: bytes, digest: bytes | None) -> None:
    if digest is not None and digest != recorded:
        raise RequestConflictError(f"Request {request_id} was made before with another input. Mint a new id for this.")


def find(computer: Computer, request_id: str, digest: bytes | None) -> CommandResult | None:
    """What is known of a request that is not in flight; None if it is new and may be run."""
    row = computer.core.ledger.one(
        "SELECT digest, status, output FROM commands WHERE computer = ?1 AND request = ?2 "
        "UNION ALL SELECT digest, status, NULL FROM spent WHERE computer = ?1 AND request = ?2",
        computer.id, packed(request_id),
    )  # fmt: skip
    if row is None:
        expired = request_id_time(request_id) < window_start(computer.core)
        return CommandResult(request_id, "expired", None) if expired else None
    check_same(request_id, row["digest"], digest)
    output = msgspec.json.decode(row["output"], type=CommandOutput) if row["output"] else None
    return CommandResult(request_id, "unknown" if row["status"] == "running" else row["status"], output)


def page(computer: Computer, asked: ListCommands) -> CommandList:
    rows = computer.core.ledger.read(
        "SELECT number, request, command, cwd, backend, status, exit_code, reason, started_at, ended_at FROM commands "
        "WHERE computer = ? AND number < ? ORDER BY number DESC LIMIT ?",
        computer.id, 2**53 if asked.before is None else asked.before, asked.limit + 1,
    )  # fmt: skip
    records = [CommandRecord(unpacked(row[1]), *row[2:]) for row in rows[: asked.limit]]
    return CommandList(records, rows[asked.limit - 1]["number"] if len(rows) > asked.limit else None)


def trim(db: sqlite3.Connection, computer_id: int) -> None:
    """Reduce all but the newest commands to what keeps them from running again."""
    cut = db.execute(
        "SELECT number FROM (SELECT number, row_number() OVER newest AS place, "
        "  sum(length(command) + coalesce(length(output), 0)) OVER newest AS bytes "
        "  FROM commands WHERE computer = ? WINDOW newest AS (ORDER BY number DESC)) "
        "WHERE place > ? OR bytes > ? LIMIT 1",
        (computer_id, KEPT_COMMANDS, KEPT_OUTPUT_BYTES),
    ).fetchone()
    if cut:
        old = "FROM commands WHERE computer = ? AND number <= ? AND status != 'running'"
        db.execute(f"INSERT INTO spent SELECT computer, request, digest, status {old}", (computer_id, cut[0]))
        db.execute(f"DELETE {old}", (computer_id, cut[0]))


@on_tidy
async def _forget_expired(core: Core) -> None:
    oldest = packed(request_id_from(window_start(core), bytes(10)))
    expired = "FROM spent WHERE computer IN (SELECT id FROM computers) AND request < ?"
    if newest := core.ledger.read(f"SELECT max(request) {expired}", oldest)[0][0]:
        await core.ledger.write(core.forget_until(unpacked(newest)), (f"DELETE {expired}", (oldest,)))

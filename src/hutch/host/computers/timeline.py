"""A Computer's whole history: the records of its commands, merged with events for the other requests that change it.

An event holds no file's content, and nothing depends on it. So no reply waits for one: they are written in batches.
"""

import asyncio
import contextlib
import functools
import json
import sqlite3
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from hutch.contract.errors import HutchError, OutcomeUnknownError
from hutch.contract.files import BASES_FOLDER
from hutch.contract.history import HistoryEntry, HistoryKind, HistoryList, ListHistory
from hutch.contract.table import OPERATIONS
from hutch.host.computers.computer import Computer
from hutch.host.core.clock import Clock
from hutch.host.core.handlers import Handler, handles
from hutch.host.core.request import Request
from hutch.host.core.tasks import Tasks
from hutch.host.ledger import Ledger

KEPT_EVENTS = 10_000
_MAX_ASKED = 2_000
_BATCH_SECONDS = 0.1

_INSERT = (
    "INSERT OR IGNORE INTO events SELECT id, (SELECT coalesce(max(number), 0) + 1 FROM events WHERE computer = ?1), "
    "?, ?, ?, ?, ?, ?, ?, ? FROM computers WHERE id = ?1"
)
_TRIM = "DELETE FROM events WHERE computer = ?1 AND number <= (SELECT max(number) FROM events WHERE computer = ?1) - ?"
_WANTED = "(?5 = 'null' OR kind IN (SELECT value FROM json_each(?5))) AND (?6 = '' OR instr(lower(asked), lower(?6)))"
_STATUSES = {None: "1", "running": "status = 'running'", "failed": "status IN ('failed', 'unknown')"}
_PAGE = """
SELECT * FROM (
    SELECT number AS major, 0 AS minor, CASE WHEN session NOT GLOB 'shell:*' THEN 'cell' ELSE 'command' END AS kind,
        command AS asked, status, started_at, ended_at, NULL, request, exit_code, reason, cwd, backend
    FROM commands {index} WHERE computer = ?1 AND number < ?2 + (?3 > 0) AND {wanted} ORDER BY number DESC LIMIT ?4
) UNION ALL SELECT * FROM (
    SELECT last_command, number, kind, asked, status, started_at, ended_at, error, NULL, NULL, NULL, NULL, NULL
    FROM events WHERE computer = ?1 AND (last_command, number) < (?2, ?3) AND {wanted}
    ORDER BY last_command DESC, number DESC LIMIT ?4
) ORDER BY major DESC, minor DESC LIMIT ?4
"""


class _Event(NamedTuple):
    computer: int
    last_command: int
    once: str | None
    kind: HistoryKind
    asked: str
    status: str
    error: str | None
    started_at: int
    ended_at: int


def _asked(kind: HistoryKind, asked: Any, reply: Any) -> str:
    match kind:
        case "process":
            return str(asked.command)
        case "restore":
            return str(asked.snapshot)
        case "rewind" | "revert":
            return str(asked.step)
        case "patch":
            return str(reply.stdout).strip() if reply else ""
        case "move":
            return f"{asked.path} -> {asked.to}"
    return str(asked.path)


def _outcome(kind: HistoryKind, reply: Any, error: Exception | None) -> tuple[str, str | None]:
    """The status, and the error's code."""
    if isinstance(error, HutchError) and not isinstance(error, OutcomeUnknownError):
        return "failed", error.code
    if error:
        return "unknown", None
    if kind == "patch" and reply.exit_code:
        return "failed", reply.error.kind if reply.error else None
    return "succeeded", None


def _entry(row: sqlite3.Row) -> HistoryEntry:
    request_id = str(uuid.UUID(bytes=row["request"])) if row["request"] else None
    fields: list[Any] = [f"{row['major']}.{row['minor']}", *row[2:8], request_id, *row[9:]]
    return HistoryEntry(*fields)


class Timeline:
    def __init__(self, ledger: Ledger, tasks: Tasks, clock: Clock) -> None:
        self._ledger, self._tasks, self._clock = ledger, tasks, clock
        self._unwritten: list[_Event] = []
        self._writing = asyncio.Lock()
        self._last_command = functools.lru_cache(1)(self._read_last_command)

    def _read_last_command(self, computer_id: int, commits: int) -> int:
        """The answer holds for as long as the ledger has had that many `commits`."""
        sql = "SELECT coalesce(max(number), 0) FROM commands WHERE computer = ?"
        return int(self._ledger.read(sql, computer_id)[0][0])

    def note_requests(self, handlers: dict[str, Handler]) -> None:
        for name, handler in handlers.items():
            if kind := OPERATIONS[name].in_history:
                handlers[name] = handler._replace(function=self._noting(kind, handler.function))

    def _noting(self, kind: HistoryKind, handler: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        async def noting(request: Request, computer: Computer, asked: Any) -> Any:
            last = self._last_command(computer.id, self._ledger.commits)
            started_at = self._clock.now_ms()

            def note(reply: Any, error: Exception | None) -> None:
                status, code = _outcome(kind, reply, error)
                identity = reply.id if kind == "process" and reply else request.key
                once, text = identity and f"{identity} {status}", _asked(kind, asked, reply)[:_MAX_ASKED]
                if not text.startswith(f"{BASES_FOLDER}/"):
                    ended_at = self._clock.now_ms()
                    self._add(_Event(computer.id, last, once, kind, text, status, code, started_at, ended_at))

            try:
                reply = await handler(request, computer, asked)
            except Exception as error:
                note(None, error)
                raise
            note(reply, None)
            return reply

        return noting

    def _add(self, event: _Event) -> None:
        async def write_soon() -> None:
            await asyncio.sleep(_BATCH_SECONDS)
            await self.flush()

        if not self._unwritten:
            self._tasks.spawn(write_soon())
        self._unwritten.append(event)

    async def flush(self) -> None:
        """Events that a full or failing disk will not take are dropped."""

        def write(db: sqlite3.Connection) -> None:
            db.executemany(_INSERT, events)
            db.executemany(_TRIM, {(event.computer, KEPT_EVENTS) for event in events})

        async with self._writing:
            events, self._unwritten = self._unwritten, []
            if events:
                with contextlib.suppress(HutchError):
                    await self._ledger.transact(write)

    @handles("history.list")
    async def page(self, request: Request, computer: Computer, asked: ListHistory) -> HistoryList:
        await self.flush()
        major, minor = map(int, asked.before.split(".")) if asked.before else (2**53, 0)
        index = "INDEXED BY running_commands" if asked.status == "running" else ""  # A console asks every second.
        sql = _PAGE.format(index=index, wanted=f"{_STATUSES[asked.status]} AND {_WANTED}")
        rows = self._ledger.read(sql, computer.id, major, minor, asked.limit + 1, json.dumps(asked.kinds), asked.search)
        entries = [_entry(row) for row in rows[: asked.limit]]
        return HistoryList(entries, entries[-1].id if len(rows) > len(entries) else None)

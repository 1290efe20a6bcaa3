"""The ledger: one SQLite database for the home. A write is on disk when it returns.

Writes go to one thread, so that a slow disk never stalls the host, and those that wait together share one commit. Reads
are made on the spot and see only what is committed. The database's `user_version` is the version of the home's whole
format, and `migrations/NNN.sql` lead up to it.
"""

import asyncio
import contextlib
import queue
import sqlite3
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from hutch.contract.errors import DiskFullError, HostUnavailableError, HutchError, LedgerDamagedError

T = TypeVar("T")
Statement = tuple[str, Sequence[Any]]
_Work = tuple[Callable[[sqlite3.Connection], Any], "asyncio.Future[Any]"]

FORMAT_VERSION = 1
_MIGRATIONS = Path(__file__).with_name("migrations")


def execute(db: sqlite3.Connection, statements: Iterable[Statement]) -> None:
    for sql, parameters in statements:
        db.execute(sql, parameters)


class Ledger:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._loop = asyncio.get_running_loop()
        self._queue: queue.SimpleQueue[_Work | None] = queue.SimpleQueue()
        with contextlib.ExitStack() as undo:
            try:
                self._writer = undo.enter_context(contextlib.closing(self._connect()))
                self._migrate()
                self._reader = self._connect()
            except sqlite3.Error as error:
                raise self._explain(error) from error
            undo.pop_all()
        self._thread = threading.Thread(target=self._write_batches, name="hutch-ledger", daemon=True)
        self._thread.start()

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        db.row_factory = sqlite3.Row
        db.executescript("PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA journal_size_limit = 8388608")
        return db

    def _migrate(self) -> None:
        (version,) = self._writer.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise HostUnavailableError(
                f"{self._path.parent} has format {version}, and this Hutch knows up to {FORMAT_VERSION}. Upgrade Hutch."
            )
        if (verdict := self._writer.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise self._explain(sqlite3.DatabaseError(verdict))
        self._writer.execute("PRAGMA journal_mode = WAL")
        for step in range(version + 1, FORMAT_VERSION + 1):
            script = (_MIGRATIONS / f"{step:03}.sql").read_text()
            self._writer.executescript(f"BEGIN; {script}; PRAGMA user_version = {step}; COMMIT")

    def _explain(self, error: BaseException) -> BaseException:
        """Faults of the disk become errors of the contract. Any other is a fault of the caller's, and stays."""
        name = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT") if isinstance(error, sqlite3.Error) else ""
        if name.startswith(("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE")):
            return DiskFullError(f"The disk that holds {self._path.parent} is full. Free some space and try again.")
        if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY")):
            return LedgerDamagedError(
                f"The ledger {self._path} cannot be used: {error}. Nothing was changed, and Computers' files are in "
                f"{self._path.with_name('store')}. Restore the ledger from a backup, or try sqlite3 .recover."
            )
        return error

    def read(self, sql: str, *parameters: Any) -> list[sqlite3.Row]:
        try:
            return self._reader.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise self._explain(error) from None

    def one(self, sql: str, *parameters: Any) -> sqlite3.Row | None:
        return next(iter(self.read(sql, *parameters)), None)

    async def write(self, *statements: Statement) -> None:
        """Commit all of the statements or none."""
        await self.transact(lambda db: execute(db, statements))

    async def transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` on the ledger's thread, as one transaction. Cancelling the wait does not cancel the work."""
        if not self._thread.is_alive():
            raise HostUnavailableError("The host has stopped.")
        done: asyncio.Future[T] = self._loop.create_future()
        self._queue.put((work, done))
        return await done

    def _write_batches(self) -> None:
        while True:
            waiting = [self._queue.get()]
            while not self._queue.empty():
                waiting.append(self._queue.get())
            self._commit([item for item in waiting if item])
            if None in waiting:
                return

    def _commit(self, batch: list[_Work]) -> None:
        try:
            self._writer.execute("BEGIN IMMEDIATE")
            results = [work(self._writer) for work, _ in batch]
            self._writer.execute("COMMIT")
        except Exception as error:
            with contextlib.suppress(sqlite3.Error):
                self._writer.rollback()
            if len(batch) == 1:
                self._loop.call_soon_threadsafe(_settle, batch, [None], self._explain(error))
            else:  # One at a time, so that only the one at fault fails.
                for item in batch:
                    self._commit([item])
        else:
            self._loop.call_soon_threadsafe(_settle, batch, results, None)

    def meta(self, key: str) -> Any:
        row = self.one("SELECT value FROM meta WHERE key = ?", key)
        return row[0] if row else None

    async def set_meta(self, key: str, value: Any) -> None:
        await self.write(("INSERT OR REPLACE INTO meta VALUES (?, ?)", (key, value)))

    async def transact_when_possible(
        self, work: Callable[[sqlite3.Connection], T], on_failure: Callable[[HutchError], object]
    ) -> T:
        """Write something that has already happened, trying until the disk takes it."""
        while True:
            try:
                return await self.transact(work)
            except (DiskFullError, LedgerDamagedError) as error:
                on_failure(error)
            await asyncio.sleep(0.5)

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()
        self._reader.close()
        self._writer.close()


def _settle(batch: list[_Work], results: list[Any], error: BaseException | None) -> None:
    for (_, done), result in zip(batch, results, strict=True):
        if done.cancelled():
            continue
        if error:
            done.set_exception(error)
        else:
            done.set_result(result)

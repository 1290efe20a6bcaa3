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

FORMAT_VERSION = 2
_LOCK_SECONDS = 5
"""How long a write waits for another program that has locked the ledger."""
_MIGRATIONS = Path(__file__).with_name("migrations")


def execute(db: sqlite3.Connection, statements: Iterable[Statement]) -> None:
    for sql, parameters in statements:
        db.execute(sql, parameters)


class LedgerLocked(HostUnavailableError):
    """Another program is writing to the ledger. Clients send the request again by themselves."""


class Ledger:
    def __init__(self, path: Path) -> None:
        self.commits = 0
        """How many there have been. It rises before a writer is told, so what was read at this count still holds."""
        self._path = path
        self._loop = asyncio.get_running_loop()
        self._queue: queue.SimpleQueue[_Work | None] = queue.SimpleQueue()
        with contextlib.ExitStack() as undo:
            try:
                self._writer = undo.enter_context(contextlib.closing(self._connect(_LOCK_SECONDS)))
                self._migrate()
                self._reader = self._connect(0.2)  # It runs on the host's loop, and no writer can lock it out.
            except sqlite3.Error as error:
                raise self._explain(error) from error
            undo.pop_all()
        self._thread = threading.Thread(target=self._write_batches, name="hutch-ledger", daemon=True)
        self._thread.start()

    def _connect(self, lock_seconds: float) -> sqlite3.Connection:
        db = sqlite3.connect(self._path, timeout=lock_seconds, isolation_level=None, check_same_thread=False)
        db.row_factory = sqlite3.Row
        # With no temporary file to open, the ledger goes on working when the host is out of descriptors.
        for pragma in (
            "synchronous = FULL",
            "foreign_keys = ON",
            "journal_size_limit = 8388608",
            "temp_store = MEMORY",
        ):
            db.execute(f"PRAGMA {pragma}")
        return db

    def _migrate(self) -> None:
        (version,) = self._writer.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise HostUnavailableError(
                f"{self._path.parent} has format {version}, and this Hutch knows up to {FORMAT_VERSION}. Upgrade Hutch."
            )
        if (verdict := self._writer.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise self._damaged(verdict)
        self._writer.execute("PRAGMA journal_mode = WAL")
        for step in range(version + 1, FORMAT_VERSION + 1):
            script = (_MIGRATIONS / f"{step:03}.sql").read_text()
            self._writer.executescript(f"BEGIN; {script}; PRAGMA user_version = {step}; COMMIT")

    def _explain(self, error: BaseException) -> BaseException:
        """Faults of the machine become errors of the contract. Any other is a fault in Hutch, and stays."""
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_PROTOCOL")):
            return LedgerLocked(f"Another program has locked the ledger {self._path}. End its transaction.")
        if name.startswith(("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE")):
            return DiskFullError(f"The disk that holds {self._path.parent} is full. Free some space and try again.")
        if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY")):
            return self._damaged(error)
        if isinstance(error, MemoryError):
            return HostUnavailableError("The host is out of memory. Try again.")
        return error

    def _damaged(self, cause: object) -> LedgerDamagedError:
        return LedgerDamagedError(
            f"The ledger {self._path} cannot be used: {cause}. Computers' files are in "
            f"{self._path.with_name('store')}. Restore the ledger from a backup, or try sqlite3 .recover."
        )

    def _check_open(self) -> None:
        if not self._thread.is_alive():
            raise HostUnavailableError("The host has stopped.")

    def read(self, sql: str, *parameters: Any) -> list[sqlite3.Row]:
        self._check_open()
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
        self._check_open()
        done: asyncio.Future[T] = self._loop.create_future()
        self._queue.put((work, done))
        return await done

    def _write_batches(self) -> None:
        while True:
            waiting = [self._queue.get()]
            while not self._queue.empty():
                waiting.append(self._queue.get())
            if batch := [item for item in waiting if item]:
                self._commit(batch)
            if None in waiting:
                return

    def _commit(self, batch: list[_Work]) -> None:
        try:
            self._writer.execute("BEGIN IMMEDIATE")
            results = [work(self._writer) for work, _ in batch]
            self._writer.execute("COMMIT")
            self.commits += 1
        except Exception as error:
            with contextlib.suppress(sqlite3.Error):
                self._writer.rollback()
            explained = self._explain(error)
            if len(batch) == 1 or isinstance(explained, LedgerLocked):
                self._loop.call_soon_threadsafe(_settle, batch, [None] * len(batch), explained)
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

    async def write_when_possible(self, *statements: Statement) -> None:
        await self.transact_when_possible(lambda db: execute(db, statements), lambda _: None)

    async def transact_when_possible(
        self, work: Callable[[sqlite3.Connection], T], on_failure: Callable[[HutchError], object]
    ) -> T:
        """Record something that has already happened, trying until the ledger takes it. A lock is only waited for."""
        while True:
            try:
                return await self.transact(work)
            except LedgerLocked:
                pass
            except HutchError as error:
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

"""One Computer's steps, in a SQLite database of its own. Everything here blocks.

Each version of a path is a row that says which step made it and which ended it. So what differs between two steps is
found by index, whatever the size of the tree, and the oldest steps go without touching the others.
"""

import contextlib
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from hutch.channel.steps import CHUNK_BYTES
from hutch.contract.errors import DiskFullError, HostUnavailableError, LedgerDamagedError
from hutch.contract.steps import Step
from hutch.host.steps.entries import ZEROS, Difference, Entry

FILE = "steps.db"
SCHEMA = """
CREATE TABLE steps (
    number INTEGER PRIMARY KEY,
    key TEXT,
    bytes_before INTEGER NOT NULL,  -- what all earlier steps but the start have stored
    bytes INTEGER NOT NULL,
    step BLOB NOT NULL
);
CREATE INDEX steps_by_key ON steps (key);
CREATE TABLE versions (
    path BLOB NOT NULL, born INTEGER NOT NULL, died INTEGER,
    mode INTEGER, user INTEGER, "group" INTEGER, size INTEGER, content BLOB, attributes BLOB, modified, link BLOB,
    stamp BLOB, inode INTEGER,      -- as last seen. They say when to read it again, and are no part of a step
    PRIMARY KEY (path, born)
) WITHOUT ROWID;
CREATE INDEX by_birth ON versions (born);
CREATE INDEX by_death ON versions (died) WHERE died IS NOT NULL;
CREATE INDEX by_inode ON versions (inode) WHERE died IS NULL;
CREATE TABLE chunks (digest BLOB PRIMARY KEY, blob INTEGER NOT NULL, bytes INTEGER NOT NULL, uses INTEGER NOT NULL)
    WITHOUT ROWID;
CREATE INDEX unused_chunks ON chunks (uses) WHERE uses = 0;
CREATE TABLE blobs (id INTEGER PRIMARY KEY, packed BLOB NOT NULL);
"""
_ENTRY = 'mode, user, "group", size, content, attributes, modified, link'
_UNDER = "(path = :top OR path >= :first AND path < :past)"
_ROW_BYTES = 150
_SAMPLE_BYTES = 8192


class Present(NamedTuple):
    """A path as it is now."""

    entry: Entry
    stamp: bytes
    inode: int


def _under(top: bytes) -> dict[str, Any]:
    return {"top": top, "first": top.rstrip(b"/") + b"/", "past": top.rstrip(b"/") + b"0"}


def _entry(row: tuple[Any, ...]) -> Entry:
    return Entry(*row[:6], int(row[6]), row[7])  # type: ignore[call-arg]


def _row(entry: Entry) -> tuple[Any, ...]:
    """A time after the year 2262 does not fit in SQLite's integers."""
    return entry if abs(entry.modified) < 2**63 else (*entry[:6], str(entry.modified), entry.link)


def _packed(data: bytes) -> bytes:
    """What does not compress is not worth the time."""
    is_dense = len(data) > _SAMPLE_BYTES and len(zlib.compress(data[-_SAMPLE_BYTES:], 1)) > 0.95 * _SAMPLE_BYTES
    return zlib.compress(data, 0 if is_dense else 1)


@contextlib.contextmanager
def explained(folder: Path) -> Iterator[None]:
    """Put SQLite's errors into the contract's terms."""
    try:
        yield
    except (sqlite3.DatabaseError, zlib.error) as error:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith(("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE")):
            raise DiskFullError(f"The disk that holds {folder} is full. Free some space and try again.") from None
        if name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_CANTOPEN", "SQLITE_IOERR")):
            raise HostUnavailableError(f"The steps in {folder} cannot be used now: {error}. Try again.") from None
        raise LedgerDamagedError(f"The steps in {folder} cannot be used: {error}. The files are unharmed.") from None


class Log:
    def __init__(self, folder: Path, writing: bool = False) -> None:
        """One that is not for writing sees the steps as they were when it was opened."""
        address = f"{(folder / FILE).absolute().as_uri()}?mode={'rwc' if writing else 'rw'}"
        self._db = db = sqlite3.connect(address, uri=True, isolation_level=None, check_same_thread=False)
        try:
            db.execute("PRAGMA temp_store = MEMORY")
            if not writing:
                db.execute("BEGIN")
            elif not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                db.executescript(f"PRAGMA auto_vacuum = INCREMENTAL; BEGIN; {SCHEMA} COMMIT")
            if writing:
                db.executescript(
                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 256;"
                    "PRAGMA journal_size_limit = 1048576"
                )
            self.newest = self._number("max")
            """-1 until the start has been recorded."""
        except BaseException:
            db.close()
            raise

    def close(self) -> None:
        self._db.close()

    def _number(self, which: str) -> int:
        return int(self._db.execute(f"SELECT coalesce({which}(number), -1) FROM steps").fetchone()[0])

    def oldest(self) -> int:
        """The files as they were before this step are kept too."""
        return self._number("min")

    def steps(self, after: int) -> Iterator[Step]:
        for (step,) in self._db.execute("SELECT step FROM steps WHERE number > ? ORDER BY number", (after,)):
            yield msgspec.json.decode(step, type=Step)

    def newest_first(self) -> Iterator[Step]:
        for (step,) in self._db.execute("SELECT step FROM steps ORDER BY number DESC"):
            yield msgspec.json.decode(step, type=Step)

    def step_with(self, key: str) -> Step | None:
        row = self._db.execute("SELECT step FROM steps WHERE key = ? ORDER BY number DESC", (key,)).fetchone()
        return msgspec.json.decode(row[0], type=Step) if row else None

    def entry(self, path: bytes, number: int) -> Entry | None:
        sql = f"SELECT {_ENTRY}, died FROM versions WHERE path = ? AND born <= ? ORDER BY born DESC LIMIT 1"
        row = self._db.execute(sql, (path, number)).fetchone()
        return _entry(row) if row and (row[-1] is None or row[-1] > number) else None

    def differences(self, since: int, number: int, top: bytes = b"/") -> list[Difference]:
        """In path order. `since` may be the later of the two."""
        names = {"early": min(since, number), "late": max(since, number), **_under(top)}
        early, late = (
            {row[-1]: _entry(row) for row in self._db.execute(f"SELECT {_ENTRY}, path FROM versions {rest}", names)}
            for rest in (
                f"INDEXED BY by_death WHERE died > :early AND died <= :late AND born <= :early AND {_UNDER}",
                f"INDEXED BY by_birth WHERE born > :early AND born <= :late AND {_UNDER} "
                "AND (died IS NULL OR died > :late)",
            )
        )
        old, new = (early, late) if since <= number else (late, early)
        found = [Difference(path, old.get(path), new.get(path)) for path in sorted(old.keys() | new.keys())]
        return [difference for difference in found if difference.old != difference.new]

    def chunk(self, digest: bytes) -> bytes:
        if digest == ZEROS:
            return bytes(CHUNK_BYTES)
        row = self._db.execute("SELECT packed FROM chunks JOIN blobs ON id = blob WHERE digest = ?", (digest,))
        return zlib.decompressobj().decompress((row.fetchone() or [b"missing"])[0], CHUNK_BYTES)

    def content(self, entry: Entry) -> Iterator[bytes]:
        """Just `entry.size` bytes, whatever chunks a guest gave with that size."""
        if not entry.is_file:
            yield entry.content
        for number, digest in enumerate(entry.digests):
            size = min(CHUNK_BYTES, entry.size - number * CHUNK_BYTES)
            yield self.chunk(digest)[:size].ljust(size, b"\0")

    def present(self, path: bytes) -> Present | None:
        sql = f"SELECT {_ENTRY}, stamp, inode, died FROM versions WHERE path = ? ORDER BY born DESC LIMIT 1"
        row = self._db.execute(sql, (path,)).fetchone()
        return Present(_entry(row), row[-3], row[-2]) if row and row[-1] is None else None

    def stamps(self, top: bytes) -> dict[bytes, bytes]:
        """Of all that is at or under `top` now."""
        found = {top: present.stamp} if (present := self.present(top)) else {}
        sql = "SELECT path, stamp FROM versions WHERE path >= :first AND path < :past AND +died IS NULL"
        found.update(self._db.execute(sql, _under(top)))
        return found

    def names_of(self, inode: int) -> list[bytes]:
        sql = "SELECT path FROM versions INDEXED BY by_inode WHERE inode = ? AND died IS NULL"
        return [path for (path,) in self._db.execute(sql, (inode,))]

    def copy_to(self, folder: Path) -> None:
        with contextlib.closing(sqlite3.connect(folder / FILE)) as copy:
            self._db.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        try:
            yield
            newest = self._number("max")
            self._db.execute("COMMIT")
            self.newest = newest
        finally:
            self._db.rollback()

    def store(self, chunks: Mapping[bytes, bytes]) -> None:
        """By digest. Those that the next step does not use go with its `trim`."""
        for digest, data in chunks.items():
            if digest != ZEROS and not self._db.execute("SELECT 1 FROM chunks WHERE digest = ?", (digest,)).fetchone():
                blob = self._db.execute("INSERT INTO blobs (packed) VALUES (?)", (packed := _packed(data),)).lastrowid
                self._db.execute("INSERT INTO chunks VALUES (?, ?, ?, 0)", (digest, blob, len(packed)))

    def _use(self, entries: Iterable[Entry], times: int) -> None:
        rows = ((times, digest) for entry in entries for digest in entry.digests)
        self._db.executemany("UPDATE chunks SET uses = uses + ? WHERE digest = ?", rows)

    def _unused_bytes(self) -> int:
        return int(self._db.execute("SELECT total(bytes) FROM chunks WHERE uses = 0").fetchone()[0])

    def update(self, number: int, found: Mapping[bytes, Present | None]) -> tuple[list[Difference], int]:
        """Make these the present, as of step `number`. Returns what differs, and the bytes that it takes."""
        db, differences, stamped, born = self._db, [], [], []
        for path, now in sorted(found.items()):
            old = before.entry if number and (before := self.present(path)) else None
            if old != (new := now.entry if now else None):
                differences.append(Difference(path, old, new))
                born += [(path, number, *_row(now.entry), now.stamp, now.inode)] if now else []
            elif now:
                stamped.append((now.stamp, now.inode, path))
        last = "path = ?3 AND born = (SELECT max(born) FROM versions WHERE path = ?3)"
        db.executemany(f"UPDATE versions SET stamp = ?1, inode = ?2 WHERE {last}", stamped)
        ended = [(number, None, path) for path, old, _ in differences if old]
        db.executemany(f"UPDATE versions SET died = ?1, stamp = ?2 WHERE {last}", ended)
        db.executemany(f"INSERT INTO versions (path, born, {_ENTRY}, stamp, inode) VALUES (?{', ?' * 11})", born)
        unused = self._unused_bytes()
        self._use((new for _, _, new in differences if new), 1)
        rows = sum(
            _ROW_BYTES + 3 * len(path) + len(new.content + new.attributes) for path, _, new in differences if new
        )
        return differences, unused - self._unused_bytes() + rows

    def _bytes_so_far(self) -> int:
        row = self._db.execute("SELECT bytes_before + bytes FROM steps ORDER BY number DESC LIMIT 1").fetchone()
        return int(row[0]) if row else 0

    def add(self, step: Step, key: str | None, stored: int) -> None:
        encoded = msgspec.json.encode(step)
        row = step.number, key, self._bytes_so_far(), stored + len(encoded) if step.number else 0, encoded
        self._db.execute("INSERT INTO steps VALUES (?, ?, ?, ?, ?)", row)

    def trim(self, most_steps: int, most_bytes: int) -> None:
        """Drop the oldest steps until both bounds hold, but never the newest."""
        db, newest = self._db, self._number("max")
        sql = "SELECT number FROM steps WHERE number > ? AND bytes_before >= ? ORDER BY number LIMIT 1"
        (first,) = db.execute(sql, (newest - most_steps, self._bytes_so_far() - most_bytes)).fetchone() or [newest]
        if db.execute("DELETE FROM steps WHERE number < ?", (first,)).rowcount:
            old = "FROM versions INDEXED BY by_death WHERE died < ?"
            self._use(map(_entry, db.execute(f"SELECT {_ENTRY} {old}", (first,)).fetchall()), -1)
            db.execute(f"DELETE {old}", (first,))
        if db.execute("DELETE FROM blobs WHERE id IN (SELECT blob FROM chunks WHERE uses = 0)").rowcount:
            db.execute("DELETE FROM chunks WHERE uses = 0")

    def shrink(self) -> None:
        """Give the disk back what `trim` has freed, if that is much."""
        if self._db.execute("PRAGMA freelist_count").fetchone()[0] > 256:
            self._db.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(PASSIVE)")

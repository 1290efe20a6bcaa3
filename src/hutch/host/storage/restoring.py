"""Making a home from a backup. Nothing in the file is trusted to name a path or a process."""

import contextlib
import os
import re
import shutil
import sqlite3
import subprocess
from pathlib import Path

import msgspec

from hutch._home import find_home
from hutch.backends import backup_file, ids, snapshot_file
from hutch.backends.isolation import tool_sandbox
from hutch.backends.store import Store, sync_folder
from hutch.contract.computers import Plan
from hutch.contract.errors import ConflictError, InvalidRequestError
from hutch.contract.shape import BackendId, Name
from hutch.host import ledger
from hutch.host.core.home import LEDGER, RESTORING, take_lock
from hutch.host.core.tasks import Tasks
from hutch.host.steps import log
from hutch.host.storage import writing
from hutch.host.storage.backups import FORGET_THIS_MACHINE
from hutch.host.storage.free_space import FreeSpace

_LOCK = "host.lock"
_DAMAGE = tool_sandbox.Failed, ValueError, sqlite3.Error, FileNotFoundError, FileExistsError, PermissionError


async def restore(backup: str, home_path: str | None = None) -> list[str]:
    """Fill a home that is missing or empty, or leave it empty. Returns what the user should be told."""
    home = Path(find_home(home_path))
    if home.is_dir() and not (home / _LOCK).exists():
        _require_empty(home)  # Before the lock, which would change a stranger's folder.
    lock = take_lock(home)
    try:
        _require_empty(home)
        try:
            (home / RESTORING).touch()
            sync_folder(home)
            label = await _fill(home, backup)
            (home / RESTORING).unlink()
            sync_folder(home)
        except BaseException:
            _empty(home)
            raise
    finally:
        os.close(lock)
    notes = [f"{name} is lent {source} of this machine when it wakes." for name, source in _lent(home / LEDGER)]
    notes += _left_out(home / LEDGER)
    if label.has_users and not ids.has_subordinates() and any((home / "store/images").iterdir()):
        notes.append("There are no subordinate ids here, so root now owns every file of images and their Computers.")
    return notes


def _lent(path: Path) -> list[tuple[str, str]]:
    """Each Computer's name with each of its mounts' sources, quoted."""
    with contextlib.closing(sqlite3.connect(path)) as db:
        rows = db.execute("SELECT name, CAST(plan AS BLOB) FROM computers ORDER BY name").fetchall()
    plans = [(name, msgspec.json.decode(plan, type=Plan)) for name, plan in rows]
    return [(name, repr(mount.source)) for name, plan in plans for mount in plan.mounts if mount.source]


def _left_out(path: Path) -> list[str]:
    """A backup holds no value of a secret or a rule."""
    ruled = "SELECT name FROM computers JOIN header_rules ON id = computer ORDER BY name"
    with contextlib.closing(sqlite3.connect(path)) as db:
        secrets = db.execute("SELECT name FROM secrets ORDER BY name").fetchall()
        computers = db.execute(ruled).fetchall()
    return [
        *(f"The secret {name!r} has no value, since a backup holds none. Set it again." for (name,) in secrets),
        *(f"{name} has lost its header rules, since a backup holds none. Set them again." for (name,) in computers),
    ]


def _require_empty(home: Path) -> None:
    if set(os.listdir(home)) - {_LOCK}:
        raise ConflictError(f"{home} is not empty, so nothing was restored. Set HUTCH_HOME to a new folder.")


def _empty(home: Path) -> None:
    paths = [str(path) for path in home.iterdir() if path.name != RESTORING]
    script = 'chmod -R u+rwX -- "$@"; rm -rf -- "$@"'
    subprocess.run(["sh", "-c", script, "sh", *paths], stderr=subprocess.DEVNULL)
    if left := list(filter(os.path.lexists, paths)):
        ids.remove_subordinates_files(left)
    (home / RESTORING).unlink(missing_ok=True)


def _disk_format(backend_id: str) -> str | None:
    msgspec.convert(backend_id, BackendId)
    return {"container": "folders", "vm": "qcow2"}.get(backend_id.partition("-")[0])


async def _fill(home: Path, backup: str) -> backup_file.Label:
    with contextlib.closing(Store(home)) as store, store.scratch_folder() as unpacked:
        with store.scratch_folder() as source:
            with open(backup, "rb") as original, open(source / "upload", "wb") as upload:
                shutil.copyfileobj(original, upload)
                os.fchmod(upload.fileno(), 0o644)
            try:
                unpacking = backup_file.unpack(store, source, unpacked, _disk_format)
                label = await FreeSpace(home, Tasks(), store.inodes).stop_at_floor(unpacking)
                shutil.copyfile(unpacked / LEDGER, home / LEDGER)
                _check_ledger(home / LEDGER, unpacked)
                for folder in (unpacked / "steps").iterdir():
                    _check_steps(folder)
            except _DAMAGE as e:
                said = f"{Path(e.filename).name}: {e.strerror}" if isinstance(e, OSError) else str(e)
                raise InvalidRequestError(
                    f"{backup} is damaged, or is not from `hutch backup`, so nothing was restored. ({said})"
                ) from None
            (source / "upload").unlink()
        for name in backup_file.PRIVATE_FILES:
            if (unpacked / name).exists():
                (home / name).touch(0o600)
                shutil.copyfile(unpacked / name, home / name)
        for name in backup_file.FOLDERS:
            store.make_folder(store.path / name)
            for folder in list((unpacked / name).iterdir()):
                folder.rename(store.path / name / folder.name)
        await writing.flush(store)
    return label


def _schema(db: sqlite3.Connection) -> list[str]:
    statements = db.execute("SELECT sql FROM sqlite_master WHERE sql IS NOT NULL")
    return sorted(" ".join(re.sub("--.*", "", sql).split()) for (sql,) in statements)


def _check_steps(folder: Path) -> None:
    if any(path.name != log.FILE and path.suffix != ".open" for path in folder.iterdir()):
        raise ValueError("its steps have files that Hutch does not make")
    with (
        contextlib.closing(sqlite3.connect(folder / log.FILE)) as db,
        contextlib.closing(sqlite3.connect(":memory:")) as fresh,
    ):
        fresh.executescript(log.SCHEMA)
        if _schema(db) != _schema(fresh) or db.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
            raise ValueError("its steps are not as Hutch writes them")


def _check_ledger(path: Path, unpacked: Path) -> None:
    with (
        contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db,
        contextlib.closing(sqlite3.connect(":memory:")) as fresh,
    ):
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > ledger.FORMAT_VERSION:
            raise InvalidRequestError(
                f"The backup's home has format {version}, and this Hutch knows up to {ledger.FORMAT_VERSION}. "
                "Upgrade Hutch."
            )
        for script in sorted(Path(ledger.__file__).with_name("migrations").glob("*.sql"))[:version]:
            fresh.executescript(script.read_text())
        if _schema(db) != _schema(fresh):
            raise ValueError("its ledger has other tables or triggers than Hutch makes")
        if db.execute("PRAGMA integrity_check(1)").fetchone()[0] != "ok":
            raise ValueError("its ledger fails SQLite's check")
        db.execute("PRAGMA foreign_keys = ON")
        for statement in FORGET_THIS_MACHINE:
            db.execute(statement)
        if db.execute("PRAGMA foreign_key_check").fetchone():
            raise ValueError("its ledger refers to records that it lacks")
        snapshots = {path.name for path in (unpacked / "snapshots").iterdir()}
        images = {f"sha256:{path.name}" for path in (unpacked / "images").iterdir()}
        for present, sql in (
            (snapshots, "SELECT id FROM snapshots UNION SELECT base FROM computers"),
            (images, "SELECT digest FROM images UNION SELECT image FROM computers UNION SELECT image FROM snapshots"),
        ):
            if missing := {key for (key,) in db.execute(sql)} - present - {None}:
                raise ValueError(f"its ledger names {str(missing.pop())[:100]!r}, which it does not hold")
        for name, plan, disk, base in db.execute("SELECT name, CAST(plan AS BLOB), disk, base FROM computers"):
            msgspec.convert([name, disk], list[Name])
            first = msgspec.json.decode(plan, type=Plan).backends[0]
            if base and first == "container":
                snapshot_file.require_mountable(unpacked / "snapshots" / base / "disk")
            if (own := unpacked / "disks" / disk / "container").exists():
                snapshot_file.require_mountable(own)

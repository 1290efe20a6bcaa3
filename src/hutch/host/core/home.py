"""A home: the folder that one host owns, with its ledger and its store."""

import contextlib
import fcntl
import os
from pathlib import Path

from hutch.backends.store import Store
from hutch.contract.errors import HostUnavailableError, LedgerDamagedError
from hutch.host.ledger import Ledger

LEDGER = "ledger.db"
RESTORING = "restoring"
"""This file is in a home from the start of a restore to its end."""
_MOST_PATH_BYTES = 512 - len(f"/{LEDGER}-journal")
"""SQLite opens no longer path, and follows links before it counts."""


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = take_lock(path)
        try:
            if (path / RESTORING).exists():
                raise HostUnavailableError(f"A restore into {path} was cut short. Remove it, and restore again.")
            self.store = Store(path)
            database = path / LEDGER
            if not (database.exists() and database.stat().st_size) and any(self.store.disks.iterdir()):
                raise LedgerDamagedError(
                    f"{database} is missing or empty, but {self.store.disks} holds Computers' files. Restore the "
                    "ledger from a backup, or move those files away to start afresh."
                )
            self.ledger = Ledger(database)
        except BaseException:
            os.close(self._lock)
            raise

    def close(self) -> None:
        self.ledger.close()
        self.store.close()
        os.close(self._lock)


def take_lock(home: Path) -> int:
    """Take the home's lock, which the kernel frees however the host ends."""
    if (length := len(os.fsencode(home))) > _MOST_PATH_BYTES:
        raise HostUnavailableError(
            f"A home's path may have {_MOST_PATH_BYTES} bytes, and this one has {length}: {home}. "
            "Set HUTCH_HOME to a shorter one."
        )
    try:
        home.mkdir(parents=True, exist_ok=True)
        home.chmod(0o700)
        fd = os.open(home / "host.lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise HostUnavailableError(f"{home} cannot be a home: {error.strerror}. Set HUTCH_HOME to another.") from None
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        owner = os.read(fd, 20).decode(errors="replace").strip()
        os.close(fd)
        raise HostUnavailableError(
            f"Another host (pid {owner or 'unknown'}) owns {home}. Connect to it, end it with `hutch stop`, "
            "or set HUTCH_HOME to another folder.",
            homeInUse=True,
        ) from None
    with contextlib.suppress(OSError):
        os.pwrite(fd, b"%-19d\n" % os.getpid(), 0)
    return fd

"""A home: the folder that one host owns, with its ledger and its store."""

import contextlib
import fcntl
import os
from pathlib import Path

from hutch.backends.store import Store
from hutch.contract.errors import HostUnavailableError, LedgerDamagedError
from hutch.host.ledger import Ledger


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = _take_lock(path)
        try:
            self.store = Store(path)
            database = path / "ledger.db"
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


def _take_lock(home: Path) -> int:
    """Take the home's lock, which the kernel frees however the host ends."""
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

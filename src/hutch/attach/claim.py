"""Which folder is attached to which Computer. The record is kept in the home, out of commands' reach."""

import contextlib
import fcntl
import hmac
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import msgspec

from hutch.backends.backend import Identity
from hutch.backends.local.messages import backend_id
from hutch.backends.store import sync_folder
from hutch.contract.computers import ComputerInfo
from hutch.contract.errors import ConflictError, InvalidRequestError

_FORMAT = 1


class _Record(msgspec.Struct, rename="camel"):
    format: int
    computer: str
    created_at: int
    birth: str
    """Tells the folder from a later one at its path."""
    epoch: str
    left: list[bytes] | None = None
    """Every path that was in it when the last guest ended. None while a guest may be changing it."""
    guest: Identity | None = None


@contextlib.contextmanager
def attachments_lock(root: Path) -> Iterator[None]:
    """Hold the lock on the files that all of a home's attachments share."""
    with open(root / "lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _write(path: Path, data: bytes) -> None:
    with open(path.with_suffix(".new"), "wb") as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    path.with_suffix(".new").rename(path)
    sync_folder(path.parent)


def _creation_stamp(folder: Path) -> str:
    """Inode numbers are soon used again, and Python cannot ask for a file's creation time."""
    return subprocess.run(["stat", "-c", "%i %.9W", folder], capture_output=True, check=True, text=True).stdout.strip()


def _paths(folder: Path) -> list[bytes]:
    return subprocess.run(["find", ".", "-print0"], cwd=folder, capture_output=True).stdout.split(b"\0")[1:-1]


class Claim:
    """Holds a folder for one Computer, for as long as this process lives."""

    def __init__(self, root: Path, folder: Path, computer: ComputerInfo) -> None:
        """`root` is the part of the home for attachments."""
        self.root, self.folder = root, folder
        if root.is_relative_to(folder) or folder.is_relative_to(root.parent):
            raise InvalidRequestError(f"{folder} overlaps Hutch's home, {root.parent}. Choose another folder.")
        root.parent.mkdir(0o700, parents=True, exist_ok=True)
        root.mkdir(0o700, exist_ok=True)
        with attachments_lock(root):
            if not (root / "key").exists():
                _write(root / "key", os.urandom(32))
        self.key = hmac.new((root / "key").read_bytes(), os.fsencode(folder), "sha256").hexdigest()
        self.id = backend_id(self.key)
        self._path = root / f"{self.id}.json"
        try:
            fcntl.flock(os.open(root / f"{self.id}.lock", os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConflictError(f"{folder} is attached already, as {self.id}. End that `hutch attach` first.") from None
        folder.mkdir(0o700, parents=True, exist_ok=True)
        before = self._read()
        if before and os.listdir(folder):
            self._record = self._check(before, computer)
        elif names := os.listdir(folder):
            raise self._refusal([os.fsencode(name) for name in names], "Attach an empty folder, and use `hutch cp`.")
        else:
            guest = before.guest if before else None
            fresh = _creation_stamp(folder), os.urandom(16).hex()
            self._record = _Record(_FORMAT, computer.name, computer.created_at, *fresh, left=[], guest=guest)
            self._save()

    def _read(self) -> _Record | None:
        try:
            record = msgspec.json.decode(self._path.read_bytes(), type=_Record)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError:
            record = None
        if record is None or record.format != _FORMAT:
            raise ConflictError(f"{self._path} is damaged or from a newer Hutch. Upgrade, or attach another folder.")
        return record

    def _check(self, record: _Record, computer: ComputerInfo) -> _Record:
        if record.birth != _creation_stamp(self.folder):
            raise self._refusal(_paths(self.folder), "Attach an empty folder, and use `hutch cp`.")
        if (record.computer, record.created_at) != (computer.name, computer.created_at):
            raise ConflictError(
                f"{self.folder} holds the files of another Computer, which was called {record.computer}. "
                "Empty it, or attach another folder."
            )
        if record.left is not None and (foreign := set(_paths(self.folder)).difference(record.left)):
            raise self._refusal(list(foreign), "Move them out. To sync them, put them back once it is attached.")
        return record

    def _refusal(self, paths: list[bytes], advice: str) -> ConflictError:
        names = ", ".join(repr(path.removeprefix(b"./").decode(errors="replace")) for path in sorted(paths)[:3])
        return ConflictError(f"{self.folder} holds files that Hutch did not put there, such as {names}. {advice}")

    def _save(self) -> None:
        _write(self._path, msgspec.json.encode(self._record))

    @property
    def epoch(self) -> str:
        return self._record.epoch

    @property
    def guest(self) -> Identity | None:
        """The guest that may be alive, perhaps from an earlier `hutch attach`."""
        return self._record.guest

    def note_guest(self, identity: Identity | None) -> None:
        self._record.guest, self._record.left = identity, None
        self._save()

    def is_intact(self) -> bool:
        return self.folder.is_dir() and _creation_stamp(self.folder) == self._record.birth

    def note_contents(self) -> None:
        """Record what is in the folder. Call it only when no guest is left."""
        if self.is_intact():
            self._record.left = _paths(self.folder)
            self._save()

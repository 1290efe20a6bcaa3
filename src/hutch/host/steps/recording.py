"""What the host keeps of one Computer's steps: their log, and those that are not in it yet.

An open step is a small file, written before its request acts and removed once the step is in the log. It outlasts a
killed host. It is not flushed, which would slow the reply: after a power cut, its changes are a `background` step.
"""

import asyncio
import contextlib
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar

import msgspec

from hutch.backends.store import Store, sync_folder
from hutch.backends.threads import uninterrupted
from hutch.contract.computers import StepOptions
from hutch.contract.errors import HostUnavailableError
from hutch.contract.steps import StepKind
from hutch.host.computers.computer import Computer
from hutch.host.steps.log import Log, explained

P = ParamSpec("P")
T = TypeVar("T")
Status = Literal["succeeded", "failed", "unknown"]

_MOST_OPEN = 1000
_MOST_TEXT = 4096


async def in_thread(work: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
    """Like `asyncio.to_thread`, but a cancelled caller waits for the thread, whose log must not be closed under it."""
    return await uninterrupted(asyncio.to_thread(work, *arguments, **keywords))


async def next_piece(parts: Iterator[bytes], size: int) -> bytes:
    """Parts are taken in a thread until they make `size` bytes. It is empty at their end."""

    def take() -> bytes:
        piece = bytearray()
        while len(piece) < size and (part := next(parts, None)) is not None:
            piece += part
        return bytes(piece)

    return await in_thread(take)


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_TEXT else f"{text[:_MOST_TEXT]}[hutch: cut from {len(text)} characters]"


class OpenStep(msgspec.Struct):
    key: str
    """A request's id, or one that was minted for it."""
    kind: StepKind
    asked: str = ""
    input: dict[str, Any] = {}
    request_id: str | None = None
    by: str | None = None
    status: Status = "unknown"
    exit_code: int | None = None
    error: str | None = None
    started_at: int = 0
    ended_at: int | None = None
    overlaps: bool = False
    began_after: int = -1
    skipped: list[str] = []

    def __post_init__(self) -> None:
        self.asked = _cut(self.asked)
        given = {key: value for key, value in self.input.items() if value is not None}
        self.input = {key: _cut(value) if isinstance(value, str) else value for key, value in given.items()}


def folder_name(computer: Computer) -> str:
    return f"{computer.id}-{computer.created_at}"


class Recording:
    def __init__(self, store: Store, computer: Computer) -> None:
        self.options = computer.plan.steps if isinstance(computer.plan.steps, StepOptions) else StepOptions()
        self.roots = self.options._roots()
        self.folder = store.steps / folder_name(computer)
        self.lock = asyncio.Lock()
        """Held to capture. Its holder never waits for a new link, nor for the Computer's lock."""
        self.open: dict[str, OpenStep] = {}
        self.capturing: asyncio.Task[None] | None = None
        """The capture that follows the last reply."""
        self.token = ""
        self.newest = -1
        self.background: list[int] = []
        """When each step since the last request's was recorded."""
        self.grew = asyncio.Event()
        self._store, self._computer = store, computer
        self._log: Log | None = None
        self._using = threading.Lock()
        self._closed = False

    def ended(self) -> list[OpenStep]:
        return sorted((step for step in self.open.values() if step.ended_at), key=lambda step: step.ended_at or 0)

    def is_busy(self) -> bool:
        return any(step.ended_at is None for step in self.open.values())

    def _file(self, key: str) -> Path:
        return self.folder / f"{key}.open"

    def load(self) -> list[OpenStep]:
        """What an earlier host left open. A file's last whole line counts."""
        found: dict[str, OpenStep] = {}
        for path in self.folder.glob("*.open"):
            for line in path.read_bytes().splitlines():
                with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                    found[path.stem] = msgspec.structs.replace(msgspec.json.decode(line, type=OpenStep), key=path.stem)
            if path.stem not in found:
                path.unlink()
        return sorted(found.values(), key=lambda step: step.started_at)

    def keep(self, step: OpenStep) -> None:
        """On a full disk it is kept in memory only: `rm` must still run."""
        self.open[step.key] = step
        if len(self.open) > _MOST_OPEN:
            self.drop(next(iter(self.open)))
        with contextlib.suppress(OSError), open(self._file(step.key), "ab", buffering=0) as file:
            file.write(b"\n" + msgspec.json.encode(step))

    def drop(self, key: str) -> None:
        self.open.pop(key, None)
        with contextlib.suppress(OSError):
            self._file(key).unlink()

    def aim(self, key: str, number: int | None) -> None:
        """Note which step an undo's negative number has meant, for the next host. None forgets it."""
        path = self.folder / f"{key}.aim"
        with contextlib.suppress(OSError):
            path.unlink() if number is None else path.write_text(f"{number}\n")

    def aim_of(self, key: str) -> int | None:
        with contextlib.suppress(OSError, ValueError):
            if (text := (self.folder / f"{key}.aim").read_text()).endswith("\n"):
                return int(text)
        return None

    async def use(self, work: Callable[[Log], T]) -> T:
        """Work on the log, in a thread."""
        return await in_thread(self._use, work)

    def _use(self, work: Callable[[Log], T]) -> T:
        with self._using, explained(self.folder):
            self._computer.check_exists()
            if self._closed:
                raise HostUnavailableError("The host has stopped.")
            if self._log is None:
                if is_new := not self.folder.exists():
                    self._store.make_folder(self.folder)
                self._log = Log(self.folder, writing=True)
                if is_new:
                    sync_folder(self._store.steps)
            try:
                return work(self._log)
            finally:
                self.newest = self._log.newest

    def release(self, for_good: bool = False) -> None:
        """Close the log, so that a sleeping Computer holds no descriptor. It blocks."""
        with self._using:
            log, self._log, self._closed = self._log, None, self._closed or for_good
            if log:
                log.close()

    def copy_to(self, log: Log, folder: Path) -> None:
        self._store.make_folder(folder)
        log.copy_to(folder)
        for path in self.folder.glob("*.open"):
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(path, folder / path.name)
        for path in folder.iterdir():
            path.chmod(0o644)  # For sandboxes' user, who packs a backup.

"""A guest that is started before it is asked for, so that a new Computer need not wait for one.

New Computers come in runs of one kind, so the spare is made like the last. It is a whole sandbox on a folder of its
own, and has run nothing. Claiming it renames that folder, which its mounts follow. If the host dies, it exits.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from hutch.backends import processes
from hutch.backends.backend import Spec, Started
from hutch.backends.store import Store
from hutch.contract.errors import HutchError

_KEPT_SECONDS = 600
_YIELD_SECONDS = 0.025
"""While spares keep up with demand, the next one lets the first command of the last go first."""


class _Waiting(NamedTuple):
    kind: object
    folder: Path
    boot: "asyncio.Task[Started | None]"
    due: asyncio.Event
    expiry: asyncio.TimerHandle


def _kind(spec: Spec) -> object:
    """All that a boot depends on. An image may be removed and imported again under the same path."""
    origins = [(path, path.stat().st_ino, path.stat().st_ctime_ns) for path in (spec.image, spec.snapshot) if path]
    return origins, spec.plan.limits


def _await_mounts(started: Started) -> bool:
    """Wait until bubblewrap has become the guest. Until then it finds the folder by its path."""
    name, deadline = started.identity["process"], time.monotonic() + 30
    with contextlib.suppress(OSError), open(f"/proc/{processes.pid_of(name)}/comm", "rb", buffering=0) as comm:
        while os.pread(comm.fileno(), 16, 0) != b"hutch-guest\n":
            if time.monotonic() > deadline or not processes.is_alive(name):
                return False
            time.sleep(0.002)
        return True
    return False


class Spare:
    def __init__(
        self, store: Store, launch: Callable[[Spec], Started], end: Callable[[Started], Awaitable[None]]
    ) -> None:
        self._store, self._launch, self._end = store, launch, end
        self._folder = store.path / "spares"
        self._waiting: _Waiting | None = None
        self._keeping_up = True
        self._claimed_at = 0.0
        self._endings: set[asyncio.Task[None]] = set()
        store.discard(self._folder)

    def prepare(self, like: Spec) -> None:
        """Begin to start a spare, unless there is one of this kind."""
        if self._waiting and self._waiting.kind == _kind(like):
            return
        self._drop()
        spec = msgspec.structs.replace(like, folder=self._folder / os.urandom(8).hex())
        loop, due = asyncio.get_running_loop(), asyncio.Event()
        loop.call_later(_YIELD_SECONDS if self._keeping_up else 0, due.set)
        expiry = loop.call_later(_KEPT_SECONDS, self._drop)
        self._waiting = _Waiting(_kind(like), spec.folder, asyncio.create_task(self._boot(spec, due)), due, expiry)

    async def _boot(self, spec: Spec, due: asyncio.Event) -> Started | None:
        def launch() -> tuple[Started, bool]:
            started = self._launch(spec)
            return started, _await_mounts(started)

        await due.wait()
        with contextlib.suppress(HutchError, OSError):  # The start that finds no spare will meet the fault itself.
            started, mounted = await asyncio.to_thread(launch)
            if mounted:
                return started
            await self._end(started)
        return None

    async def claim(self, spec: Spec) -> Started | None:
        """The spare, with its files at `spec.folder`, if it is of that kind."""
        if not (waiting := self._waiting) or waiting.kind != _kind(spec):
            return None
        self._waiting = None
        self._keeping_up = time.monotonic() - self._claimed_at > 3 * _YIELD_SECONDS
        self._claimed_at = time.monotonic()
        waiting.expiry.cancel()
        waiting.due.set()
        claimed = None
        try:
            started = await asyncio.shield(waiting.boot)
            if started and processes.is_alive(started.identity["process"]):
                self._store.make_folder(spec.folder.parent)
                waiting.folder.rename(spec.folder)
                claimed = started
        finally:
            if not claimed:
                self._discard(waiting)
        return claimed

    def _drop(self) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting:
            waiting.expiry.cancel()
            if waiting.due.is_set():
                self._discard(waiting)
            else:
                waiting.boot.cancel()

    def _discard(self, waiting: _Waiting) -> None:
        async def discard() -> None:
            if started := await waiting.boot:
                await self._end(started)
            self._store.discard(waiting.folder)

        self._endings.add(ending := asyncio.create_task(discard()))
        ending.add_done_callback(self._endings.discard)

    async def close(self) -> None:
        self._drop()
        await asyncio.gather(*self._endings)

"""A guest that is started before it is asked for, so that a new Computer need not wait for one.

New Computers tend to be alike, so the spare is made like the last one. It is a whole sandbox on a folder of its
own, and has run nothing. Claiming it renames that folder, which its mounts follow. If the host dies, it exits.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from hutch.backends import processes, threads
from hutch.backends.backend import Identity, Spec, Started
from hutch.backends.container import root, sandbox, users
from hutch.backends.store import Store, sync_folder
from hutch.contract.errors import HutchError

_KEPT_SECONDS = 600
_BOOT_DELAY_SECONDS = 0.025
"""Unless claims are frequent, the next spare waits this long, to leave the CPU to a new Computer's first command."""


class _Waiting(NamedTuple):
    key: object
    folder: Path
    boot: "asyncio.Task[Started | None]"
    due: asyncio.Event
    expiry: asyncio.TimerHandle


def _boot_key(spec: Spec) -> object:
    """All that a boot depends on. An image may be removed and imported again under the same path."""
    sources = [(path, path.stat().st_ino, path.stat().st_ctime_ns) for path in (spec.image, spec.snapshot) if path]
    return sources, users.are_wanted(spec), spec.is_alone, spec.network_requests, spec.plan.limits


def _identity_file(folder: Path) -> Path:
    """Holds a spare's identity until it is claimed, so that the next host can clear up after a crash."""
    return folder.with_suffix(".json")


def _make_claimable(started: Started, spec: Spec) -> None:
    """Make it ready to be renamed. Until a sandbox has become its guest, it finds the folder by its path."""
    _identity_file(spec.folder.parent).write_bytes(msgspec.json.encode(started.identity))
    root.make_durable(spec.folder)
    sandbox.wait_until_built(started.identity)


class Spare:
    def __init__(
        self, store: Store, launch: Callable[[Spec], Started], stop: Callable[[Identity], Coroutine[Any, Any, str]]
    ) -> None:
        self._store, self._launch, self._stop = store, launch, stop
        self._folder = store.path / "spares"
        self._waiting: _Waiting | None = None
        self._claimed_at = 0.0
        self._claims_are_frequent = False
        self._cleanups: set[asyncio.Task[object]] = set()
        for file in self._folder.glob("*.json"):
            with contextlib.suppress(msgspec.DecodeError):  # The crash came while it was written.
                self._in_background(self._stop(msgspec.json.decode(file.read_bytes())))
        store.discard(self._folder)

    def prepare(self, like: Spec) -> None:
        """Begin to start a spare, unless there is one that suits `like`."""
        key = _boot_key(like)
        if self._waiting and self._waiting.key == key:
            return
        self._drop()
        spec = msgspec.structs.replace(like, folder=self._folder / os.urandom(8).hex() / like.folder.name)
        loop, due = asyncio.get_running_loop(), asyncio.Event()
        loop.call_later(0 if self._claims_are_frequent else _BOOT_DELAY_SECONDS, due.set)
        boot, expiry = loop.create_task(self._boot(spec, due)), loop.call_later(_KEPT_SECONDS, self._drop)
        self._waiting = _Waiting(key, spec.folder.parent, boot, due, expiry)

    async def _boot(self, spec: Spec, due: asyncio.Event) -> Started | None:
        """None if it fails. The start that then finds no spare will meet the fault itself, and report it."""
        await due.wait()
        started = None
        try:
            self._store.make_folder(self._folder)
            started = await threads.run(self._launch, spec)
            await threads.run(_make_claimable, started, spec)
        except (HutchError, OSError):
            await self._end(started, spec.folder.parent)
            return None
        return started

    async def claim(self, spec: Spec) -> Started | None:
        """The spare, with its files at `spec.folder`, if it suits `spec`. The next one is begun."""
        if not (waiting := self._waiting) or waiting.key != _boot_key(spec) or spec.folder.parent.exists():
            self._claims_are_frequent = False
            return None
        self._waiting, now = None, time.monotonic()
        self._claims_are_frequent, self._claimed_at = now - self._claimed_at < 3 * _BOOT_DELAY_SECONDS, now
        waiting.expiry.cancel()
        waiting.due.set()
        claimed = None
        try:
            self.prepare(spec)
            started = await asyncio.shield(waiting.boot)
            if started and not processes.is_ending(started.identity["process"]):
                _identity_file(waiting.folder).unlink()
                waiting.folder.rename(spec.folder.parent)
                await threads.run(sync_folder, spec.folder.parent.parent)
                claimed = started
        finally:
            if not claimed:
                self._in_background(self._discard(waiting))
        return claimed

    def _drop(self) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting:
            waiting.expiry.cancel()
            if waiting.due.is_set():
                self._in_background(self._discard(waiting))
            else:
                waiting.boot.cancel()

    async def _discard(self, waiting: _Waiting) -> None:
        await self._end(await waiting.boot, waiting.folder)

    async def _end(self, started: Started | None, folder: Path) -> None:
        if started:
            started.stream.close()
            await self._stop(started.identity)
        for path in (_identity_file(folder), folder):
            self._store.discard_or_leave(path)

    def _in_background(self, work: Coroutine[Any, Any, object]) -> None:
        self._cleanups.add(cleanup := asyncio.create_task(work))
        cleanup.add_done_callback(self._cleanups.discard)

    async def close(self) -> None:
        self._drop()
        await asyncio.gather(*self._cleanups, return_exceptions=True)

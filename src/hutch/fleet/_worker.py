"""A fleet's part in a Dask worker: an embedded host, and the task that runs one rollout on it."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import pickle
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import distributed
from dask.system import CPU_COUNT
from distributed.system import MEMORY_LIMIT
from distributed.utils import sync

import hutch
from hutch import contract
from hutch.fleet._file_store import Kind, Sent, download, upload
from hutch.fleet._packing import Packed, Returned, pack
from hutch.fleet._rollouts import Machine, MachineLostError, Outcome, Work
from hutch.fleet._temporary_home import temporary_home

_log = logging.getLogger("hutch")

_LONGEST_PAUSE_SECONDS = 60


class WorkerHost(distributed.WorkerPlugin):
    """The host starts with the first rollout. A fault in `setup` would stop a worker that others may be using."""

    def __init__(self, name: str, at_once: int | None) -> None:
        self.name, self._at_once = name, at_once

    def setup(self, worker: Any) -> None:
        self._worker = worker
        self._lock = threading.Lock()
        self._opened = contextlib.ExitStack()
        self._machine: Machine | None = None
        self._fetched: dict[str, str] = {}
        """What each file is called on this host, by its digest."""
        self._closed = threading.Event()
        self._failing_since: float | None = None

    async def teardown(self, worker: Any) -> None:
        self._closed.set()
        await asyncio.to_thread(self._close)

    def _close(self) -> None:
        with self._lock:
            self._opened.close()

    def ask(self, what: str, **arguments: Any) -> Any:
        self._check_open()
        return sync(self._worker.loop, getattr(self._worker.scheduler, f"{self.name}-{what}"), **arguments)

    def roll_out(self, work: Work, needs: list[Sent], number: int, item: Any) -> Packed:
        address = self._worker.address
        with self._back_off_after_loss():
            with self._as_loss("get ready"):
                tries = self.ask("begin", number=number, worker=address)
                machine = self._ready(needs)
            if digest := work.plan.get("snapshot"):
                work = dataclasses.replace(work, plan=work.plan | {"snapshot": self._fetched[digest]})
            outcome, computer = machine.roll_out(work, Outcome(item, None, None, tries, address))
            if (failure := outcome.error) is not None:
                failure.add_note(f"On {address}:\n{''.join(traceback.format_exception(failure)).rstrip()}")
            packed = pack(outcome)
            with self._as_loss("send a snapshot"):
                named = {each.id for each in self._host.snapshots.list(computer) if each.name}
                for snapshot_id in sorted(named | packed.snapshot_ids()):
                    packed.snapshots.extend(self._send(snapshot_id, work.plan.get("snapshot")))
            return packed

    @contextlib.contextmanager
    def _as_loss(self, what: str) -> Iterator[None]:
        try:
            yield
        except (OSError, contract.HutchError) as error:
            raise MachineLostError(f"The worker {self._worker.address} could not {what}: {error}") from error

    @contextlib.contextmanager
    def _back_off_after_loss(self) -> Iterator[None]:
        """A broken worker would otherwise be the quickest, and Dask would hand it most of the items."""
        try:
            yield
        except MachineLostError as error:
            _log.warning("A rollout was lost: %s", error)
            since = self._failing_since = self._failing_since or time.monotonic()
            self._closed.wait(min(max(time.monotonic() - since, 0.25), _LONGEST_PAUSE_SECONDS))
            raise
        self._failing_since = None

    def _ready(self, needs: list[Sent]) -> Machine:
        """Start the host if need be, and fetch the plan's image and snapshot, after the snapshots that it rests on."""
        if self._machine and all(digest in self._fetched for _, digest in needs):
            return self._machine
        with self._lock:
            self._check_open()
            self._machine = self._machine or self._start()
            for kind, digest in needs:
                if digest not in self._fetched:
                    self._fetch(kind, digest)
            return self._machine

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise contract.HostUnavailableError("The fleet was closed.")

    def _start(self) -> Machine:
        worker = self._worker
        with contextlib.ExitStack() as stack:
            # Not inside the worker's folder: Dask empties a dead worker's, which would lose track of live guests.
            self._home = stack.enter_context(temporary_home(Path(worker.local_directory).parent))
            self._host = stack.enter_context(hutch.Host(self._home))
            self._opened = stack.pop_all()
        threads, memory_bytes = worker.state.nthreads, worker.memory_manager.memory_limit or MEMORY_LIMIT
        return Machine(self._host, min(threads, CPU_COUNT), memory_bytes, self._at_once or threads)

    def _fetch(self, kind: Kind, digest: str) -> None:
        with tempfile.TemporaryDirectory(dir=self._home) as folder:
            download(self.ask, digest, path := f"{folder}/arriving")
            stored, size = getattr(self._host, kind).import_(path, digest=digest), os.path.getsize(path)
        self._fetched[digest] = stored.id if kind == "snapshots" else digest
        self._worker.log_event("hutch", {"fetched": digest, "bytes": size})

    def _send(self, snapshot_id: str, base: str | None) -> list[Returned]:
        """Move it to the scheduler, if it was made here. A result can also name one that came from the source."""
        try:
            snapshot = self._host.snapshots.get(snapshot_id)
        except contract.NotFoundError:
            return []
        if snapshot.computer is None:
            return []
        with tempfile.TemporaryDirectory(dir=self._home) as folder:
            digest = self._host.snapshots.export(snapshot, path := f"{folder}/leaving", base=base, with_image=False)
            upload(self.ask, f"{snapshot.id} {digest}", path)
            self._worker.log_event("hutch-returned", {"snapshot": snapshot.id, "bytes": os.path.getsize(path)})
        self._host.snapshots.delete(snapshot)
        return [Returned(snapshot.id, snapshot.name, digest)]


def attempt(item: bytes, number: int, *, fleet: str, work: bytes) -> bytes:
    """Only a lost machine, a bad plan or a fault of `keep` is raised, so that Dask retries no task's own failure."""
    worker = distributed.get_worker()
    if not isinstance(host := worker.plugins.get(fleet), WorkerHost):
        raise MachineLostError(f"The worker {worker.address} has left the fleet.")
    asked, needs = pickle.loads(work)
    return pickle.dumps(host.roll_out(asked, needs, number, pickle.loads(item)))

"""A fleet's part in a Dask worker: an embedded host, and the task that runs one rollout on it."""

import asyncio
import contextlib
import logging
import pickle
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import distributed
from dask.system import CPU_COUNT
from distributed.system import MEMORY_LIMIT
from distributed.utils import sync

import hutch
from hutch import contract
from hutch.fleet._file_store import Kind
from hutch.fleet._rollouts import Function, Machine, MachineLostError, Plan, Result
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
        self._fetched: set[str] = set()
        self._closed = threading.Event()
        self._failing_since: float | None = None

    async def teardown(self, worker: Any) -> None:
        self._closed.set()
        await asyncio.to_thread(self._close)

    def _close(self) -> None:
        with self._lock:
            self._opened.close()

    def roll_out(self, function: Function, item: Any, plan: Plan) -> Result:
        with self._back_off_after_loss():
            try:
                machine = self._ready(plan)
            except (OSError, contract.HutchError) as error:
                raise MachineLostError(f"The worker {self._worker.address} could not get ready: {error}") from error
            return machine.roll_out(function, item, plan)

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

    def _ready(self, plan: Plan) -> Machine:
        """Start the host if need be, and fetch the plan's image and snapshot."""
        named: dict[Kind, str | None] = {"images": plan.get("image"), "snapshots": plan.get("snapshot")}
        missing = {kind: digest for kind, digest in named.items() if digest and digest not in ("host", *self._fetched)}
        if self._machine and not missing:
            return self._machine
        with self._lock:
            self._check_open()
            self._machine = self._machine or self._start()
            for kind, digest in missing.items():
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
        read, path = getattr(self._worker.scheduler, f"{self.name}-read"), self._home / "arriving"
        try:
            with path.open("wb") as file:
                while piece := sync(self._worker.loop, read, digest=digest, offset=file.tell()):
                    self._check_open()
                    file.write(piece)
            getattr(self._host, kind).import_(path, digest=digest)
        finally:
            path.unlink(missing_ok=True)
        self._fetched.add(digest)
        self._worker.log_event("hutch", {"fetched": digest})


def attempt(item: bytes, *, fleet: str, work: bytes) -> bytes:
    """Only a lost machine or a bad plan is raised, so that Dask never retries a task's own failure."""
    worker = distributed.get_worker()
    if not isinstance(host := worker.plugins.get(fleet), WorkerHost):
        raise MachineLostError(f"The worker {worker.address} has left the fleet.")
    function, plan = pickle.loads(work)
    value, failure = host.roll_out(function, pickle.loads(item), plan)
    if failure is not None:
        failure.add_note(f"On {worker.address}:\n{''.join(traceback.format_exception(failure)).rstrip()}")
    return _pack((value, failure))


def _pack(result: Result) -> bytes:
    value, error = result
    what = f"a {type(value).__name__}" if error is None else "".join(traceback.format_exception_only(error))
    try:
        return pickle.dumps((what, cloudpickle.dumps(result)))
    except Exception as fault:
        return pickle.dumps((what, pickle.dumps(_pickling_failure(what, fault))))


def unpack(packed: bytes) -> Result:
    what, pickled = pickle.loads(packed)
    try:
        result: Result = pickle.loads(pickled)
    except Exception as fault:
        return _pickling_failure(what, fault)
    return result


def _pickling_failure(what: str, fault: Exception) -> Result:
    return None, pickle.PickleError(f"The rollout's result cannot travel from its worker ({fault}). It was {what}")

"""A fleet on Dask, as its client sees it. Scheduling, placement and retries are Dask's."""

import contextlib
import itertools
import math
import os
import tempfile
import time
from collections.abc import Generator, Iterator
from typing import Any

import cloudpickle
import distributed

import hutch
from hutch.fleet._file_store import PIECE_BYTES, FileStore, Kind
from hutch.fleet._rollouts import Function, MachineLostError, Outcome, Plan
from hutch.fleet._worker import WorkerHost, attempt, unpack

_MIN_QUEUED_ITEMS = 128
"""Items that Dask is given even with no worker, so that an adaptive cluster has a reason to grow."""
_BATCH_SECONDS = 0.1
"""Fetching one result costs Dask as much as many, so while plenty of work is left, wait this long between fetches."""


class Cluster:
    def __init__(self, client: distributed.Client, source: hutch.Client, retries: int, at_once: int | None) -> None:
        if client.asynchronous:
            raise TypeError("A fleet needs a blocking Dask client. Make one without `asynchronous=True`.")
        self._client: Any = client
        self._source, self._retries = source, retries
        self._name = f"hutch-fleet-{os.urandom(8).hex()}"
        self._numbers = itertools.count()
        self._sent: dict[str, str] = {}
        """For each image's digest or snapshot's id that was uploaded, the digest by which workers fetch it."""
        self._client.register_plugin(FileStore(self._name, client.id))
        try:
            self._client.register_plugin(WorkerHost(self._name, at_once))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._client.status == "running":  # Otherwise the FileStore saw the client leave, and closes itself.
            self._call_scheduler("close")

    def _call_scheduler(self, what: str, **arguments: Any) -> None:
        self._client.sync(getattr(self._client.scheduler, f"{self._name}-{what}"), **arguments)

    def map(self, function: Function, items: Iterator[Any], plan: Plan) -> Generator[Outcome[Any, Any], None, None]:
        # Pickled here, so that neither the scheduler nor Dask's search for keys and futures looks inside.
        work = cloudpickle.dumps((function, self._by_digest(plan)))
        pending: dict[distributed.Future[bytes], Any] = {}
        finishing: Any = distributed.as_completed(loop=self._client.loop)  # type: ignore[no-untyped-call]
        ahead, counted_at, gathered_at = 0, -math.inf, -math.inf
        try:
            while True:
                if time.monotonic() - counted_at > 5:
                    ahead, counted_at = (
                        max(_MIN_QUEUED_ITEMS, 4 * sum(self._client.nthreads().values())),
                        time.monotonic(),
                    )
                if len(pending) <= ahead * 3 // 4:  # Submitting a batch costs little more than one item.
                    submitted = self._submit(work, list(itertools.islice(items, ahead - len(pending))))
                    finishing.update(submitted)
                    pending |= submitted
                if not pending:
                    return
                if len(pending) > ahead // 8:
                    time.sleep(max(0, gathered_at + _BATCH_SECONDS - time.monotonic()))
                batch, gathered_at = finishing.next_batch(), time.monotonic()
                for future, result in zip(batch, self._gather(batch), strict=True):
                    item = pending.pop(future)
                    future.release()  # So that a worker's death does not make Dask run it again.
                    yield Outcome(item, *unpack(result)) if isinstance(result, bytes) else Outcome(item, None, result)
        finally:
            if pending and self._client.status == "running":
                self._client.cancel(list(pending))

    def _submit(self, work: bytes, items: list[Any]) -> "dict[distributed.Future[bytes], Any]":
        if not items:
            return {}
        futures = self._client.map(
            attempt, [cloudpickle.dumps(item) for item in items], fleet=self._name, work=work, retries=self._retries,
            key=[(self._name, next(self._numbers)) for _ in items], pure=False,
        )  # fmt: skip
        return dict(zip(futures, items, strict=True))

    def _gather(self, batch: "list[distributed.Future[bytes]]") -> list[bytes | MachineLostError]:
        with contextlib.suppress(MachineLostError, distributed.KilledWorker):
            return list(self._client.gather(batch))
        return [_result(future) for future in batch]

    def _by_digest(self, plan: Plan) -> Plan:
        """Upload the plan's image and snapshot to the scheduler, and return a plan that names them by digest."""
        plan = plan.copy()
        if snapshot := plan.get("snapshot"):
            plan["snapshot"] = self._send("snapshots", self._source.snapshots.get(snapshot).id)
        if (image := plan.get("image", "host")) != "host":
            plan["image"] = self._send("images", self._source.images.get(image).digest)
        return plan

    def _send(self, kind: Kind, reference: str) -> str:
        if reference not in self._sent:
            with tempfile.TemporaryDirectory(prefix="hutch-fleet-") as folder:
                digest = getattr(self._source, kind).export(reference, f"{folder}/export")
                with open(f"{folder}/export", "rb") as file:
                    while piece := file.read(PIECE_BYTES):
                        self._call_scheduler("write", digest=digest, offset=file.tell() - len(piece), data=piece)
            self._sent[reference] = digest
        return self._sent[reference]


def _result(future: "distributed.Future[bytes]") -> bytes | MachineLostError:
    try:
        return future.result()
    except MachineLostError as error:
        return error
    except distributed.KilledWorker as error:
        return MachineLostError(f"Every worker that ran this item died, and Dask gave up. {error}")

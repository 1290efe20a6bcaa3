"""A fleet on Dask, as its client sees it. Scheduling, placement and retries are Dask's."""

import contextlib
import dataclasses
import itertools
import math
import os
import pickle
import time
from collections.abc import Generator, Iterator
from typing import Any

import cloudpickle
import distributed

import hutch
from hutch.contract import ConflictError
from hutch.fleet._file_store import FileStore
from hutch.fleet._packing import Packed, unpack
from hutch.fleet._rollouts import MachineLostError, Outcome, Work
from hutch.fleet._shipping import Shipping, Start
from hutch.fleet._worker import WorkerHost, attempt

_MIN_QUEUED_ITEMS = 128
"""Items that Dask is given even with no worker, so that an adaptive cluster has a reason to grow."""
_BATCH_SECONDS = 0.1
"""Fetching one result costs Dask as much as many, so while plenty of work is left, wait this long between fetches."""


class Cluster:
    def __init__(self, client: distributed.Client, source: hutch.Client, retries: int, at_once: int | None) -> None:
        if client.asynchronous:
            raise TypeError("A fleet needs a blocking Dask client. Make one without `asynchronous=True`.")
        self._client: Any = client
        self._shipping, self._retries = Shipping(source, self._call_scheduler), retries
        self._name = f"hutch-fleet-{os.urandom(8).hex()}"
        self._numbers = itertools.count()
        self._client.register_plugin(FileStore(self._name, client.id))
        try:
            self._client.register_plugin(WorkerHost(self._name, at_once))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._client.status == "running":  # Otherwise the FileStore saw the client leave, and closes itself.
            self._call_scheduler("close")

    def _call_scheduler(self, what: str, **arguments: Any) -> Any:
        return self._client.sync(getattr(self._client.scheduler, f"{self._name}-{what}"), **arguments)

    def map(self, asked: Work, items: Iterator[Any]) -> Generator[Outcome[Any, Any], None, None]:
        plan, start = self._shipping.send(asked.plan)
        # Pickled here, so that neither the scheduler nor Dask's search for keys and futures looks inside.
        work = cloudpickle.dumps((dataclasses.replace(asked, plan=plan), start.needs))
        pending: dict[distributed.Future[bytes], tuple[int, Any]] = {}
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
                results = self._gather(batch)
                tries = self._call_scheduler("end", numbers=[pending[future][0] for future in batch])
                for future, result, (count, worker) in zip(batch, results, tries, strict=True):
                    _, item = pending.pop(future)
                    future.release()  # So that a worker's death does not make Dask run it again.
                    if isinstance(result, bytes):
                        yield self._outcome(item, result, start)
                    else:
                        yield Outcome(item, None, result, count, worker)
        finally:
            if pending and self._client.status == "running":
                self._client.cancel(list(pending))

    def _submit(self, work: bytes, items: list[Any]) -> "dict[distributed.Future[bytes], tuple[int, Any]]":
        if not items:
            return {}
        numbers = [next(self._numbers) for _ in items]
        futures = self._client.map(
            attempt, [cloudpickle.dumps(item) for item in items], numbers, fleet=self._name, work=work,
            retries=self._retries, key=[(self._name, number) for number in numbers], pure=False,
        )  # fmt: skip
        return dict(zip(futures, zip(numbers, items, strict=True), strict=True))

    def _gather(self, batch: "list[distributed.Future[bytes]]") -> list[bytes | MachineLostError]:
        with contextlib.suppress(MachineLostError, distributed.KilledWorker):
            return list(self._client.gather(batch))
        return [_result(future) for future in batch]

    def _outcome(self, item: Any, result: bytes, start: Start) -> Outcome[Any, Any]:
        packed: Packed = pickle.loads(result)
        outcome = unpack(packed, item)
        kept, outcome = outcome.snapshot, dataclasses.replace(outcome, snapshot=None)
        for returned in packed.snapshots:
            try:
                stored = self._shipping.receive(returned, start)
            except ConflictError as error:  # Its name is taken. With no cluster, the function fails so.
                outcome = dataclasses.replace(outcome, value=None, error=error)
            else:
                outcome = dataclasses.replace(outcome, snapshot=stored) if kept and kept.id == returned.id else outcome
        return outcome


def _result(future: "distributed.Future[bytes]") -> bytes | MachineLostError:
    try:
        return future.result()
    except MachineLostError as error:
        return error
    except distributed.KilledWorker as error:
        return MachineLostError(f"Every worker that ran this item died, and Dask gave up. {error}")

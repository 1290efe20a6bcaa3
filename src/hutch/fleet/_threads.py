"""A fleet with no cluster: threads of this process, and the host that has the images and snapshots already.

A Dask cluster on loopback would let every user of this machine run code as this one, so none is started.
"""

import itertools
import os
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import hutch
from hutch.fleet._rollouts import Function, Machine, MachineLostError, Outcome, Plan

_LABEL = "fleet-pid"
"""Marks a fleet's Computers, so that the user can find those that a killed program left behind."""


class ThreadRunner:
    def __init__(self, host: hutch.Client, retries: int, at_once: int | None) -> None:
        self._host, self._retries = host, retries
        self._cpus = len(os.sched_getaffinity(0))
        self._at_once = at_once or self._cpus

    def map(self, function: Function, items: Iterator[Any], plan: Plan) -> Generator[Outcome[Any, Any], None, None]:
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        machine = Machine(self._host, self._cpus, memory_bytes, self._at_once)
        plan = plan | {"labels": {**plan.get("labels", {}), _LABEL: str(os.getpid())}}

        def attempt(item: Any, retries: int) -> Outcome[Any, Any]:
            try:
                return Outcome(item, *machine.roll_out(function, item, plan))
            except MachineLostError as error:
                return attempt(item, retries - 1) if retries else Outcome(item, None, error)

        pool = ThreadPoolExecutor(self._at_once, "hutch-fleet")
        pending: set[Future[Outcome[Any, Any]]] = set()
        try:
            while True:
                ahead = itertools.islice(items, 2 * self._at_once - len(pending))
                pending |= {pool.submit(attempt, item, self._retries) for item in ahead}
                if not pending:
                    return
                finished, pending = wait(pending, return_when=FIRST_COMPLETED)
                for future in finished:
                    yield future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            machine.abandon()

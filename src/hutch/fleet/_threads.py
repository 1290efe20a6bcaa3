"""A fleet with no cluster: threads of this process, and the host that has the images and snapshots already.

A Dask cluster on loopback would let every user of this machine run code as this one, so none is started.
"""

import dataclasses
import itertools
import os
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import hutch
from hutch.fleet._rollouts import Machine, MachineLostError, Outcome, Work

_LABEL = "fleet-pid"
"""Marks a fleet's Computers, so that the user can tell which program they belong to."""


class ThreadRunner:
    def __init__(self, host: hutch.Client, retries: int, at_once: int | None) -> None:
        self._host, self._retries = host, retries
        self._cpus = len(os.sched_getaffinity(0))
        self._at_once = at_once or self._cpus

    def map(self, work: Work, items: Iterator[Any]) -> Generator[Outcome[Any, Any], None, None]:
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        machine = Machine(self._host, self._cpus, memory_bytes, self._at_once)
        labels = {**work.plan.get("labels", {}), _LABEL: str(os.getpid())}
        work = dataclasses.replace(work, plan=work.plan | {"labels": labels})

        def attempt(item: Any, tries: int) -> Outcome[Any, Any]:
            begun: Outcome[Any, Any] = Outcome(item, None, None, tries, os.uname().nodename)
            try:
                return machine.roll_out(work, begun)[0]
            except MachineLostError as error:
                return attempt(item, tries + 1) if tries <= self._retries else dataclasses.replace(begun, error=error)

        pool = ThreadPoolExecutor(self._at_once, "hutch-fleet")
        pending: set[Future[Outcome[Any, Any]]] = set()
        try:
            while True:
                ahead = itertools.islice(items, 2 * self._at_once - len(pending))
                pending |= {pool.submit(attempt, item, 1) for item in ahead}
                if not pending:
                    return
                finished, pending = wait(pending, return_when=FIRST_COMPLETED)
                for future in finished:
                    yield future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            machine.abandon()

"""Rollouts in fresh Computers, on a Dask cluster or on this machine alone."""

import contextlib
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

import hutch
from hutch.fleet._rollouts import MachineLostError, Outcome, Work
from hutch.fleet._threads import ThreadRunner

if TYPE_CHECKING:
    import distributed

    from hutch.fleet._cluster import Cluster

__all__ = ["Fleet", "MachineLostError", "Outcome"]

I = TypeVar("I")  # noqa: E741
V = TypeVar("V")


class Fleet:
    """The workers of a Dask `client`, or with none this machine.

    Workers keep their hosts, images and snapshots until a `with` block on the fleet ends; outside one, until `map`
    does. `source` is the host that has the images and snapshots that plans name, by default `hutch.connect()`.
    `retries` is how often an item is run again after its Computer was lost. `at_once` bounds one worker's Computers.
    """

    def __init__(
        self, client: "distributed.Client | None" = None, *, source: hutch.Client | None = None, retries: int = 2,
        at_once: int | None = None, progress: bool = True,
    ) -> None:  # fmt: skip
        if retries < 0 or (at_once is not None and at_once < 1):
            raise ValueError("`retries` must be 0 or more, and `at_once` 1 or more.")
        if isinstance(client, hutch.Client):
            raise TypeError("`client` is a Dask client. Give a Hutch client as `source`.")
        self._client, self._source, self._retries, self._at_once = client, source, retries, at_once
        self._progress = progress
        self._lock = threading.Lock()
        self._users = 0

    def __enter__(self) -> Self:
        with self._lock:
            if not self._users:
                with contextlib.ExitStack() as stack:
                    self._machines = self._open(stack)
                    self._opened = stack.pop_all()
            self._users += 1
        return self

    def _open(self, stack: contextlib.ExitStack) -> "ThreadRunner | Cluster":
        source = self._source or stack.enter_context(hutch.connect())  # It starts no host until it is used.
        if self._client is None:
            return ThreadRunner(source, self._retries, self._at_once)
        from hutch.fleet._cluster import Cluster

        return stack.enter_context(contextlib.closing(Cluster(self._client, source, self._retries, self._at_once)))

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._opened.close()

    def map(
        self, function: Callable[[hutch.Computer, I], V], items: Iterable[I],
        *, trajectories: bool = False, keep: Callable[[Outcome[I, V]], object] | None = None,
        **plan: Unpack[hutch.PlanKeys],
    ) -> Generator[Outcome[I, V], None, None]:  # fmt: skip
        """Call `function(computer, item)` for each item, in a fresh Computer, and yield outcomes as they finish.

        Each item has one outcome, though a lost machine can make `function` run for it more than once. `items` is read
        only a little ahead, so it may be endless. With `trajectories`, each outcome has its steps. One for which `keep`
        is true has a snapshot of its files.
        """
        if inspect.iscoroutinefunction(function):
            raise TypeError("`function` gets a blocking Computer on a thread of its own. Make it a plain function.")
        keys: dict[str, Any] = dict(plan)
        if trajectories:
            keys["steps"] = keys.get("steps") or True
        return self._map(Work(function, keys, trajectories, keep), items)

    def _map(self, work: Work, items: Iterable[I]) -> Generator[Outcome[I, Any], None, None]:
        with (
            self,
            _progress_bar(operator.length_hint(items) or None, self._progress) as count,
            contextlib.closing(self._machines.map(work, iter(items))) as outcomes,
        ):
            for outcome in outcomes:
                count(outcome.error)
                yield outcome


@contextlib.contextmanager
def _progress_bar(total: int | None, wanted: bool) -> Generator[Callable[[BaseException | None], None], None, None]:
    from rich import progress
    from rich.console import Console

    console, errors = Console(stderr=True), {"failed": 0, "lost": 0}
    bar = progress.Progress(
        "Rollouts", progress.BarColumn(), progress.MofNCompleteColumn(),
        "{task.fields[failed]} failed, {task.fields[lost]} lost", progress.TimeRemainingColumn(),
        console=console, disable=not (wanted and (console.is_terminal or console.is_jupyter)),
        redirect_stdout=sys.stdout.isatty(),  # It would send a pipe's lines to stderr.
    )  # fmt: skip
    task = bar.add_task("", total=total, failed=0, lost=0)

    def count(error: BaseException | None) -> None:
        if error is not None:
            errors["lost" if isinstance(error, MachineLostError) else "failed"] += 1
        if not bar.disable:
            bar.update(task, advance=1, failed=errors["failed"], lost=errors["lost"])

    with contextlib.nullcontext() if bar.disable else bar:
        yield count

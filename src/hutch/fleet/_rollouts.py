"""One rollout: a fresh Computer, the user's function, and whose fault a failure is."""

import contextlib
import dataclasses
import json
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import hutch
from hutch import contract

I = TypeVar("I")  # noqa: E741
V = TypeVar("V")
Function = Callable[[hutch.Computer, Any], Any]
Plan = dict[str, Any]
"""The keywords of `client.computer`."""

_OUTAGES = (
    contract.BackendUnavailableError, contract.HostUnavailableError, contract.OutcomeUnknownError,
    contract.LedgerDamagedError, contract.DiskFullError,
)  # fmt: skip

_NEVER_IDLE: Plan = {"idle_seconds": 2**31}
"""A sleep would end a rollout's daemons and empty its /tmp while it waits for its model."""


class MachineLostError(Exception):
    """The machine failed, and not the task: leave this item out of any score.

    A function may raise it too, for an outage of its own, and is then run again like any that was lost.
    """


@dataclass(frozen=True)
class Outcome(Generic[I, V]):
    item: I
    value: V | None
    """What the function returned."""
    error: BaseException | None
    """What the function raised, or a MachineLostError if every try was lost."""
    tries: int = field(default=1, compare=False)
    """How often it was begun."""
    worker: str | None = field(default=None, compare=False)
    """Of its last try: a Dask worker's address, or this machine's name."""
    seconds: float | None = field(default=None, compare=False)
    """How long the function ran in that try. None if it was lost."""
    trajectory: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    """Its steps in ATIF, if `trajectories` was asked for."""
    snapshot: contract.Snapshot | None = field(default=None, compare=False)
    """Its files as it ended, on the fleet's `source`, if `keep` picked it."""


@dataclass(frozen=True)
class Work:
    """What a `map` does for each item."""

    function: Function
    plan: Plan
    trajectories: bool
    keep: Callable[[Outcome[Any, Any]], object] | None


class Machine:
    """Runs rollouts on one host, no more at once than their limits fit into `cpus` and `memory_bytes`."""

    def __init__(self, host: hutch.Client, cpus: float, memory_bytes: int, at_once: int) -> None:
        self._host, self._cpus, self._memory_bytes, self._at_once = host, cpus, memory_bytes, at_once
        self._shares: list[float] = []
        self._changed = threading.Condition()
        self._running: set[hutch.Computer] = set()
        self._abandoned = False

    def roll_out(self, work: Work, begun: Outcome[Any, Any]) -> tuple[Outcome[Any, Any], str]:
        """`begun` filled in, and the name that its Computer had.

        Raises MachineLostError, a HutchError if the plan is at fault, or whatever `keep` raises.
        """
        with contextlib.ExitStack() as stack:
            try:
                plan = {key: value for key, value in work.plan.items() if key != "idleSeconds"}
                computer = self._host.computer(**plan | _NEVER_IDLE)
                self._running.add(computer)
                reservation = stack.enter_context(contextlib.ExitStack())  # Released after the Computer is deleted.
                stack.callback(self._delete, computer)
                reservation.enter_context(
                    self._reserve(computer.info().plan.limits if "limits" in plan else contract.Limits())
                )
                self._check_not_abandoned()
                computer.wake()
            except _OUTAGES as error:
                if error.details.get("badPlan"):
                    raise
                raise MachineLostError(f"A Computer could not be started. {error}") from error
            value, failure, started = None, None, time.monotonic()
            try:
                value = work.function(computer, begun.item)
            except MachineLostError:
                raise
            except _OUTAGES as error:
                raise MachineLostError(error.message) from error
            except BaseException as error:  # No signal comes to this thread, so even these are the function's own.
                failure = error
            outcome = dataclasses.replace(begun, value=value, error=failure, seconds=time.monotonic() - started)
            _check_not_lost(computer)
            return _with_record(computer, work, outcome), computer.name

    def abandon(self) -> None:
        """Start no more, and delete the Computers of those that run, so that their functions soon end."""
        self._abandoned = True
        for computer in list(self._running):
            self._delete(computer)

    def _check_not_abandoned(self) -> None:
        if self._abandoned:
            raise contract.ConflictError("The fleet was closed.")

    def _delete(self, computer: hutch.Computer) -> None:
        with contextlib.suppress(*_OUTAGES):
            computer.delete()
        self._running.discard(computer)

    @contextlib.contextmanager
    def _reserve(self, limits: contract.Limits) -> Iterator[None]:
        memory_bytes = (limits.memory_mib or 0) * 2**20
        share = max(1 / self._at_once, (limits.cpus or 0) / self._cpus, memory_bytes / self._memory_bytes)
        with self._changed:
            self._changed.wait_for(lambda: not self._shares or sum(self._shares) + share <= 1 + 1e-9)
            self._shares.append(share)
        try:
            yield
        finally:
            with self._changed:
                self._shares.remove(share)
                self._changed.notify_all()


def _with_record(computer: hutch.Computer, work: Work, outcome: Outcome[Any, Any]) -> Outcome[Any, Any]:
    try:
        if work.trajectories:
            with tempfile.TemporaryDirectory(prefix="hutch-fleet-") as folder:
                computer.steps.export(f"{folder}/trajectory", format="atif")
                with open(f"{folder}/trajectory", "rb") as file:
                    outcome = dataclasses.replace(outcome, trajectory=json.load(file))
        if work.keep and work.keep(outcome):
            outcome = dataclasses.replace(outcome, snapshot=computer.snapshots.create())
    except contract.ComputerNotFoundError:  # The function deleted it.
        pass
    except _OUTAGES as error:
        raise MachineLostError(error.message) from error
    return outcome


def _check_not_lost(computer: hutch.Computer) -> None:
    """Ask the host. A function can take `unknown` for a failed test, or never notice that its server has gone."""
    try:
        lost, free_bytes = computer.call("losses.count").guests, computer.limits.usage().disk_free_bytes
    except contract.ComputerNotFoundError:  # The function deleted it.
        return
    except _OUTAGES as error:
        raise MachineLostError(error.message) from error
    if lost:
        raise MachineLostError("The Computer's guest was lost during the rollout, so its result was thrown away.")
    if not free_bytes:  # The host kills writers then, which looks like a command that failed.
        raise MachineLostError("The host's disk was full as the rollout ended, so its result was thrown away.")

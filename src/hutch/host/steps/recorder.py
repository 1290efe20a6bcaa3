"""Turning requests into steps.

Before a request acts, whatever has changed is captured: for the steps that have ended, or else as a `background` step.
The request's own changes are captured after its reply, or by whoever next needs them. A capture that fails never fails
a request: its steps stay open, and say that they overlap.
"""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import msgspec

from hutch.backends.store import Store
from hutch.channel.steps import parent
from hutch.contract.errors import HutchError, InvalidRequestError
from hutch.contract.steps import Step
from hutch.host.computers.computer import Computer, PerComputer
from hutch.host.computers.guest import Guest
from hutch.host.computers.link import Link
from hutch.host.computers.registry import Computers
from hutch.host.core.clock import Clock
from hutch.host.core.errors import GuestLost
from hutch.host.core.tasks import Tasks, survive
from hutch.host.ledger import Ledger
from hutch.host.steps.capture import Capture
from hutch.host.steps.entries import Difference, shown
from hutch.host.steps.ignoring import Folding
from hutch.host.steps.log import Log, explained
from hutch.host.steps.recording import OpenStep, Recording, Status, folder_name, in_thread

log = logging.getLogger("hutch")

_LISTED = 100
_AFTER_REPLY_SECONDS = 0.002
_FREE_LOOKS = 8
_LOOK_EVERY_MS = 60_000
"""After that many `background` steps in a row, reading makes another only this often. A log would flood the list."""


def _summed_up(steps: Log, step: OpenStep, number: int, differences: list[Difference]) -> Step:
    """A folder is listed only if nothing in it is."""
    visible = [difference for difference in differences if difference.is_shown]
    skipped = step.skipped + [shown(path) for path, _, new in visible if new and not new.mode]
    folding = Folding(steps, number - 1, number)
    kept = [difference for difference in visible if number and not folding.folds(difference)]
    folders = {parent(path) for path, _, _ in kept}
    leaves = [each for each in kept if each.path not in folders or (each.old and each.new) or not each.is_folder]
    listed = leaves[:_LISTED]
    told: dict[str, Any] = msgspec.structs.asdict(step) | {"skipped": skipped[:_LISTED]}
    del told["key"]
    return Step(
        number=number, **told,
        added=[shown(path) for path, old, _ in listed if not old],
        changed=[shown(path) for path, old, new in listed if old and new],
        deleted=[shown(path) for path, _, new in listed if not new],
        unlisted=len(leaves) - len(listed), ignored=len(visible) - len(kept) if number else 0,
    )  # fmt: skip


class Recorder:
    def __init__(
        self, ledger: Ledger, store: Store, tasks: Tasks, clock: Clock, computers: Computers,
        require_free_space: Callable[[], None],
    ) -> None:  # fmt: skip
        self._ledger, self._store, self._tasks, self._clock = ledger, store, tasks, clock
        self._computers, self._require_free_space = computers, require_free_space
        self._recordings = PerComputer(self._load)
        self._loaded: dict[int, Recording] = {}

    def of(self, computer: Computer) -> Recording:
        if not computer.plan.steps:
            raise InvalidRequestError(
                f"{computer.name} does not record steps. Make a Computer with `steps=True`, or with `--steps`."
            )
        return self._recordings[computer]

    def _load(self, computer: Computer) -> Recording:
        recording = Recording(self._store, computer)
        for step in (left := recording.load()):
            step.overlaps = step.overlaps or len(left) > 1
            if step.kind in ("command", "cell"):
                sql = "SELECT status, exit_code, ended_at FROM commands WHERE computer = ? AND lower(hex(request)) = ?"
                if not (row := self._ledger.one(sql, computer.id, step.key.replace("-", ""))):
                    recording.drop(step.key)
                    continue
                if row["status"] != "running":
                    step.status, step.exit_code, step.ended_at = row
            else:
                step.ended_at = step.ended_at or step.started_at
            recording.open[step.key] = step
        self._loaded[computer.id] = recording
        return recording

    async def begin(self, computer: Computer, step: OpenStep) -> None:
        """Call this just before the request acts. It wakes nothing."""
        recording = self.of(computer)
        link = await self._link_if_awake(computer)
        async with recording.lock:
            step.overlaps = not (link and await self._try_capture(computer, link))
            self.open(recording, step)

    def open(self, recording: Recording, step: OpenStep) -> None:
        """For a holder of the lock, who has just captured."""
        for other in recording.open.values():
            other.overlaps = step.overlaps = True
        step.started_at, step.began_after = self._clock.now_ms(), recording.newest
        recording.keep(step)

    def end(
        self, computer: Computer, key: str, status: Status | None, *, exit_code: int | None = None,
        error: str | None = None,
    ) -> None:  # fmt: skip
        """With no `status`, it never acted, and is no step."""
        try:
            recording = self.of(computer)
        except (HutchError, OSError):  # It is a command of an earlier host, and the next `_load` finds its end.
            return
        if status is None:
            recording.drop(key)
        elif step := recording.open.get(key):
            step.status, step.exit_code, step.error = status, exit_code, error and error[:2000]
            step.ended_at = self._clock.now_ms()
            if step.kind not in ("command", "cell"):  # The ledger has their ends.
                recording.keep(step)
            recording.capturing = self._tasks.spawn(self._capture_soon(computer))

    async def let_capture_finish(self, computer: Computer, seconds: float | None = None) -> None:
        """Before a process is started or given input, so that what it writes is not put down to the last request."""
        recording, guest = self._loaded.get(computer.id), computer.guests.get(computer.plan.backends[0])
        # While a link is being made, the capture waits for that, and the link for the processes that it restarts.
        if recording and recording.capturing and not recording.capturing.done() and guest and guest.linked:
            await asyncio.wait([recording.capturing], timeout=seconds)

    async def _capture_soon(self, computer: Computer) -> None:
        await asyncio.sleep(_AFTER_REPLY_SECONDS)
        recording = self.of(computer)
        if recording.ended() and (link := await self._link_if_awake(computer)):
            async with recording.lock:
                if recording.ended():
                    await self._try_capture(computer, link)

    async def _link_if_awake(self, computer: Computer) -> Link | None:
        with contextlib.suppress(GuestLost, HutchError):
            if guest := computer.guests.get(computer.plan.backends[0]):
                return await guest.link()
        return None

    async def _try_capture(self, computer: Computer, link: Link) -> bool:
        return await survive(functools.partial(self.capture, computer, link))

    async def capture(self, computer: Computer, link: Link) -> None:
        """For a holder of the lock. Afterwards the newest step has the files as they are."""
        recording = self.of(computer)
        token, recording.token = recording.token, ""
        if not token:  # Whether this host has seen the last capture through is not known.
            for key in await recording.use(lambda steps: self._recorded(steps, list(recording.open.values()))):
                recording.drop(key)
        ended, capture = recording.ended(), Capture(recording, link, self._require_free_space)
        with link.busy():
            token = await capture.run(token)
        if capture.found or ended or recording.newest < 0:
            now, before = self._clock.now_ms(), recording.newest
            unasked = OpenStep(
                "", "background" if before >= 0 else "start", status="succeeded", started_at=now, ended_at=now,
                overlaps=bool(recording.open) and not (ended and before >= 0), began_after=before,
            )  # fmt: skip
            await recording.use(lambda steps: self._write(steps, recording, capture, ended, unasked))
            for step in ended:
                recording.drop(step.key)
            if recording.newest > before:
                recording.background = [] if ended else [*recording.background[-_FREE_LOOKS:], now]
                recording.grew.set()
                recording.grew.clear()
        recording.token = token

    def _recorded(self, steps: Log, open_steps: list[OpenStep]) -> list[str]:
        found = [(step, steps.step_with(step.key)) for step in open_steps]
        return [step.key for step, recorded in found if recorded and recorded.number > step.began_after]

    def _write(
        self, steps: Log, recording: Recording, capture: Capture, ended: list[OpenStep], unasked: OpenStep
    ) -> None:
        with steps.transaction():
            steps.store(capture.chunks)
            differences, stored = steps.update(first := steps.newest + 1, capture.tidied(steps))
            takers = [unasked, *ended] if first == 0 or (differences and not ended) else ended
            for number, step in enumerate(takers, first):
                steps.add(_summed_up(steps, step, number, differences), step.key or None, stored)
                differences, stored = [], 0
            steps.trim(recording.options.keep, recording.options.keep_mib * 1024 * 1024)
        with contextlib.suppress(HutchError), explained(recording.folder):
            steps.shrink()

    async def catch_up(self, computer: Computer) -> None:
        """Before steps are read. It wakes the Computer only if that has changes of a step that are not recorded."""
        recording = self.of(computer)
        if recording.newest < 0:
            await recording.use(lambda _: None)
            if not computer.guests:
                await in_thread(recording.release)
        for tries_left in (2, 1, 0):
            is_due = recording.newest < 0 or recording.ended()
            link = await self._link_if_awake(computer) or (await computer.link() if is_due else None)
            try:
                async with recording.lock:
                    if link and (recording.newest < 0 or recording.ended()):
                        await self.capture(computer, link)
                    elif link and self._may_look(recording):
                        await self._try_capture(computer, link)
                return
            except GuestLost:
                if link:
                    link.close()
                if not tries_left:
                    raise

    def _may_look(self, recording: Recording) -> bool:
        recent = recording.background
        is_flooded = len(recent) >= _FREE_LOOKS and self._clock.now_ms() - recent[-1] < _LOOK_EVERY_MS
        return not (recording.is_busy() or is_flooded)

    @contextlib.asynccontextmanager
    async def reading(self, computer: Computer) -> AsyncIterator[Log]:
        """The steps, with every one that has been acknowledged. Use them in a thread."""
        await self.catch_up(computer)
        async with self.opened(computer) as steps:
            yield steps

    @contextlib.asynccontextmanager
    async def opened(self, computer: Computer) -> AsyncIterator[Log]:
        """The steps that are in the log now."""
        computer.check_exists()
        with explained(folder := self.of(computer).folder):
            steps = await in_thread(Log, folder)
            try:
                yield steps
            finally:
                steps.close()

    async def on_link(self, computer: Computer, guest: Guest, link: Link) -> None:
        """What a dead host or guest left open is captured before any process is started again."""
        if computer.plan.steps and not guest.attached:
            async with (recording := self.of(computer)).lock:
                if recording.ended() or not recording.is_busy():
                    await self._try_capture(computer, link)

    async def on_sleep(self, computer: Computer, guest: Guest) -> None:
        if computer.plan.steps and not guest.attached:
            link = await guest.link()
            async with (recording := self.of(computer)).lock:
                await self._try_capture(computer, link)
                await in_thread(recording.release)

    async def copy(self, computer: Computer, into: Path) -> None:
        """For a backup."""
        if computer.plan.steps and (recording := self.of(computer)).folder.exists():
            async with recording.lock:
                await recording.use(lambda steps: recording.copy_to(steps, into / recording.folder.name))
                await in_thread(recording.release)

    async def on_delete(self, computer: Computer) -> None:
        if computer.plan.steps:
            if recording := self._loaded.pop(computer.id, None):
                await in_thread(recording.release, True)
                recording.grew.set()
            self._store.discard_or_leave(self._store.steps / folder_name(computer))

    async def discard_strays(self) -> None:
        """Those of Computers that a host died in deleting."""
        names = {folder_name(computer) for computer in self._computers.by_name.values()}
        for folder in self._store.steps.iterdir():
            if folder.name not in names:
                self._store.discard(folder)

    def close(self) -> None:
        for recording in self._loaded.values():
            recording.release(True)

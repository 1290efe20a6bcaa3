"""Rewinds and reverts: whole or not at all, and once, whoever is killed.

| the ledger's `rewinds` says | the guest has                    | after a crash, the next link |
|-----------------------------|----------------------------------|------------------------------|
| begun                       | staged some files                | discards them                |
| decided                     | staged all, and put any in place | puts the rest in place       |
| nothing                     | done all, or discarded all       |                              |

Processes are held still from the capture before to the capture after, so none sees half of one or loses a write to it.
Nobody gets a new link until the row is settled, and a snapshot or a backup waits for that too.
"""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Literal

from hutch.channel import actions, headers
from hutch.contract.errors import ConflictError, HutchError, OutcomeUnknownError
from hutch.contract.ids import mint_request_id
from hutch.contract.steps import RewindStep, Step, UndoStep
from hutch.host.computers.computer import Computer
from hutch.host.computers.guest import Guest
from hutch.host.computers.link import Done, Link
from hutch.host.core.clock import Clock
from hutch.host.core.errors import GuestLost
from hutch.host.core.handlers import handles
from hutch.host.core.receipts import Receipts
from hutch.host.core.request import Request
from hutch.host.core.tasks import Tasks
from hutch.host.files.commits import Commits
from hutch.host.ledger import Ledger
from hutch.host.steps import orders
from hutch.host.steps.log import Log
from hutch.host.steps.recorder import Recorder
from hutch.host.steps.recording import OpenStep, in_thread
from hutch.host.steps.showing import resolve

_ATTEMPTS = 3


@contextlib.asynccontextmanager
async def _held_still(link: Link) -> AsyncIterator[None]:
    with link.open(actions.SNAPSHOTS_PAUSE, headers.Empty()) as paused:
        await paused.receive()
        try:
            yield
        finally:
            paused.end()
            with contextlib.suppress(GuestLost, HutchError):
                await paused.result(Done)


class Undoing:
    def __init__(
        self, ledger: Ledger, tasks: Tasks, clock: Clock, receipts: Receipts, commits: Commits, recorder: Recorder
    ) -> None:
        self._ledger, self._tasks, self._clock = ledger, tasks, clock
        self._receipts, self._commits, self._recorder = receipts, commits, recorder

    @handles("steps.rewind", accepts_itself=True)
    async def rewind(self, request: Request, computer: Computer, asked: RewindStep) -> Step:
        def plan(log: Log, number: int) -> orders.Work:
            return orders.rewinding(log, number, self._clock.now_ms() if asked.touch else None)

        return await self._once(request, computer, "rewind", asked, plan)

    @handles("steps.revert", accepts_itself=True)
    async def revert(self, request: Request, computer: Computer, asked: UndoStep) -> Step:
        from hutch.host.steps.reverting import reverting

        return await self._once(
            request, computer, "revert", asked, lambda log, n: reverting(log, n, self._clock.now_ms())
        )

    async def _once(
        self, request: Request, computer: Computer, kind: Literal["rewind", "revert"], asked: UndoStep,
        plan: Callable[[Log, int], orders.Work],
    ) -> Step:  # fmt: skip
        recording = self._recorder.of(computer)
        step = OpenStep(request.key or mint_request_id(), kind, request_id=request.key, by=asked.by)

        async def run(number: int | None) -> Step:
            try:
                done = await self._undo(computer, step, number, plan)
            except HutchError as error:
                if not isinstance(error, OutcomeUnknownError):
                    recording.aim(step.key, None)
                raise
            recording.aim(step.key, None)
            return done

        return await self._receipts.once(
            request, f"steps.{kind}", asked, Step, lambda: run(asked.step),
            resume=lambda: run(asked.step if asked.step >= 0 else recording.aim_of(step.key)),
        )  # fmt: skip

    async def _undo(
        self, computer: Computer, step: OpenStep, number: int | None, plan: Callable[[Log, int], orders.Work]
    ) -> Step:
        """It looks for its step first, which an earlier try or an earlier host may have made.

        `number` is None if it was negative, and an earlier host has not noted what that meant.
        """
        recording, begun = self._recorder.of(computer), False
        for _ in range(_ATTEMPTS + 1):
            try:
                await computer.link()  # A new one settles the row.
                if step.key in recording.open:
                    begun = True
                    await self._recorder.catch_up(computer)
                done = await recording.use(lambda log: log.step_with(step.key))
            except (HutchError, OSError) as error:
                if begun or step.key in recording.open:
                    raise OutcomeUnknownError(f"The {step.kind} was begun, and is not recorded yet. {error}") from None
                raise
            if done and done.status != "succeeded":
                raise OutcomeUnknownError(f"The {step.kind} is step {done.number}, and was not whole: {done.error}")
            if done:
                return done
            if number is None:
                raise ConflictError(
                    f"The host ended as the {step.kind} began, and another step may be the newest by now. Nothing was "
                    "changed. List the steps, and give its number."
                )
            async with self._commits.settled(computer):
                if guest := computer.guests.get(computer.plan.backends[0]):
                    begun = await self._attempt(computer, guest, step, number, plan)
                    number = step.input.get("step", number)  # The attempt may have made another step the newest.
        raise GuestLost("it ended again and again")

    async def _attempt(
        self, computer: Computer, guest: Guest, step: OpenStep, number: int, plan: Callable[[Log, int], orders.Work]
    ) -> bool:
        """Returns whether it may have changed files."""
        recorder, recording, link = self._recorder, self._recorder.of(computer), None
        try:
            link = await guest.link()
            async with recording.lock, _held_still(link):
                newest = recording.newest
                await recorder.capture(computer, link)
                async with recorder.opened(computer) as log:
                    # What processes have done since the last step is saved first, and does not count as the newest.
                    is_saved = number < 0 and log.newest > newest and bool(recording.background)
                    number = await in_thread(resolve, log, number - is_saved, listed=step.kind == "revert")
                    recording.aim(step.key, number)
                    work = await in_thread(plan, log, number)
                    step.asked, step.input, step.skipped = str(number), {"step": number}, work.skipped[:100]
                    await self._decide(computer, link, step, log, work)
                await self._finish(computer, link, step.key)
                with contextlib.suppress(HutchError, OSError):  # The caller tries that again.
                    await recorder.capture(computer, link)
            return True
        except GuestLost:
            if link:
                link.close()  # Also if the guest only fell silent: it is the next link that settles the row.
            return step.key in recording.open

    async def _decide(self, computer: Computer, link: Link, step: OpenStep, log: Log, work: orders.Work) -> None:
        recording = self._recorder.of(computer)
        await self._ledger.write(("INSERT OR REPLACE INTO rewinds VALUES (?, ?, 0)", (computer.id, step.key)))
        try:
            await orders.stage(link, recording.roots, log, work)
            self._recorder.open(recording, step)
            await self._ledger.write(("UPDATE rewinds SET decided = 1 WHERE computer = ?", (computer.id,)))
        except Exception as error:
            if not isinstance(error, GuestLost):
                await self._discard(computer, link, step.key)
            raise

    async def _discard(self, computer: Computer, link: Link, key: str) -> None:
        recording = self._recorder.of(computer)
        recording.drop(key)
        with contextlib.suppress(HutchError):  # What cannot be removed now must not keep the Computer from waking.
            await link.call(actions.STEPS_DISCARD, headers.StepRoots(roots=recording.roots), Done)
        await self._forget(computer, key, decided=False)

    async def _finish(self, computer: Computer, link: Link, key: str) -> None:
        try:
            failure = await orders.apply(link, self._recorder.of(computer).roots)
        except HutchError as error:
            failure = error.message
        self._recorder.end(computer, key, "unknown" if failure else "succeeded", error=failure)
        await self._forget(computer, key, decided=True)

    async def _forget(self, computer: Computer, key: str, decided: bool) -> None:
        """A row that is not decided may belong to a retry by the time that the ledger is back, and does no harm."""
        statement = "DELETE FROM rewinds WHERE computer = ? AND key = ?", (computer.id, key)
        try:
            await self._ledger.write(statement)
        except HutchError:
            if decided:
                self._tasks.spawn(self._ledger.write_when_possible(statement))

    async def recover(self, computer: Computer, guest: Guest, link: Link) -> None:
        if computer.plan.steps and not guest.attached:
            async with self._recorder.of(computer).lock:
                for key, decided in self._ledger.read(
                    "SELECT key, decided FROM rewinds WHERE computer = ?", computer.id
                ):
                    await (self._finish if decided else self._discard)(computer, link, key)

"""Taking a job through the table in `lifecycle.py`. A kind of job adds what it sends, waits for and records."""

import abc
import asyncio
import contextlib
import logging
import sqlite3
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, ClassVar, Literal, Self

from hutch.channel import actions, headers
from hutch.contract.errors import HostUnavailableError, HutchError, NotFoundError
from hutch.contract.seam import Carriage, Invocation
from hutch.host.computers.computer import Computer
from hutch.host.computers.guest import Guest
from hutch.host.core.errors import GuestLost, no_such_computer
from hutch.host.core.request import Request
from hutch.host.jobs import lifecycle
from hutch.host.jobs.hooks import HookSession
from hutch.host.jobs.lifecycle import Event, State, Write
from hutch.host.jobs.runner import Report, Runner
from hutch.host.ledger import execute

log = logging.getLogger("hutch")


class Job(abc.ABC):
    hook_kind: ClassVar[Literal["exec", "process"] | None] = None
    """What the embedding code's hooks know it as, if they are called for it."""
    recorded: ClassVar[bool] = True
    """If not, the table's writes are skipped, and the guest decides for itself how long it remembers the job."""

    def __init__(self, runner: Runner, computer: Computer, key: str, open_jobs: dict[str, Self]) -> None:
        """It is in `open_jobs`, by its key, until it has reached a final state."""
        self.runner, self.computer, self.key = runner, computer, key
        self.state = State.CLAIMED
        self.user: str | None = None
        """The one that was asked for."""
        self.guest: Guest | None = None
        self.hooks: HookSession | None = None
        self.report: Report | None = None
        """The guest's word on its end."""
        self.error: Exception | None = None
        """Why it was not started, or could not be seen through."""
        self.stalled: HutchError | None = None
        """Why the ledger does not take its next move, for as long as that lasts."""
        self.over = False
        self.cancelled = asyncio.Event()
        self._open_jobs = open_jobs
        self._changed = asyncio.Event()
        self._holds = 0
        open_jobs[key] = self

    @abc.abstractmethod
    async def send(self, guest: Guest, carriage: Carriage | None) -> Event:
        """Have the guest start it. This and `wait` raise GuestLost or the guest's refusal."""

    @abc.abstractmethod
    async def wait(self, guest: Guest) -> Event:
        """Wait for the guest's next word on it."""

    def check(self, guest: Guest) -> None:  # noqa: B027 - most kinds have nothing to check
        """Refuse a guest that cannot run it, before anything is recorded."""

    async def prepare(self) -> None:
        """Just before it is sent."""
        await self.runner.steps.let_capture_finish(self.computer)

    def record(self, db: sqlite3.Connection, write: Write) -> None:
        """Make a move's write. It runs on the ledger's thread, and may be run again after a rollback."""
        raise NotImplementedError

    def begin(self, request: Request, backend_id: str) -> None:
        self._spawn(self._run(request, backend_id))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def end_if_unstarted(_: object) -> None:
            """A closing host can cancel the task before its first step."""
            if not self.over:
                with contextlib.suppress(asyncio.CancelledError), self._until_over():
                    raise asyncio.CancelledError

        self.runner.tasks.spawn(work).add_done_callback(end_if_unstarted)

    async def _run(self, request: Request, backend_id: str) -> None:
        """On `self.guest` if that has been set, and otherwise on that backend's, which is woken."""
        with self._until_over():
            try:
                guest = self.guest = self.guest or await self.computer.guest(backend_id)
                self.check(guest)
                guest.check_user(self.user)
                await request.accept()
                if self.hook_kind:
                    invocation = Invocation(self.key, self.hook_kind)
                    self.hooks = self.runner.hooks.session(self.computer.id, invocation, request.context)
                is_prepared = self.computer.plan.steps and not (guest.attached or self.hooks)
                await (self._accept_and_prepare() if is_prepared else self._move(Event.ACCEPT))
                if guest.attached:
                    await self.runner.workspaces.push(self.computer, guest, self.cancelled)
                carriage = await self.hooks.open(request.carriage) if self.hooks else request.carriage
                self.runner.check_fits(self.computer, guest, carriage)
                if not is_prepared:
                    await self.prepare()
            except Exception as error:
                self.error = no_such_computer(self.computer.name) if self.computer.deleted else error
                await self._move(Event.REFUSE)
                return
            await self._move(Event.CANCEL if self.cancelled.is_set() else Event.SEND)
            await self._follow(guest, carriage)

    async def _accept_and_prepare(self) -> None:
        """The guest is asked what has changed while the ledger waits for the disk."""
        for error in await asyncio.gather(self._move(Event.ACCEPT), self.prepare(), return_exceptions=True):
            if error:
                raise error

    def adopt(self, guest: Guest | None, event: Event = Event.ADOPT) -> None:
        """Take over a job that an earlier host left. `guest` is None if that has gone."""
        self.guest, self.state = guest, lifecycle.MOVES[self.state][event].to

        async def follow() -> None:
            with self._until_over():
                await (self._follow(guest, None) if guest else self._move(Event.GUEST_LOST))

        self._spawn(follow())

    async def _follow(self, guest: Guest, carriage: Carriage | None) -> None:
        while not lifecycle.is_final(self.state):
            try:
                event = await (self.send(guest, carriage) if self.state is State.SENT else self.wait(guest))
            except NotFoundError:
                event = Event.GUEST_NEVER_HEARD
            except (GuestLost, HutchError):
                event = Event.GUEST_LOST
            await self._move(event)

    async def _move(self, event: Event) -> None:
        to, write, closes_as = lifecycle.MOVES[self.state][event]
        write = write if self.recorded else None
        hooks = self.hooks if write else None
        if closes_as == "native_exit" and self.report and self.report.reason == "refused":
            closes_as = "refused_start"  # Its shell could not be started.

        def work(db: sqlite3.Connection) -> None:
            if write:
                self.record(db, write)
            if hooks:
                execute(db, [hooks.ending(closes_as) if closes_as else hooks.beginning()])

        if write is Write.INSERT:  # Nothing has happened yet, so the caller can be refused.
            await self.runner.ledger.transact(work)
        elif write:
            await self.runner.ledger.transact_when_possible(work, self._stall)
            self.stalled = None
        if hooks and closes_as:
            self.hooks = None
            await hooks.close(closes_as)
        self.state = to
        self.moved()
        self._wake()

    def moved(self) -> None:
        """Called in each new state, before those who wait for it are woken."""
        self.computer.touch()

    def _stall(self, error: HutchError) -> None:
        self.stalled = error
        self._wake()

    @contextlib.contextmanager
    def _until_over(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = error
            log.exception("%s: job %s failed", self.computer.name, self.key)
        except asyncio.CancelledError:
            self.error = HostUnavailableError("The host stopped before it could answer. Send the request again.")
            raise
        finally:
            del self._open_jobs[self.key]
            self.over = True
            self._wake()
            self._release()

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition` holds, or the job is over."""
        while not (self.over or condition()):
            await self._changed.wait()

    async def until_over(self) -> None:
        await self.until(lambda: False)

    async def until_settled(self) -> None:
        """Until its end is on disk, or cannot be put there now."""
        await self.until(lambda: self.stalled)

    async def until_sent(self) -> Guest | None:
        """The guest that it was sent to; None if it never will be, or that guest has lost it."""
        await self.until(lambda: self.state not in lifecycle.BEFORE_SENDING)
        return self.holder

    @property
    def started(self) -> bool:
        """The guest has said that it has it, or never will."""
        return self.state not in lifecycle.BEFORE_SENDING and self.state is not State.SENT

    async def until_started(self) -> None:
        await self.until(lambda: self.started)

    @property
    def holder(self) -> Guest | None:
        """The guest that has it now."""
        return self.guest if self.state in lifecycle.IN_GUEST else None

    async def end_in_guest(self, grace_ms: int = 0) -> None:
        """Returns once its guest has been told, which for one that is unreachable may take long."""
        while self.holder and not self.over:
            header = headers.EndJob(key=self.key, graceMs=grace_ms)
            try:
                await self.holder.call_until_answered(actions.JOBS_END, header, Report)
            except NotFoundError:  # After a cut link, this can overtake the start.
                if not self.stalled:
                    await asyncio.sleep(0.02)
                    continue
            except (GuestLost, HutchError):
                pass
            return

    def hold(self) -> None:
        """Until `let_go`, the guest is not told to forget it, so its output can still be read there."""
        self._holds += 1

    def let_go(self) -> None:
        self._holds -= 1
        self._release()

    def _release(self) -> None:
        if self.guest and self.recorded and self.over and self.state in lifecycle.GUEST_MAY_FORGET and not self._holds:
            self.guest.release(self.key)

"""One boot of one Computer on one backend, from its start or adoption to its end.

| a guest is  | when                                       | and then                                           |
|-------------|--------------------------------------------|----------------------------------------------------|
| linked      | handshakes with the whole binding matched  | unreachable if the link closes                     |
| unreachable | it has a record, and no link               | linked if it answers; gone if its backend says so, |
|             |                                            | if it refuses our binding, or after ten minutes    |
| gone        | it was stopped, was lost, or broke a rule  | its backend has ended it, and it has no record     |
"""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

import msgspec

from hutch.backends.backend import Backend, GuestGone, Identity, Spec, Started
from hutch.channel import actions, headers
from hutch.contract.errors import BackendUnavailableError, HutchError
from hutch.contract.services import CAPABILITIES
from hutch.contract.shape import Reply
from hutch.host.computers import users
from hutch.host.computers.link import PATIENCE, Done, H, Link
from hutch.host.core.errors import GuestLost
from hutch.host.core.tasks import Tasks
from hutch.host.ledger import Ledger

T = TypeVar("T")
log = logging.getLogger("hutch")

_UNREACHABLE_SECONDS = 600
_REFUSALS = 3
"""A guest that hangs up on this many handshakes in a row is not the one in the record."""
_DRAIN_SECONDS = 5


class _Survey(Reply, frozen=True):
    running: list[str]


class Boot(NamedTuple):
    """A row of the ledger's `guests`."""

    computer_id: int
    backend_id: str
    binding: dict[str, Any]
    identity: Identity


class Guest:
    def __init__(
        self, boot: Boot, backend: Backend, spec: Spec, ledger: Ledger, tasks: Tasks,
        on_link: Callable[["Guest", Link], Awaitable[None]], on_end: Callable[[], object],
    ) -> None:  # fmt: skip
        self.computer_id, self.backend_id, self.binding, self.identity = boot
        self.backend, self.spec = backend, spec
        self.gone = False
        self.paused = False
        self.stopping = False
        """It is being put to sleep, and gets no new work."""
        self._ledger, self._tasks, self._on_link, self._on_end = ledger, tasks, on_link, on_end
        self._link: Link | None = None
        self._linking = asyncio.Lock()
        self._refusals = 0
        self._silent = False
        """The last handshake timed out."""
        self._ending: asyncio.Task[str] | None = None
        self._released: list[str] = []
        self._telling = False
        """A task is waiting to tell the guest of `_released`."""

    @property
    def attached(self) -> bool:
        """It is not the one that holds the Computer's files."""
        return self.backend_id != self.spec.plan.backends[0]

    @property
    def generation(self) -> str:
        """Tells this boot from any other."""
        return str(self.binding["source/generation-ref"])

    @property
    def linked(self) -> bool:
        return self._link is not None and not self._link.closed

    def require_release(self, release: int, feature: str) -> None:
        """An adopted guest may be older, and would pass over a header that it does not know."""
        if self._link and self._link.greeting and self._link.greeting.release < release:
            raise BackendUnavailableError(
                f"This guest was started by an older Hutch and lacks {feature}, so nothing was run. Put the Computer "
                "to sleep first, or upgrade `hutch attach`."
            )

    def check_user(self, user: str | None) -> None:
        """Refuse a job that would not run as `user`, or with None as the plan's."""
        users.check_backend(self.spec.plan, self.backend, user)
        if self._link:
            self._link.check_user(user)

    async def bind(self, started: Started) -> None:
        """Record a guest that has just been started, and only then make it ours with the first handshake."""
        row = self.computer_id, self.backend_id, msgspec.json.encode(self.binding), msgspec.json.encode(self.identity)
        try:
            async with self._linking:
                await self._ledger.write(("INSERT OR REPLACE INTO guests VALUES (?, ?, ?, ?)", row))
                settings = started.settings | users.guest_settings(self.spec.plan, self.backend)
                if (service := self.spec.plan.service) and not self.attached:
                    settings["service"] = {"workingDir": service.working_dir, "ulimits": service.ulimits}
                    settings["droppedCapabilities"] = sum({1 << CAPABILITIES[name] for name in service.cap_drop})
                    settings["stopSignals"] = {service.command: service.stop_signal} if service.command else {}
                greeting = {"bind": settings | {"extendEnv": self.spec.plan.extend_env}}
                await self._take(await self._greet(started.stream, greeting))
        except GuestLost as error:
            raise BackendUnavailableError(
                f"The {self.backend_id} guest did not start. {await self.end() or error}"
            ) from None
        except Exception:
            try:
                await self.end()
            finally:
                started.stream.close()
            raise

    async def _greet(self, stream: socket.socket, greeting: dict[str, Any]) -> Link:
        return await Link.over(stream, self.binding, greeting, self.backend.patience, has_lanes=self.backend.has_lanes)

    async def _take(self, link: Link) -> None:
        try:
            if not link.closed:
                await self._on_link(self, link)
            if link.closed or self.gone:
                raise GuestLost(link.violation or "it did not answer the handshake")
        except BaseException:
            link.close()
            raise
        self._link, self._refusals, self._silent = link, 0, False
        self.paused = bool(link.greeting and link.greeting.paused)
        link.on_close = lambda: self.gone or self._tasks.spawn(self.recover(link.violation))

    async def link(self) -> Link:
        """The link, after at most one try at reaching the guest. Raises `backend_unavailable`, or GuestLost if gone."""
        if self._link and not self._link.closed:
            return self._link
        waited = self._linking.locked()
        async with self._linking:
            if waited and self._silent and not self.gone:  # Or each waiter in turn would spend the whole patience.
                raise self._not_answering()
            if not (self.gone or self.linked):
                await self._relink()
            if self.gone or not self._link:
                await self.end()
                raise GuestLost("it ended")
            return self._link

    def _not_answering(self) -> BackendUnavailableError:
        return BackendUnavailableError(
            f"The {self.backend_id} guest of {self.spec.name} does not answer, so nothing was sent to it. Try again, "
            "or put the Computer to sleep to end that guest."
        )

    async def _relink(self) -> None:
        """Link, or end the guest, or raise `backend_unavailable`."""
        link, cuts, self._silent = self._link, 0, False
        while not (self.gone or (link and link.violation)):
            try:
                stream = await self.backend.connect(self.spec, self.identity)
                link = await self._greet(stream, {})
                await self._take(link)
                return
            except GuestGone:
                break
            except OSError as error:
                raise BackendUnavailableError(f"The host cannot reach its guest now: {error}. Try again.") from None
            except GuestLost as error:
                assert link
                if link.greeting and cuts < _REFUSALS:  # It may have died just then, which the next try will show.
                    cuts += 1
                    continue
                if not link.violation and (link.greeting or link.timed_out or self.backend.may_be_away):
                    self._silent = link.timed_out
                    raise self._not_answering() from None
                self._refusals += 1
                if link.violation or self._refusals >= _REFUSALS:
                    log.warning("%s: its %s guest cannot be adopted: %s", self.spec.name, self.backend_id, error)
                    break
            await asyncio.sleep(0.01)
        await self.end()

    async def reach(self) -> Link:
        """The link, however long the guest takes to come back. Raises GuestLost if it is gone."""
        while True:
            with contextlib.suppress(HutchError):
                return await self.link()
            await asyncio.sleep(0.2)

    async def call_until_answered(
        self, action: "actions.Action[H]", header: H, shape: type[T], body: bytes = b"",
        *, patience: float | None = PATIENCE,
    ) -> tuple[T, bytes]:  # fmt: skip
        """Make a request that is safe to repeat, on one link after another. Raises GuestLost if the guest is gone."""
        while True:
            link = await self.reach()
            try:
                return await link.call(action, header, shape, body, patience=patience)
            except GuestLost as error:
                if not link.closed:
                    link.drop(str(error))

    async def try_call(
        self, action: "actions.Action[H]", header: H, shape: type[T], seconds: float = PATIENCE
    ) -> T | None:
        """The guest's answer; None if it refuses, or cannot be reached in that time."""
        with contextlib.suppress(GuestLost, HutchError, TimeoutError):
            async with asyncio.timeout(seconds):
                # In a task of its own, because giving up must not break off the guest's adoption.
                link = await (self.link() if self.linked else asyncio.shield(self._tasks.spawn(self.link())))
                return (await link.call(action, header, shape, patience=None))[0]
        return None

    async def end_if_hung(self) -> None:
        """Ask for a sign of life. One that is within reach, and gives none within its backend's patience, is ended."""
        try:
            link = await self.link()
        except HutchError:
            if self._silent and not self.backend.may_be_away:
                await self.end()
            return
        try:
            await link.call(actions.JOBS_SURVEY, headers.SurveyJobs(forget=[]), Done, patience=self.backend.patience)
        except GuestLost as error:
            if not link.closed:
                link.drop(str(error))

    async def recover(self, violation: str | None = None) -> None:
        """Link again, or end the guest."""
        if violation:
            log.warning("%s: dropped its %s guest for %s", self.spec.name, self.backend_id, violation)
        since = time.monotonic()
        await asyncio.sleep(0.02)  # A guest that hangs up again and again must not spin the host.
        while not violation and time.monotonic() - since < _UNREACHABLE_SECONDS:
            with contextlib.suppress(HutchError):
                with contextlib.suppress(GuestLost):
                    await self.link()
                return
            await asyncio.sleep(0.5)
        await self.end()

    def release(self, key: str) -> None:
        """Let the guest forget a job, now that its result is on disk. It is told with the next start, or soon."""
        self._released.append(key)
        if not self._telling:
            self._telling = True
            self._tasks.spawn(self._tell_released())

    def take_released(self) -> list[str]:
        keys, self._released = self._released, []
        return keys

    async def _tell_released(self) -> None:
        await asyncio.sleep(0.2)
        self._telling = False
        if self._released:
            await self.running()

    async def running(self) -> list[str]:
        """The keys of the jobs that run now."""
        link = await self.link()
        header = headers.SurveyJobs(forget=self.take_released())
        return (await link.call(actions.JOBS_SURVEY, header, _Survey, patience=30))[0].running

    async def set_paused(self, paused: bool) -> None:
        await (await self.link()).call(actions.JOBS_PAUSE if paused else actions.JOBS_RESUME, headers.Empty(), Done)
        self.paused = paused

    async def stop(self, grace_seconds: float, end_jobs: Callable[[], Awaitable[None]]) -> None:
        """End the guest in good order: its processes, then its jobs, so that their results are known, then the rest."""
        self.stopping = True
        with contextlib.suppress(GuestLost, HutchError, TimeoutError):
            async with asyncio.timeout(self.backend.patience + grace_seconds):
                link = await self.link()
                with contextlib.suppress(HutchError):  # A guest of the first release ends only its jobs.
                    header = headers.Terminate(graceMs=round(grace_seconds * 1000))
                    await link.call(actions.JOBS_TERMINATE, header, Done, patience=None)
                await end_jobs()
                await link.drain(_DRAIN_SECONDS)
                link.on_close = None
                await link.call(actions.JOBS_SHUTDOWN, headers.Empty(), Done)
        await self.end()

    async def end(self) -> str:
        """End the guest now. Returns what it last printed, for an error's message."""
        self.gone = True
        self.detach()  # At once: `Computer.guest` would spin on one that is gone and still linked.
        self._ending = self._ending or self._tasks.spawn(self._end())
        return await asyncio.shield(self._ending)

    async def _end(self) -> str:
        try:
            said = await self._stop_backend()
            with contextlib.suppress(HutchError):  # On a full disk the row stays, and the next host finds it stale.
                delete = "DELETE FROM guests WHERE computer = ? AND backend = ?"
                await self._ledger.write((delete, (self.computer_id, self.backend_id)))
        except Exception:  # Not if the closing host cancels this: a deletion would then lose the guest's record.
            self._on_end()
            raise
        self._on_end()
        return said

    async def _stop_backend(self) -> str:
        """Until this has worked the guest may be alive, and no other may start on its disk."""
        while True:
            try:
                return await self.backend.stop(self.spec, self.identity)
            except (OSError, RuntimeError, MemoryError) as error:  # Such as no descriptor, or no thread.
                log.warning("%s: its %s guest cannot be ended yet: %s", self.spec.name, self.backend_id, error)
            await asyncio.sleep(0.5)

    def detach(self) -> None:
        """Close the link and leave the guest to the next host."""
        if self._link:
            self._link.on_close = None
            self._link.close()

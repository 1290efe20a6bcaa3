"""One boot of one Computer on one backend, from its start or adoption to its end.

| a guest is  | when                                       | and then                                           |
|-------------|--------------------------------------------|----------------------------------------------------|
| linked      | handshakes with the whole binding matched  | unreachable if the link closes                     |
| unreachable | it has a record, and no link               | linked if it answers; gone if its backend says so, |
|             |                                            | if it will not shake hands, or after ten minutes   |
| gone        | it was stopped, was lost, or broke a rule  | its backend has ended it, and it has no record     |
"""

import asyncio
import contextlib
import hashlib
import logging
import secrets
import time
from typing import TYPE_CHECKING, Any

import msgspec

from hutch.backends.backend import GuestGone, Identity
from hutch.contract.errors import BackendUnavailableError, HutchError
from hutch.contract.ids import mint_request_id
from hutch.contract.shape import Reply
from hutch.host.link import Done, Link, LinkLost
from hutch.host.registry import on_link, on_sleep

if TYPE_CHECKING:
    from hutch.host.computer import Computer

log = logging.getLogger("hutch")

_UNREACHABLE_SECONDS = 600
_HANDSHAKES = 3


class GuestLost(Exception):
    """The guest is gone, and so is whatever it had not reported."""


class _Survey(Reply, frozen=True):
    running: list[str]


def binding_of(computer: "Computer", backend_id: str) -> dict[str, Any]:
    """The part of a binding that follows from the Computer and not from the boot."""
    plan = msgspec.json.encode(computer.plan, order="sorted")
    return {
        "environment/ref": f"computer:{computer.name}:{computer.id}:{backend_id}",
        "plan/digest": f"sha256:{hashlib.sha256(plan).hexdigest()}",
        "guest/cid": 3 + computer.id % (2**32 - 3),
    }


def new_binding(computer: "Computer", backend_id: str, image_digest: str) -> dict[str, Any]:
    """The whole binding of a new boot."""
    return binding_of(computer, backend_id) | {
        "source/generation-ref": f"generation:{mint_request_id()}",
        "image/manifest-digest": image_digest,
        "boot/nonce": secrets.token_urlsafe(32),
    }


class Guest:
    def __init__(self, computer: "Computer", backend_id: str, binding: dict[str, Any], identity: Identity) -> None:
        self.computer, self.backend_id, self.binding, self.identity = computer, backend_id, binding, identity
        self.backend = computer.core.backend(backend_id)
        self.spec = computer.spec(backend_id)
        self.gone = False
        self._link: Link | None = None
        self._linking = asyncio.Lock()
        self._snubs = 0
        self._ending: asyncio.Task[str] | None = None
        self._recorded: list[str] = []

    @property
    def attached(self) -> bool:
        """It is not the one that holds the Computer's files."""
        return self.backend_id != self.computer.plan.backends[0]

    @classmethod
    async def start(cls, computer: "Computer", backend_id: str) -> "Guest":
        started = await computer.core.backend(backend_id).start(computer.spec(backend_id))
        binding = new_binding(computer, backend_id, started.image_digest)
        guest = computer.guests[backend_id] = cls(computer, backend_id, binding, started.identity)
        row = computer.id, backend_id, msgspec.json.encode(binding), msgspec.json.encode(started.identity)
        try:
            async with guest._linking:
                await computer.core.ledger.write(("INSERT OR REPLACE INTO guests VALUES (?, ?, ?, ?)", row))
                link = await Link.over(started.stream, binding, {"bind": started.settings}, guest.backend.patience)
                await guest._take(link)
        except LinkLost as error:
            raise BackendUnavailableError(
                f"The {backend_id} guest did not start. {await guest.end() or error}"
            ) from None
        except Exception:
            await guest.end()
            started.stream.close()
            raise
        return guest

    async def _take(self, link: Link) -> None:
        try:
            if not link.closed:
                await on_link.reach(self, link)
            if link.closed or self.gone:
                raise LinkLost(link.violation or "it did not answer the handshake")
        except BaseException:
            link.close()
            raise
        self._link, self._snubs = link, 0
        link.on_close = lambda: self.gone or self.computer.core.spawn(self.recover(link.violation))

    async def link(self) -> Link:
        """The link, after at most one try at reaching the guest. Raises GuestLost or `backend_unavailable`."""
        if self._link and not self._link.closed:
            return self._link
        async with self._linking:
            if not self.gone and not (self._link and not self._link.closed):
                await self._relink()
            if self.gone or not self._link:
                await self.end()
                raise GuestLost
            return self._link

    async def _relink(self) -> None:
        link = self._link
        try:
            if not (link and link.violation):
                stream = await self.backend.connect(self.spec, self.identity)
                link = await Link.over(stream, self.binding, {}, self.backend.patience)
                await self._take(link)
                return
        except GuestGone:
            pass
        except LinkLost as error:
            self._snubs += 1
            if self._snubs < _HANDSHAKES and not (link and link.violation):
                await asyncio.sleep(0.01)
                if not self.gone:
                    await self._relink()
                return
            log.warning("%s: its %s guest cannot be adopted: %s", self.computer.name, self.backend_id, error)
        await self.end()

    async def reach(self) -> Link:
        """The link, however long the guest takes to come back. Raises GuestLost."""
        while True:
            with contextlib.suppress(HutchError):
                return await self.link()
            await asyncio.sleep(0.2)

    async def recover(self, violation: str | None = None) -> None:
        """Link again, or end the guest."""
        if violation:
            log.warning("%s: dropped its %s guest for %s", self.computer.name, self.backend_id, violation)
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
        self._recorded.append(key)
        if len(self._recorded) == 1:
            self.computer.core.spawn(self._tell_released())

    def released(self) -> list[str]:
        keys, self._recorded = self._recorded, []
        return keys

    async def _tell_released(self) -> None:
        await asyncio.sleep(0.2)
        if self._recorded:
            with contextlib.suppress(GuestLost, LinkLost, HutchError):
                await self.running()

    async def running(self) -> list[str]:
        """The keys of the jobs that run now."""
        link = await self.link()
        survey, _ = await link.call("quiesce", "jobs.survey", {"forget": self.released()}, _Survey, patience=30)
        return survey.running

    async def stop(self) -> None:
        """End the guest in good order: its jobs first, so that their results are known."""
        with contextlib.suppress(GuestLost, LinkLost, HutchError, TimeoutError):
            async with asyncio.timeout(self.backend.patience):
                link = await self.link()
                await on_sleep.reach(self)
                link.on_close = None
                await link.call("shutdown", "jobs.shutdown", {}, Done)
        await self.end()

    async def end(self) -> str:
        """End the guest now. Returns its last words."""
        self.gone = True
        self._ending = self._ending or self.computer.core.spawn(self._end())
        return await asyncio.shield(self._ending)

    async def _end(self) -> str:
        self.detach()
        try:
            said = await self.backend.stop(self.spec, self.identity)
            with contextlib.suppress(HutchError):  # On a full disk the row stays, and the next host finds it stale.
                delete = "DELETE FROM guests WHERE computer = ? AND backend = ?"
                await self.computer.core.ledger.write((delete, (self.computer.id, self.backend_id)))
        finally:
            del self.computer.guests[self.backend_id]
        return said

    def detach(self) -> None:
        """Close the link and leave the guest to the next host."""
        if self._link:
            self._link.on_close = None
            self._link.close()

"""Holding leases, so that what this process owns goes when it does."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import AsyncIterator

from hutch import _lease_locks
from hutch.client.transport import Transport, drive
from hutch.contract import leases
from hutch.contract.errors import HostUnavailableError, HutchError
from hutch.contract.leases import Lease, LeaseIds, LeaseReference

_RENEW, _END, _HOLD, DETACH = leases.OPERATIONS
_END_SECONDS = 2
"""The longest that an interrupted caller waits for the host to clear up. The host goes on after that."""


class _Holdings:
    """One process's leases. A forked child has its parent's locks, and starts holdings of its own."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._folders: dict[tuple[int, int], int] = {}
        """One descriptor for each home, by its device and inode."""
        self._locked: dict[int, int] = {}
        """Each lease's descriptor."""
        self._renewed: dict[int, Transport] = {}
        self._renewer: threading.Thread | None = None
        self._held: set[str] = set()
        """The hosts to which a thread keeps a connection open."""
        self._shared_bits = int.from_bytes(os.urandom(7)) >> 3 >> leases.OWN_BITS << leases.OWN_BITS
        self._numbers = itertools.count()

    def take(self, transport: Transport) -> Lease:
        with self._guard:
            ids = (self._shared_bits | number % (1 << leases.OWN_BITS) for number in self._numbers)
            lease_id = next(one for one in ids if one not in self._locked and one not in self._renewed)
            with contextlib.suppress(OSError):
                if home := transport.local_home():
                    self._lock(home, lease_id)
                    return Lease(lease_id, locked=True)
            self._renewed[lease_id] = transport
            if not self._renewer:  # A thread also for asyncio, whose loop may be blocked or gone.
                renewer = threading.Thread(target=self._renew, name="hutch-leases", daemon=True)
                renewer.start()
                self._renewer = renewer
            if transport.place not in self._held:
                holding = self._hold(transport.for_thread(), LeaseReference(lease_id))
                threading.Thread(target=drive, args=(holding,), name="hutch-hold", daemon=True).start()
                self._held.add(transport.place)
            return Lease(lease_id)

    async def _hold(self, aside: Transport, asked: LeaseReference) -> None:
        """Keep a connection open to one host, so that it learns of this process's end from the kernel."""
        while True:
            try:
                async for _ in aside.stream(_HOLD, "", asked):
                    pass
            except HutchError as error:  # The host is away, or older than leases.
                time.sleep(1 if isinstance(error, HostUnavailableError) else leases.HOLD_SECONDS)
            with self._guard:
                others = [transport for transport in self._renewed.values() if transport.place == aside.place]
                if not others:
                    self._held.discard(aside.place)
                    break
            await aside.close()
            aside = others[0].for_thread()  # Its token may be another.
        await aside.close()

    def _lock(self, home: str, lease_id: int) -> None:
        status = os.stat(home)
        if (key := (status.st_dev, status.st_ino)) not in self._folders:
            self._folders[key] = _lease_locks.open_folder(home)
        _lease_locks.lock(self._folders[key], lease_id)
        self._locked[lease_id] = self._folders[key]

    def release(self, lease_id: int) -> None:
        with self._guard:
            self._renewed.pop(lease_id, None)
            if (folder := self._locked.pop(lease_id, None)) is not None:
                _lease_locks.unlock(folder, lease_id)
                if folder not in self._locked.values():
                    self._folders = {key: other for key, other in self._folders.items() if other != folder}
                    os.close(folder)

    def _renew(self) -> None:
        while True:
            time.sleep(leases.RENEW_SECONDS)
            with self._guard:
                held = list(self._renewed.items())
                if not held:
                    self._renewer = None
                    return
            by_transport: dict[int, tuple[Transport, list[int]]] = {}
            for lease_id, transport in held:
                by_transport.setdefault(id(transport), (transport, []))[1].append(lease_id)
            for transport, ids in by_transport.values():
                for start in range(0, len(ids), leases.MOST_RENEWED):
                    _tell(transport, LeaseIds(ids[start : start + leases.MOST_RENEWED])).join(_END_SECONDS)


_holdings = _Holdings()
os.register_at_fork(after_in_child=lambda: _Holdings.__init__(_holdings))


def _tell(transport: Transport, asked: LeaseIds | LeaseReference) -> threading.Thread:
    """Send it from a thread, so that neither a silent host nor a cancelled task is in the way."""

    async def send() -> None:
        aside = transport.for_thread()
        with contextlib.suppress(HutchError):  # The host is away, or older than leases.
            await aside.call(_END if isinstance(asked, LeaseReference) else _RENEW, "", asked)
        await aside.close()

    thread = threading.Thread(target=lambda: drive(send()), name="hutch-lease", daemon=True)
    thread.start()
    return thread


class HeldLease:
    """It is held until `release`, or the end of this process. The host then deletes what it still owns."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.lease = _holdings.take(transport)

    def release(self) -> None:
        _holdings.release(self.lease.id)

    @contextlib.asynccontextmanager
    async def ended_on_failure(self) -> AsyncIterator[None]:
        """If the block fails or is interrupted, nothing of the lease's is left, even if its request is under way."""
        try:
            yield
        except BaseException as error:
            self.release()
            refused = isinstance(error, HutchError) and not isinstance(error, HostUnavailableError)
            if not (refused or isinstance(error, GeneratorExit)):
                ending = _tell(self._transport, LeaseReference(self.lease.id))
                if not isinstance(error, Exception):
                    await self._transport.waiting.offload(ending.join, _END_SECONDS)
            raise

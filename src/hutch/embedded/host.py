"""`hutch.Host` and `hutch.AsyncHost`."""

import asyncio
import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import uvloop

from hutch._home import find_home
from hutch.client.client import AsyncClient, Client
from hutch.client.computer import AsyncComputer, Computer
from hutch.client.transport import AsyncWaiting, Waiting, drive
from hutch.contract.errors import InvalidRequestError
from hutch.contract.limits import RESERVED_PORTS
from hutch.contract.seam import OWNER_BUDGET, Budget, Invocation, Liveness
from hutch.contract.shape import encode
from hutch.embedded.direct import Direct
from hutch.host import wiring
from hutch.host.core.clock import Clock
from hutch.host.core.request import Principal
from hutch.host.jobs.hooks import Hooks


class HostOptions(TypedDict, total=False):
    listen: str | None
    """HOST:PORT, or `auto` for a loopback port, to serve HTTP there and on the home's socket. Previews need it."""
    token: str | None
    """For TCP. Default: one that the host makes and keeps in its home."""
    hooks: Hooks | None
    budget: Budget
    """Of the embedding code's own calls. Default: 24 hours."""
    reserved_ports: Iterable[int]
    preview_domain: str
    tls: bool
    """Speak TLS on `listen`, with certificates from the home's authority. Clients trust the home's host-ca.pem."""
    tls_names: Iterable[str]
    """More names and addresses for the authority to sign for. Implies `tls`."""
    tls_cert: str | os.PathLike[str] | None
    """Speak TLS with this certificate and its chain instead, in PEM."""
    tls_key: str | os.PathLike[str] | None
    """Default: the key is in `tls_cert`."""


def _tls_of(options: HostOptions) -> tuple[str | None, str | None, list[str]] | None:
    """The certificate, the key and the names, if TLS is asked for."""
    certificate, key, given = options.get("tls_cert"), options.get("tls_key"), options.get("tls_names", ())
    names = [given] if isinstance(given, str) else list(given)
    if key and not certificate:
        raise InvalidRequestError("A TLS key is given without its certificate. Give both.")
    if certificate and names:
        raise InvalidRequestError("TLS names are for the home's authority. A certificate has its own: give only that.")
    if not (certificate or names or options.get("tls")):
        return None
    if not options.get("listen"):
        raise InvalidRequestError("TLS is asked for, but the host listens on no address. Give it `listen`.")
    return os.fspath(certificate) if certificate else None, os.fspath(key) if key else None, names


class AsyncHost(AsyncClient):
    """A host on the caller's event loop, open inside its `async with` block. It has every method of a client."""

    def __init__(self, home: str | os.PathLike[str] | None = None, **options: Unpack[HostOptions]) -> None:
        if unknown := options.keys() - HostOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        self._home, self._options = Path(find_home(home)), options
        self._direct = Direct(AsyncWaiting(), Principal(options.get("budget", OWNER_BUDGET), is_owner=True))
        self._opened = contextlib.AsyncExitStack()
        super().__init__(self._direct)

    async def __aenter__(self) -> Self:
        options, tls = self._options, _tls_of(self._options)
        reserved = frozenset(options.get("reserved_ports", RESERVED_PORTS))
        settings = wiring.Settings(reserved, options.get("preview_domain", "localhost"), options.get("hooks"))
        host = wiring.Host(self._home, settings, Clock())
        async with contextlib.AsyncExitStack() as opened:
            opened.push_async_callback(host.close)
            await host.start()
            if listen := options.get("listen"):
                from hutch.server.listeners import Listeners, Tls  # aiohttp takes a quarter of a second to import.

                listeners = Listeners(host)
                opened.push_async_callback(listeners.close)
                await listeners.start(listen, options.get("token"), Tls(*tls) if tls else None)
            self._direct.host, self._direct.loop = host, asyncio.get_running_loop()
            self._opened = opened.pop_all()
        return self

    async def close(self, *, sleep: bool = True) -> None:
        """Give up the home. With `sleep=False` guests keep running, for a next host to adopt within ten minutes."""
        host, self._direct.host = self._direct.host, None
        async with self._opened:
            if host and sleep:
                await host.computers.sleep_all()

    async def wait(self, *, unused_seconds: float | None = None) -> None:
        """Return when a client stops the host, or no Computer has been awake and no request made for that long."""
        while (host := self._direct.host) and not host.status.stop_asked.is_set():
            left = None
            if unused_seconds is not None:
                left = unused_seconds - host.status.unused_seconds()
                if host.computers.guests():
                    left = unused_seconds
                elif left <= 0:
                    return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(host.status.stop_asked.wait(), left)

    def trusted(
        self, computer: AsyncComputer, *, budget: Budget | None = None, context: Any = None,
        accept: Callable[[], object] | None = None,
    ) -> AsyncComputer:  # fmt: skip
        """The same Computer, with what only trusted code may give to each operation on it.

        `context` is JSON that the hooks get. `accept` runs on the host's loop just before an operation's first lasting
        effect; if it raises, nothing is recorded or run.
        """
        encode(context)
        principal = Principal(budget or self._direct.principal.budget, is_owner=True)
        direct = dataclasses.replace(self._direct, principal=principal, context=context, accept=accept)
        same = AsyncComputer(direct, computer.name)
        same._has_steps = computer.has_steps
        return same

    async def liveness(self, computer: AsyncComputer, invocation: Invocation) -> Liveness:
        """Whether a command or a process lives. Asking consumes no output, runs no hook and wakes nothing."""
        return await self._direct.there(self._direct.open_host().liveness(computer.name, invocation))


class Host(Client):
    """A host on a thread of its own, open until `close` or its block ends. It has every method of a client."""

    def __init__(self, home: str | os.PathLike[str] | None = None, **options: Unpack[HostOptions]) -> None:
        self._host = AsyncHost(home, **options)
        super().__init__(self._host)
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="hutch-host", daemon=True)
        self._thread.start()
        self._host._direct.waiting, self._host._direct.loop = Waiting(), self._loop
        try:
            drive(self._host._direct.there(self._host.__aenter__()))
        except BaseException:
            self.close()
            raise

    def close(self, *, sleep: bool = True) -> None:
        """Give up the home. With `sleep=False` guests keep running, for a next host to adopt within ten minutes."""
        if not self._loop.is_closed():
            try:
                drive(self._host._direct.there(self._wind_up(sleep)))
            finally:
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._thread.join()
                self._loop.close()

    async def _wind_up(self, sleep: bool) -> None:
        await self._host.close(sleep=sleep)
        while waiting := asyncio.all_tasks() - {asyncio.current_task()}:  # One may start another as it ends.
            for task in waiting:
                task.cancel()
            await asyncio.gather(*waiting, return_exceptions=True)

    def trusted(
        self, computer: Computer, *, budget: Budget | None = None, context: Any = None,
        accept: Callable[[], object] | None = None,
    ) -> Computer:  # fmt: skip
        """See `AsyncHost.trusted`."""
        return Computer(self._host.trusted(computer._inner, budget=budget, context=context, accept=accept))

    def liveness(self, computer: Computer, invocation: Invocation) -> Liveness:
        """See `AsyncHost.liveness`."""
        return drive(self._host.liveness(computer._inner, invocation))

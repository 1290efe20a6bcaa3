"""A Computer's way out to the network: its allow list, and the connections and look-ups that its guests pass on."""

import asyncio
import collections
import contextlib
import itertools
import logging
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec

from hutch.channel import actions, headers
from hutch.contract.computers import Plan
from hutch.contract.errors import BackendUnavailableError, HutchError, InvalidRequestError
from hutch.contract.network import (
    MAX_ALLOW_ENTRIES,
    NetworkLog,
    NetworkRefusal,
    NetworkState,
    SetHeaderRules,
    UpdateNetwork,
)
from hutch.contract.shape import Empty
from hutch.host.computers.computer import Computer, PerComputer
from hutch.host.computers.exchange import Exchange
from hutch.host.computers.guest import Guest
from hutch.host.computers.link import Done, Link
from hutch.host.computers.registry import Computers
from hutch.host.core.clock import Clock
from hutch.host.core.errors import GuestLost, no_such_computer
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request
from hutch.host.core.tasks import Tasks
from hutch.host.ledger import Ledger
from hutch.host.network import neighbours, redirect
from hutch.host.network.authority import Authority
from hutch.host.network.connections import Connection
from hutch.host.network.policy import Destination, Policy
from hutch.host.network.secrets.grants import Rules
from hutch.host.network.secrets.holdings import Holdings, unswapped
from hutch.host.network.secrets.store import Secrets

if TYPE_CHECKING:
    from hutch.host.network.route import Refused
    from hutch.host.network.session import Session

log = logging.getLogger("hutch")

PORT = 61080
"""On the Computer's loopback. It is above the ports that Linux hands out by itself."""
MAX_CONNECTIONS = 256
"""For each guest. More wait their turn."""
_KEPT_REFUSALS = 32
_KEPT_CONNECTIONS = 256
_MAX_REMARKS = 3
_INSIDE = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


class _Network:
    def __init__(self, computer: Computer, ledger: Ledger, tasks: Tasks, clock: Clock, holdings: Holdings) -> None:
        self._name, self._tasks, self._clock, self.holdings = computer.name, tasks, clock, holdings
        self.connections: collections.deque[Connection] = collections.deque(maxlen=_KEPT_CONNECTIONS)
        row = ledger.one("SELECT allow FROM networks WHERE computer = ?", computer.id)
        self.changed = row is not None
        self.redirects = False
        self.refused: dict[Destination, NetworkRefusal] = {}
        self.unreached: collections.deque[tuple[int, str]] = collections.deque(maxlen=_MAX_REMARKS)
        """When and why the last plain TCP connections that were allowed failed all the same."""
        self.sessions: dict[Session, asyncio.Task[None]] = {}
        self.links: set[Link] = set()
        """Those that are served."""
        self.apply(Policy(msgspec.json.decode(row[0]) if row else computer.plan.network.allow))

    def apply(self, policy: Policy) -> None:
        self.policy = policy
        self.env: dict[str, str] = {}
        if policy.allow:
            url = f"http://127.0.0.1:{PORT}"
            # A listed loopback name means the host's, so it has to go by the proxy. The others mean the Computer's.
            inside = ",".join(host for host in _INSIDE if not policy.lists(host))
            lower = {"http_proxy": url, "https_proxy": url, "no_proxy": inside}
            self.env = lower | {name.upper(): value for name, value in lower.items()} | {"NODE_USE_ENV_PROXY": "1"}
        for session, task in self.sessions.items():
            if session.route and not session.route.allowed_by(policy):
                task.cancel()

    def regrant(self) -> None:
        """After a secret or a rule has changed."""
        self.holdings.forget_grants()
        for session, task in self.sessions.items():
            if session.connection and self.holdings.is_outdated(session.connection):
                session.connection.note = "it was closed, because a secret or a rule changed"
                task.cancel()

    @contextlib.contextmanager
    def logging(self, to: Destination) -> Iterator[Connection]:
        self.connections.append(connection := Connection(to, self._clock.now_ms()))
        try:
            yield connection
        finally:
            connection.ended_at = self._clock.now_ms()

    def fail(self, connection: Connection, text: str) -> None:
        connection.note = text
        self.remark(text)

    def is_crowded(self) -> bool:
        return len(self.sessions) > MAX_CONNECTIONS // 2

    def refuse(self, refusal: "Refused") -> str:
        before = self.refused.pop(refusal.to, None)
        entry = None if refusal.entry.endswith(":PORT") else refusal.entry
        self.refused[refusal.to] = NetworkRefusal(
            *refusal.to, str(refusal), before.count + 1 if before else 1, self._clock.now_ms(), entry
        )
        if len(self.refused) > _KEPT_REFUSALS:
            del self.refused[next(iter(self.refused))]
        return f"Its owner can run: hutch network allow {self._name} {refusal.entry}"

    def remark(self, text: str) -> None:
        self.unreached.append((self._clock.now_ms(), text))

    def state(self) -> NetworkState:
        rules = {host: list(values) for host, values in self.holdings.rules.headers.items()}
        refused = [
            msgspec.structs.replace(refusal, lifted=self.policy.has_lifted(to, refusal.entry or to.host))
            for to, refusal in reversed(self.refused.items())
        ]
        return NetworkState(self.policy.allow, refused, rules)

    async def serve(self, guest: Guest, link: Link) -> None:
        """Open the proxy's port in a guest. An unconfined local backend has its machine's own network."""
        if link not in self.links and not guest.backend.has_own_network(guest.identity):
            await link.call(actions.EGRESS_LISTEN, headers.Port(port=PORT), Done, patience=guest.backend.patience)
            redirects = self.redirects = await self._redirect(guest, link)
            if link not in self.links:
                if redirects:
                    from hutch.host.network import lookups  # Slow to import, like the session.

                    exchange = link.open(actions.EGRESS_LOOKUPS, headers.Empty(), patience=None)
                    self._tasks.spawn(lookups.serve(self, exchange))
                self.links.add(link)
                self._tasks.spawn(self._accept(link))

    async def _redirect(self, guest: Guest, link: Link) -> bool:
        """Bring plain TCP connections to the guest, if it and its kernel can. Doing it again changes nothing."""
        backend, requests = guest.backend, redirect.requests()
        try:
            await link.call(actions.EGRESS_REDIRECT, headers.Port(port=redirect.PORT), Done, patience=backend.patience)
            if not await backend.configure_network(guest.identity, requests):
                for protocol, request in requests:
                    await link.call(actions.EGRESS_CONFIGURE, headers.Netlink(protocol=protocol), Done, request)
        except HutchError as error:
            log.warning(
                "%s: its %s guest has the proxy, but no DNS or plain TCP: %s", self._name, guest.backend_id, error
            )
            return False
        return True

    async def _accept(self, link: Link) -> None:
        """Keep one `accept` open for as long as the link lasts. Its connections end with it."""
        carried: set[asyncio.Task[None]] = set()
        try:
            while not link.closed:
                if len(carried) >= MAX_CONNECTIONS:
                    await asyncio.wait(carried, timeout=5, return_when=asyncio.FIRST_COMPLETED)
                    continue
                exchange = link.open(actions.EGRESS_ACCEPT, headers.Port(port=PORT), patience=None)
                with contextlib.suppress(HutchError):
                    if arrival := await exchange.receive():
                        carried.add(task := self._carry(exchange, arrival[1:]))
                        task.add_done_callback(carried.discard)
                        continue
                exchange.close()
                await asyncio.sleep(0.2)  # The guest is out of descriptors.
        finally:
            self.links.discard(link)
            for task in carried:
                task.cancel()

    def _carry(self, exchange: Exchange, redirected_from: bytes) -> "asyncio.Task[None]":
        from hutch.host.network.session import Session  # Most hosts never need it, and it is slow to import.

        session = Session(self, self.holdings, exchange)
        task = self.sessions[session] = self._tasks.spawn(session.serve(redirected_from))
        task.add_done_callback(lambda _: self.sessions.pop(session))
        return task


class Egress:
    def __init__(
        self, ledger: Ledger, tasks: Tasks, clock: Clock, computers: Computers, secrets: Secrets, authority: Authority
    ) -> None:
        self._ledger, self._computers, self._secrets = ledger, computers, secrets
        made = weakref.WeakSet[_Network]()

        def make(computer: Computer) -> _Network:
            holdings = Holdings(computer, secrets, authority, clock)
            made.add(network := _Network(computer, ledger, tasks, clock, holdings))
            return network

        def regrant_all() -> None:
            for network in made:
                network.regrant()

        self._networks, secrets.on_change = PerComputer(make), regrant_all
        self.neighbours: PerComputer[list[str]] = PerComputer(lambda _: [])
        """For a service: the names and addresses that it reaches without the host."""

    def check_plan(self, plan: Plan) -> None:
        Policy(plan.network.allow)
        self._secrets.check_plan(plan)

    def environment(self, computer: Computer, guest: Guest) -> dict[str, str]:
        """Variables for every command, process and terminal, beneath the plan's own."""
        network = self._networks[computer]
        env = {} if guest.backend.has_own_network(guest.identity) else network.env
        if computer.plan.service:
            env = neighbours.environment(env, self.neighbours[computer], network.redirects)
        return network.holdings.env | env

    def remarks(self, computer: Computer, since_ms: int) -> list[str]:
        """For the stderr of a command that failed. curl and git show only the status of a tunnel that was refused."""
        network = self._networks[computer]
        refused = [refusal.reason for refusal in network.refused.values() if refusal.last_at >= since_ms]
        unreached = dict.fromkeys(text for when, text in network.unreached if when >= since_ms)
        return [
            *unswapped(network.connections, since_ms)[-_MAX_REMARKS:],
            *(f"the network proxy refused a request meanwhile: {reason}" for reason in refused[-_MAX_REMARKS:]),
            *(f"a connection failed meanwhile: {text}" for text in unreached),
        ]

    def kernel_settings(self, computer: Computer) -> list[redirect.Request]:
        return redirect.requests() if self._has_had_network(computer) else []

    def _has_had_network(self, computer: Computer) -> bool:
        return bool((network := self._networks[computer]).policy.allow) or network.changed

    async def reopen(self, computer: Computer, guest: Guest, link: Link) -> None:
        network = self._networks[computer]
        if self._has_had_network(computer):  # A process may still know the proxy of a list that has been emptied.
            try:
                await network.serve(guest, link)
            except HutchError as error:
                log.warning("%s: its %s guest has no proxy: %s", computer.name, guest.backend_id, error)
        try:
            await network.holdings.install_trust(guest, link)
        except HutchError as error:
            log.warning("%s: its %s guest does not trust the proxy: %s", computer.name, guest.backend_id, error)

    @handles("network.get")
    async def get(self, request: Request, computer: Computer, _: Empty) -> NetworkState:
        return self._networks[computer].state()

    @handles("network.log")
    async def list_connections(self, request: Request, computer: Computer, _: Empty) -> NetworkLog:
        return NetworkLog([connection.describe() for connection in self._networks[computer].connections])

    @handles("network.set_rules", accepts_itself=True)
    async def set_rules(self, request: Request, computer: Computer, asked: SetHeaderRules) -> NetworkState:
        network = self._networks[computer]
        if asked.copy_from is None:
            self._secrets.check_rules(request, rules := Rules(asked.rules))
        elif source := self._computers.by_name.get(asked.copy_from):
            rules = self._networks[source].holdings.rules
        else:
            raise no_such_computer(asked.copy_from)
        async with computer.lock:
            computer.check_exists()
            await request.accept()
            await self._secrets.keep_rules(computer, rules)
            network.holdings.rules = rules
            network.regrant()
        for guest in list(computer.guests.values()):
            try:
                link = await guest.link()
            except (GuestLost, BackendUnavailableError):  # It is told when it is next linked.
                continue
            with contextlib.suppress(GuestLost):
                await network.holdings.install_trust(guest, link)
        return network.state()

    @handles("network.update", accepts_itself=True)
    async def update(self, request: Request, computer: Computer, asked: UpdateNetwork) -> NetworkState:
        network = self._networks[computer]
        async with computer.lock:
            computer.check_exists()
            start = network.policy.allow if asked.allow is None else asked.allow
            policy = Policy(itertools.chain(start, asked.add)).without(asked.remove)
            if len(policy.allow) > MAX_ALLOW_ENTRIES:
                raise InvalidRequestError(
                    f"An allow list holds {MAX_ALLOW_ENTRIES} entries. Use *.example.com for many."
                )
            await request.accept()
            row = computer.id, msgspec.json.encode(policy.allow)
            await self._ledger.write(("INSERT OR REPLACE INTO networks VALUES (?, ?)", row))
            network.changed = True
            network.apply(policy)
        for guest in list(computer.guests.values()):
            with contextlib.suppress(GuestLost, BackendUnavailableError):  # It is served when it is next linked.
                await network.serve(guest, await guest.link())
        return network.state()

"""A Computer's way out to the network: its allow list, and the proxy that each of its guests reaches by the channel."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

import msgspec

from hutch.contract.errors import BackendUnavailableError, HutchError, InvalidRequestError
from hutch.contract.ids import now_ms
from hutch.contract.network import MAX_ALLOW_ENTRIES, NetworkRefusal, NetworkState, UpdateNetwork
from hutch.contract.shape import Empty
from hutch.host.computer import Computer, not_found
from hutch.host.guest import Guest, GuestLost
from hutch.host.link import Done, Exchange, Link, LinkLost
from hutch.host.proxy.policy import Destination, Policy
from hutch.host.registry import handles, on_link
from hutch.host.request import Request

if TYPE_CHECKING:
    from hutch.host.proxy.route import Refused
    from hutch.host.proxy.session import Session

log = logging.getLogger("hutch")

PORT = 61080
"""On the Computer's loopback. It is above the ports that Linux hands out by itself."""
MAX_CONNECTIONS = 256
"""For each guest. More wait their turn."""
_KEPT_REFUSALS = 32
_INSIDE = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


class _Network:
    def __init__(self, computer: Computer) -> None:
        self.computer = computer
        row = computer.core.ledger.one("SELECT allow FROM networks WHERE computer = ?", computer.id)
        self.changed = row is not None
        self.refused: dict[Destination, NetworkRefusal] = {}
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

    def is_crowded(self) -> bool:
        return len(self.sessions) > MAX_CONNECTIONS // 2

    def refuse(self, refusal: "Refused") -> str:
        before = self.refused.pop(refusal.to, None)
        self.refused[refusal.to] = NetworkRefusal(
            *refusal.to, str(refusal), before.count + 1 if before else 1, now_ms()
        )
        if len(self.refused) > _KEPT_REFUSALS:
            del self.refused[next(iter(self.refused))]
        return f"Its owner can run: hutch network allow {self.computer.name} {refusal.entry}"

    def state(self) -> NetworkState:
        return NetworkState(self.policy.allow, list(reversed(self.refused.values())))

    async def serve(self, guest: Guest, link: Link) -> None:
        """Open the proxy's port in a guest. An unconfined local backend has its machine's own network."""
        if link not in self.links and not guest.identity.get("ownNetwork"):
            await link.call("spawn-process", "egress.listen", {"port": PORT}, Done, patience=guest.backend.patience)
            if link not in self.links:
                self.links.add(link)
                self.computer.core.spawn(self._accept(link))

    async def _accept(self, link: Link) -> None:
        """Keep one `accept` open for as long as the link lasts. Its connections end with it."""
        carried: set[asyncio.Task[None]] = set()
        try:
            while not link.closed:
                if len(carried) >= MAX_CONNECTIONS:
                    await asyncio.wait(carried, timeout=5, return_when=asyncio.FIRST_COMPLETED)
                    continue
                exchange = link.open("spawn-process", "egress.accept", {"port": PORT}, patience=None)
                with contextlib.suppress(HutchError):
                    if await exchange.receive():
                        carried.add(task := self._carry(exchange))
                        task.add_done_callback(carried.discard)
                        continue
                exchange.close()
                await asyncio.sleep(0.2)  # The guest is out of descriptors.
        finally:
            self.links.discard(link)
            for task in carried:
                task.cancel()

    def _carry(self, exchange: Exchange) -> "asyncio.Task[None]":
        from hutch.host.proxy.session import Session  # Most hosts never need it, and it is slow to import.

        session = Session(self, exchange)
        task = self.sessions[session] = self.computer.core.spawn(session.serve())
        task.add_done_callback(lambda _: self.sessions.pop(session))
        return task


def check(allow: Iterable[str]) -> None:
    """Raise `invalid_request` for an entry that means nothing."""
    Policy(allow)


def environment(guest: Guest) -> dict[str, str]:
    """Variables for every command, process and terminal, beneath the plan's own."""
    return {} if guest.identity.get("ownNetwork") else guest.computer.part(_Network).env


def remarks(computer: Computer, since_ms: int) -> list[str]:
    """For the stderr of a command that failed. curl and git show only the status of a tunnel that was refused."""
    refused = [refusal for refusal in computer.part(_Network).refused.values() if refusal.last_at >= since_ms]
    return [f"the network proxy refused a request meanwhile: {refusal.reason}" for refusal in refused[-3:]]


@on_link
async def reopen(guest: Guest, link: Link) -> None:
    network = guest.computer.part(_Network)
    if network.policy.allow or network.changed:  # A process may still know the proxy of a list that has been emptied.
        try:
            await network.serve(guest, link)
        except HutchError as error:
            log.warning("%s: its %s guest has no proxy: %s", guest.computer.name, guest.backend_id, error)


@handles("network.get")
async def get(request: Request, _: Empty) -> NetworkState:
    return request.computer.part(_Network).state()


@handles("network.update", careful=True)
async def update(request: Request, asked: UpdateNetwork) -> NetworkState:
    computer, network = request.computer, request.computer.part(_Network)
    async with computer.lock:
        if computer.deleted:
            raise not_found(computer.name)
        start = network.policy.allow if asked.allow is None else asked.allow
        policy = Policy(itertools.chain(start, asked.add)).without(asked.remove)
        if len(policy.allow) > MAX_ALLOW_ENTRIES:
            raise InvalidRequestError(f"An allow list holds {MAX_ALLOW_ENTRIES} entries. Use *.example.com for many.")
        await request.accept()
        row = computer.id, msgspec.json.encode(policy.allow)
        await request.core.ledger.write(("INSERT OR REPLACE INTO networks VALUES (?, ?)", row))
        network.changed = True
        network.apply(policy)
    for guest in list(computer.guests.values()):
        with contextlib.suppress(GuestLost, LinkLost, BackendUnavailableError):  # It is served when it is next linked.
            await network.serve(guest, await guest.link())
    return network.state()

"""Connecting each service's guest to those that share a network with it, and telling it their names."""

import asyncio
import logging
import weakref

from hutch.channel import actions, headers
from hutch.contract.errors import HutchError
from hutch.contract.services import HOST_GATEWAY
from hutch.host.computers.computer import Computer
from hutch.host.computers.guest import Guest
from hutch.host.computers.link import Done, Link
from hutch.host.computers.registry import Computers
from hutch.host.core.locks import Locks
from hutch.host.network.egress import Egress
from hutch.host.projects.members import members_of, names_known_to

log = logging.getLogger("hutch")

_PEER_SECONDS = 5
"""The longest that a service which does not answer can hold up another's wake."""


class ServiceNetworks:
    def __init__(self, computers: Computers, egress: Egress) -> None:
        self._computers, self._egress = computers, egress
        self._locks = Locks()
        self._joined: weakref.WeakKeyDictionary[Guest, headers.Names] = weakref.WeakKeyDictionary()
        """The guests that this host has connected, with what it last told each."""

    async def join(self, computer: Computer, guest: Guest, link: Link) -> None:
        """At every link, because a host may have died halfway. A service that cannot be connected does not wake."""
        if not (service := computer.plan.service) or guest.attached:
            return
        async with self._locks[service.project]:
            members = members_of(self._computers, service.project)
            names = {
                member: headers.Names(hostname=own.hostname, hosts=names_known_to(own, [each for _, each in members]))
                for member, own in members
            }
            for member, known in names.items():
                self._egress.neighbours[member][:] = [
                    word for line in known["hosts"] for word in line if line[0] != HOST_GATEWAY
                ]
            peers = {
                member: other
                for member in names
                for other in member.guests.values()
                if member is not computer and other in self._joined and not other.gone
            }
            identities = {member: other.identity for member, other in peers.items()}
            others = [(own, identities.get(member)) for member, own in members if member is not computer]
            await guest.backend.join_networks(guest.spec, guest.identity, others)
            self._joined[guest] = names[computer]
            outdated = {other: names[member] for member, other in peers.items() if self._joined[other] != names[member]}
            self._joined.update(outdated)
        try:
            await link.call(actions.NAMES_SET, names[computer], Done, patience=guest.backend.patience)
        except HutchError as error:  # As on a full disk, which only a Computer that is awake can mend.
            log.warning("%s: it may lack the names of other services: %s", computer.name, error)
        await asyncio.gather(
            *[other.try_call(actions.NAMES_SET, new, Done, _PEER_SECONDS) for other, new in outdated.items()]
        )

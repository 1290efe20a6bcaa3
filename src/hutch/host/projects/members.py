"""Who is in a project, and what its services call each other. All of it follows from their plans."""

from collections.abc import Iterable

from hutch.contract.services import Service
from hutch.host.computers.computer import Computer
from hutch.host.computers.registry import Computers

_ALONE = "127.0.1.1"
"""The address of a service that is on no network."""


def members_of(computers: Computers, project: str) -> list[tuple[Computer, Service]]:
    """Oldest first."""
    services = [(computer, computer.plan.service) for computer in computers.by_name.values()]
    return [(computer, service) for computer, service in services if service and service.project == project]


def names_known_to(service: Service, everyone: Iterable[Service]) -> list[list[str]]:
    """Lines for its /etc/hosts: an address and its names. They include no service with which it shares no network."""
    lines = [[extra.address, extra.name] for extra in service.extra_hosts]
    if not service.networks:
        return [*lines, [_ALONE, *dict.fromkeys([service.hostname or service.name, service.name])]]
    found = [network for other in (service, *everyone) for network in other.networks]
    taken = {extra.name for extra in service.extra_hosts} | {"localhost"}
    for own in service.networks:  # A name on several networks has its address on the first, as under Docker.
        shared = dict.fromkeys(network for network in found if network.name == own.name)
        for network in shared:
            if names := [name for name in network.names if name not in taken]:
                lines.append([network.address.partition("/")[0], *names])
        taken.update(name for network in shared for name in network.names)
    return lines

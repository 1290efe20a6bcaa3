"""Turning services into plans: their Computers' and volumes' names, their addresses and their commands. No I/O."""

import hashlib
import ipaddress
import posixpath
import re
import shlex
from collections.abc import Mapping, Sequence

from hutch.client.compose import values
from hutch.client.compose.model import Definition, FileMount, ServiceDefinition, VolumeMount
from hutch.contract.computers import Plan
from hutch.contract.errors import InvalidRequestError
from hutch.contract.images import Image
from hutch.contract.mounts import Mount
from hutch.contract.services import ExtraHost, Service, ServiceHealthcheck, ServiceNetwork
from hutch.contract.shape import keeping_env

_SUBNETS = ipaddress.IPv4Network("172.28.0.0/14")
_ROOT = ("", "root", "0", "0:0", "root:root")
_NEVER_IDLE = 2**31
FAIL_ANYWAY = " && exit 255"
_HEALTH_TIMING = ("interval_ms", "timeout_ms", "retries", "start_period_ms", "start_interval_ms")


def _plain(text: str) -> str:
    return re.sub("[^a-z0-9]+", "-", text.lower()).strip("-")


def _marked(*parts: str, most: int) -> str:
    """A name that is as a rule no other's."""
    mark = hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()[:8]
    return f"{_plain('-'.join(parts))[: most - 9]}-{mark}".lstrip("-")


def project_name(given: str) -> str:
    """Text that is no such name gets a mark, so that `a_b` and `a-b` stay apart."""
    return given if re.fullmatch("[a-z0-9][a-z0-9-]{0,39}", given) else _marked(given, most=40)


def computer_name(project: str, service: str) -> str:
    name = f"{project}-{service}"
    return name if re.fullmatch("[a-z0-9-]{1,63}", name) else _marked(project, service, most=63)


def volume_name(project: str, definition: Definition, service: str, mount: VolumeMount) -> str:
    """Marked, so that no file can choose the name of a volume that is someone else's."""
    if mount.volume is None:
        return _marked(project, service, mount.target, most=63)
    return definition.external_volumes.get(mount.volume) or _marked(project, mount.volume, most=63)


def addresses(definition: Definition, existing: Sequence[Service]) -> dict[str, dict[str, str]]:
    """By service and network, with their prefixes. Services that exist keep theirs, if the file lets them."""
    before = {(each.name, one.name): ipaddress.IPv4Interface(one.address) for each in existing for one in each.networks}
    stated = {name: ipaddress.IPv4Network(subnet) for name, subnet in definition.networks.items() if subnet}
    subnets = {network: address.network for (_, network), address in before.items()} | stated
    found: dict[str, dict[str, str]] = {name: {} for name in definition.services}
    for network in definition.networks:
        unused = (each for each in _SUBNETS.subnets(new_prefix=24) if not any(map(each.overlaps, subnets.values())))
        if not (subnet := subnets.get(network) or next(unused, None)):
            raise InvalidRequestError(f"networks.{network}: the other networks leave it no subnet. Give it one.")
        subnets[network] = subnet
        members = {
            name: each.networks[network] for name, each in definition.services.items() if network in each.networks
        }
        taken = {name: ipaddress.IPv4Address(each.address) for name, each in members.items() if each.address}
        if any(address not in subnet for address in taken.values()) or len(set(taken.values())) < len(taken):
            raise InvalidRequestError(
                f"networks.{network}: each `ipv4_address` must be in {subnet}, and be given once."
            )
        for (name, other), old in before.items():
            if other == network and old.ip in subnet and old.ip not in taken.values():
                taken.setdefault(name, old.ip)
        free = (address for address in subnet.hosts() if address != subnet[1] and address not in taken.values())
        for name in members:
            if not (address := taken.get(name) or next(free, None)):
                raise InvalidRequestError(f"networks.{network}: {subnet} is too small for its services.")
            found[name][network] = f"{address}/{subnet.prefixlen}"
    return found


def _exec(words: list[str], service: ServiceDefinition, image: Image | None) -> str:
    return f"exec {shlex.join(keeping_env(words, (image.env if image else {}) | service.environment))}"


def _command(service: ServiceDefinition, image: Image | None) -> str | None:
    """As in Docker, an `entrypoint` drops the image's command too."""
    own_command = (
        (image.cmd if image and service.entrypoint is None else []) if service.command is None else service.command
    )
    entrypoint = (image.entrypoint if image else []) if service.entrypoint is None else service.entrypoint
    if not (words := [*(entrypoint if any(entrypoint) else ()), *own_command]):
        return None
    run = _exec(words, service, image)
    if service.restart == "always":  # A process is started again only after a failure.
        return f"({run}){FAIL_ANYWAY}"
    if service.most_restarts:
        again = f'[ $((n += 1)) -le {service.most_restarts} ] || exit "$code"; sleep 1'
        return f"n=0; until ({run}); do code=$?; {again}; done"
    return run


def _health_check(service: ServiceDefinition, image: Image | None) -> ServiceHealthcheck | None:
    own = image.healthcheck if image else None
    kind, *words = service.health_test or (own and own.test) or ["NONE"]
    if kind == "NONE" or not words:
        return None
    timing = {key: amount for key in _HEALTH_TIMING if (amount := getattr(own, key, None))} | service.health_timing
    return ServiceHealthcheck(_exec(words, service, image) if kind == "CMD" else words[0], **timing)


def asked_signal(service: ServiceDefinition, image: Image | None) -> str:
    return service.stop_signal or (image.stop_signal if image else None) or "SIGTERM"


def with_image_volumes(service: ServiceDefinition, image: Image | None) -> list[FileMount | VolumeMount]:
    """An image's `VOLUME` outlasts its service's Computer, when a change to the file replaces that."""
    covered = {mount.target for mount in service.mounts} | {each.target for each in service.tmpfs}
    targets = {posixpath.normpath(f"/{target.lstrip('/')}") for target in (image.volumes if image else ())}
    return [*service.mounts, *(VolumeMount(target, None) for target in sorted(targets - covered))]


def plan_of(
    project: str, definition: Definition, service: ServiceDefinition, image: Image | None,
    placed: Mapping[str, Mapping[str, str]],
) -> Plan:  # fmt: skip
    """`image` is None for `host`, and `placed` is from `addresses`. What the caller chooses is left at its default."""
    own = placed[service.name]
    hostname = service.hostname or (service.name[:64] if own else None)
    names = [service.name, *service.aliases, *filter(None, [hostname])]
    networks = [
        ServiceNetwork(network, own[network], tuple(dict.fromkeys([*names, *membership.aliases])))
        for network, membership in service.networks.items()
        if network in own
    ]
    linked = [
        ExtraHost(alias, shared[0].partition("/")[0])
        for alias, other in service.links.items()
        if (shared := [address for network, address in placed.get(other, {}).items() if network in own])
    ]
    mounts = [
        Mount(mount.target, source=str(mount.source), read_only=mount.read_only)
        if isinstance(mount, FileMount)
        else Mount(
            mount.target, volume=volume_name(project, definition, service.name, mount), read_only=mount.read_only
        )
        for mount in service.mounts
    ]
    user = service.user or (image.user if image else None)
    return Plan(
        image=image.digest if image else "host", limits=service.limits,
        env=({"HOSTNAME": hostname} if hostname else {}) | service.environment,
        idle_seconds=_NEVER_IDLE, mounts=tuple(mounts), user=None if user in _ROOT else user,
        service=Service(
            project, service.name, hostname, service.working_dir or (image and (image.working_dir or "/")) or None,
            tuple(networks), (*service.extra_hosts, *linked), tuple(service.ports), tuple(service.tmpfs),
            service.ulimits, service.stop_grace_seconds, values.stop_signal(asked_signal(service, image)) or "SIGTERM",
            _command(service, image), _health_check(service, image), service.is_read_only,
            tuple(service.dropped_capabilities),
        ),
    )  # fmt: skip

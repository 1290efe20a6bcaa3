"""What a Computer's secrets and header rules come to at one destination. It does no I/O."""

import contextlib
import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from hutch.contract.errors import InvalidRequestError
from hutch.contract.secrets import SecretInfo
from hutch.host.network.policy import Destination, Policy

STAND_IN_PREFIX = b"hutch_secret_"
_REFERENCE = re.compile(r"\$\{secrets\.([^{}]{0,128})\}")


def stand_in_of(name: str) -> str:
    """It is no key: only a plan gives a Computer a secret. So it can outlast a new value, a fork and an export."""
    return STAND_IN_PREFIX.decode() + hashlib.sha256(name.encode()).hexdigest()[:24]


def matcher_of(hosts: Iterable[str]) -> Policy:
    """Hosts are written as on an allow list, but none may stand for everyone's."""
    for host in (hosts := list(hosts)):
        with contextlib.suppress(InvalidRequestError):
            if "/" not in host and host.partition(":")[0] != "*" and Policy([host]):
                continue
        raise InvalidRequestError(
            f"{host!r} is not a host. Give example.com, *.example.com or an address, with a :port if you like, and "
            "with no scheme or path."
        )
    return Policy(hosts)


class Secret:
    def __init__(self, info: SecretInfo, value: bytes | None) -> None:
        self.info, self.name, self.value = info, info.name, value or b""
        self.headers = frozenset(name.lower().encode() for name in info.headers)
        self._hosts = matcher_of(info.hosts)

    def is_for(self, to: Destination) -> bool:
        return bool(self.value) and not self._hosts.refuses_host(to)


class Rules:
    """A Computer's header rules. A host's own come after those of a wildcard, and a port's after a host's, and win."""

    def __init__(self, headers: Mapping[str, Mapping[str, str]]) -> None:
        self.headers = {host: dict(values) for host, values in headers.items() if values}
        order = sorted(self.headers, key=lambda host: (not host.startswith("*"), len(host)))
        self._matchers = [(matcher_of([host]), self.headers[host]) for host in order]

    def named_secrets(self) -> list[tuple[str, str]]:
        """Each host, with each secret that its rules name."""
        texts = [(host, text) for host, values in self.headers.items() for text in values.values()]
        return [(host, name) for host, text in texts for name in _REFERENCE.findall(text)]

    def at(self, to: Destination) -> list[tuple[str, str]]:
        found = [pair for hosts, values in self._matchers if not hosts.refuses_host(to) for pair in values.items()]
        return list({name.lower(): (name, text) for name, text in found}.values())


@dataclass(repr=False)
class Grant:
    swaps: dict[bytes, Secret] = field(default_factory=dict)
    """By their stand-ins."""
    headers: dict[bytes, tuple[bytes, bytes]] = field(default_factory=dict)
    """What rules set, by the lower-case name."""
    in_headers: dict[str, Secret] = field(default_factory=dict)
    """The secrets that are in those."""
    fault: str | None = None
    """Why a rule is left out."""

    def __bool__(self) -> bool:
        """Whether the destination's TLS is opened."""
        return bool(self.swaps or self.headers)

    def secrets(self) -> dict[str, Secret]:
        return {secret.name: secret for secret in self.swaps.values()} | self.in_headers


def grant_at(to: Destination, given: Iterable[str], rules: Rules, secrets: Mapping[str, Secret]) -> Grant:
    grant = Grant()
    for name in given:
        if (secret := secrets.get(name)) and secret.is_for(to):
            grant.swaps[secret.info.stand_in.encode()] = secret

    def may_go(name: str) -> bool:
        secret = secrets.get(name)
        return bool(secret and secret.value and (secret.is_for(to) or not secret.info.hosts))

    for header, text in rules.at(to):
        names = _REFERENCE.findall(text)
        if barred := [name for name in names if not may_go(name)]:
            grant.fault = f"the rule for {header} was left out: the secret {barred[0]} is gone, or is not for {to}"
            continue
        value = _REFERENCE.sub(lambda match: secrets[match[1]].value.decode(), text)
        grant.headers[header.lower().encode()] = header.encode(), value.encode()
        grant.in_headers |= {name: secrets[name] for name in names}
    return grant

"""What a Computer's secrets and header rules come to at one destination. It does no I/O."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from hutch.contract.errors import InvalidRequestError
from hutch.contract.secrets import SecretInfo
from hutch.host.network.policy import Destination, Policy

STAND_IN_PREFIX = b"hutch_secret_"
ONLY_ON_TLS = "its header rules were left out, because they hold only on TLS"
_REFERENCE = re.compile(r"\$\{secrets\.([^{}]{0,128})\}")


def stand_in_of(name: str) -> str:
    """It is no key: only a plan gives a Computer a secret. So it can outlast a new value, a fork and an export."""
    return STAND_IN_PREFIX.decode() + hashlib.sha256(name.encode()).hexdigest()[:24]


def matcher_of(hosts: Iterable[str]) -> Policy:
    """Hosts are written as on an allow list, but none may stand for everyone's, or be an exception."""
    for host in (hosts := list(hosts)):
        with contextlib.suppress(InvalidRequestError):
            if "/" not in host and host.partition(":")[0] != "*" and not host.startswith("!") and Policy([host]):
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
        return not self._hosts.refuses_host(to)


class Rules:
    """A Computer's header rules. A host's own come after those of a wildcard, and a port's after a host's, and win."""

    def __init__(self, headers: Mapping[str, Mapping[str, str]], lost: Iterable[str] = ()) -> None:
        self.lost = Policy(lost)
        """The hosts that had rules before the home was restored."""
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
    """Why a secret or a rule is left out."""

    def __bool__(self) -> bool:
        """Whether the destination's TLS is opened."""
        return bool(self.swaps or self.headers)

    def secrets(self) -> dict[str, Secret]:
        return {secret.name: secret for secret in self.swaps.values()} | self.in_headers


def grant_at(to: Destination, given: Iterable[str], rules: Rules, find: Callable[[str], Secret | None]) -> Grant:
    grant = Grant()
    if not rules.lost.refuses_host(to):
        grant.fault = f"the header rules for {to} were not in the backup that this home is from. Set them again"

    def why_not(name: str) -> str | None:
        if not (secret := find(name)):
            return f"the secret {name} is gone"
        if secret.info.hosts and not secret.is_for(to):
            return f"the secret {name} is not for {to}"
        return None if secret.value else f"the secret {name} has no value, since a backup holds none. Set it again"

    for name in given:
        if (secret := find(name)) and secret.is_for(to):
            if secret.value:
                grant.swaps[secret.info.stand_in.encode()] = secret
            else:
                grant.fault = why_not(name)
    for header, text in rules.at(to):
        names = _REFERENCE.findall(text)
        if reason := next(filter(None, map(why_not, names)), None):
            grant.fault = f"the rule for {header} was left out: {reason}"
            continue
        grant.in_headers |= {name: secret for name in names if (secret := find(name))}
        value = _REFERENCE.sub(lambda match: grant.in_headers[match[1]].value.decode(), text)
        grant.headers[header.lower().encode()] = header.encode(), value.encode()
    return grant

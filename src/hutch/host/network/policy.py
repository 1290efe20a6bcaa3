"""Which destinations an allow list lets through. It does no I/O.

A destination passes two gates. Its host must be on the list, or it is not even looked up, since a look-up can carry
data out. Then the address that will be dialled must be public, or be on the list itself.
"""

import contextlib
import ipaddress
import itertools
import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import NamedTuple

from hutch.contract.errors import InvalidRequestError

Address = IPv4Address | IPv6Address
_Hosts = str | IPv4Network | IPv6Network

_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*(?!(?:\d+|0x[0-9a-f]*)\Z)[a-z0-9_-]{1,63}")
"""The last label is no number, so that `2130706433` and `0x7f.1` are not taken for names."""
_HOST_AND_PORT = re.compile(r"(?:\[(?P<six>[^\]]*:[^\]]*)\]|(?P<host>[^:\[\]]+))(?::(?P<port>[0-9]{1,5}))?")
_MAX_AUTHORITY = 300
"""More than any name with its port. That pattern, and IDNA, take quadratic time on what a guest may send."""
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
# What `is_global` gets wrong in some Python that Hutch runs on, and Azure's metadata service, whose address is public.
_NOT_PUBLIC = [
    ipaddress.ip_network(text)
    for text in ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16", "2001::/23", "2002::/16", "3fff::/20")
]
_RESERVED = [
    ipaddress.ip_network(text)
    for text in ("192.0.2.0/24", "198.18.0.0/15", "198.51.100.0/24", "203.0.113.0/24", "2001:db8::/32")
]
"""The other blocks that can lie between two public addresses."""
_INNER = [
    ipaddress.ip_network(text)
    for text in ("10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16",
                 "::1", "fc00::/7", "fe80::/10")
]  # fmt: skip
"""No range may be wider than one of these. Whoever writes 0.0.0.0/0 means the internet, and not the host's loopback."""


class Destination(NamedTuple):
    host: str
    """A name in lower-case ASCII, or an address in its usual form."""
    port: int
    """0 for a look-up, which any port's entry allows."""

    def __str__(self) -> str:
        if not self.port:
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class _Rule(NamedTuple):
    hosts: _Hosts
    """`*`, `*.name`, a name, or addresses."""
    port: int | None
    excepts: bool = False
    """It was written with a `!`, and takes these hosts out of what wildcards allow."""


def address_of(host: str) -> Address | None:
    """None if `host` is not an address. An IPv4 address that is dressed as IPv6 is that IPv4 address."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address


def is_public(address: Address) -> bool:
    if isinstance(address, IPv6Address) and address in _NAT64:
        return is_public(IPv4Address(address.packed[-4:]))
    if isinstance(address, IPv6Address) and address not in _GLOBAL_UNICAST:
        return False
    return address.is_global and not address.is_multicast and not any(address in block for block in _NOT_PUBLIC)


def _split(text: str) -> tuple[str, int | None]:
    match = _HOST_AND_PORT.fullmatch(text) if len(text) <= _MAX_AUTHORITY else None
    if not match or not 0 < int(match["port"] or 1) <= 65535 or (match["six"] and not address_of(match["six"])):
        raise ValueError(text)
    return match["six"] or match["host"], int(match["port"]) if match["port"] else None


def name_of(text: str) -> str:
    """A host's name in its usual form, or ValueError."""
    name = text.removesuffix(".").encode("idna").decode().lower()
    if len(name) > 253 or not _NAME.fullmatch(name):
        raise ValueError(text)
    return name


def destination(authority: str, default_port: int | None) -> Destination:
    """Read `host[:port]`, or raise ValueError."""
    host, port = _split(authority)
    if not (port := port or default_port) or "%" in host:
        raise ValueError(authority)
    return Destination(str(address_of(host) or name_of(host)), port)


def _range(text: str) -> IPv4Network | IPv6Network:
    addresses = ipaddress.ip_network(address_of(text) or text)
    for block in _INNER:
        if block.network_address in addresses and addresses.prefixlen < block.prefixlen:
            raise InvalidRequestError(
                f"`allow` entry {text!r} would also open {block}, which is not public. Give * for every public host, "
                "and list each private range that you want by itself."
            )
    return addresses


def _rule(entry: str) -> _Rule:
    if entry.startswith("!") and entry[1:2] != "!":
        with contextlib.suppress(ValueError):
            return _Rule(ipaddress.ip_network(address_of(entry[1:]) or entry[1:], strict=False), None, True)
        return _rule(entry[1:])._replace(excepts=True)
    with contextlib.suppress(ValueError):
        return _Rule(_range(entry), None)
    try:
        host, port = _split(entry)
        if host == "*":
            return _Rule(host, port)
        if host.startswith("*."):
            return _Rule(f"*.{name_of(host[2:])}", port)
        if "/" in host or address_of(host):
            return _Rule(_range(host), port)
        return _Rule(name_of(host), port)
    except ValueError:
        raise InvalidRequestError(
            f"`allow` entry {entry!r} is not a host. Give example.com, *.example.com, *, an address or a range such as "
            "10.0.0.0/8, with a :port if you like, and with no scheme or path."
        ) from None


def _translated(hosts: _Hosts) -> list[IPv4Network]:
    """The addresses that NAT64 would make of these, if it would."""
    if isinstance(hosts, IPv6Network) and hosts.subnet_of(_NAT64):
        return [IPv4Network((hosts.network_address.packed[-4:], hosts.prefixlen - 96))]
    return []


def _is_public_range(addresses: IPv4Network | IPv6Network) -> bool:
    if translated := _translated(addresses):
        return _is_public_range(*translated)
    ends_are = is_public(addresses.network_address) and is_public(addresses.broadcast_address)
    return ends_are and not any(block.network_address in addresses for block in (*_NOT_PUBLIC, *_INNER, *_RESERVED))


def _takes_in(outer: _Hosts, inner: _Hosts) -> bool:
    """Whether `inner` would allow nothing that `outer` does not."""
    if not isinstance(inner, str):
        if isinstance(outer, str):
            return outer == "*" and _is_public_range(inner)
        return inner.network_address in outer and inner.broadcast_address in outer
    if isinstance(outer, str) and outer[0] == "*":
        return inner.endswith(outer[1:]) and inner != "localhost"
    return outer == inner


def _entry(hosts: _Hosts, port: int | None) -> str:
    if port is None:
        return str(hosts)
    return f"[{hosts}]:{port}".replace("/128]", "]") if isinstance(hosts, IPv6Network) else f"{hosts}:{port}"


class Policy:
    def __init__(self, allow: Iterable[str]) -> None:
        """Raises `invalid_request` for an entry that means nothing. Entries that mean the same are kept once."""
        self._rules: dict[_Rule, str] = {}
        for entry in allow:
            self._rules.setdefault(_rule(entry), entry)
        self.allow = list(self._rules.values())

    def without(self, entries: Iterable[str]) -> "Policy":
        unwanted = {_rule(entry) for entry in entries}
        return Policy(entry for rule, entry in self._rules.items() if rule not in unwanted)

    def within(self, ceiling: "Policy") -> "Policy":
        """What both allow. Here `*` stands for all of the ceiling, also the private addresses that it lists."""
        entries = [entry for policy in (self, ceiling) for rule, entry in policy._rules.items() if rule.excepts]
        for own, most in itertools.product(self._rules, ceiling._rules):
            if own.excepts or most.excepts or (own.port and most.port and own.port != most.port):
                continue
            if _takes_in(most.hosts, own.hosts) and not ceiling._cuts_into(own.hosts):
                entries.append(_entry(own.hosts, own.port or most.port))
            elif (own.hosts == "*" or _takes_in(own.hosts, most.hosts)) and not self._cuts_into(most.hosts):
                entries.append(_entry(most.hosts, own.port or most.port))
        return Policy(entries if any(entry[0] != "!" for entry in entries) else ())

    def covers(self, entry: str) -> bool:
        """Whether `entry` could be listed beside these exceptions, and would then allow nothing that this does not."""
        return _rule(entry) in self._rules or _rule(entry) in Policy([entry]).within(self)._rules

    def _cuts_into(self, hosts: _Hosts) -> bool:
        """Whether listing `hosts` as such would undo an exception."""
        if isinstance(hosts, str) and hosts[0] == "*":
            return False
        excepted = [rule.hosts for rule in self._rules if rule.excepts]
        pairs = itertools.product(excepted, [hosts, *_translated(hosts)])
        return any(_takes_in(other, listed) or _takes_in(listed, other) for other, listed in pairs)

    def _excepts(self, host: str, port: int) -> bool:
        asked = ipaddress.ip_network(host) if address_of(host) else host
        return (
            any(rule.excepts and rule.port in (None, port) and _takes_in(rule.hosts, asked) for rule in self._rules)
            or any(self._excepts(str(real.network_address), port) for real in _translated(asked))
        ) and not self.lists(host, port)

    def _hosts(self, port: int | None) -> list[_Hosts]:
        return [rule.hosts for rule in self._rules if not rule.excepts and (not port or rule.port in (None, port))]

    def lists(self, host: str, port: int | None = None) -> bool:
        """Whether `host` is on the list as such, and not by a wildcard. With no port, on any."""
        address = address_of(host)
        return any(
            hosts == host if isinstance(hosts, str) else address is not None and address in hosts
            for hosts in self._hosts(port)
        )

    def refuses_host(self, to: Destination) -> str | None:
        """The first gate: why not, or None."""
        if self._excepts(*to):
            return f"{to} is an exception on this Computer's network allow list"
        wildcards = [hosts[1:] for hosts in self._hosts(to.port) if isinstance(hosts, str) and hosts[0] == "*"]
        if self.lists(*to) or any(to.host.endswith(suffix) for suffix in wildcards):
            return None
        return f"{to} is not on this Computer's network allow list"

    def has_lifted(self, to: Destination, entry: str) -> bool:
        """Whether a refusal of `to`, for the lack of `entry`, would not be made again. Nothing is looked up."""
        host = _split(entry)[0]
        address = address_of("127.0.0.1" if host == "localhost" else host)
        return not self.refuses_host(to) and not (address and self.refuses_address(to, address))

    def refuses_address(self, to: Destination, address: Address) -> str | None:
        """The second gate: why not, or None. The name `localhost` on the list stands for its own addresses."""
        if self._excepts(str(address), to.port):
            return f"{to.host} resolves to {address}, which is an exception on this Computer's network allow list"
        if is_public(address) or self.lists(str(address), to.port):
            return None
        if to.host == "localhost" and address.is_loopback and self.lists(*to):
            return None
        kind = "loopback" if address.is_loopback else "link-local" if address.is_link_local else "private or reserved"
        what = to.host if address_of(to.host) else f"{to.host} resolves to {address}, which"
        return f"{what} is a {kind} address that is not itself on this Computer's network allow list"

"""The kernel settings that bring a Computer's plain TCP connections to its guest, as netlink requests. It does no I/O.

They do what these commands would, which an image need not have and a sandbox may not run:

    nft add table ip hutch
    nft add chain ip hutch output { type nat hook output priority -100 }
    nft add rule ip hutch output ip saddr OWN ip daddr != OWN ip daddr != 127.0.0.0/8 ip protocol tcp redirect to PORT
    ip address add OWN/32 dev lo
    ip route add default dev lo src OWN table 61
    ip rule add ipproto tcp table 61 priority 40000

Only TCP gets the route, so UDP and ping still fail at once. Any other route comes first, and has another source
address, so its traffic is left alone. No request is answered unless it fails, and EEXIST means that it has been done.
"""

import functools
import socket
import struct

from hutch.backends.netlink import NESTED, REQUEST, attributes, message

PORT = 61081
"""On the Computer's loopback."""
OWN_ADDRESS = "198.18.0.1"
"""glibc looks no name up for most programs unless the machine has an address besides 127.0.0.1."""

Request = tuple[int, bytes]
"""A netlink protocol, and what to send on it."""

_ROUTE, _NETFILTER = 0, 12
_LOOPBACK, _TABLE, _PRIORITY = 1, 61, 40_000
_OWN = socket.inet_aton(OWN_ADDRESS)


def _big(number: int) -> bytes:
    """nftables takes its numbers in network order. Routing takes them in the machine's."""
    return struct.pack(">i", number)


def _expression(name: bytes, values: dict[int, bytes]) -> bytes:
    return attributes({NESTED | 1: attributes({1: name + b"\0", NESTED | 2: attributes(values)})})


def _header_has(offset: int, value: bytes, equal: bool = True) -> bytes:
    """Load bytes of the IP header into register 1, and compare them."""
    register, base, start, length = _big(1), _big(1), _big(offset), _big(len(value))
    load = _expression(b"payload", {1: register, 2: base, 3: start, 4: length})
    return load + _expression(b"cmp", {1: register, 2: _big(not equal), NESTED | 3: attributes({1: value})})


def _nat() -> bytes:
    """One batch, which takes effect whole or not at all."""
    subsystem, batch_begin, batch_end, new_table, new_chain, new_rule = 10, 16, 17, 0, 3, 6
    protocol, source, destination = 9, 12, 16
    table, chain, output_hook = b"hutch\0", b"output\0", attributes({1: _big(3), 2: _big(-100)})
    rule = (
        _header_has(source, _OWN)
        + _header_has(destination, _OWN, equal=False)
        + _header_has(destination, bytes([127]), equal=False)
        + _header_has(protocol, bytes([socket.IPPROTO_TCP]))
        + _expression(b"immediate", {1: _big(1), NESTED | 2: attributes({1: PORT.to_bytes(2)})})
        + _expression(b"redir", {1: _big(1)})
    )
    changes = {
        new_table: {1: table},
        new_chain: {1: table, 3: chain, NESTED | 4: output_hook, 7: b"nat\0"},
        new_rule: {1: table, 2: chain, NESTED | 4: rule},
    }
    batch, ipv4 = struct.pack(">BBH", 0, 0, subsystem), struct.pack(">BBH", socket.AF_INET, 0, 0)
    messages = [message(subsystem << 8 | kind, ipv4 + attributes(values)) for kind, values in changes.items()]
    return b"".join([message(batch_begin, batch, REQUEST), *messages, message(batch_end, batch, REQUEST)])


@functools.cache
def requests() -> list[Request]:
    """The one that a kernel is most likely to refuse comes first, and then nothing has changed."""
    new_address, new_route, new_rule = 20, 24, 32
    static, link_scope, unicast, to_table = 4, 253, 1, 1
    address = struct.pack("4BI", socket.AF_INET, 32, 0, 0, _LOOPBACK) + attributes({2: _OWN})  # IFA_LOCAL
    route = struct.pack("8BI", socket.AF_INET, 0, 0, 0, _TABLE, static, link_scope, unicast, 0)
    route += attributes({4: struct.pack("I", _LOOPBACK), 7: _OWN})  # RTA_OIF, RTA_PREFSRC
    rule = struct.pack("8BI", socket.AF_INET, 0, 0, 0, _TABLE, 0, 0, to_table, 0)
    rule += attributes({6: struct.pack("I", _PRIORITY), 22: bytes([socket.IPPROTO_TCP])})  # FRA_PRIORITY, FRA_IP_PROTO
    routing = message(new_address, address), message(new_route, route), message(new_rule, rule)
    return [(_NETFILTER, _nat()), *((_ROUTE, each) for each in routing)]

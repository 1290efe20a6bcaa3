"""The names by which a service knows the others on its networks."""

from __future__ import annotations

import os

from hutch.guest.network import resolver
from hutch.guest.stdlib import socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.channel import headers
    from hutch.guest.calls import Call

_MARK = b" # hutch"
"""Ends each line of /etc/hosts that is replaced. Those that programs have added stay."""
_GATEWAY, _HOST_MACHINE = "host-gateway", b"host.hutch.internal"


def _rewrite(path: str, lines: list[bytes], keeps_others: bool) -> None:
    """In place, and without waiting: a program may have left a FIFO there."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NONBLOCK, 0o644), "r+b") as file:
        old = file.read(1 << 20)
        kept = [line for line in old.splitlines() if keeps_others and not line.endswith(_MARK)]
        if (new := b"".join(line + b"\n" for line in [*kept, *lines])) != old and len(old) < 1 << 20:
            file.seek(0)
            file.write(new)
            file.truncate()


def set_names(call: Call[headers.Names]) -> None:
    hosts = [
        [socket.inet_ntoa(resolver.address_for(_HOST_MACHINE)) if address == _GATEWAY else address, *names]
        for address, *names in call.header["hosts"]
    ]
    _rewrite("/etc/hosts", [" ".join(words).encode() + _MARK for words in hosts], keeps_others=True)
    if hostname := call.header["hostname"]:
        _rewrite("/etc/hostname", [hostname.encode()], keeps_others=False)
        if os.uname().nodename != hostname:  # In a VM. A sandbox's has been set from outside.
            socket.sethostname(hostname)
    if neighbours := {
        name.lower().encode(): socket.inet_aton(address)
        for address, *names in reversed(hosts)
        for name in names
        if ":" not in address and not address.startswith("127.")
    }:
        resolver.know_services(call.guest.loop, neighbours)
    call.finish()

"""The Computer's name server. It gives each name that the host allows an address of its own, which stands for the name.

No real address comes in. A connection to a stand-in is redirected to `egress.py`, which tells the host the name.
The table is kept here so that it outlasts a host. It grants nothing: the host judges each connection anew.

A service's name server also knows the others on its networks, and answers for those without a host.
"""

from __future__ import annotations

import binascii

from hutch.guest.calls import Refused
from hutch.guest.loop import READ
from hutch.guest.stdlib import socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from hutch.channel import headers
    from hutch.guest.calls import Call
    from hutch.guest.loop import Loop

_FIRST, _COUNT = 0xC613_0000, 0x1_0000
"""198.19.0.0/16, which is set aside for benchmarks, so that no network uses it."""
_MAX_NAMES = 16_384
_MAX_WAITING = 256
_TTL_SECONDS = 30
_A_IN = b"\0\1\0\1"
"""The type and class of a question for an IPv4 address."""
_NO_ERROR, _NO_SUCH_NAME = 0, 3
_USUAL, _DOCKERS = "127.0.0.1", "127.0.0.11"
"""Resolvers ask the first when /etc/resolv.conf names no server. Settings written for Docker name the second."""

_names: dict[bytes, bytes] = {}
"""By address, with the least recently asked for first."""
_servers: dict[str, Any] = {}
"""The sockets that are open, by address. They stay open with no host, so queries wait for the next one."""
_services: dict[bytes, bytes] = {}
"""The addresses of a service's neighbours, by name."""
_forwarder: list[_Forwarder] = []
"""The latest, once a host has asked for look-ups."""


def name_at(address: bytes) -> bytes | None:
    return _names.get(address)


def address_for(name: bytes) -> bytes:
    """It follows from the name, so it is as a rule the same after a sleep and in a fork, as ssh's known hosts like."""
    number = binascii.crc32(name)
    while _names.get(address := (_FIRST + number % _COUNT).to_bytes(4), name) != name:
        number += 1
    _names.pop(address, None)
    _names[address] = name
    if len(_names) > _MAX_NAMES:
        del _names[next(iter(_names))]
    return address


def question_of(query: bytes) -> tuple[bytes, bytes] | None:
    """The name that a query asks about, and the query up to the end of its question. None if it is no plain query."""
    if len(query) < 17 or query[2] & 0xF8 or query[4:6] != b"\0\1":
        return None
    labels, at = [], 12
    while at < len(query) and 0 < query[at] < 64:
        labels.append(query[at + 1 : at + 1 + query[at]])
        at += 1 + query[at]
    if at + 5 > len(query) or query[at] or at > 12 + 254:
        return None
    return b".".join(labels).lower(), query[: at + 5]


def reply(question: bytes, code: int, address: bytes = b"") -> bytes:
    flags = bytes([0x84 | question[2] & 1, 0x80 | code])  # An authoritative answer, with recursion available.
    record = address and b"\xc0\x0c" + _A_IN + _TTL_SECONDS.to_bytes(4) + len(address).to_bytes(2) + address
    return question[:2] + flags + b"\0\1" + bool(address).to_bytes(2) + bytes(4) + question[12:] + record


def _open(address: str) -> None:
    if address not in _servers:
        server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        try:
            server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # So that dnsmasq or BIND can start too.
            server.bind((address, 53))
        except OSError as error:
            server.close()
            raise Refused("conflict", f"The name server's port cannot be opened: {error.strerror}.") from None
        _servers[address] = server


def _send(answer: bytes, server: Any, client: object) -> None:
    try:
        server.sendto(answer, client)
    except OSError:  # The client asks again.
        pass


class _Forwarder:
    """Each piece to the host is a name. Each from it is `+` or `-`, and that name."""

    def __init__(self, call: Call[headers.Empty]) -> None:
        self._call = call
        self._waiting: list[tuple[bytes, bytes, Any, object]] = []
        call.on_change = self._answered

    def has_room(self) -> bool:
        return len(self._waiting) < _MAX_WAITING and self._call.credit > 0 and not self._call.closed

    def ask(self, name: bytes, question: bytes, server: Any, client: object) -> None:
        if all(name != entry[0] for entry in self._waiting):
            self._call.send(name)
        self._waiting.append((name, question, server, client))

    def _answered(self) -> None:
        while piece := self._call.take():
            for entry in [entry for entry in self._waiting if entry[0] == piece[1:]]:
                self._waiting.remove(entry)
                name, question, server, client = entry
                code, address = (_NO_ERROR, address_for(name)) if piece[:1] == b"+" else (_NO_SUCH_NAME, b"")
                _send(reply(question, code, address), server, client)
        _watch(self._call.guest.loop)


def _asked(loop: Loop, server: Any) -> None:
    try:
        query, client = server.recvfrom(1024)
    except OSError:
        return
    if found := question_of(query):
        name, question = found
        if not name or not question.endswith(_A_IN):
            _send(reply(question, _NO_ERROR), server, client)
        elif name in _services:
            _send(reply(question, _NO_ERROR, _services[name]), server, client)
        elif not _forwarder:
            _send(reply(question, _NO_SUCH_NAME), server, client)
        elif _forwarder[0].has_room():  # Otherwise the client asks again.
            _forwarder[0].ask(name, question, server, client)
            _watch(loop)


def _watch(loop: Loop) -> None:
    events = READ if _services or (_forwarder and _forwarder[0].has_room()) else 0
    for server in _servers.values():
        loop.watch(server.fileno(), events, lambda server=server: _asked(loop, server))  # type: ignore[misc]


def know_services(loop: Loop, addresses: dict[bytes, bytes]) -> None:
    _services.clear()
    _services.update(addresses)
    for address in (_USUAL, _DOCKERS):
        _open(address)
    _watch(loop)


def serve(call: Call[headers.Empty]) -> None:
    _open(_USUAL)
    _forwarder[:] = [_Forwarder(call)]
    _watch(call.guest.loop)

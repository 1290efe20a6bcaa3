"""The Computer's name server. It gives each name that the host allows an address of its own, which stands for the name.

No real address comes in. A connection to a stand-in is redirected to `egress.py`, which tells the host the name.
The table is kept here so that it outlasts a host. It grants nothing: the host judges each connection anew.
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

_FIRST, _COUNT = 0xC613_0000, 0x1_0000
"""198.19.0.0/16, which is set aside for benchmarks, so that no network uses it."""
_MAX_NAMES = 16_384
_MAX_WAITING = 256
_TTL_SECONDS = 30
_A_IN = b"\0\1\0\1"
"""The type and class of a question for an IPv4 address."""
_NO_ERROR, _NO_SUCH_NAME = 0, 3

_names: dict[bytes, bytes] = {}
"""By address, with the least recently asked for first."""
_servers: list[Any] = []
"""The one socket, once it is open. It stays open with no host, so queries wait for the next one."""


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


def _open() -> Any:
    """Resolvers ask 127.0.0.1 when /etc/resolv.conf names no server."""
    server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    try:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # So that dnsmasq or BIND can start all the same.
        server.bind(("127.0.0.1", 53))
    except OSError as error:
        server.close()
        raise Refused("conflict", f"The name server's port cannot be opened: {error.strerror}.") from None
    return server


def _send(answer: bytes, client: object) -> None:
    try:
        _servers[0].sendto(answer, client)
    except OSError:  # The client asks again.
        pass


def serve(call: Call[headers.Empty]) -> None:
    """Each piece to the host is a name. Each from it is `+` or `-`, and that name."""
    if not _servers:
        _servers.append(_open())
    loop, server = call.guest.loop, _servers[0]
    waiting: list[tuple[bytes, bytes, object]] = []

    def asked() -> None:
        try:
            query, client = server.recvfrom(1024)
        except OSError:
            return
        if found := question_of(query):
            name, question = found
            if not name or not question.endswith(_A_IN):
                _send(reply(question, _NO_ERROR), client)
                return
            if all(name != other for other, _, _ in waiting):
                call.send(name)
            waiting.append((name, question, client))
            watch()

    def answered() -> None:
        while piece := call.take():
            for entry in [entry for entry in waiting if entry[0] == piece[1:]]:
                waiting.remove(entry)
                name, question, client = entry
                code, address = (_NO_ERROR, address_for(name)) if piece[:1] == b"+" else (_NO_SUCH_NAME, b"")
                _send(reply(question, code, address), client)
        watch()

    def watch() -> None:
        has_room = len(waiting) < _MAX_WAITING and call.credit > 0 and not call.closed
        loop.watch(server.fileno(), READ if has_room else 0, asked)

    call.on_change = answered
    watch()

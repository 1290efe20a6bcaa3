"""A VM's two serial ports: one for the channel, and one on which its backend gives orders.

A port is one endless stream in which connections leave no mark, so a new host may find half a line of the last one in
either direction. It therefore begins with a greeting: a NUL, which no frame holds, and a line. The guest drops all
before the NUL and echoes the line, and the host drops all before the echo. Frames follow.
"""

from __future__ import annotations

import os
import select
import time

from hutch.channel.envelope import Violation
from hutch.channel.frames import Channel, Message
from hutch.guest.loop import READ

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping

    from hutch.guest.agent import Agent

_EDGES = READ | select.EPOLLET  # A port with no host is always "ready".
_LINE_BYTES = 4096


def open_port(number: int) -> int:
    """It is opened once and its name is removed, so that no command can take it."""
    while not (names := [name for name in os.listdir("/dev") if name[:5] == "vport" and name.endswith(f"p{number}")]):
        time.sleep(0.005)
    fd = os.open(f"/dev/{names[0]}", os.O_RDWR | os.O_NONBLOCK)
    os.unlink(f"/dev/{names[0]}")
    return fd


def _read(fd: int) -> bytes | None:
    """Empty if no host is connected; None if one is, and has said nothing more."""
    try:
        return os.read(fd, 65_536)
    except BlockingIOError:
        return None


def _echo(fd: int, line: bytes) -> bool:
    """A host's first bytes can overtake the news that it has connected, before which nothing can be written."""
    if not select.select([], [fd], [], 5)[1]:
        return False
    try:
        return os.write(fd, line + b"\n") > 0
    except BlockingIOError:
        return False


class _PortChannel(Channel):
    """A channel that ends where the next host's greeting begins."""

    rest = b""

    def feed(self, data: bytes) -> Iterator[Message]:
        frames, nul, greeting = data.partition(b"\0")
        self.rest = nul + greeting
        yield from super().feed(frames)
        if nul:
            raise Violation("another host's greeting")


class ChannelPort:
    """Makes a connection of each greeting. A greeting holds the host's time, a seed, and a token to echo."""

    def __init__(self, agent: Agent, fd: int, refresh: Callable[[float, bytes], None]) -> None:
        self._agent, self._fd, self._refresh = agent, fd, refresh
        self._received = b""
        self._channel = _PortChannel(None)
        agent.on_disconnect = self._disconnected
        agent.loop.watch(fd, _EDGES, self._listen)

    def _disconnected(self) -> None:
        if self._agent.binding is None:
            self._agent.exit()
        self._received = self._channel.rest
        self._agent.loop.watch(self._fd, _EDGES, self._listen)
        self._listen()

    def _listen(self) -> None:
        while data := _read(self._fd):
            self._received = (self._received + data)[-_LINE_BYTES:]
        _, nul, line = self._received.rpartition(b"\0")
        if not (nul and line.endswith(b"\n")):
            return
        self._received = b""
        seconds, seed, token = line.split()
        self._refresh(float(seconds), seed)
        if _echo(self._fd, token):
            self._agent.loop.forget(self._fd)
            self._channel = _PortChannel(self._agent.binding)
            self._agent.serve(os.dup(self._fd), self._channel)


def serve_control(fd: int, orders: Mapping[bytes, Callable[[], object]]) -> None:
    """Carry out each line, an order and a token, and echo the token. On a thread, since a frozen disk blocks others."""
    edges = select.epoll()
    edges.register(fd, _EDGES)
    received = b""
    while edges.poll():
        while data := _read(fd):
            *lines, received = (received + data).split(b"\n")
            for order, _, token in [line.partition(b" ") for line in lines]:
                if order in orders:
                    orders[order]()
                    _echo(fd, token)
        if data is not None:  # A host that dies during a snapshot must not leave the disk frozen.
            received = b""
            orders[b"thaw"]()

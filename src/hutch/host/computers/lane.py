"""The host's end of a lane: a socket pair that carries one operation's bytes, with no frames around them."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Callable, Iterator

from hutch.channel import payloads
from hutch.host.core import descriptors

_SO_PASSRIGHTS = 83


def refuse_descriptors(stream: socket.socket) -> None:
    """The host never takes one from a guest, but even dropping one can wait. Linux 6.16 lets the sender be refused."""
    with contextlib.suppress(OSError):
        stream.setsockopt(socket.SOL_SOCKET, _SO_PASSRIGHTS, 0)


class Lane:
    """No call waits. `wake` is called when one that could not go on may be tried again."""

    def __init__(self, wake: Callable[[], object]) -> None:
        self._socket, self.far_end = socket.socketpair()
        if descriptors.in_reserve(self.far_end.fileno()):
            self._socket.close()
            self.far_end.close()
            raise OSError(errno.EMFILE, "The last descriptors are kept for what cannot do without")
        refuse_descriptors(self._socket)
        self._wake, self._loop = wake, asyncio.get_running_loop()
        self.accepted = self.sending = self.receiving = self.closed = False
        self._socket.setblocking(False)
        for end in (self._socket, self.far_end):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, payloads.WINDOW_BYTES // 2)  # Linux doubles it.

    def receive(self) -> bytes | None:
        """None if there is nothing yet, and no bytes at the end."""
        try:
            return self._socket.recv(payloads.PIECE_BYTES)
        except BlockingIOError:
            return None
        except ConnectionError:
            return b""

    def send(self, data: memoryview) -> memoryview:
        """Returns what found no room. If the guest takes no more, the frames will say why."""
        try:
            return data[self._socket.send(data, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            return data
        except ConnectionError:
            return data[:0]

    def end(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    @contextlib.contextmanager
    def watched(self, *, for_room: bool) -> Iterator[None]:
        loop, fd = self._loop, self._socket.fileno()
        (loop.add_writer if for_room else loop.add_reader)(fd, self._wake)
        try:
            yield
        finally:
            if not self.closed:  # By now the number may be another socket's.
                (loop.remove_writer if for_room else loop.remove_reader)(fd)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()

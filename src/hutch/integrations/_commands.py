"""Commands as frameworks expect them: of any length, and with more output than a model's reply holds."""

import os
from collections import deque

from hutch.contract import MAX_COMMAND_LENGTH


def command_or_script(command: str) -> tuple[str, str | None]:
    """What to run for `command`, and the path that its text must first be written to if it is too long to send."""
    if len(command) <= MAX_COMMAND_LENGTH:
        return command, None
    path = f"/tmp/.hutch-command-{os.urandom(8).hex()}"
    return f". {path}", path


class Tail:
    """The last `limit` bytes of a stream."""

    def __init__(self, limit: int) -> None:
        self._limit, self._size = limit, 0
        self._pieces: deque[bytes] = deque()
        self.cut = False

    def add(self, data: bytes) -> None:
        self._pieces.append(data)
        self._size += len(data)
        self.cut |= self._size > self._limit
        while self._size - len(self._pieces[0]) >= self._limit:
            self._size -= len(self._pieces.popleft())

    def data(self) -> bytes:
        return b"".join(self._pieces)[-self._limit :]

    def text(self) -> str:
        return self.data().decode(errors="replace")

"""Taking the values that a server echoes out of its replies. It does no I/O.

A value becomes as many asterisks, so every length in the reply stays true.
"""

import functools
import json
import string
import urllib.parse
from collections.abc import Iterable

MIN_BYTES = 8
"""A shorter value would turn up by chance, and blanking it would spoil honest replies."""
_IN_TOKENS = (string.ascii_letters + string.digits + "%+-./=\\_~").encode()


def spellings(value: bytes) -> set[bytes]:
    """As it is, as in a URL, and as in JSON."""
    if len(value) < MIN_BYTES:
        return set()
    in_json = json.dumps(value.decode())[1:-1].encode()
    return {value, urllib.parse.quote(value, safe="").encode(), in_json, in_json.replace(b"/", b"\\/")}


class Blanker:
    """A stream's piece may end in the middle of a value, so its last bytes are held back until the next has come.

    How much is held does not depend on whether it begins a value. If it did, a Computer that has a server echo its
    guesses could learn the value byte by byte. Only a byte that no token has, such as a line's end, ends the holding.
    """

    def __init__(self, values: Iterable[bytes]) -> None:
        self._values = sorted(values, key=len, reverse=True)
        self._reach = -(-len(self._values[0]) // 64) * 64 if self._values else 0
        self._tail = b""
        """The stream's last bytes, whether or not they have been passed on."""
        self.held = 0

    @functools.cached_property
    def _alphabet(self) -> bytes:
        return _IN_TOKENS + bytes(set(b"".join(self._values)))

    def whole(self, text: bytes) -> bytes:
        for value in self._values:
            text = text.replace(value, b"*" * len(value))
        return text

    def feed(self, piece: bytes) -> bytes:
        """What can be passed on now."""
        if not self._values:
            return piece
        start, text = len(self._tail) - self.held, self.whole(self._tail + piece)
        self._tail = text[-self._reach :]
        self.held = min(len(self._tail) - len(self._tail.rstrip(self._alphabet)), len(text) - start)
        return text[start : len(text) - self.held]

    def release(self) -> bytes:
        """What is held. If it did begin a value, the rest of that is still blanked."""
        held, self.held = self._tail[len(self._tail) - self.held :], 0
        return held

    def finish(self) -> bytes:
        """What is held at the stream's end. Then another stream may begin."""
        held, self._tail = self.release(), b""
        return held

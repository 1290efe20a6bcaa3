"""One end of a connection: turns messages into lines, and lines into messages or a Violation.

A wrong binding, a sequence number out of turn or a malformed line raises Violation, after which the connection must be
closed. A message that is late, corrupt or partial comes out with a `fault` and no payload: it spoils one operation and
the connection goes on.

Clocks may differ. Each handshake tells the sender's time, and from there both ends count by a clock that nobody sets,
so a deadline is judged in the time of the side that gave it.
"""

from __future__ import annotations

import time

from hutch.channel import envelope
from hutch.channel.codecs import Codecs, dumps
from hutch.channel.envelope import Violation

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

DEADLINE_SECONDS = 120
_DEFAULT_CODECS = Codecs()
_BASE64_KEY = b',"payload/base64":"'
_NAMES = b',"operation/id":%b,"operation/kind":"%b"'
_HEAD = (
    b'%b,"frame/kind":"%b"%b,"sequence":%d,"deadline-at":"%b",'
    b'"payload/length":%d,"payload/digest":"sha256:%b","payload/base64":"'
)
"""A line up to its base64, which is spliced in: a JSON encoder would scan it for characters that it cannot hold."""
_LONGEST_HEAD = 400
"""Without its opening."""
_UNCHUNKED_KINDS = {kind.encode(): kind for kind in ("request", "result", "error")}
_OPERATION_KINDS = {kind.encode(): kind for kind in envelope.OPERATION_KINDS}


def _uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Message:
    """A frame, or the chunks of one piece joined."""

    __slots__ = ("fault", "kind", "operation", "operation_kind", "payload")

    def __init__(self, kind: str, operation: str, operation_kind: str, payload: bytes, fault: str | None) -> None:
        self.kind, self.operation, self.operation_kind, self.payload = kind, operation, operation_kind, payload
        self.fault = fault
        """None, `late`, `corrupt` or `partial`."""


def _message(frame: dict[str, Any], payload: bytes, fault: str | None = None) -> Message:
    return Message(frame["frame/kind"], frame.get("operation/id", ""), frame.get("operation/kind", ""), payload, fault)


class Channel:
    def __init__(
        self, binding: dict[str, Any] | None, codecs: Codecs = _DEFAULT_CODECS, clock: Callable[[], float] = _uptime
    ) -> None:
        """With no `binding`, the channel takes that of the peer's handshake, which must then come first."""
        self.binding = binding
        self._codecs = codecs
        self._clock = clock
        self._own_epoch = time.time() - clock()
        self._peer_epoch = self._own_epoch
        self._sent = self._received = 0
        self._opening = b""
        self._own_deadline = 0, b""
        self._peer_deadline = -1.0, b""
        """Each is the last one, as a time and as text. They change once a second."""
        self._line = bytearray()
        self._first_chunk: dict[str, Any] | None = None
        self._chunks: list[bytes] = []

    def handshake(self, greeting: dict[str, Any]) -> bytes:
        """The first line to send."""
        self._opening = dumps({**envelope.CONSTANTS, **dict(sorted((self.binding or {}).items()))})[:-1]
        return self._frame(b"handshake", b"", dumps({**greeting, "now": self._own_epoch + self._clock()}))

    def message(self, kind: str, operation: str, operation_kind: str, payload: bytes) -> bytes:
        """The line of a request, result or error, or the lines of a piece if `kind` is `chunk`."""
        names = _NAMES % (dumps(operation), operation_kind.encode())
        size = envelope.MAX_CHUNK_BYTES
        if len(payload) > (size * envelope.MAX_CHUNKS if kind == "chunk" else envelope.MAX_PAYLOAD_BYTES):
            raise ValueError(f"{len(payload)} bytes do not fit in one {kind}")
        if kind != "chunk":
            return self._frame(kind.encode(), names, payload)
        count = max(1, -(-len(payload) // size))
        place = names.replace(b"%", b"%%") + b',"chunk/index":%d,"chunk/count":%d'
        return b"".join(
            [self._frame(b"chunk", place % (n, count), payload[n * size : (n + 1) * size]) for n in range(count)]
        )

    def _frame(self, kind: bytes, names: bytes, payload: bytes) -> bytes:
        if (due := int(self._own_epoch + self._clock()) + DEADLINE_SECONDS) != self._own_deadline[0]:
            self._own_deadline = due, envelope.format_time(due).encode()
        head = self._head(kind, names, self._sent, self._own_deadline[1], payload)
        self._sent += 1
        return b'%b%b"}\n' % (head, self._codecs.b64encode(payload))

    def _head(self, kind: bytes, names: bytes, sequence: int, deadline: bytes, payload: bytes) -> bytes:
        digest = self._codecs.sha256(payload).encode()
        return _HEAD % (self._opening, kind, names, sequence, deadline, len(payload), digest)

    def feed(self, data: bytes) -> Iterator[Message]:
        """The messages that `data` completes, in order."""
        start = 0
        while (end := data.find(b"\n", start)) >= 0:
            line, start = data[start:end], end + 1
            if self._line:
                line = b"".join((self._line, line))
                self._line.clear()
            if message := self._recognize(line):
                yield message
            else:
                yield from self._read(line)
        self._line += data[start:]
        if len(self._line) > envelope.MAX_LINE_BYTES:
            raise Violation("an oversized line")

    def _recognize(self, line: bytes) -> Message | None:
        """A sound request, result or error, if the line is byte for byte what this end would write in the peer's place.

        That one comparison stands for the parser and for every check of `_read`, which is for all other lines.
        """
        if self._first_chunk or not (self._opening and self._received) or len(line) > envelope.MAX_LINE_BYTES:
            return None
        if not line.startswith(self._opening):
            return None
        start = len(self._opening)
        at = line.find(_BASE64_KEY, start, start + _LONGEST_HEAD) + len(_BASE64_KEY)
        try:
            words = line[start:at].split(b'"')
            kind, number, operation_kind, deadline = words[3], words[7], words[11], words[17]
            named = _UNCHUNKED_KINDS[kind], number.decode(), _OPERATION_KINDS[operation_kind]
            if deadline != self._peer_deadline[1]:
                self._peer_deadline = envelope.parse_time(deadline.decode()), deadline
            payload = self._codecs.b64decode(memoryview(line)[at:-2])
        except (LookupError, ValueError, Violation):
            return None
        head = self._head(kind, _NAMES % (b'"%b"' % number, operation_kind), self._received, deadline, payload)
        if not (line[:at] == head and line.endswith(b'"}', at) and len(payload) <= envelope.MAX_PAYLOAD_BYTES):
            return None
        if not (number.isdigit() and len(number) < 20 and deadline.translate(None, b"0123456789") == b"--T::Z"):
            return None  # These two were copied from the line, and JSON may not read them as they stand.
        if kind == b"request" and self._peer_deadline[0] < self._peer_epoch + self._clock():
            return None
        self._received += 1
        return Message(*named, payload, None)

    def _read(self, line: bytes) -> Iterator[Message]:
        frame, payload = self._parse(line)
        self._check(frame)
        deadline = envelope.parse_time(frame["deadline-at"])
        whole = len(payload) == frame["payload/length"] and self._codecs.sha256(payload) == frame["payload/digest"][7:]
        kind = frame["frame/kind"]
        if kind == "handshake":
            self._set_peer_clock(payload, whole)
        if (first := self._first_chunk) is not None and not (whole and self._continues(first, frame)):
            self._first_chunk, self._chunks = None, []
            yield _message(first, b"", "partial")
        if not whole:
            yield _message(frame, b"", "corrupt")
        elif kind == "chunk":
            yield from self._join(frame, payload)
        elif kind == "request" and deadline < self._peer_epoch + self._clock():
            yield _message(frame, b"", "late")
        else:
            yield _message(frame, payload)

    def _parse(self, line: bytes) -> tuple[dict[str, Any], bytes]:
        """A well-formed frame and its payload.

        Base64 that ends the line, as ours does, goes round the JSON parser, which saves a third of the time. Strict
        base64 has no quote or backslash, so the line is JSON if the rest is, and means the same.
        """
        if len(line) > envelope.MAX_LINE_BYTES:
            raise Violation("an oversized line")
        payload = None
        if (at := line.find(_BASE64_KEY) + len(_BASE64_KEY)) >= len(_BASE64_KEY) and line.endswith(b'"}', at):
            try:
                payload, line = self._codecs.b64decode(memoryview(line)[at:-2]), line[:at] + b'"}'
            except ValueError:
                pass  # Other keys may follow it, or it may hold escapes.
        try:
            frame: dict[str, Any] = self._codecs.loads(line)
        except (ValueError, RecursionError):
            raise Violation("a line that is not JSON") from None
        envelope.check(frame)
        try:
            return frame, self._codecs.b64decode(frame.get("payload/base64", "")) if payload is None else payload
        except ValueError:
            raise Violation("a payload that is not base64") from None

    def _check(self, frame: dict[str, Any]) -> None:
        if type(frame["sequence"]) is not int or frame["sequence"] != self._received:
            raise Violation(f"a sequence number other than {self._received}")
        if (frame["frame/kind"] == "handshake") != (self._received == 0):
            raise Violation("a handshake must come first, and only once")
        if self.binding is None:
            self.binding = envelope.binding_of(frame)
        for key, value in self.binding.items():
            if frame[key] != value:
                raise Violation(f"a wrong binding: `{key}` differs")
        self._received += 1

    def _set_peer_clock(self, payload: bytes, whole: bool) -> None:
        if not whole:
            raise Violation("a corrupt handshake")
        if payload:
            try:
                self._peer_epoch = float(self._codecs.loads(payload)["now"]) - self._clock()
            except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
                raise Violation("a handshake that does not tell the time") from None

    def _continues(self, first: dict[str, Any], frame: dict[str, Any]) -> bool:
        same = all(frame.get(key) == first[key] for key in ("frame/kind", "operation/id", "chunk/count"))
        return same and frame["chunk/index"] == len(self._chunks)

    def _join(self, frame: dict[str, Any], payload: bytes) -> Iterator[Message]:
        """A piece's chunks follow each other, so one buffer of at most 8 MiB serves the whole connection."""
        if frame["chunk/index"] != len(self._chunks):
            yield _message(frame, b"", "partial")
            return
        self._chunks.append(payload)
        self._first_chunk = self._first_chunk or frame
        if len(self._chunks) == frame["chunk/count"]:
            chunks, self._first_chunk, self._chunks = self._chunks, None, []
            yield _message(frame, b"".join(chunks))

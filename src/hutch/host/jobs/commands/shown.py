"""What a cell shows: its kernel's JSON lines, as the host reads and keeps them. The cell can forge them."""

import contextlib
from typing import Any

import msgspec

from hutch.contract.code import MAX_RESULTS_BYTES, CodeError

MAX_BYTES = MAX_RESULTS_BYTES + 1024 * 1024
"""With room for the error."""


class Shown(msgspec.Struct, omit_defaults=True):
    results: list[dict[str, Any]] = []
    error: CodeError | None = None
    restarted: bool = False


class _Line(msgspec.Struct):
    result: dict[str, Any] | None = None
    error: CodeError | None = None


class Reader:
    def __init__(self) -> None:
        self.results: list[dict[str, Any]] = []
        self.error: CodeError | None = None
        self._rest = bytearray()
        self._room = MAX_BYTES

    def feed(self, data: bytes) -> None:
        data, self._room = data[: self._room], max(self._room - len(data), 0)
        self._rest += data
        if b"\n" in data:
            *lines, self._rest = self._rest.split(b"\n")
            for line in filter(None, lines):
                with contextlib.suppress(ValueError, RecursionError):
                    read = msgspec.json.decode(line, type=_Line)
                    self.results += [read.result] if read.result else []
                    self.error = read.error or self.error

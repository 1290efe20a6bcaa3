"""Commands as frameworks expect them: of any length, and with more output than a model's reply holds."""

import contextlib
import os
import shlex
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import hutch
from hutch.contract import MAX_COMMAND_LENGTH, CommandEvent, CommandResult, HutchError, mint_request_id

OUTPUT_BYTES = 64 * 1024 * 1024
"""What is kept of each stream for a framework that sets no limit of its own."""
IDLE_SECONDS = 24 * 60 * 60
"""A sleep would empty /tmp, which an agent that waits long for its model does not expect."""
_CLEAN_UP_SECONDS = 15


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


class CommandLost(RuntimeError):
    """A command did not run to its own end, so whatever it printed is no result."""


class Program:
    """One run of a program and its arguments, as `docker exec` takes them. Past `limit`, a stream keeps its end.

    With `merge`, stderr goes to stdout, in the order that they were written. `options` are those of a command.
    """

    def __init__(
        self, argv: Sequence[str], *, limit: int = OUTPUT_BYTES, merge: bool = False, timeout: float | None = None,
        **options: Any,
    ) -> None:  # fmt: skip
        self._name, self._text = argv[0], f"exec {shlex.join(argv)}{' 2>&1' * merge}"
        self._command, self._script = command_or_script(self._text)
        self._options = {
            **options, "shell": "sh", "whole_budget": True, "request_id": mint_request_id(),
            "timeout_ms": max(1, int(timeout * 1000)) if timeout else None,
        }  # fmt: skip
        self._result: CommandResult | None = None
        self.stdout = Tail(limit)
        self.stderr = self.stdout if merge else Tail(limit)  # Hutch's own notes, on a refused host say, are on stderr.
        self._streams = {"stdout": self.stdout, "stderr": self.stderr}
        self.exit_code, self.timed_out = -1, False

    async def run(
        self, computer: hutch.AsyncComputer, on_output: Callable[[bytes], Awaitable[object]] | None = None
    ) -> "Program":
        """`on_output` gets all that goes to `stdout`. Cancelling this ends the program."""
        try:
            if self._script:
                files = computer.files.as_user(self._options.get("user"))
                await files.write_bytes(self._script, self._text.encode(), mode=0o600)
            async with contextlib.aclosing(computer.commands.stream(self._command, **self._options)) as events:
                async for event in events:
                    self._take(event)
                    if on_output and event.chunk and self._streams[event.chunk.stream] is self.stdout:
                        await on_output(event.chunk.data)
        finally:
            if self._script or not self._result:
                await self._clean_up(computer)
        return self._ended()

    async def _clean_up(self, computer: hutch.AsyncComputer) -> None:
        import anyio  # Each asynchronous framework brings it, and Inspect cancels by its scopes.

        with anyio.move_on_after(_CLEAN_UP_SECONDS, shield=True), contextlib.suppress(HutchError):
            if not self._result:
                await computer.commands.cancel(self._options["request_id"])
            if self._script:
                await computer.files.as_user("root").remove(self._script)

    def run_blocking(self, computer: hutch.Computer) -> "Program":
        try:
            if self._script:
                files = computer.files.as_user(self._options.get("user"))
                files.write_bytes(self._script, self._text.encode(), mode=0o600)
            for event in computer.commands.stream(self._command, **self._options):
                self._take(event)
        finally:
            with contextlib.suppress(HutchError):
                if not self._result:
                    computer.commands.cancel(self._options["request_id"])
                if self._script:
                    computer.files.as_user("root").remove(self._script)
        return self._ended()

    def _take(self, event: CommandEvent) -> None:
        if event.chunk:
            self._streams[event.chunk.stream].add(event.chunk.data)
        self._result = event.result

    def _ended(self) -> "Program":
        if not (self._result and (output := self._result.output)):
            raise CommandLost(f"The Computer was lost while {self._name} ran, so its outcome is unknown.")
        self.exit_code, self.timed_out = output.exit_code, output.status == "cancelled"
        if self.timed_out and output.exit_code != 124:
            raise CommandLost(f"{self._name} was ended from outside: by a sleep, or because the host stopped.")
        return self

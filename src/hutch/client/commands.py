"""`computer.commands`, and what `computer.bash` and `computer.exec` do."""

import contextlib
import io
import os
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any, BinaryIO, Literal, TypedDict, Unpack

import msgspec

from hutch.client.face import Blocking, Face, blocking, blocking_iterator, resolve, user_text
from hutch.contract import commands
from hutch.contract.commands import (
    FRESH_SHELLS,
    CommandEvent,
    CommandInput,
    CommandList,
    CommandReference,
    CommandRequest,
    CommandResult,
    FollowCommand,
    InputTaken,
    ListCommands,
    OutputChunk,
    StreamRequest,
)
from hutch.contract.errors import HutchError, InvalidRequestError
from hutch.contract.ids import mint_request_id
from hutch.contract.limits import MAX_STDIN_BYTES
from hutch.contract.seam import Carriage

_INPUT_PIECE_BYTES = 512 * 1024


class _AnyShellOptions(TypedDict, total=False):
    cwd: str | os.PathLike[str] | None
    backend: str | None
    user: str | int | None
    """A name or a uid. By default the plan's `user`, or else root."""
    timeout_ms: int | None
    request_id: str | None
    """Give one to get the same result again later, say after your own program has restarted."""
    env: Mapping[str, str] | None
    """For this command alone, and never stored: the place for secrets."""
    stdin: bytes | str | BinaryIO | None
    """A file is streamed as the command reads it."""


class CommandOptions(_AnyShellOptions, total=False):
    shell: str | None
    """The name of a shell that keeps its folder, variables, functions and jobs from one command to the next."""


def carriage_of(env: Mapping[str, str] | None, stdin: bytes | str | None, open_stdin: bool = False) -> Carriage | None:
    if not (env or stdin is not None or open_stdin):
        return None
    try:
        return Carriage(dict(env or {}), stdin.encode() if isinstance(stdin, str) else stdin, open_stdin)
    except (ValueError, TypeError) as error:
        cause = error if type(error) is ValueError else "`env` and `stdin` must hold valid text"
        raise InvalidRequestError(f"{cause}. Correct the request and send it again.") from None


def _prepare(command: str, options: CommandOptions) -> tuple[CommandRequest, Carriage | None, BinaryIO | None]:
    """The request, its carriage, and a stdin that is too long to go in that."""
    if unknown := options.keys() - CommandOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    cwd, stdin = options.get("cwd"), options.get("stdin")
    request = CommandRequest(
        command, None if cwd is None else resolve(cwd), options.get("backend"), options.get("timeout_ms"),
        options.get("request_id") or mint_request_id(), options.get("shell"), user=user_text(options.get("user")),
    )  # fmt: skip
    if isinstance(stdin, bytearray | memoryview):
        stdin = bytes(stdin)
    if not (stdin is None or isinstance(stdin, bytes | str) or hasattr(stdin, "read")):
        raise TypeError(f"`stdin` must be bytes, text or an open file, not {type(stdin).__name__}")
    if isinstance(stdin, bytes | str) and len(stdin) > MAX_STDIN_BYTES // 4:
        stdin = io.BytesIO(stdin.encode() if isinstance(stdin, str) else stdin)
    if stdin is None or isinstance(stdin, bytes | str):
        return request, carriage_of(options.get("env"), stdin), None
    return request, carriage_of(options.get("env"), None, open_stdin=True), stdin


class AsyncCommands(Face):
    _operations = commands.OPERATIONS

    async def _run(
        self, shell: Literal["bash", "sh"], command: str, on_output: Callable[[OutputChunk], object] | None,
        options: CommandOptions,
    ) -> CommandResult:  # fmt: skip
        request, carriage, stdin = _prepare(command, options)
        if not (on_output or stdin):
            return await self._call("bash" if shell == "bash" else "exec", request, CommandResult, carriage=carriage)
        if request.shell in FRESH_SHELLS:
            raise InvalidRequestError(f"A named shell cannot be called {request.shell!r}. Choose another name.")
        streamed: Any = {**options, "shell": request.shell or shell}
        async with contextlib.aclosing(self.stream(command, **streamed)) as events:
            results = []
            async for event in events:
                if event.chunk and on_output:
                    on_output(event.chunk)
                results += [event.result] if event.result else []
        return results[0]

    async def stream(
        self, command: str, *, shell: str = "bash", whole_budget: bool = False, **options: Unpack[_AnyShellOptions]
    ) -> AsyncGenerator[CommandEvent, None]:
        """Run a command, and yield all of its output as it is printed and then its result.

        A slow reader slows the command. One that stops reading does not cancel it. `shell` is `bash`, `sh` or
        `auto` for a fresh one, or else a named shell's name.
        """
        request, carriage, stdin = _prepare(command, {**options, "shell": shell})
        asked = StreamRequest(**msgspec.structs.asdict(request), whole_budget=whole_budget)
        failures: list[Exception] = []
        events = self._events("commands.stream", asked, carriage)
        async with contextlib.AsyncExitStack() as stack:
            async for event in await stack.enter_async_context(contextlib.aclosing(events)):
                if stdin and not event.result:
                    stack.callback(
                        self._transport.waiting.in_background(self._feed(str(asked.request_id), stdin, failures))
                    )
                    stdin = None
                if failures:
                    raise failures[0]
                if event.chunk or event.result:
                    yield event

    async def _feed(self, request_id: str, stdin: BinaryIO, failures: list[Exception]) -> None:
        """A command must not take part of its input for the whole, so a failure here cancels it."""
        offset, read = 0, getattr(stdin, "read1", stdin.read)
        size = _INPUT_PIECE_BYTES if hasattr(stdin, "read1") else _INPUT_PIECE_BYTES // 4  # It may count characters.
        try:
            while True:
                piece = await self._transport.waiting.offload(read, size)
                if piece is None:  # A non-blocking file that has nothing yet.
                    await self._transport.waiting.sleep(0.01)
                    continue
                data = piece.encode() if isinstance(piece, str) else piece
                asked = CommandInput(request_id, offset, data, end=not data)
                if not ((await self._call("commands.input", asked, InputTaken)).open and data):
                    return
                offset += len(data)
        except Exception as error:
            failures.append(error)
            with contextlib.suppress(HutchError):
                await self.cancel(request_id)

    async def follow(self, request_id: str) -> AsyncGenerator[CommandEvent, None]:
        """Like `stream`, for a command that has been started. It runs nothing, and skips ahead if it falls behind."""
        async with contextlib.aclosing(self._events("commands.follow", FollowCommand(request_id), None)) as events:
            async for event in events:
                if event.chunk or event.result:
                    yield event

    async def _events(
        self, operation: str, asked: StreamRequest | FollowCommand, carriage: Carriage | None
    ) -> AsyncGenerator[CommandEvent, None]:
        offsets: dict[str, int] = {}
        events = self._transport.stream(
            self._operation(operation), self._name, asked,
            carriage=carriage, resume=lambda: msgspec.structs.replace(asked, **offsets),
        )  # fmt: skip
        async with contextlib.aclosing(events):
            async for event in events:
                if chunk := event.chunk:
                    offsets[f"{chunk.stream}_offset"] = chunk.offset + len(chunk.data)
                yield event

    async def status(self, request_id: str) -> CommandResult:
        """A command's result so far. It runs nothing and does not wait."""
        return await self._call("commands.status", CommandReference(request_id), CommandResult)

    async def cancel(self, request_id: str) -> CommandResult:
        """End a command and all of its descendants. One that has not come yet will not start."""
        return await self._call("commands.cancel", CommandReference(request_id), CommandResult)

    async def list(self, *, limit: int = 50, before: int | None = None) -> CommandList:
        """A page of the history, newest first. `before` is the `next_before` of the page before."""
        return await self._call("commands.list", ListCommands(limit, before), CommandList)


class Commands(Blocking[AsyncCommands]):
    stream = blocking_iterator(AsyncCommands.stream)
    follow = blocking_iterator(AsyncCommands.follow)
    status = blocking(AsyncCommands.status)
    cancel = blocking(AsyncCommands.cancel)
    list = blocking(AsyncCommands.list)

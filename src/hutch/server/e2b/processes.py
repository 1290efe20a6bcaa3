"""The `Process` service. E2B's process is one of Hutch's commands, or a terminal, and goes by its first pid.

The guest says what runs, so a process can be listed, fed, followed and killed after the host has restarted.
"""

import asyncio
import collections
import contextlib
import shlex
import signal
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import msgspec
from aiohttp import web

from hutch.contract.commands import (
    CommandInput,
    CommandReference,
    CommandRequest,
    CommandResult,
    FollowCommand,
    ListCommands,
    StreamRequest,
)
from hutch.contract.errors import ConflictError, HutchError, InvalidRequestError, NotFoundError
from hutch.contract.ids import mint_request_id
from hutch.contract.limits import MAX_ENTRIES
from hutch.contract.operation import Socket
from hutch.contract.running import ListRunning, Running
from hutch.contract.seam import Carriage
from hutch.contract.shape import convert, encode
from hutch.contract.terminals import AttachTerminal, OpenTerminal, TerminalReference, TerminalResize
from hutch.host.computers.computer import PerComputer
from hutch.host.core.locks import Locks
from hutch.host.core.tasks import Tasks
from hutch.server.e2b import wire
from hutch.server.e2b.operations import LONGEST_MS
from hutch.server.e2b.process_messages import (
    KEEPALIVE,
    Config,
    Input,
    Request,
    Selector,
    Start,
    StreamedInput,
    end_event,
    make_event,
)
from hutch.server.e2b.sandboxes import Sandbox
from hutch.server.e2b.wire import Failure, reply

_COMMAND_BYTES = 131_000
"""Linux hands a program no longer argument or variable."""
_INPUT_BYTES = 512 * 1024
_REMEMBERED = 1024
_CANCELLED = b"[hutch: cancelled]\n"
_Events = AsyncGenerator[dict[str, Any], None]


class _Started:
    """What this host has seen of one sandbox's processes, by their ids."""

    def __init__(self) -> None:
        self.latest: collections.OrderedDict[str, tuple[Running, Start]] = collections.OrderedDict()
        self.viewers: dict[str, Socket] = {}
        self.feeding = Locks()

    def note(self, running: Running, asked: Start) -> None:
        self.latest[running.id] = running, asked
        if len(self.latest) > _REMEMBERED:
            self.latest.popitem(last=False)


def _timed_out() -> Failure:
    return Failure(504, "The process ran past its timeout, and was killed", "deadline_exceeded")


def _text_of(config: Config) -> tuple[str, bool]:
    """The command for a shell, and whether that is to be a login shell."""
    login = config.cmd == "/bin/bash" and config.args[:-1] == ["-l", "-c"]
    text = config.args[-1] if login else f"exec {shlex.join([config.cmd, *config.args])}"
    if "\0" in text or len(text.encode(errors="replace")) > _COMMAND_BYTES:
        raise InvalidRequestError(
            f"A command holds {_COMMAND_BYTES} bytes, and no NUL. Put it in a file, and run that."
        )
    return text or ":", login


class Processes:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks, self._started = tasks, PerComputer(lambda _: _Started())
        self.routes: wire.Routes = {
            "POST /process.Process/Start": self._start,
            "POST /process.Process/Connect": self._connect,
            "POST /process.Process/List": self._list,
            "POST /process.Process/SendInput": self._send_input,
            "POST /process.Process/StreamInput": self._stream_input,
            "POST /process.Process/CloseStdin": self._close_stdin,
            "POST /process.Process/SendSignal": self._send_signal,
            "POST /process.Process/Update": self._resize,
        }

    async def _running(self, sandbox: Sandbox, only: str | None = None) -> list[Running]:
        found: list[Running] = (await sandbox.call("running.list", ListRunning(only))).running
        return [running for running in found if running.kind != "process"]

    async def _find(self, sandbox: Sandbox, selector: Selector, or_ended: bool = False) -> Running:
        latest = self._started[sandbox.computer].latest
        ended = [running for running, _ in reversed(latest.values())] if or_ended else []
        for running in (*await self._running(sandbox), *ended):
            tag = latest[running.id][1].tag if running.id in latest else None
            if running.pid == selector.pid or (selector.tag and selector.tag == tag):
                return running if running not in ended else msgspec.structs.replace(running, output_bytes=[2**53] * 2)
        raise NotFoundError(f"No process with {'the tag' if selector.tag else f'the pid {selector.pid}'} is running.")

    async def _start(self, http: web.BaseRequest, sandbox: Sandbox) -> web.StreamResponse:
        asked, user = await wire.only_message(http, Start), sandbox.user_of(http)
        cwd = await sandbox.cwd(asked.process.cwd, user)
        run = self._run_terminal if asked.pty else self._run_command
        return await wire.rpc_stream(http, run(sandbox, asked, user, cwd, wire.timeout_ms(http)), KEEPALIVE)

    async def _run_command(self, sandbox: Sandbox, asked: Start, user: str, cwd: str, timeout: int | None) -> _Events:
        (text, login), request_id = _text_of(asked.process), mint_request_id()
        request = StreamRequest(
            text, cwd, timeout_ms=min(timeout or LONGEST_MS, LONGEST_MS), request_id=request_id, shell="auto",
            login=login, user=user,
        )  # fmt: skip
        async with sandbox.stream("commands.stream", request, _carriage(asked.process, asked.stdin)) as events:
            first = await anext(events)
            for running in await self._running(sandbox, request_id):
                self._started[sandbox.computer].note(running, asked)
                yield make_event("start", pid=running.pid)
                async with contextlib.aclosing(self._output(sandbox, events, (0, 0))) as output:
                    async for event in output:
                        yield event
                return
            last = [first, *[event async for event in events]][-1].result
            await sandbox.check_not_stopped()
            said = last.output.stderr.strip().removeprefix("[hutch: ").removesuffix("]") if last.output else ""
            raise InvalidRequestError(said or "The command did not start.")

    async def _output(self, sandbox: Sandbox, events: AsyncGenerator[Any, None], offsets: Sequence[int]) -> _Events:
        """A command waits for the reader that started it. A later one can fall behind what the guest keeps."""
        seen = {"stdout": offsets[0], "stderr": offsets[1]}
        async for event in events:
            if chunk := event.chunk:
                if (missed := chunk.offset - seen[chunk.stream]) > 0:
                    yield make_event("data", stderr=f"[hutch: {missed} bytes of {chunk.stream} were missed]\n".encode())
                seen[chunk.stream] = chunk.offset + len(chunk.data)
                if data := chunk.data.removesuffix(_CANCELLED):
                    yield make_event("data", **{chunk.stream: data})
            elif event.result:
                yield await self._command_end(sandbox, event.result)

    async def _command_end(self, sandbox: Sandbox, result: CommandResult) -> dict[str, Any]:
        if result.status != "succeeded":
            await sandbox.check_not_stopped()
        if result.output is None:
            raise Failure(500, "The sandbox's guest was lost, so the command's outcome is unknown.", "unknown")
        if result.output.status != "cancelled":
            return end_event(result.output.exit_code)
        if result.output.exit_code == 124:
            raise _timed_out()
        return end_event(None)

    async def _run_terminal(self, sandbox: Sandbox, asked: Start, user: str, cwd: str, timeout: int | None) -> _Events:
        assert asked.pty
        is_shell = (asked.process.cmd, asked.process.args) == ("/bin/bash", ["-i", "-l"])
        command, size = None if is_shell else _text_of(asked.process)[0], asked.pty.size
        opening = OpenTerminal(command, cwd, columns=size.cols, rows=size.rows, user=user)
        terminal = await sandbox.call("terminals.open", opening, carriage=_carriage(asked.process, False))
        loop = asyncio.get_running_loop()
        ends = loop.time() + (timeout or LONGEST_MS) / 1000
        timer = loop.call_at(ends, lambda: self._tasks.spawn(self._close_terminal(sandbox, terminal.id)))
        for running in await self._running(sandbox, terminal.id):
            self._started[sandbox.computer].note(running, asked)
            yield make_event("start", pid=running.pid)
        async with contextlib.aclosing(self._view(sandbox, terminal.id, 0)) as events:
            async for event in events:
                if "end" in event["event"] and loop.time() >= ends:
                    raise _timed_out()
                yield event
        timer.cancel()

    async def _close_terminal(self, sandbox: Sandbox, terminal_id: str) -> None:
        with contextlib.suppress(HutchError):
            await sandbox.call("terminals.close", TerminalReference(terminal_id))

    async def _view(self, sandbox: Sandbox, terminal_id: str, offset: int) -> _Events:
        viewers = self._started[sandbox.computer].viewers
        viewer = viewers[terminal_id] = await sandbox.call("terminals.attach", AttachTerminal(terminal_id, offset))
        try:
            while (message := await viewer.receive()) is not None:
                if isinstance(message, bytes):
                    yield make_event("data", pty=message)
                elif (said := msgspec.json.decode(message))["type"] == "exit":
                    await sandbox.check_not_stopped()
                    killed = said["exitCode"] in (None, 128 + signal.SIGHUP, 128 + signal.SIGKILL)
                    yield end_event(None if killed else said["exitCode"])
        finally:
            viewer.close()
            if viewers.get(terminal_id) is viewer:
                del viewers[terminal_id]

    async def _connect(self, http: web.BaseRequest, sandbox: Sandbox) -> web.StreamResponse:
        asked = await wire.only_message(http, Request)
        return await wire.rpc_stream(http, self._follow(sandbox, asked.process), KEEPALIVE)

    async def _follow(self, sandbox: Sandbox, selector: Selector) -> _Events:
        """From now on, as on E2B. One that has just ended gives only its end."""
        running = await self._find(sandbox, selector, or_ended=True)
        if running.kind == "terminal" and not (found := await self._running(sandbox, running.id)):
            raise NotFoundError(f"The terminal with the pid {running.pid} has ended.")
        yield make_event("start", pid=running.pid)
        async with contextlib.AsyncExitStack() as stack:
            if running.kind == "terminal":
                events = self._view(sandbox, running.id, found[0].output_bytes[0])
            else:
                follow = FollowCommand(running.id, *running.output_bytes[:2])
                followed = await stack.enter_async_context(sandbox.stream("commands.follow", follow))
                events = self._output(sandbox, followed, running.output_bytes)
            async for event in await stack.enter_async_context(contextlib.aclosing(events)):
                yield event

    async def _list(self, http: web.BaseRequest, sandbox: Sandbox) -> web.Response:
        found, latest = await self._running(sandbox), self._started[sandbox.computer].latest
        configs = {running.id: latest[running.id][1].process for running in found if running.id in latest}
        unknown, before = {running.id for running in found if running.kind == "command"} - configs.keys(), 2**53
        while unknown and before:  # An earlier host started them, and the history has all but their variables.
            history = await sandbox.call("commands.list", ListCommands(MAX_ENTRIES, before))
            for record in (record for record in history.commands if record.request_id in unknown):
                configs[record.request_id] = Config(cmd="/bin/bash", args=["-l", "-c", record.command], cwd=record.cwd)
            unknown, before = unknown - configs.keys(), history.next_before
        shell = Config(cmd="/bin/bash", args=["-i", "-l"])
        tags = {key: asked.tag for key, (_, asked) in latest.items()}
        processes = [{"pid": it.pid, "tag": tags.get(it.id), "config": configs.get(it.id, shell)} for it in found]
        return reply({"processes": processes})

    async def _tell_terminal(self, sandbox: Sandbox, running: Running, message: bytes | str) -> None:
        if viewer := self._started[sandbox.computer].viewers.get(running.id):
            await viewer.send(message)
            return
        passing: Socket = await sandbox.call("terminals.attach", AttachTerminal(running.id, running.output_bytes[0]))
        with contextlib.closing(passing):
            await passing.send(message)

    async def _feed(self, sandbox: Sandbox, selector: Selector, given: Input, end: bool = False) -> None:
        data = given.stdin or given.pty
        async with self._started[sandbox.computer].feeding[f"{selector.pid} {selector.tag}"]:
            running = await self._find(sandbox, selector)
            if running.kind == "terminal":
                if end:
                    raise InvalidRequestError("A terminal's input cannot be closed. Send it Ctrl+D.")
                await self._tell_terminal(sandbox, running, data)
                return
            for at in range(0, len(data) or 1, _INPUT_BYTES):
                piece = CommandInput(running.id, running.input_bytes + at, data[at : at + _INPUT_BYTES], end)
                if not (await sandbox.call("commands.input", piece)).open and not end:
                    await self._check_taken(sandbox, running, piece.offset + len(piece.data))

    async def _check_taken(self, sandbox: Sandbox, running: Running, sent: int) -> None:
        """An input that is closed now may have taken these bytes first."""
        if any(now.input_bytes < sent for now in await self._running(sandbox, running.id)):
            raise ConflictError(f"The process {running.pid} has no open stdin. Start it with `stdin` set to true.")

    async def _send_input(self, http: web.BaseRequest, sandbox: Sandbox) -> web.Response:
        asked = await wire.read(http, Request)
        await self._feed(sandbox, asked.process, asked.input)
        return reply({})

    async def _stream_input(self, http: web.BaseRequest, sandbox: Sandbox) -> web.StreamResponse:
        async def feed() -> _Events:
            selector = Selector()
            async for message in wire.messages(http, StreamedInput):
                if message.start:
                    await self._find(sandbox, selector := message.start.process)
                elif message.data:
                    await self._feed(sandbox, selector, message.data.input)
            yield {}

        return await wire.rpc_stream(http, feed())

    async def _close_stdin(self, http: web.BaseRequest, sandbox: Sandbox) -> web.Response:
        await self._feed(sandbox, (await wire.read(http, Request)).process, Input(), end=True)
        return reply({})

    async def _send_signal(self, http: web.BaseRequest, sandbox: Sandbox) -> web.Response:
        asked = await wire.read(http, Request)
        running = await self._find(sandbox, asked.process)
        if asked.signal == "SIGNAL_SIGTERM":  # To its group, since the pid is that of the shell around the program.
            await sandbox.call("exec", CommandRequest(f"kill -s TERM -- -{running.pid}", "/", user="root"))
        elif running.kind == "terminal":
            await sandbox.call("terminals.close", TerminalReference(running.id))
        else:
            await sandbox.call("commands.cancel", CommandReference(running.id))
        return reply({})

    async def _resize(self, http: web.BaseRequest, sandbox: Sandbox) -> web.Response:
        asked = await wire.read(http, Request)
        if (running := await self._find(sandbox, asked.process)).kind != "terminal":
            raise InvalidRequestError(f"The process {running.pid} has no terminal to resize.")
        size = TerminalResize(asked.pty.size.cols, asked.pty.size.rows)
        await self._tell_terminal(sandbox, running, encode(size).decode())
        return reply({})


def _carriage(config: Config, open_stdin: bool) -> Carriage:
    return convert({"env": config.envs, "openStdin": open_stdin}, Carriage)

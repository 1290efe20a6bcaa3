"""The operations on commands. A request id finds its one Command, or its record, or makes the Command."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

import msgspec

from hutch.contract.commands import (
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
from hutch.contract.errors import ComputerProcessLimitError, NotFoundError
from hutch.contract.ids import mint_request_id
from hutch.contract.limits import DEFAULT_TIMEOUT_MS, MAX_RUNNING_COMMANDS
from hutch.host import history, jobs
from hutch.host.command import STREAMS, Command, InFlight
from hutch.host.computer import Computer
from hutch.host.core import Core
from hutch.host.guest import Guest, GuestLost
from hutch.host.receipts import check_not_future, digest_of
from hutch.host.registry import handles, on_sleep, on_start
from hutch.host.request import Request


def _admit(request: Request, asked: CommandRequest, shell: str, request_id: str) -> Command | CommandResult:
    """There is no `await` between looking for the id and claiming it, so of twenty at once just one runs."""
    computer, budget = request.computer, request.principal.budget
    streamed = isinstance(asked, StreamRequest)
    whole = isinstance(asked, StreamRequest) and asked.whole_budget and asked.timeout_ms is None
    timeout_ms = budget.maximum_time_ms if whole else budget.timeout(asked.timeout_ms)
    backend_id = computer.route(asked.backend)
    digest = digest_of(shell, asked.command, asked.cwd, backend_id, whole or asked.timeout_ms or DEFAULT_TIMEOUT_MS)
    in_flight = computer.part(InFlight)
    if command := in_flight.get(request_id):
        history.check_same(request_id, command.digest, digest)
        return command
    if recorded := history.find(computer, request_id, digest):
        return recorded
    check_not_future(request_id, "requestId")
    if len(in_flight) >= MAX_RUNNING_COMMANDS:
        raise ComputerProcessLimitError(f"{MAX_RUNNING_COMMANDS} commands are running here. Wait for one to end.")
    command = Command(computer, request_id, digest, timeout_ms)
    header = {"shell": shell, "command": asked.command, "cwd": asked.cwd, "hold": streamed}
    computer.core.spawn(command.run(request, backend_id, header))
    return command


def _resume_stdin(request: Request, command: Command) -> None:
    """A host that died took the rest of a long stdin with it. The retry brings it again; the guest skips repeats."""
    if request.carriage and command.guest and command.running and command.lease is None:
        request.core.spawn(jobs.feed(command.guest, command.id, request.carriage))


async def _run(request: Request, asked: CommandRequest, shell: str) -> CommandResult:
    request_id = (asked.request_id or mint_request_id()).lower()
    while isinstance(found := _admit(request, asked, shell, request_id), Command):
        _resume_stdin(request, found)
        await _observe(found)
        if result := await found.result():
            return result
    return found


async def _observe(command: Command) -> None:
    if command.lease and command.guest and command.running and command.computer.core.settings.hooks:
        report = await jobs.look(command.guest, command.id)
        if report and not report.ended:
            await command.lease.renew()


@handles("bash", careful=True)
async def run_bash(request: Request, asked: CommandRequest) -> CommandResult:
    return await _run(request, asked, "bash")


@handles("exec", careful=True)
async def run_sh(request: Request, asked: CommandRequest) -> CommandResult:
    return await _run(request, asked, "sh")


@handles("commands.stream", careful=True)
async def stream(request: Request, asked: StreamRequest) -> AsyncIterator[CommandEvent]:
    request_id = (asked.request_id or mint_request_id()).lower()
    offsets = [asked.stdout_offset, asked.stderr_offset]
    while isinstance(found := _admit(request, asked, asked.shell, request_id), Command):
        _resume_stdin(request, found)
        async with contextlib.aclosing(_live(found, offsets, paces=True)) as events:
            async for event in events:
                yield event
        if result := await found.result():
            found = result
            break
    else:
        if ended := request.computer.part(InFlight).lingering.get(request_id):
            async with contextlib.aclosing(_live(ended, offsets, paces=True)) as events:
                async for event in events:
                    yield event
    for chunk in _recorded_chunks(found, offsets):
        yield CommandEvent(chunk)
    yield CommandEvent(result=found)


@handles("commands.follow")
async def follow(request: Request, asked: FollowCommand) -> AsyncIterator[CommandEvent]:
    request_id, offsets = asked.request_id.lower(), [asked.stdout_offset, asked.stderr_offset]
    if command := request.computer.part(InFlight).get(request_id):
        async with contextlib.aclosing(_live(command, offsets, paces=False)) as events:
            async for event in events:
                yield event
        with contextlib.suppress(Exception):  # Its own caller gets the error.
            await command.result()
    result = _status(request.computer, request_id)
    for chunk in _recorded_chunks(result, offsets):
        yield CommandEvent(chunk)
    yield CommandEvent(result=result)


async def _live(command: Command, offsets: list[int], paces: bool) -> AsyncGenerator[CommandEvent, None]:
    with command:
        await command.dispatched.wait()
        if command.guest and command.running:
            try:
                yield CommandEvent()
                async with contextlib.aclosing(jobs.follow(command.guest, command.id, offsets, paces)) as output:
                    async for index, offset, data in output:
                        yield CommandEvent(OutputChunk(STREAMS[index], offset, data))
            except (GuestLost, NotFoundError):
                pass
            except (GeneratorExit, asyncio.CancelledError):
                if paces:
                    command.linger()
                raise


def _recorded_chunks(result: CommandResult, offsets: list[int]) -> list[OutputChunk]:
    """What the record holds beyond `offsets`: all of it for a replay, and the host's own last lines otherwise."""
    if (output := result.output) is None:
        return []
    cuts = {cut.stream: cut for cut in output.truncated} if isinstance(output.truncated, list) else {}
    chunks = []
    for name, text, offset in zip(STREAMS, (output.stdout, output.stderr), offsets, strict=True):
        data = text.encode()[: cuts[name].kept_bytes if name in cuts else None]
        # Offsets count the command's own bytes, so they cannot be used past one that was replaced.
        if data[offset:] and "\ufffd".encode() not in data[: offset + 2 if offset else 0]:
            chunks.append(OutputChunk(name, offset, data[offset:]))
        if name in cuts and offset < cuts[name].total_bytes:
            chunks.append(OutputChunk(name, cuts[name].total_bytes, b""))
    return chunks


@handles("commands.input", careful=True)  # It is part of a command that has been accepted.
async def write_input(request: Request, asked: CommandInput) -> InputTaken:
    if command := request.computer.part(InFlight).get(asked.request_id.lower()):
        await command.dispatched.wait()
        if command.guest and command.running:
            with contextlib.suppress(GuestLost, NotFoundError):
                return InputTaken(await jobs.write(command.guest, command.id, asked.offset, asked.data, asked.end))
    return InputTaken(False)


def _status(computer: Computer, request_id: str) -> CommandResult:
    if command := computer.part(InFlight).get(request_id):
        return CommandResult(request_id, "running" if command.running else "accepted", None)
    check_not_future(request_id, "requestId")
    return history.find(computer, request_id, None) or CommandResult(request_id, "unknown", None)


@handles("commands.status")
async def status(request: Request, asked: CommandReference) -> CommandResult:
    request_id = asked.request_id.lower()
    if command := request.computer.part(InFlight).get(request_id):
        await _observe(command)
    return _status(request.computer, request_id)


@handles("commands.cancel")
async def cancel(request: Request, asked: CommandReference) -> CommandResult:
    request_id = asked.request_id.lower()
    if command := request.computer.part(InFlight).get(request_id):
        await asyncio.wait([request.core.spawn(_cancel(command))], timeout=10)
    return _status(request.computer, request_id)


async def _cancel(command: Command) -> None:
    await command.cancel()
    with contextlib.suppress(Exception):  # Its own caller gets the error.
        await command.result()


@handles("commands.list")
async def list_commands(request: Request, asked: ListCommands) -> CommandList:
    page, in_flight = history.page(request.computer, asked), request.computer.part(InFlight)
    for place, record in enumerate(page.commands):
        if record.request_id in in_flight and not in_flight[record.request_id].running:
            page.commands[place] = msgspec.structs.replace(record, status="accepted")
    return page


@on_sleep
async def _cancel_all(guest: Guest) -> None:
    commands = guest.computer.part(InFlight).values()
    await asyncio.gather(*[_cancel(command) for command in commands if command.guest is guest])


@on_start
async def _adopt_all(core: Core) -> None:
    for name, request, digest, backend_id, timeout_ms in core.ledger.read(
        "SELECT name, request, digest, backend, timeout_ms FROM commands JOIN computers ON id = computer "
        "WHERE status = 'running'"
    ):
        computer = core.computers[name]
        command = Command(computer, history.unpacked(request), digest, timeout_ms)
        core.spawn(command.adopt(computer.guests.get(backend_id)))

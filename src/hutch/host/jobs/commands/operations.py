"""The operations on commands. A request id finds its one Command, or its record, or makes the Command."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

import msgspec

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
from hutch.contract.errors import ComputerProcessLimitError, InvalidRequestError, NotFoundError
from hutch.contract.ids import mint_request_id
from hutch.contract.limits import DEFAULT_TIMEOUT_MS, MAX_RUNNING_COMMANDS
from hutch.contract.seam import Liveness
from hutch.host.computers.computer import Computer, PerComputer
from hutch.host.computers.guest import Guest
from hutch.host.computers.registry import Computers
from hutch.host.core.admission import digest_of
from hutch.host.core.errors import GuestLost
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request
from hutch.host.jobs import runner
from hutch.host.jobs.commands.command import Command, OpenCommands
from hutch.host.jobs.commands.history import Asked, History, check_same, forbid
from hutch.host.jobs.commands.transcripts import STREAMS
from hutch.host.jobs.lifecycle import BEFORE_SENDING, State
from hutch.host.jobs.runner import Runner


class Commands:
    def __init__(self, runner: Runner, history: History, computers: Computers) -> None:
        self._runner, self._history, self._computers = runner, history, computers
        self._open = PerComputer(lambda _: OpenCommands())

    def _in_flight(self, computer: Computer, request_id: str) -> Command | None:
        return self._open[computer].in_flight.get(request_id.lower())

    def in_session(self, computer: Computer, backend_id: str, session: str) -> list[Command]:
        in_flight = self._open[computer].in_flight.values()
        return [one for one in in_flight if (one.asked.backend_id, one.asked.session) == (backend_id, session)]

    def _admit(self, request: Request, computer: Computer, asked: Asked, streamed: bool) -> Command | CommandResult:
        """There is no `await` between looking for the id and claiming it, so of twenty at once just one runs."""
        commands, request_id, digest = self._open[computer], asked.request_id, asked.digest
        if command := commands.in_flight.get(request_id):
            check_same(request_id, command.asked.digest, digest)
            if request.carriage and command.guest and command.state is State.ADOPTED:
                # The host that died took the rest of a long stdin with it. The guest skips what it has had.
                self._runner.tasks.spawn(runner.feed(command.guest, request_id, request.carriage))
            return command
        if recorded := self._history.find(computer.id, request_id, digest):
            return recorded
        if len(commands.in_flight) >= MAX_RUNNING_COMMANDS:
            raise ComputerProcessLimitError(f"{MAX_RUNNING_COMMANDS} commands are running here. Wait for one to end.")
        command = Command(self._runner, computer, commands, asked, streamed)
        command.begin(request, asked.backend_id)
        return command

    async def run(self, request: Request, computer: Computer, asked: Asked) -> CommandResult:
        while isinstance(found := self._admit(request, computer, asked, streamed=False), Command):
            await _renew_if_running(found)
            if result := await found.result():
                return result
        return found

    async def run_live(
        self, request: Request, computer: Computer, asked: Asked, offsets: list[int]
    ) -> AsyncGenerator[CommandEvent | bytes, None]:
        """Like `run`, with its output from `offsets` before the result. A cell's third stream comes as bytes."""
        result = None
        while result is None:
            found = self._admit(request, computer, asked, streamed=True)
            if command := found if isinstance(found, Command) else self._open[computer].lingering.get(asked.request_id):
                async with contextlib.aclosing(_live(command, offsets, paces=True)) as events:
                    async for event in events:
                        yield event
            result = await found.result() if isinstance(found, Command) else found
        yield CommandEvent(result=result)

    @handles("bash", accepts_itself=True)
    async def run_bash(self, request: Request, computer: Computer, asked: CommandRequest) -> CommandResult:
        return await self.run(request, computer, _asked(request, computer, asked, _named(asked) or "bash"))

    @handles("exec", accepts_itself=True)
    async def run_sh(self, request: Request, computer: Computer, asked: CommandRequest) -> CommandResult:
        return await self.run(request, computer, _asked(request, computer, asked, _named(asked) or "sh"))

    @handles("commands.stream", accepts_itself=True)
    async def stream(self, request: Request, computer: Computer, asked: StreamRequest) -> AsyncIterator[CommandEvent]:
        offsets = [asked.stdout_offset, asked.stderr_offset]
        events = self.run_live(request, computer, _asked(request, computer, asked, asked.shell), offsets)
        async with contextlib.aclosing(events):
            async for event in events:
                if isinstance(event, CommandEvent):
                    for one in self._last_events(computer, event.result, offsets) if event.result else [event]:
                        yield one

    @handles("commands.follow")
    async def follow(self, request: Request, computer: Computer, asked: FollowCommand) -> AsyncIterator[CommandEvent]:
        offsets = [asked.stdout_offset, asked.stderr_offset]
        if command := self._in_flight(computer, asked.request_id):
            async with contextlib.aclosing(_live(command, offsets, paces=False)) as events:
                async for event in events:
                    if isinstance(event, CommandEvent):
                        yield event
            await command.until_settled()
        for event in self._last_events(computer, self._status(computer, asked.request_id), offsets):
            yield event

    def _last_events(self, computer: Computer, result: CommandResult, offsets: list[int]) -> list[CommandEvent]:
        return [*map(CommandEvent, self._history.chunks(computer.id, result, offsets)), CommandEvent(result=result)]

    @handles("commands.input", accepts_itself=True)  # It is part of a command that has been accepted.
    async def write_input(self, request: Request, computer: Computer, asked: CommandInput) -> InputTaken:
        if (command := self._in_flight(computer, asked.request_id)) and (guest := await command.until_sent()):
            with contextlib.suppress(GuestLost, NotFoundError):
                return InputTaken(await runner.write(guest, command.key, asked.offset, asked.data, asked.end))
        return InputTaken(False)

    def _status(self, computer: Computer, request_id: str) -> CommandResult:
        request_id = request_id.lower()
        if command := self._in_flight(computer, request_id):
            return CommandResult(request_id, "accepted" if command.state in BEFORE_SENDING else "running", None)
        return self._history.find(computer.id, request_id, None) or CommandResult(request_id, "unknown", None)

    @handles("commands.status")
    async def status(self, request: Request, computer: Computer, asked: CommandReference) -> CommandResult:
        if command := self._in_flight(computer, asked.request_id):
            await _renew_if_running(command)
        return self._status(computer, asked.request_id)

    @handles("commands.cancel")
    async def cancel(self, request: Request, computer: Computer, asked: CommandReference) -> CommandResult:
        request_id = asked.request_id.lower()
        cancelling = self._runner.tasks.spawn(self._cancel(computer, request_id))
        if (await asyncio.wait([cancelling], timeout=10))[0]:
            cancelling.result()
        return self._status(computer, request_id)

    async def _cancel(self, computer: Computer, request_id: str) -> None:
        """A cancel can overtake its command, which can then arrive while the cancel is being recorded."""
        while not computer.deleted:
            if command := self._in_flight(computer, request_id):
                await command.cancel()
                if command.stalled:
                    return
            elif self._history.find(computer.id, request_id, None):
                return
            else:
                await self._runner.ledger.transact(lambda db: forbid(db, computer.id, request_id))

    @handles("commands.list")
    async def list_commands(self, request: Request, computer: Computer, asked: ListCommands) -> CommandList:
        page = self._history.page(computer.id, asked)
        for place, record in enumerate(page.commands):
            if (command := self._in_flight(computer, record.request_id)) and command.state in BEFORE_SENDING:
                page.commands[place] = msgspec.structs.replace(record, status="accepted")
        return page

    async def liveness(self, computer: Computer, request_id: str) -> Liveness:
        command = self._in_flight(computer, request_id)
        if command and command.holder and (report := await runner.look(command.holder, command.key)):
            return "exited" if report.ended else "running"
        with contextlib.suppress(InvalidRequestError):
            if (result := self._history.find(computer.id, request_id, None)) and result.status in (
                "succeeded",
                "failed",
            ):
                return "exited"
        return "uncertain"

    async def cancel_all(self, computer: Computer, guest: Guest) -> None:
        in_flight = self._open[computer].in_flight.values()
        await asyncio.gather(*[command.cancel() for command in in_flight if command.guest is guest])

    async def adopt_all(self) -> None:
        computers = self._computers.by_id()
        for computer_id, asked in self._history.unfinished():
            computer = computers[computer_id]
            command = Command(self._runner, computer, self._open[computer], asked)
            command.adopt(computer.guests.get(asked.backend_id))
            command.linger()


def _named(asked: CommandRequest) -> str | None:
    if asked.shell in FRESH_SHELLS:
        raise InvalidRequestError(f"A named shell cannot be called {asked.shell!r}. Choose another name.")
    return asked.shell


def _asked(request: Request, computer: Computer, asked: CommandRequest, shell: str) -> Asked:
    """`shell` is one of the fresh ones, or a name."""
    budget, backend_id = request.principal.budget, computer.route(asked.backend)
    whole = isinstance(asked, StreamRequest) and asked.whole_budget and asked.timeout_ms is None
    timeout_ms = budget.maximum_time_ms if whole else budget.timeout(asked.timeout_ms)
    time = whole or asked.timeout_ms or DEFAULT_TIMEOUT_MS
    login = isinstance(asked, StreamRequest) and asked.login
    if login and shell not in FRESH_SHELLS:
        raise InvalidRequestError("`login` is for a fresh shell. In a named one, run `. ~/.profile`.")
    digest = digest_of(shell, asked.command, asked.cwd, backend_id, time, *filter(None, [asked.user, login]))
    session, program = (None, shell) if shell in FRESH_SHELLS else (f"shell:{shell}", "auto")
    request_id = (asked.request_id or mint_request_id()).lower()
    return Asked(
        request_id, digest, asked.command, asked.cwd, backend_id, timeout_ms, session, program, asked.user, login=login
    )


async def _renew_if_running(command: Command) -> None:
    if (hooks := command.hooks) and command.holder:
        report = await runner.look(command.holder, command.key)
        if report and not report.ended:
            await hooks.renew()


async def _live(command: Command, offsets: list[int], paces: bool) -> AsyncGenerator[CommandEvent | bytes, None]:
    command.hold()
    try:
        if guest := await command.until_sent():
            yield CommandEvent()
            async with contextlib.aclosing(runner.follow(guest, command.key, offsets, paces)) as output:
                async for index, offset, data in output:
                    yield CommandEvent(OutputChunk(STREAMS[index], offset, data)) if index < len(STREAMS) else data
    except (GuestLost, NotFoundError):
        pass
    except (GeneratorExit, asyncio.CancelledError):
        if paces:
            command.linger()
        raise
    finally:
        command.let_go()

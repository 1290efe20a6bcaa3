"""The operations of the code interpreter. A cell is a command in a session, with a third stream for what it shows."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from hutch.channel import actions, headers
from hutch.contract.code import (
    DEFAULT_CELL_TIMEOUT_MS,
    CodeContext,
    CodeError,
    CodeEvent,
    CodeResult,
    RunCode,
    StreamCode,
)
from hutch.contract.commands import CommandReference, CommandResult
from hutch.contract.errors import InvalidRequestError
from hutch.contract.ids import mint_request_id
from hutch.contract.shape import Empty
from hutch.host.computers.computer import Computer
from hutch.host.computers.link import Done
from hutch.host.core.admission import digest_of
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request
from hutch.host.jobs.commands import shown
from hutch.host.jobs.commands.history import Asked, History
from hutch.host.jobs.commands.operations import Commands

_ENDED_BY = {124: "Timeout", 130: "Interrupted"}


class Cells:
    def __init__(self, commands: Commands, history: History) -> None:
        self._commands, self._history = commands, history

    def _asked(self, request: Request, computer: Computer, asked: RunCode) -> Asked:
        if request.carriage and (request.carriage.stdin is not None or request.carriage.open_stdin):
            raise InvalidRequestError("A cell has no stdin. Write the input to a file, or run a command.")
        budget, backend_id = request.principal.budget, computer.route(asked.backend)
        timeout_ms = budget.timeout(asked.timeout_ms or min(DEFAULT_CELL_TIMEOUT_MS, budget.maximum_time_ms))
        session = f"{asked.language}:{asked.context}"
        time = asked.timeout_ms or DEFAULT_CELL_TIMEOUT_MS
        digest = digest_of(session, asked.code, asked.cwd, backend_id, time, asked.user, asked.start_in)
        request_id = (asked.request_id or mint_request_id()).lower()
        return Asked(
            request_id, digest, asked.code, asked.cwd, backend_id, timeout_ms, session, "bash", asked.user,
            start_in=asked.start_in,
        )  # fmt: skip

    def _result(self, computer: Computer, result: CommandResult) -> CodeResult:
        if (output := result.output) is None:
            return CodeResult(result.request_id, result.status, "", "", [], None, False, False)
        seen = self._history.shown(computer.id, result.request_id)
        error = seen.error
        if output.status == "cancelled":
            said = output.stderr.rstrip("]\n").rpartition("[hutch: ")[2]
            error = CodeError(_ENDED_BY[output.exit_code], said, error.traceback if error else "")
        elif output.exit_code and not error:
            error = CodeError("Exit", f"exit code {output.exit_code}", "")
        return CodeResult(
            result.request_id, result.status, output.stdout, output.stderr, seen.results, error, output.truncated,
            seen.restarted,
        )  # fmt: skip

    @handles("code.run", accepts_itself=True)
    async def run(self, request: Request, computer: Computer, asked: RunCode) -> CodeResult:
        return self._result(
            computer, await self._commands.run(request, computer, self._asked(request, computer, asked))
        )

    @handles("code.stream", accepts_itself=True)
    async def stream(self, request: Request, computer: Computer, asked: StreamCode) -> AsyncIterator[CodeEvent]:
        offsets = [asked.stdout_offset, asked.stderr_offset, *([] if asked.language == "bash" else [0])]
        reader, sent = shown.Reader(), asked.results_seen
        events = self._commands.run_live(request, computer, self._asked(request, computer, asked), offsets)
        async with contextlib.aclosing(events):
            async for event in events:
                if isinstance(event, bytes):
                    reader.feed(event)
                    for form in reader.results[sent:]:
                        sent += 1
                        yield CodeEvent(shown=form)
                elif event.result:
                    result = self._result(computer, event.result)
                    for chunk in self._history.chunks(computer.id, event.result, offsets):
                        yield CodeEvent(chunk)
                    for form in result.results[sent:]:
                        yield CodeEvent(shown=form)
                    yield CodeEvent(result=result)
                else:
                    yield CodeEvent(event.chunk)

    @handles("code.status")
    async def status(self, request: Request, computer: Computer, asked: CommandReference) -> CodeResult:
        return self._result(computer, await self._commands.status(request, computer, asked))

    @handles("code.interrupt")
    async def interrupt(self, request: Request, computer: Computer, asked: CodeContext) -> Empty:
        cells = self._commands.in_session(computer, computer.route(asked.backend), f"{asked.language}:{asked.context}")
        await asyncio.gather(*[cell.cancel() for cell in reversed(cells)])  # The last first, or it would start.
        return Empty()

    @handles("code.reset")
    async def reset(self, request: Request, computer: Computer, asked: CodeContext) -> Empty:
        if (backend_id := computer.route(asked.backend)) in computer.guests:
            header = headers.SessionName(session=f"{asked.language}:{asked.context}")
            await (await computer.link(backend_id)).call(actions.SESSIONS_CLOSE, header, Done)
        return Empty()

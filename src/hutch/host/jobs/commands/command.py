"""A command as a job: it is sent and awaited in one request, and its result is bounded and kept in the history."""

import asyncio
import contextlib
import sqlite3
from collections.abc import Awaitable

import msgspec

from hutch.channel import headers
from hutch.contract.commands import CommandOutput, CommandResult, Truncation
from hutch.contract.errors import HutchError
from hutch.contract.history import HistoryReason
from hutch.contract.seam import Carriage
from hutch.contract.text import bounded_stream
from hutch.host.computers.computer import Computer
from hutch.host.computers.guest import Guest
from hutch.host.computers.link import PATIENCE
from hutch.host.jobs import runner
from hutch.host.jobs.commands import history, shown, transcripts
from hutch.host.jobs.commands.transcripts import STREAMS
from hutch.host.jobs.job import Job
from hutch.host.jobs.lifecycle import Event, State, Write, is_final
from hutch.host.jobs.runner import Report, Runner
from hutch.host.steps.recording import OpenStep, Status

_CHECK_SECONDS = 2
_TRIM_EVERY_BYTES = 4 * 1024 * 1024
_LINGER_SECONDS = 30


class OpenCommands:
    """What the host keeps in memory of one Computer's commands."""

    def __init__(self) -> None:
        self.in_flight: dict[str, Command] = {}
        """Those with no recorded end, by request id."""
        self.lingering: dict[str, Command] = {}
        """Those whose stream was cut and may come back, for output that only their guest has."""
        self.bytes_since_trim = _TRIM_EVERY_BYTES  # Due at once, or hosts that each do little would never trim.


class Command(Job):
    hook_kind = "exec"

    def __init__(
        self, runner: Runner, computer: Computer, commands: OpenCommands, asked: history.Asked, streamed: bool = False
    ) -> None:
        super().__init__(runner, computer, asked.request_id, commands.in_flight)
        self.asked, self.user = asked, asked.user
        self._commands, self._streamed = commands, streamed
        self._began = runner.clock.now_ms()
        self._output = history.CANCELLED_UNSTARTED
        self._shown = self._transcript = b""
        self._ended_by_sleep = False
        self._lingering: asyncio.Task[None] | None = None

    def check(self, guest: Guest) -> None:
        if self.asked.session:
            guest.require_release(2, "named shells and code contexts")
        if self.asked.login:
            guest.require_release(2, "`login`")

    async def prepare(self) -> None:
        if self.computer.plan.steps:
            asked = self.asked
            language, _, name = (asked.session or "shell:").partition(":")
            is_cell = language != "shell"
            given = {"language": language, "context": name} if is_cell else {"shell": name or asked.shell}
            more = {"cwd": asked.cwd, "user": asked.user, "backend": asked.backend_id, **given}
            step = OpenStep(self.key, "cell" if is_cell else "command", asked.command, more, self.key)
            await self.runner.steps.begin(self.computer, step)

    async def send(self, guest: Guest, carriage: Carriage | None) -> Event:
        asked = self.asked
        header = headers.StartJob(
            key=self.key, kind="command", shell=asked.shell, command=asked.command, cwd=asked.cwd,
            timeoutMs=asked.timeout_ms, hold=self._streamed, until="ended", user=self.user,
        )  # fmt: skip
        if asked.session:
            header["session"] = asked.session
        if asked.login:
            header["login"] = True
        if asked.start_in:
            header["startIn"] = asked.start_in
        return await self._until_ended(guest, self.runner.start(self.computer, guest, header, carriage, None))

    async def wait(self, guest: Guest) -> Event:
        return await self._until_ended(guest, runner.wait(guest, self.key, "ended"))

    async def _until_ended(self, guest: Guest, answer: Awaitable[tuple[Report, bytes]]) -> Event:
        """The guest keeps the time, which stands still during a snapshot. Past the timeout, the guest is watched."""
        watching: list[asyncio.Task[None]] = []
        overdue = asyncio.get_running_loop().call_later(
            self.asked.timeout_ms / 1000 + _CHECK_SECONDS,
            lambda: watching.append(self.runner.tasks.spawn(self._watch_guest(guest))),
        )
        try:
            report, heads = await answer
            seen = await self._fetch_shown(guest, report)
        finally:
            overdue.cancel()
            for task in watching:
                task.cancel()
        return await self._ended(guest, report, heads, seen)

    async def _watch_guest(self, guest: Guest) -> None:
        """End a guest that has hung, or that answers and yet never ends the command."""
        seconds_left = self.asked.timeout_ms / 1000 + PATIENCE
        while seconds_left > 0:
            await asyncio.shield(self.runner.tasks.spawn(guest.end_if_hung()))
            await asyncio.sleep(_CHECK_SECONDS)
            if guest.linked and not (guest.paused or self.computer.lock.locked()):
                seconds_left -= _CHECK_SECONDS
        await guest.recover("a command that it did not end")

    async def _ended(self, guest: Guest, report: Report, heads: bytes, seen: shown.Reader) -> Event:
        two_streams = len(report.totals[:2]) == len(report.kept) == len(report.files) == 2
        if report.exit_code is None or not two_streams or sum(report.kept) != len(heads):
            await guest.end()
            return Event.GUEST_LOST
        _, remarks = await self.runner.bring_back(self.computer, guest)
        if self.asked.session:
            remarks = [*remarks, *self._hear_of_session(report, seen, self.asked.session)]
        if report.exit_code:
            remarks = [*remarks, *self.runner.egress.remarks(self.computer, self._began)]
        self.report, self._output = report, _output(report, heads, self.asked.timeout_ms, remarks)
        self._ended_by_sleep = guest.stopping and report.reason == "cancelled"
        self._transcript = await transcripts.fetch(guest, self.key, report, self._output)
        return Event.GUEST_FINISHED

    async def _fetch_shown(self, guest: Guest, report: Report) -> shown.Reader:
        reader = shown.Reader()
        if self.asked.session and any(report.totals[2:]):
            async with contextlib.aclosing(runner.follow(guest, self.key, [*report.totals[:2], 0], False)) as pieces:
                async for _, offset, data in pieces:
                    reader.feed(data)
                    if offset + len(data) >= min(report.totals[2], shown.MAX_BYTES):
                        break
        return reader

    def _hear_of_session(self, report: Report, reader: shown.Reader, session: str) -> list[str]:
        """Keep what a cell has shown. Returns the line that says so if the session had to start afresh."""
        language, _, name = session.partition(":")
        restarted = report.fresh
        with contextlib.suppress(HutchError):  # A ledger that cannot be read must not cost the result.
            restarted = restarted and history.used_before(self.runner.ledger, self.computer.id, self.asked)
        if language != "shell":
            self._shown = msgspec.json.encode(shown.Shown(reader.results, reader.error, restarted))
        what = f"the shell {name!r}" if language == "shell" else f"the {language} context {name!r}"
        return [f"{what} was started afresh for this, so its earlier folder and variables are gone"] * restarted

    def record(self, db: sqlite3.Connection, write: Write) -> None:
        computer_id, now = self.computer.id, self.runner.clock.now_ms()
        if write is Write.INSERT:
            history.insert(db, computer_id, self.asked, now)
        elif write is Write.REMOVE:
            history.remove(db, computer_id, self.key)
            if self.cancelled.is_set():  # Or the caller that is waiting for it would start it now.
                history.forbid(db, computer_id, self.key)
        elif write is Write.LOSS:
            history.end(db, computer_id, self._result(), "lost", now)
        else:
            reason = self.report.reason if self.report else "cancelled"
            why: HistoryReason = "sleep" if self._ended_by_sleep else "exit" if reason == "refused" else reason
            history.end(db, computer_id, self._result(self._output), why, now, self._transcript)
            if self._shown:
                history.keep_shown(db, computer_id, self.key, self._shown)

    def _result(self, output: CommandOutput | None = None) -> CommandResult:
        if output is None:
            return CommandResult(self.key, "unknown", None)
        return CommandResult(self.key, "succeeded" if output.status == "completed" else "failed", output)

    def moved(self) -> None:
        super().moved()
        if self.computer.plan.steps and is_final(self.state):
            self._end_step()
        if self.state in (State.FINISHED, State.CANCELLED):
            commands, computer_id = self._commands, self.computer.id
            size = len(self.asked.command) + len(msgspec.json.encode(self._output)) + len(self._shown)
            commands.bytes_since_trim += size + len(self._transcript) + 4096
            if commands.bytes_since_trim > _TRIM_EVERY_BYTES:
                commands.bytes_since_trim = 0
                self.runner.tasks.spawn(self.runner.ledger.transact(lambda db: history.trim(db, computer_id)))

    def _end_step(self) -> None:
        if self.state in (State.UNSTARTED, State.LOST):
            self.runner.steps.end(self.computer, self.key, "unknown" if self.state is State.LOST else None)
        else:
            status: Status = "succeeded" if self._output.status == "completed" else "failed"
            self.runner.steps.end(self.computer, self.key, status, exit_code=self._output.exit_code)

    async def result(self) -> CommandResult | None:
        """Wait for the end. None means that it was recorded by an earlier host and never started."""
        await self.until_settled()
        if self.error:
            raise self.error
        if self.stalled:
            advice = "The command has ended: send the same request id again for its result."
            raise type(self.stalled)(f"{self.stalled.message} {advice}")
        if self.state is State.UNSTARTED:
            return None
        return self._result(None if self.state is State.LOST else self._output)

    async def cancel(self) -> None:
        """Returns once its end is on disk, or cannot be put there now."""
        self.cancelled.set()
        await self.end_in_guest()
        await self.until_settled()

    def linger(self) -> None:
        """Have the guest keep the output for as long as a client goes on retrying."""
        if self._lingering:
            self._lingering.cancel()
        else:
            self._commands.lingering[self.key] = self
            self.hold()
        self._lingering = self.runner.tasks.spawn(self._stop_lingering())

    async def _stop_lingering(self) -> None:
        await self.runner.clock.sleep(_LINGER_SECONDS)
        self._lingering = None
        self._commands.lingering.pop(self.key, None)
        self.let_go()


def _output(report: Report, heads: bytes, timeout_ms: int, remarks: list[str]) -> CommandOutput:
    code, remark = {
        "timeout": (124, f"timed out after {timeout_ms} ms"),
        "cancelled": (130, "cancelled"),
        "out_of_memory": (report.exit_code, "a process was killed: the Computer ran out of memory"),
    }.get(report.reason, (report.exit_code, ""))
    notes = "", "".join(f"[hutch: {line}]\n" for line in (*remarks, remark) if line)
    texts, cuts = [], []
    for n, head in enumerate((heads[: report.kept[0]], heads[report.kept[0] :])):
        text, kept = bounded_stream(STREAMS[n], head, report.totals[n], report.files[n], notes[n])
        texts.append(text)
        if kept is not None:
            cuts.append(Truncation(STREAMS[n], kept, report.totals[n]))
    if report.reason in ("timeout", "cancelled"):
        return CommandOutput("cancelled", code or 0, texts[0], texts[1], cuts or False)
    return CommandOutput("failed" if code else "completed", code or 0, texts[0], texts[1], cuts or False)

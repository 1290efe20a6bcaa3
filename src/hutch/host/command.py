"""The life of one command.

| from     | when                                           | to                  | on disk first    |
|----------|------------------------------------------------|---------------------|------------------|
| nothing  | its guest answers, and `accept` agrees         | accepted            | the request id   |
| accepted | it is sent to the guest                        | running             |                  |
| accepted | the sync or the `open` hook fails              | nothing             | the row's removal|
| accepted | it is cancelled                                | failed              | the result       |
| running  | the guest reports its end                      | succeeded or failed | the result       |
| running  | the guest is lost                              | unknown             | that it was lost |
| running  | an adopted guest has never heard of it         | nothing             | the row's removal|

Only "nothing" can be run again. The last row is safe because a guest forgets a job only after its result is on disk.
"""

import asyncio
import contextlib
from typing import Any

import msgspec

from hutch.contract.commands import CommandOutput, CommandResult, CommandStatus, StreamName, Truncation
from hutch.contract.errors import HutchError, NotFoundError
from hutch.contract.ids import now_ms
from hutch.contract.seam import CloseReason, Invocation
from hutch.contract.text import bounded_stream
from hutch.host import egress, history, jobs, workspace
from hutch.host.computer import Computer
from hutch.host.guest import Guest, GuestLost
from hutch.host.ledger import Statement
from hutch.host.link import PATIENCE
from hutch.host.request import Request
from hutch.host.seam import Lease

STREAMS: tuple[StreamName, StreamName] = ("stdout", "stderr")
_CANCELLED_UNSTARTED = jobs.Report(True, True, 130, "cancelled", [0, 0], [0, 0], [None, None])
_TRIM_BYTES = 4 * 1024 * 1024
_LINGER_SECONDS = 30


class InFlight(dict[str, "Command"]):
    """A Computer's commands that have no recorded end, by request id."""

    def __init__(self, computer: Computer) -> None:
        super().__init__()
        self.bytes_until_trim = -_TRIM_BYTES  # Due at once, or hosts that each do little would never trim.
        self.lingering: dict[str, Command] = {}
        """Those whose stream may come back, for output that only their guest has."""


class Command:
    def __init__(self, computer: Computer, request_id: str, digest: bytes, timeout_ms: int) -> None:
        self.computer, self.id, self.digest, self.timeout_ms = computer, request_id, digest, timeout_ms
        self.guest: Guest | None = None
        self.lease: Lease | None = None
        self.running = False
        self.dispatched = asyncio.Event()
        """Set once the guest has been sent the command, or never will be."""
        self._began = now_ms()
        self._cancelled = asyncio.Event()
        self._followers = 0
        self._lingering: asyncio.Task[None] | None = None
        self._settled = asyncio.Event()
        self._outcome: CommandResult | BaseException | None = None
        self._unrecorded: HutchError | None = None
        self._where = "computer = ? AND request = ?", (computer.id, history.packed(request_id))
        computer.part(InFlight)[request_id] = self

    async def result(self) -> CommandResult | None:
        """Wait for the end. None means that it was recorded by an earlier host and never started."""
        await self._settled.wait()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        if self._unrecorded:
            advice = "The command has run: send the same request id again for its result."
            raise type(self._unrecorded)(f"{self._unrecorded.message} {advice}")
        return self._outcome

    async def run(self, request: Request, backend_id: str, header: dict[str, Any]) -> None:
        try:
            self._outcome = await self._run(request, backend_id, header)
        except Exception as error:
            self._outcome = error
        self._settle()

    async def _run(self, request: Request, backend_id: str, header: dict[str, Any]) -> CommandResult:
        computer = self.computer
        lease = Lease(computer.core, computer.id, Invocation(self.id, "exec"), request.context)
        guest = self.guest = await computer.guest(backend_id)
        await request.accept()
        insert = (
            "INSERT INTO commands (computer, request, number, digest, command, cwd, backend, timeout_ms, status, "
            "started_at) VALUES (?1, ?2, (SELECT coalesce(max(number), 0) + 1 FROM commands WHERE computer = ?1), "
            "?, ?, ?, ?, ?, 'running', ?)"
        )
        row = *self._where[1], self.digest, header["command"], header["cwd"], backend_id, self.timeout_ms, now_ms()
        await computer.core.ledger.write((insert, row), *lease.begin())
        computer.part(InFlight).bytes_until_trim -= len(header["command"])
        self.lease = lease
        try:
            if guest.attached:
                await workspace.push(guest, self._cancelled)
            carriage = await lease.open(request.carriage)
        except Exception:
            await self._record("refused_start", (f"DELETE FROM commands WHERE {self._where[0]}", self._where[1]))
            raise
        if self._cancelled.is_set():
            return await self._finish(_CANCELLED_UNSTARTED, b"", [])
        header |= {"key": self.id, "kind": "command", "timeoutMs": self.timeout_ms, "until": "ended"}
        self.running = True
        self.dispatched.set()
        result = await self._collect(guest, jobs.start(guest, header, carriage, self.timeout_ms / 1000 + PATIENCE))
        assert result, "only an adopted command can turn out never to have started"
        return result

    async def adopt(self, guest: Guest | None) -> None:
        """Take over a command that an earlier host left running."""
        self.guest, self.running = guest, True
        self.dispatched.set()
        if guest is None:
            self._outcome = await self._lose()
        else:
            self.linger()
            header, patience = {"key": self.id, "until": "ended"}, self.timeout_ms / 1000 + PATIENCE
            waiting = jobs.insist(guest, "spawn-process", "jobs.wait", header, jobs.Report, b"", patience)
            self._outcome = await self._collect(guest, waiting, adopted=True)
        self._settle()

    async def _collect(self, guest: Guest, ending: Any, adopted: bool = False) -> CommandResult | None:
        try:
            report, heads = await ending
        except (GuestLost, HutchError) as error:
            if adopted and isinstance(error, NotFoundError):
                self.running = False  # Its id may be run now, and that job is not this one's to release.
                await self._record("unknown", (f"DELETE FROM commands WHERE {self._where[0]}", self._where[1]))
                return None
            return await self._lose()
        sizes_agree = len(report.totals) == len(report.kept) == len(report.files) == 2 and sum(report.kept) == len(
            heads
        )
        if report.exit_code is None or not sizes_agree:
            await guest.end()
            return await self._lose()
        return await self._finish(report, heads, (await jobs.bring_back(guest))[1])

    async def _finish(self, report: jobs.Report, heads: bytes, remarks: list[str]) -> CommandResult:
        if report.exit_code:
            remarks = [*remarks, *egress.remarks(self.computer, self._began)]
        output = _output(report, heads, self.timeout_ms, remarks)
        status: CommandStatus = "succeeded" if output.status == "completed" else "failed"
        refused = report.reason == "refused"
        stored = msgspec.json.encode(output)
        columns = "status = ?, exit_code = ?, reason = ?, ended_at = ?, output = ?"
        update = f"UPDATE commands SET {columns} WHERE {self._where[0]}"
        row = status, output.exit_code, "exit" if refused else report.reason, now_ms(), stored, *self._where[1]
        await self._record("refused_start" if refused or not self.running else "native_exit", (update, row))
        in_flight = self.computer.part(InFlight)
        in_flight.bytes_until_trim -= len(stored) + 4096
        if in_flight.bytes_until_trim < -_TRIM_BYTES:
            in_flight.bytes_until_trim = 0
            self.computer.core.spawn(self.computer.core.ledger.transact(lambda db: history.trim(db, self.computer.id)))
        return CommandResult(self.id, status, output)

    async def _lose(self) -> CommandResult:
        update = f"UPDATE commands SET status = 'unknown', reason = 'lost', ended_at = ? WHERE {self._where[0]}"
        await self._record("unknown", (update, (now_ms(), *self._where[1])))
        return CommandResult(self.id, "unknown", None)

    async def _record(self, reason: CloseReason, statement: Statement) -> None:
        def stall(error: HutchError) -> None:
            self._unrecorded = error
            self._settled.set()

        ending = self.lease.end(reason) if self.lease else []
        await self.computer.core.ledger.write_when_possible(statement, *ending, on_failure=stall)
        self._settled.clear()
        self._unrecorded = None
        if self.lease:
            await self.lease.close(reason)

    def _settle(self) -> None:
        del self.computer.part(InFlight)[self.id]
        self.computer.touch()
        self.dispatched.set()
        self._settled.set()
        self._release()

    def _release(self) -> None:
        if (
            self.guest
            and self.running
            and not self._followers
            and self.computer.part(InFlight).get(self.id) is not self
        ):
            self.guest.release(self.id)

    def __enter__(self) -> None:
        """While anyone follows its output, the guest is not told to forget it."""
        self._followers += 1

    def __exit__(self, *_: object) -> None:
        self._followers -= 1
        self._release()

    def linger(self) -> None:
        """Have the guest keep the output for as long as a client goes on retrying."""
        if self._lingering:
            self._lingering.cancel()
        else:
            self.computer.part(InFlight).lingering[self.id] = self
            self.__enter__()
        self._lingering = self.computer.core.spawn(self._stop_lingering())

    async def _stop_lingering(self) -> None:
        await asyncio.sleep(_LINGER_SECONDS)
        self._lingering = None
        self.computer.part(InFlight).lingering.pop(self.id, None)
        self.__exit__()

    async def cancel(self) -> None:
        """Returns once the guest has been told, which for one that is unreachable may take long."""
        self._cancelled.set()
        if self.guest and self.running:
            with contextlib.suppress(GuestLost, HutchError):
                await jobs.insist(
                    self.guest, "terminal-signal", "jobs.end", {"key": self.id}, jobs.Report, b"", PATIENCE
                )


def _output(report: jobs.Report, heads: bytes, timeout_ms: int, remarks: list[str]) -> CommandOutput:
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

"""The life of one process, for as long as its guest has more to say of it.

| from    | when                                          | to                              | the lease closes as |
|---------|-----------------------------------------------|---------------------------------|---------------------|
| nothing | its guest answers, and `accept` agrees        | recorded                        |                     |
| recorded| the sync or the `open` hook fails             | nothing                         | refused_start       |
| recorded| an adopted guest has never heard of it        | nothing                         |                     |
| recorded| the guest reports its exit                    | exited: pending, synced/unknown | native_exit         |
| recorded| the guest is lost                             | exited, with no code: unknown   | unknown             |
| pending | its last child lets go of the output          | synced                          |                     |
| pending | the guest is lost                             | unknown                         |                     |
"""

import asyncio
import contextlib
import sqlite3
from typing import Any

from hutch.contract.errors import HutchError, NotFoundError
from hutch.contract.ids import now_ms
from hutch.contract.processes import StartProcess
from hutch.contract.seam import CloseReason, Invocation
from hutch.host import jobs, logs, ports, process_records, workspace
from hutch.host.computer import Computer
from hutch.host.guest import Guest, GuestLost
from hutch.host.ledger import Statement
from hutch.host.link import PATIENCE
from hutch.host.request import Request
from hutch.host.seam import Lease


class Watched(dict[str, "Watch"]):
    """A Computer's processes that may be running or printing, by id."""

    def __init__(self, computer: Computer) -> None:
        super().__init__()


class Watch:
    def __init__(self, computer: Computer, row: dict[str, Any] | sqlite3.Row) -> None:
        self.computer, self.row = computer, dict(row)
        self.id: str = row["id"]
        self.guest: Guest | None = None
        self.lease: Lease | None = None
        self.refusal: Exception | None = None
        """Why it was not started."""
        self.started = asyncio.Event()
        """Set once the guest has it, or never will."""
        self.exited = asyncio.Event()
        """Set once its exit is on disk."""
        self.finished = asyncio.Event()
        self._remarks: list[str] = []
        computer.part(Watched)[self.id] = self

    async def run(self, request: Request, asked: StartProcess) -> None:
        try:
            try:
                guest, carriage = await self._admit(request)
            except Exception as error:
                self.refusal = error
                return
            header = {"key": self.id, "kind": "process", "shell": "auto", "command": asked.command, "cwd": asked.cwd}
            with contextlib.suppress(GuestLost, HutchError):  # The watch finds out what became of it.
                await jobs.start(guest, header, carriage, PATIENCE)
            self.started.set()
            await self._watch(guest, adopted=False)
        finally:
            self._finish()

    async def _admit(self, request: Request) -> tuple[Guest, Any]:
        computer, row = self.computer, self.row
        lease = Lease(computer.core, computer.id, Invocation(self.id, "process"), request.context)
        guest = self.guest = await computer.guest(row["backend"])
        await request.accept()
        await computer.core.ledger.transact(lambda db: process_records.insert(db, row, lease.begin()))
        self.lease = lease
        try:
            if guest.attached:
                await workspace.push(guest)
            return guest, await lease.open(request.carriage)
        except Exception:
            await self._record_end("refused_start", ("DELETE FROM processes WHERE id = ?", (self.id,)))
            raise

    async def adopt(self, guest: Guest | None) -> None:
        """Take over a process that an earlier host left running or pending."""
        self.guest = guest
        self.started.set()
        if self.row["ended_at"] is not None:
            self.exited.set()
        try:
            await (self._watch(guest, adopted=True) if guest else self._lose())
        finally:
            self._finish()

    async def _watch(self, guest: Guest, adopted: bool) -> None:
        try:
            if not await self._collect(guest, "ended"):
                await self._collect(guest, "drained")
            guest.release(self.id)
        except (GuestLost, HutchError) as error:
            if adopted and isinstance(error, NotFoundError) and not self.exited.is_set():
                await self._record_end("unknown", ("DELETE FROM processes WHERE id = ?", (self.id,)))
            else:
                await self._lose()

    async def _collect(self, guest: Guest, until: str) -> bool:
        """Wait for the guest's word, and record it with the log. Returns whether that is the last."""
        header = {"key": self.id, "until": until}
        report, _ = await jobs.insist(guest, "spawn-process", "jobs.wait", header, jobs.Report, b"", None)
        ended_at = now_ms()
        try:
            total, log = await logs.fetch(guest, self.id)
        except GuestLost:  # The exit was seen all the same.
            total, log, brought = 0, None, False
        else:
            brought, remarks = await jobs.bring_back(guest)
            self._remarks += remarks
            if report.drained:  # No more output will come, so these can be its last lines.
                notes = "".join(f"[hutch: {line}]\n" for line in self._remarks).encode()
                total, log = total + len(notes), (log or b"") + notes
        sync = "unknown" if not brought else "synced" if report.drained else "pending"
        update = (
            "UPDATE processes SET ended_at = coalesce(ended_at, ?), exit_code = ?, sync = ?, "
            "log_total = max(log_total, ?), log = coalesce(?, log) WHERE id = ?"
        )
        reason: CloseReason = "refused_start" if report.reason == "refused" else "native_exit"
        await self._record_end(reason, (update, (ended_at, report.exit_code, sync, total, log, self.id)))
        return bool(report.drained)

    async def _lose(self) -> None:
        update = "UPDATE processes SET ended_at = coalesce(ended_at, ?), sync = 'unknown' WHERE id = ?"
        await self._record_end("unknown", (update, (now_ms(), self.id)))

    async def _record_end(self, reason: CloseReason, statement: Statement) -> None:
        lease, self.lease = self.lease, None
        ending = lease.end(reason) if lease else []
        await self.computer.core.ledger.write_when_possible(statement, *ending, on_failure=lambda _: None)
        if lease:
            await lease.close(reason)
        if not self.exited.is_set():
            self.exited.set()
            self.computer.touch()
            if self.row["port"]:
                ports.released(self.computer, self.row["port"])

    def _finish(self) -> None:
        del self.computer.part(Watched)[self.id]
        for event in (self.started, self.exited, self.finished):
            event.set()

    async def look(self) -> jobs.Report | None:
        """What its guest says now. A report of its exit waits a little for that to be on disk."""
        report = await jobs.look(self.guest, self.id) if self.guest and self.started.is_set() else None
        if report.ended if report else self.guest is None or self.guest.gone:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for((self.finished if report and report.drained else self.exited).wait(), 5)
        return report

    async def kill(self, grace_ms: int) -> None:
        """Returns once its end is on disk, which for a guest that is unreachable may take long."""
        await self.started.wait()
        if self.guest and not self.finished.is_set():
            header = {"key": self.id, "graceMs": grace_ms}
            with contextlib.suppress(GuestLost, HutchError):
                await jobs.insist(self.guest, "terminal-signal", "jobs.end", header, jobs.Report, b"", PATIENCE)
        await self.exited.wait()
        with contextlib.suppress(TimeoutError):  # Something outside its tree may have been handed its output.
            await asyncio.wait_for(self.finished.wait(), 1)

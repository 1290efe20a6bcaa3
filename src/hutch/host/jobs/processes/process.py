"""A process as a job. Its exit is recorded at once, and its log again when its last child lets go of the output."""

import asyncio
import contextlib
import sqlite3
from collections.abc import Callable
from typing import Any

from hutch.channel import headers
from hutch.contract.errors import HutchError
from hutch.contract.processes import StartProcess
from hutch.contract.seam import Carriage
from hutch.host.computers.computer import Computer
from hutch.host.computers.guest import Guest
from hutch.host.computers.link import PATIENCE
from hutch.host.core.errors import GuestLost
from hutch.host.jobs import lifecycle, runner
from hutch.host.jobs.job import Job
from hutch.host.jobs.lifecycle import Event, State, Write
from hutch.host.jobs.processes import logs, records
from hutch.host.jobs.runner import Report, Runner


class ProcessJob(Job):
    hook_kind = "process"

    def __init__(
        self, runner: Runner, computer: Computer, open_jobs: dict[str, "ProcessJob"], row: dict[str, Any],
        release_port: Callable[[Computer, int], None], again: bool = False, asked: StartProcess | None = None,
    ) -> None:  # fmt: skip
        """With `again`, it has a record from an earlier boot, which this run takes over."""
        super().__init__(runner, computer, row["id"], open_jobs)
        self.row, self.again, self.user = row, again, row["user"]
        self.restart = records.restart_of(row)
        self._asked = asked or records.request_of(row)
        self._release_port = release_port if row["port"] and (again or row.get("ended_at") is None) else None
        self._exit: records.Exit
        self._remarks: list[str] = []

    @property
    def exited(self) -> bool:
        """It does not run, and the ledger says so."""
        return self.state is State.EXITED or lifecycle.is_final(self.state)

    def check(self, guest: Guest) -> None:
        if self.restart == "always":
            guest.require_release(2, '`restart="always"`')
        if self._asked and (self._asked.open_stdin or self._asked.terminal):
            guest.require_release(2, "input to a process")

    async def send(self, guest: Guest, carriage: Carriage | None) -> Event:
        row = self.row
        header = headers.StartJob(key=self.key, kind="process", shell="auto", command=row["command"], cwd=row["cwd"])
        header["restart"], header["user"] = self.restart == "always", self.user
        if self._asked and (self._asked.open_stdin or self._asked.terminal):
            header["input"] = "terminal" if self._asked.terminal else "pipe"
        with contextlib.suppress(HutchError):  # `wait` finds out what became of it.
            await self.runner.start(self.computer, guest, header, carriage, PATIENCE)
        return Event.GUEST_STARTED

    async def wait(self, guest: Guest) -> Event:
        report, _ = await runner.wait(guest, self.key, "drained" if self.exited else "ended")
        ended_at, last = self.runner.clock.now_ms(), report.drained or self.exited
        try:
            total, log = await logs.fetch(guest, self.key)
        except GuestLost:  # The exit was seen all the same.
            total, log, brought = 0, None, False
        else:
            brought, remarks = await self.runner.bring_back(self.computer, guest)
            self._remarks += remarks
            if last:
                notes = "".join(f"[hutch: {line}]\n" for line in self._remarks).encode()
                total, log = total + len(notes), (log or b"") + notes
        sync = "unknown" if not brought else "synced" if last else "pending"
        restarts, stopped = 0 if self.exited else report.restarts, report.reason == "cancelled"
        self.report, self._exit = report, records.Exit(ended_at, report.exit_code, sync, total, log, restarts, stopped)
        return Event.GUEST_FINISHED if last else Event.GUEST_EXITED

    def record(self, db: sqlite3.Connection, write: Write) -> None:
        now = self.runner.clock.now_ms()
        if write is Write.INSERT:
            boot = self.guest.generation if self.guest else ""
            if self.again:
                records.reopen(db, self.key, boot, now)
            else:
                records.insert(db, self.row | {"boot": boot})
        elif write is Write.REMOVE and self.restart and (self.again or self.state is State.ADOPTED):
            records.never_sent(db, self.key, now)
        elif write is Write.REMOVE:
            records.remove(db, self.key)
        elif write is Write.LOSS:
            records.lose(db, self.key, now)
        else:
            records.end(db, self.key, self._exit)

    def moved(self) -> None:
        super().moved()
        if self.exited and self._release_port:
            self._release_port(self.computer, self.row["port"])
            self._release_port = None

    async def look(self) -> Report | None:
        """What its guest says now. A report of its exit waits a little for that to be on disk."""
        report = await runner.look(self.guest, self.key) if self.guest and self.started else None
        lost = self.guest is None or self.guest.gone
        if (report and report.ended) or (not report and lost):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.until(lambda: self.exited and not (report and report.drained)), 5)
        return report

    async def kill(self, grace_ms: int) -> None:
        """Returns once its end is on disk, which for a guest that is unreachable may take long."""
        await self.until_started()
        await self.end_in_guest(grace_ms)
        await self.until(lambda: self.exited)
        with contextlib.suppress(TimeoutError):  # Something outside its tree may have been handed its output.
            await asyncio.wait_for(self.until_over(), 1)

"""A terminal as a job. It ends with its guest, so the guest holds the only record of it."""

from typing import Annotated

from msgspec import Meta

from hutch.channel import actions, headers
from hutch.contract.errors import HutchError
from hutch.contract.seam import Carriage
from hutch.contract.shape import Offset
from hutch.contract.terminals import MAX_TERMINALS, OpenTerminal
from hutch.host.computers.computer import Computer
from hutch.host.computers.guest import Guest
from hutch.host.core.errors import GuestLost
from hutch.host.jobs import runner
from hutch.host.jobs.job import Job
from hutch.host.jobs.lifecycle import Event
from hutch.host.jobs.runner import Report, Runner


class TerminalReport(Report, frozen=True, kw_only=True):
    key: Annotated[str, Meta(pattern=r"\Aterminal_[0-9a-f]{12}\Z")]
    command: Annotated[str, Meta(max_length=1024)] | None
    started_at: Offset
    columns: Offset
    rows: Offset


class TerminalJob(Job):
    recorded = False

    def __init__(
        self, runner: Runner, computer: Computer, key: str, open_jobs: dict[str, "TerminalJob"], asked: OpenTerminal
    ) -> None:
        super().__init__(runner, computer, key, open_jobs)
        self.opened: TerminalReport | None = None
        self.remarks: list[str] = []
        """About the files that it changed on an attached backend."""
        self._asked, self.user = asked, asked.user

    async def send(self, guest: Guest, carriage: Carriage | None) -> Event:
        asked, computer = self._asked, self.computer
        header = headers.StartTerminal(
            key=self.key, command=asked.command, cwd=asked.cwd, env=self.runner.environment(computer, guest, carriage),
            prompt=f"{computer.name}:$PWD$ ", columns=asked.columns, rows=asked.rows,
            startedAt=self.runner.clock.now_ms(), limit=MAX_TERMINALS, user=self.user,
        )  # fmt: skip
        try:
            self.opened, _ = await guest.call_until_answered(actions.TERMINALS_START, header, TerminalReport)
        except (GuestLost, HutchError) as error:
            self.error = error
            raise
        return Event.GUEST_STARTED

    async def wait(self, guest: Guest) -> Event:
        self.report, _ = await runner.wait(guest, self.key, "ended")
        _, self.remarks = await self.runner.bring_back(self.computer, guest)
        return Event.GUEST_FINISHED

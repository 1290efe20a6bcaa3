"""The operations on terminals."""

import contextlib
import os
from typing import Annotated

import msgspec
from msgspec import Meta

from hutch.channel import actions, headers
from hutch.contract.errors import BackendUnavailableError, ComputerProcessLimitError, InvalidRequestError, NotFoundError
from hutch.contract.shape import Empty, Reply
from hutch.contract.terminals import (
    MAX_TERMINAL_VIEWERS,
    MAX_TERMINALS,
    AttachTerminal,
    OpenTerminal,
    Terminal,
    TerminalList,
    TerminalReference,
)
from hutch.host.computers.computer import Computer, PerComputer
from hutch.host.computers.guest import Guest
from hutch.host.core.errors import GuestLost
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request
from hutch.host.jobs.runner import Report, Runner
from hutch.host.jobs.terminals.terminal import TerminalJob, TerminalReport
from hutch.host.jobs.terminals.viewer import Viewer

_FIRST_VIEWER_MS = 5000
"""A program's questions to its terminal are still put to a first viewer who comes this soon after its start."""


class _Survey(Reply, frozen=True):
    terminals: Annotated[list[TerminalReport], Meta(max_length=4 * MAX_TERMINALS)]


class _OpenTerminals:
    def __init__(self) -> None:
        self.jobs: dict[str, TerminalJob] = {}
        self.viewers: list[Viewer] = []
        """Of all of a Computer's terminals, in the order in which they last attached or typed."""
        self.unseen: dict[str, int] = {}
        """When each terminal was opened that is new and has had no viewer."""

    def count_viewers(self, key: str) -> int:
        return sum(viewer.key == key for viewer in self.viewers)


class Terminals:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._open = PerComputer(lambda _: _OpenTerminals())

    def _public(self, computer: Computer, backend_id: str, it: TerminalReport) -> Terminal:
        return Terminal(
            it.key, it.command, backend_id, it.columns, it.rows, "exited" if it.ended else "running", it.exit_code,
            self._open[computer].count_viewers(it.key), it.started_at,
        )  # fmt: skip

    def _job(self, computer: Computer, guest: Guest, key: str) -> TerminalJob:
        """One that an earlier host opened, or that has ended, is adopted when someone wants to hear of its end."""
        if (job := self._open[computer].jobs.get(key)) is None:
            job = TerminalJob(self._runner, computer, key, self._open[computer].jobs, OpenTerminal())
            job.adopt(guest)
        return job

    @handles("terminals.open")
    async def open_terminal(self, request: Request, computer: Computer, asked: OpenTerminal) -> Terminal:
        terminals, backend_id = self._open[computer], computer.route(asked.backend)
        job = TerminalJob(self._runner, computer, f"terminal_{os.urandom(6).hex()}", terminals.jobs, asked)
        job.begin(request, backend_id)
        await job.until_started()
        if job.opened is None:
            raise job.error or GuestLost("it ended")
        now = self._runner.clock.now_ms()
        terminals.unseen = {key: at for key, at in terminals.unseen.items() if at > now - _FIRST_VIEWER_MS}
        terminals.unseen[job.key] = now
        return self._public(computer, backend_id, job.opened)

    @handles("terminals.list")
    async def list_terminals(self, request: Request, computer: Computer, _: Empty) -> TerminalList:
        terminals = []
        for guest in list(computer.guests.values()):
            # An attached machine that is away must not hide the terminals of the others.
            with contextlib.suppress(*(BackendUnavailableError,) if guest.attached else ()):
                terminals += [self._public(computer, guest.backend_id, report) for report in await _survey(guest)]
        return TerminalList(sorted(terminals, key=lambda terminal: terminal.started_at))

    @handles("terminals.close")
    async def close_terminal(self, request: Request, computer: Computer, asked: TerminalReference) -> Terminal:
        guest, before = await _find(computer, asked.id)
        job, link = self._job(computer, guest, asked.id), await guest.link()
        report, _ = await link.call(actions.TERMINALS_HANG_UP, headers.JobKey(key=asked.id), Report)
        await job.until_over()
        after = msgspec.structs.replace(before, ended=report.ended, exit_code=report.exit_code)
        return self._public(computer, guest.backend_id, after)

    @handles("terminals.attach")
    async def attach(self, request: Request, computer: Computer, asked: AttachTerminal) -> Viewer:
        guest, report = await _find(computer, asked.id)
        terminals, total = self._open[computer], report.totals[0]
        if asked.offset > total:
            raise InvalidRequestError(f"`offset` is {asked.offset}, but the terminal has printed only {total} bytes.")
        if terminals.count_viewers(asked.id) >= MAX_TERMINAL_VIEWERS:
            raise ComputerProcessLimitError(
                f"The terminal has {MAX_TERMINAL_VIEWERS} viewers, which is the limit. Detach one."
            )
        fresh = terminals.unseen.pop(asked.id, 0) > self._runner.clock.now_ms() - _FIRST_VIEWER_MS and not report.ended
        job = self._job(computer, guest, asked.id)
        return Viewer(job, guest, terminals.viewers, asked.offset, live_from=0 if fresh else total)

    async def let_starts_finish(self, computer: Computer, guest: Guest) -> None:
        """So that whoever is opening one is told that it opened, and not that the guest was lost."""
        for job in [job for job in self._open[computer].jobs.values() if job.guest is guest]:
            await job.until_started()


async def _survey(guest: Guest) -> list[TerminalReport]:
    try:
        link = await guest.link()
    except GuestLost:
        return []
    return (await link.call(actions.TERMINALS_SURVEY, headers.Empty(), _Survey))[0].terminals


async def _find(computer: Computer, key: str) -> tuple[Guest, TerminalReport]:
    for guest in sorted(computer.guests.values(), key=lambda guest: guest.attached):
        for report in await _survey(guest):
            if report.key == key:
                return guest, report
    raise NotFoundError(f"{computer.name} has no terminal {key!r}; none outlasts a sleep. List them, or open one.")

"""The operations on processes. A scope and a request id find their one process, or make it."""

import asyncio
import contextlib
import sqlite3
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, Literal

from hutch.channel import actions, headers
from hutch.contract.errors import (
    ComputerPortConflictError,
    ComputerProcessLimitError,
    ComputerProcessNotFoundError,
    InvalidRequestError,
    RequestConflictError,
)
from hutch.contract.ids import mint_process_id
from hutch.contract.limits import MAX_COMPUTER_PROCESSES, MAX_RUNNING_PROCESSES
from hutch.contract.processes import (
    FollowLogs,
    ListProcesses,
    Process,
    ProcessKilled,
    ProcessList,
    ProcessLogs,
    ProcessReference,
    ProcessWaited,
    ReadLogs,
    ScopeList,
    StartProcess,
    WaitForProcess,
)
from hutch.contract.seam import Liveness
from hutch.contract.shape import Empty, Reply, encode, without_added
from hutch.host.computers import restarts
from hutch.host.computers.computer import Computer, PerComputer
from hutch.host.computers.guest import Guest
from hutch.host.computers.registry import Computers
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request
from hutch.host.jobs.lifecycle import Event, State
from hutch.host.jobs.processes import logs
from hutch.host.jobs.processes.process import ProcessJob
from hutch.host.jobs.processes.records import ProcessRecords, restart_of
from hutch.host.jobs.processes.restarter import Restarter
from hutch.host.jobs.runner import Report, Runner
from hutch.host.network.ports import Ports

_GRACE_MS = 3000
_SLEEP_GRACE_MS = 1000


class _Listening(Reply, frozen=True):
    listening: bool


class Processes:
    def __init__(self, runner: Runner, records: ProcessRecords, ports: Ports, computers: Computers) -> None:
        self._runner, self._records, self._ports, self._computers = runner, records, ports, computers
        self._open: PerComputer[dict[str, ProcessJob]] = PerComputer(lambda _: {})
        """Those that may be running or printing, by id."""
        self._restarter = Restarter(runner, records, ports, self._open)
        self.restart_all = self._restarter.start_all

    def _admit(self, request: Request, computer: Computer, asked: StartProcess) -> str:
        """The id of the request's process. There is no `await` between looking for it and claiming it."""
        scope, jobs = asked.request_scope, self._open[computer]
        backend_id = computer.route(asked.backend)
        digest = restarts.digest(asked, backend_id)
        if asked.request_id is not None:
            same = (
                job.row for job in jobs.values() if (job.row["scope"], job.row["request"]) == (scope, asked.request_id)
            )
            known: Any = next(same, None) or self._records.by_request(computer.id, scope, asked.request_id)
            if known and known["digest"] != digest:
                raise RequestConflictError(
                    "This `requestId` started a process with another input. Use a new id for this."
                )
            if known:
                return str(known["id"])
        self._check_room(computer, asked)
        if (asked.open_stdin or asked.terminal) and request.carriage and request.carriage.stdin is not None:
            raise InvalidRequestError("A process with open input cannot have `stdin` too. Write that once it runs.")
        if asked.restart:
            _check_can_restart(request, computer, backend_id)
        row = {"id": mint_process_id(), "computer": computer.id, "scope": scope, "request": asked.request_id}
        row |= {"digest": digest, "command": asked.command, "cwd": asked.cwd, "port": asked.port}
        row |= {"backend": backend_id, "user": asked.user, "started_at": self._runner.clock.now_ms()}
        row |= (
            {"restart": encode(without_added(asked)), "context": encode(request.context)}
            if asked.restart
            else {"restart": None}
        )
        job = ProcessJob(self._runner, computer, jobs, row, self._ports.release, asked=asked)
        job.begin(request, backend_id)
        self._restarter.keep_up(job)
        return job.key

    def _check_room(self, computer: Computer, asked: StartProcess) -> None:
        rows = {row["id"]: dict(row) for row in self._records.restarted(computer.id)}  # They run at the next wake.
        running = (rows | {job.key: job.row for job in self._open[computer].values() if not job.exited}).values()
        if sum(row["scope"] == asked.request_scope for row in running) >= MAX_RUNNING_PROCESSES:
            raise ComputerProcessLimitError(
                f"{MAX_RUNNING_PROCESSES} processes are running in this scope. Kill one first."
            )
        if len(running) >= MAX_COMPUTER_PROCESSES:
            raise ComputerProcessLimitError(f"{MAX_COMPUTER_PROCESSES} processes are running here. Kill one first.")
        if asked.port is not None:
            self._ports.check_admissible(computer, asked.port)
            if any(row["port"] == asked.port for row in running):
                raise ComputerPortConflictError(f"Port {asked.port} is claimed by a running process. Choose another.")

    @handles("processes.start", accepts_itself=True)
    async def start(self, request: Request, computer: Computer, asked: StartProcess) -> Process:
        while job := self._open[computer].get(process_id := self._admit(request, computer, asked)):
            await job.until_started()
            if job.error:
                raise job.error
            if job.state is State.ADOPTED:
                await job.look()
            if job.state is not State.UNSTARTED:  # Otherwise an earlier host recorded it, and died before it was sent.
                break
        return await self.describe(computer, process_id)

    async def describe(self, computer: Computer, process_id: str, renew: bool = True) -> Process:
        """A process as it is now. `running` is its guest's word, and `exited` the ledger's."""
        state: Liveness = "uncertain"
        running: Report | None = None
        if job := self._open[computer].get(process_id):
            if job.again:
                await job.until_started()
            report = await job.look()
            if report and not report.ended:
                state, running = "running", report
                if renew and job.hooks:
                    await job.hooks.renew()
        return _process(self._records.get(computer.id, process_id), state, running)

    @handles("processes.get")
    async def get(self, request: Request, computer: Computer, asked: ProcessReference) -> Process:
        return await self.describe(computer, asked.id)

    @handles("processes.list")
    async def list_processes(self, request: Request, computer: Computer, asked: ListProcesses) -> ProcessList:
        rows = self._records.of_scope(computer.id, asked.request_scope)
        found = await asyncio.gather(*[self.describe(computer, row["id"]) for row in rows], return_exceptions=True)
        for failure in found:
            if isinstance(failure, BaseException) and not isinstance(failure, ComputerProcessNotFoundError):
                raise failure
        return ProcessList([process for process in found if isinstance(process, Process)])

    @handles("processes.scopes")
    async def list_scopes(self, request: Request, computer: Computer, _: Empty) -> ScopeList:
        return ScopeList(self._records.scopes(computer.id))

    @handles("processes.kill")
    async def kill(self, request: Request, computer: Computer, asked: ProcessReference) -> ProcessKilled:
        """The children of an exited process that still hold its output are ended too."""
        if self._records.get(computer.id, asked.id)["restart"]:
            await self._records.stop_restarting(asked.id)
        before = await self.describe(computer, asked.id, renew=False)
        if before.state == "uncertain" or not (job := self._open[computer].get(asked.id)):
            return ProcessKilled(
                await self.describe(computer, asked.id) if before.state == "running" else before, False
            )
        if computer.paused:  # Or it could not act on TERM.
            await computer.set_paused(False)
        await asyncio.wait([self._runner.tasks.spawn(job.kill(_GRACE_MS))], timeout=_GRACE_MS / 1000 + 15)
        return ProcessKilled(await self.describe(computer, asked.id), before.state == "running")

    async def holder(self, computer: Computer, process_id: str) -> Guest | None:
        """The guest that has a process and its log, if one still does."""
        self._records.get(computer.id, process_id)
        if job := self._open[computer].get(process_id):
            await job.until_started()
            if job.state is State.RUNNING:
                await self.describe(computer, process_id)
            return job.guest
        return None

    @handles("processes.logs")
    async def read_logs(self, request: Request, computer: Computer, asked: ReadLogs) -> ProcessLogs:
        guest = await self.holder(computer, asked.id)
        return await logs.read(self._runner.ledger, guest, asked.id, asked.offset, asked.limit)

    @handles("processes.follow")
    async def follow(self, request: Request, computer: Computer, asked: FollowLogs) -> AsyncIterator[ProcessLogs]:
        """From the guest, and then from the ledger, which also has the host's own last lines."""
        offset = asked.offset
        for guest in (await self.holder(computer, asked.id), None):
            async with contextlib.aclosing(logs.follow(self._runner.ledger, guest, asked.id, offset)) as windows:
                async for window in windows:
                    offset = window.next_offset
                    yield window
            if job := self._open[computer].get(asked.id):
                await job.until_over()

    @handles("processes.wait")
    async def wait(self, request: Request, computer: Computer, asked: WaitForProcess) -> ProcessWaited:
        guest, job = await self.holder(computer, asked.id), self._open[computer].get(asked.id)
        seconds = min(asked.timeout_ms, request.principal.budget.maximum_time_ms) / 1000
        waits: dict[Literal["log", "port", "exit"], asyncio.Task[bool]] = {}
        if asked.log:
            windows = logs.follow(self._runner.ledger, guest, asked.id, asked.offset)
            waits["log"] = asyncio.create_task(_until_printed(windows, asked.log))
        if asked.port and guest:
            waits["port"] = asyncio.create_task(_until_listening(guest, asked.id, asked.port))
        waits["exit"] = asyncio.create_task(_until_exited(job))
        reason: Literal["log", "port", "exit", "timeout"] = "timeout"
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(seconds, 0.02)):
                    while not any(task.done() and task.result() for task in waits.values()):
                        pending = [task for task in waits.values() if not task.done()]
                        await asyncio.wait(pending, return_when="FIRST_COMPLETED")
            if "log" in waits and waits["exit"].done():  # What it printed before it exited still counts.
                await asyncio.wait([waits["log"]], timeout=1)
            reason = next((name for name, task in waits.items() if task.done() and task.result()), reason)
        finally:
            for task in waits.values():
                task.cancel()
        return ProcessWaited(reason, await self.describe(computer, asked.id))

    async def kill_all(self, computer: Computer, guest: Guest) -> None:
        await asyncio.gather(
            *[job.kill(_SLEEP_GRACE_MS) for job in self._open[computer].values() if job.guest is guest]
        )

    async def adopt_all(self) -> None:
        computers = self._computers.by_id()
        for row in self._records.unfinished():
            computer = computers[row["computer"]]
            job = ProcessJob(self._runner, computer, self._open[computer], dict(row), self._ports.release)
            job.adopt(computer.guests.get(row["backend"]), Event.ADOPT_EXITED if row["ended_at"] else Event.ADOPT)
            self._restarter.keep_up(job)


def _check_can_restart(request: Request, computer: Computer, backend_id: str) -> None:
    if request.carriage:
        raise InvalidRequestError(
            "A process with `restart` cannot have `env` or `stdin`, which are never stored. Set its variables in its "
            "command or in the plan."
        )
    if backend_id != computer.plan.backends[0]:
        raise InvalidRequestError(f"`restart` works only on {computer.plan.backends[0]}, which holds the files.")


def _process(row: sqlite3.Row, state: Liveness, report: Report | None) -> Process:
    state = state if row["ended_at"] is None else "exited"
    report = report if state == "running" else None
    return Process(
        row["id"], row["port"], row["command"], row["cwd"], state, row["exit_code"], row["sync"], row["started_at"],
        row["ended_at"], restart_of(row), row["restarts"] + (report.restarts if report else 0),
        bool(row["stopped"]), report.restarting_after if report else None,
    )  # fmt: skip


async def _until_exited(job: ProcessJob | None) -> bool:
    if job:
        await job.until(lambda: job.exited)
    return True


async def _until_printed(windows: AsyncGenerator[ProcessLogs, None], text: str) -> bool:
    seen = ""
    async with contextlib.aclosing(windows):
        async for window in windows:
            if text in (seen := seen[-len(text) :] + window.text):
                return True
    return False


async def _until_listening(guest: Guest, key: str, port: int) -> bool:
    pause = 0.005
    while not guest.gone:
        answer = await guest.try_call(actions.JOBS_LISTENING, headers.Listening(port=port, key=key), _Listening)
        if answer and answer.listening:
            return True
        await asyncio.sleep(pause := min(pause * 1.5, 0.1))
    return False

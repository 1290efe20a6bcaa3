"""The operations on processes. A scope and a request id find their one process, or make it."""

import asyncio
import contextlib
import sqlite3
from collections.abc import AsyncIterator
from typing import Any, Literal

from hutch.contract.errors import (
    ComputerPortConflictError,
    ComputerProcessLimitError,
    ComputerProcessNotFoundError,
    HutchError,
    RequestConflictError,
)
from hutch.contract.ids import mint_process_id, now_ms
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
from hutch.contract.shape import Empty, Reply
from hutch.host import logs, ports, process_records
from hutch.host.computer import Computer
from hutch.host.core import Core
from hutch.host.guest import Guest, GuestLost
from hutch.host.link import LinkLost
from hutch.host.process import Watch, Watched
from hutch.host.receipts import digest_of
from hutch.host.registry import handles, on_sleep, on_start
from hutch.host.request import Request

_GRACE_MS = 3000
_SLEEP_GRACE_MS = 1000


class _Listening(Reply, frozen=True):
    listening: bool


def _admit(request: Request, asked: StartProcess) -> str:
    """The id of the request's process. There is no `await` between looking for it and claiming it."""
    computer, scope = request.computer, asked.request_scope
    backend_id = computer.route(asked.backend)
    digest = digest_of(asked.command, asked.cwd, asked.port, backend_id)
    watches = computer.part(Watched).values()
    if asked.request_id is not None:
        same = (
            watch.row for watch in watches if (watch.row["scope"], watch.row["request"]) == (scope, asked.request_id)
        )
        known: Any = next(same, None) or process_records.by_request(computer, scope, asked.request_id)
        if known and known["digest"] != digest:
            raise RequestConflictError("This `requestId` started a process with another input. Use a new id for this.")
        if known:
            return str(known["id"])
    running = [watch.row for watch in watches if not watch.exited.is_set()]
    if sum(row["scope"] == scope for row in running) >= MAX_RUNNING_PROCESSES:
        raise ComputerProcessLimitError(f"{MAX_RUNNING_PROCESSES} processes are running in this scope. Kill one first.")
    if len(running) >= MAX_COMPUTER_PROCESSES:
        raise ComputerProcessLimitError(f"{MAX_COMPUTER_PROCESSES} processes are running here. Kill one first.")
    if asked.port is not None:
        ports.check_admissible(computer, asked.port)
        if any(row["port"] == asked.port for row in running):
            raise ComputerPortConflictError(f"Port {asked.port} is claimed by a running process. Choose another.")
    row = {"id": mint_process_id(), "computer": computer.id, "scope": scope, "request": asked.request_id}
    row |= {"digest": digest, "command": asked.command, "cwd": asked.cwd, "port": asked.port, "backend": backend_id}
    watch = Watch(computer, {**row, "started_at": now_ms()})
    computer.core.spawn(watch.run(request, asked))
    return watch.id


@handles("processes.start", careful=True)
async def start(request: Request, asked: StartProcess) -> Process:
    computer = request.computer
    while watch := computer.part(Watched).get(process_id := _admit(request, asked)):
        await watch.started.wait()
        if watch.refusal:
            raise watch.refusal
        if watch.lease is None:
            await watch.look()
        if watch.exited.is_set() and not watch.finished.is_set():
            break  # A child holds its output open, and its record may have been dropped meanwhile.
        if computer.core.ledger.one("SELECT 1 FROM processes WHERE id = ?", process_id):
            break  # Otherwise an earlier host recorded it, and died before it was sent.
    return await describe(computer, process_id)


async def describe(computer: Computer, process_id: str, renew: bool = True) -> Process:
    """A process as it is now. `running` is its guest's word, and `exited` the ledger's."""
    state: Liveness = "uncertain"
    if watch := computer.part(Watched).get(process_id):
        report = await watch.look()
        if report and not report.ended:
            state = "running"
            if renew and watch.lease:
                await watch.lease.renew()
    return _process(process_records.get(computer, process_id), state)


def _process(row: sqlite3.Row, state: Liveness) -> Process:
    state = state if row["ended_at"] is None else "exited"
    return Process(
        row["id"], row["port"], row["command"], row["cwd"], state, row["exit_code"], row["sync"], row["started_at"],
        row["ended_at"],
    )  # fmt: skip


@handles("processes.get")
async def get(request: Request, asked: ProcessReference) -> Process:
    return await describe(request.computer, asked.id)


@handles("processes.list")
async def list_processes(request: Request, asked: ListProcesses) -> ProcessList:
    rows = process_records.of_scope(request.computer, asked.request_scope)
    found = await asyncio.gather(*[describe(request.computer, row["id"]) for row in rows], return_exceptions=True)
    for failure in found:
        if isinstance(failure, BaseException) and not isinstance(failure, ComputerProcessNotFoundError):
            raise failure
    return ProcessList([process for process in found if isinstance(process, Process)])


@handles("processes.scopes")
async def list_scopes(request: Request, _: Empty) -> ScopeList:
    query = "SELECT DISTINCT scope FROM processes WHERE computer = ? ORDER BY scope"
    return ScopeList([scope for (scope,) in request.core.ledger.read(query, request.computer.id)])


@handles("processes.kill")
async def kill(request: Request, asked: ProcessReference) -> ProcessKilled:
    """The children of an exited process that still hold its output are ended too."""
    computer = request.computer
    before = await describe(computer, asked.id, renew=False)
    if before.state == "uncertain" or not (watch := computer.part(Watched).get(asked.id)):
        return ProcessKilled(await describe(computer, asked.id) if before.state == "running" else before, False)
    await asyncio.wait([request.core.spawn(watch.kill(_GRACE_MS))], timeout=_GRACE_MS / 1000 + 15)
    return ProcessKilled(await describe(computer, asked.id), before.state == "running")


async def _holder(computer: Computer, process_id: str) -> Guest | None:
    """The guest that has a process's log, if one still does."""
    process_records.get(computer, process_id)
    if watch := computer.part(Watched).get(process_id):
        await watch.started.wait()
        if watch.lease:
            await describe(computer, process_id)
        return watch.guest
    return None


@handles("processes.logs")
async def read_logs(request: Request, asked: ReadLogs) -> ProcessLogs:
    guest = await _holder(request.computer, asked.id)
    return await logs.read(request.computer, guest, asked.id, asked.offset, asked.limit)


@handles("processes.follow")
async def follow(request: Request, asked: FollowLogs) -> AsyncIterator[ProcessLogs]:
    """From the guest, and then from the ledger, which also has the host's own last lines."""
    computer, offset = request.computer, asked.offset
    for guest in (await _holder(computer, asked.id), None):
        async with contextlib.aclosing(logs.follow(computer, guest, asked.id, offset)) as windows:
            async for window in windows:
                offset = window.next_offset
                yield window
        if watch := computer.part(Watched).get(asked.id):
            await watch.finished.wait()


@handles("processes.wait")
async def wait(request: Request, asked: WaitForProcess) -> ProcessWaited:
    computer = request.computer
    guest, watch = await _holder(computer, asked.id), computer.part(Watched).get(asked.id)
    seconds = min(asked.timeout_ms, request.principal.budget.maximum_time_ms) / 1000
    waits: dict[Literal["log", "port", "exit"], asyncio.Task[Any]] = {}
    if asked.log:
        waits["log"] = asyncio.create_task(_until_printed(computer, guest, asked.id, asked.log))
    if asked.port and guest:
        waits["port"] = asyncio.create_task(_until_listening(guest, asked.port))
    waits["exit"] = asyncio.create_task(watch.exited.wait() if watch else asyncio.sleep(0, True))
    reason: Literal["log", "port", "exit", "timeout"] = "timeout"
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(max(seconds, 0.02)):
                while not any(task.done() and task.result() for task in waits.values()):
                    await asyncio.wait(
                        [task for task in waits.values() if not task.done()], return_when="FIRST_COMPLETED"
                    )
        if "log" in waits and waits["exit"].done():  # What it printed before it exited still counts.
            await asyncio.wait([waits["log"]], timeout=1)
        reason = next((name for name, task in waits.items() if task.done() and task.result()), reason)
    finally:
        for task in waits.values():
            task.cancel()
    return ProcessWaited(reason, await describe(computer, asked.id))


async def _until_printed(computer: Computer, guest: Guest | None, process_id: str, text: str) -> bool:
    seen = ""
    async with contextlib.aclosing(logs.follow(computer, guest, process_id, 0)) as windows:
        async for window in windows:
            if text in (seen := seen[-len(text) :] + window.text):
                return True
    return False


async def _until_listening(guest: Guest, port: int) -> bool:
    pause = 0.005
    while not guest.gone:
        with contextlib.suppress(GuestLost, LinkLost, HutchError):
            if (await (await guest.link()).call("quiesce", "jobs.listening", {"port": port}, _Listening))[0].listening:
                return True
        await asyncio.sleep(pause := min(pause * 1.5, 0.1))
    return False


@on_sleep
async def _kill_all(guest: Guest) -> None:
    watches = guest.computer.part(Watched).values()
    await asyncio.gather(*[watch.kill(_SLEEP_GRACE_MS) for watch in watches if watch.guest is guest])


@on_start
async def _adopt_all(core: Core) -> None:
    names = {computer.id: computer for computer in core.computers.values()}
    unfinished = "ended_at IS NULL OR sync = 'pending'"
    for row in core.ledger.read(f"SELECT computer, {process_records.COLUMNS} FROM processes WHERE {unfinished}"):
        computer = names[row["computer"]]
        core.spawn(Watch(computer, row).adopt(computer.guests.get(row["backend"])))

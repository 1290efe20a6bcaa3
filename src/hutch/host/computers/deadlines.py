"""Keeping each Computer's deadline. One that passes while no host runs is met when the next one starts."""

import asyncio

import msgspec

from hutch.contract.deadlines import Deadline, SetDeadline
from hutch.contract.shape import Empty
from hutch.host.computers.computer import Computer, PerComputer
from hutch.host.computers.registry import Computers
from hutch.host.core.clock import Clock
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request
from hutch.host.core.tasks import Tasks
from hutch.host.ledger import Ledger

_LOOK_SECONDS = 30
"""A timer stands still while the machine is suspended, so none is set for longer."""


class _Kept:
    def __init__(self) -> None:
        self.deadline = Deadline()
        self.acted = False
        """The pause or the sleep is done, and on disk as done."""
        self.lock = asyncio.Lock()
        self.timer: asyncio.Handle | None = None

    def due(self) -> int | None:
        """When there is next something to do."""
        at, keep_ms = self.deadline.at, self.deadline.keep_ms
        if at is None or not self.acted:
            return at
        return None if keep_ms is None else at + keep_ms


class Deadlines:
    def __init__(self, ledger: Ledger, tasks: Tasks, clock: Clock, computers: Computers) -> None:
        self._ledger, self._tasks, self._clock, self._computers = ledger, tasks, clock, computers
        self._kept = PerComputer(lambda _: _Kept())

    def of(self, computer: Computer) -> Deadline:
        return self._kept[computer].deadline

    @handles("deadline.get")
    async def get(self, request: Request, computer: Computer, _: Empty) -> Deadline:
        return self.of(computer)

    @handles("deadline.set")
    async def set(self, request: Request, computer: Computer, asked: SetDeadline) -> Deadline:
        kept = self._kept[computer]
        async with kept.lock:
            computer.check_exists()
            at = None if asked.after_ms is None else self._clock.now_ms() + asked.after_ms
            await self._record(computer, Deadline(at, asked.action, asked.keep_ms))
            self._schedule(computer)
        if asked.after_ms == 0:
            await self._meet(computer)
        return kept.deadline

    async def start(self) -> None:
        computers = self._computers.by_id()
        for computer_id, record in self._ledger.read("SELECT computer, deadline FROM deadlines"):
            kept = self._kept[computers[computer_id]]
            kept.deadline = msgspec.json.decode(record, type=Deadline)
            kept.acted = kept.deadline.reached
            self._schedule(computers[computer_id])

    async def forget(self, computer: Computer) -> None:
        if timer := self._kept[computer].timer:
            timer.cancel()

    async def forget_all(self) -> None:
        for computer in self._computers.by_name.values():
            await self.forget(computer)

    async def _record(self, computer: Computer, deadline: Deadline) -> None:
        upsert = "INSERT OR REPLACE INTO deadlines SELECT id, ? FROM computers WHERE id = ?"
        await self._ledger.write((upsert, (msgspec.json.encode(deadline), computer.id)))
        self._kept[computer].deadline, self._kept[computer].acted = deadline, deadline.reached

    def _schedule(self, computer: Computer) -> None:
        kept = self._kept[computer]
        if kept.timer:
            kept.timer.cancel()
        if (due := kept.due()) is not None and not computer.deleted:
            seconds = min(max(due - self._clock.now_ms(), 0) / 1000, _LOOK_SECONDS)
            kept.timer = self._clock.call_later(
                seconds, lambda: self._tasks.spawn_until_done(lambda: self._meet(computer))
            )

    async def _meet(self, computer: Computer) -> None:
        """Do what is due. A pause or a sleep is recorded afterwards, so a host that dies between does it again."""
        kept = self._kept[computer]
        async with kept.lock:
            while not computer.deleted and (due := kept.due()) is not None and due <= self._clock.now_ms():
                kept.deadline = reached = msgspec.structs.replace(kept.deadline, reached=True)
                if kept.acted or reached.action == "delete":
                    await self._computers.delete(computer)
                else:
                    await (computer.set_paused(True) if reached.action == "pause" else computer.sleep())
                    await self._record(computer, reached)
            self._schedule(computer)

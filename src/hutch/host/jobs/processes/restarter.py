"""Starting a process again in each new boot of its Computer. Within one boot, the guest restarts it after a failure."""

import asyncio

import msgspec

from hutch.host.computers.computer import Computer, PerComputer
from hutch.host.computers.guest import Guest
from hutch.host.computers.link import Link
from hutch.host.core.request import OWNER, Request
from hutch.host.jobs.lifecycle import State
from hutch.host.jobs.processes.process import ProcessJob
from hutch.host.jobs.processes.records import ProcessRecords
from hutch.host.jobs.runner import Runner
from hutch.host.network.ports import Ports

_LONGEST_PAUSE_SECONDS = 60


class Restarter:
    def __init__(
        self, runner: Runner, records: ProcessRecords, ports: Ports, open_jobs: PerComputer[dict[str, ProcessJob]]
    ) -> None:
        self._runner, self._records, self._ports, self._open = runner, records, ports, open_jobs

    async def start_all(self, computer: Computer, guest: Guest, link: Link) -> None:
        """At every link, and not only the first, because a host may have died before it had started them all."""
        for row in [] if guest.attached else self._records.restarted(computer.id):
            if (earlier := self._open[computer].get(row["id"])) and earlier.guest is not guest:
                await earlier.until_settled()
            self._start(computer, guest, row["id"])

    def _start(self, computer: Computer, guest: Guest, process_id: str) -> None:
        row, jobs = self._records.get(computer.id, process_id), self._open[computer]
        if row["restart"] and row["boot"] != guest.generation and process_id not in jobs and not guest.stopping:
            job = ProcessJob(self._runner, computer, jobs, dict(row), self._ports.release, again=True)
            job.guest = guest
            request = Request(OWNER, computer.name, context=msgspec.json.decode(row["context"] or b"null"))
            job.begin(request, guest.backend_id)
            self.keep_up(job)

    def keep_up(self, job: ProcessJob) -> None:
        if job.restart:
            self._runner.tasks.spawn(self._after(job))

    async def _after(self, job: ProcessJob) -> None:
        await job.until_over()
        computer, guest = job.computer, job.guest
        if job.state is State.UNSTARTED and not job.error and guest:  # An earlier host died before it had sent it.
            self._start(computer, guest, job.key)
        elif job.state is State.LOST and job.restart == "always" and not (guest and guest.stopping):
            # Its guest crashed. The sooner that was after its start, the longer the pause before a new one.
            ran_seconds = (self._runner.clock.now_ms() - self._records.get(computer.id, job.key)["started_at"]) / 1000
            restarts = 0 if ran_seconds > _LONGEST_PAUSE_SECONDS else min(job.row.get("restarts", 0), 10)
            await asyncio.sleep(min(0.1 * 2**restarts, _LONGEST_PAUSE_SECONDS))
            row = self._records.get(computer.id, job.key)
            if row["restart"] and (guest is None or row["boot"] == guest.generation):
                await computer.guest()

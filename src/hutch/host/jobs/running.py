"""`running.list`. It describes the backend that holds the files, and neither wakes nor resumes it."""

from hutch.channel import actions, headers
from hutch.contract.running import ListRunning, RunningList
from hutch.host.computers.computer import Computer
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request


@handles("running.list")
async def list_running(request: Request, computer: Computer, asked: ListRunning) -> RunningList:
    if (guest := computer.guests.get(computer.route(None))) is None:
        return RunningList([])
    return (await (await guest.link()).call(actions.JOBS_LIST, headers.ListJobs(key=asked.id), RunningList))[0]

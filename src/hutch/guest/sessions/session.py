"""What shells and kernels share: a queue of jobs, and ending a job without ending the program that runs it.

All that the program starts has its one tag, so a job's own processes are told by when they were started. The program
reports on a pipe, with one line when it has begun a job and one with the exit code when it is done.
"""

from __future__ import annotations

import os
import time

from hutch.guest.calls import Refused
from hutch.guest.children import living, read_proc, signal_each, with_descendants
from hutch.guest.jobs.handlers import working_folder
from hutch.guest.jobs.job import Job
from hutch.guest.jobs.stdin import Stdin
from hutch.guest.loop import READ
from hutch.guest.stdlib import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.channel import headers
    from hutch.guest.calls import Call, Reply
    from hutch.guest.intercept import Rule
    from hutch.guest.state import Guest

MAX_SESSIONS = 32
_INTERRUPT_SECONDS = 5
"""A program that has not given up its job by then is killed, and its state is lost."""

SESSIONS: dict[str, Session] = {}
"""Those that live, by language and name."""


def _age(pid: int) -> tuple[int, int]:
    """Sorts processes by their start. The clock's tick is coarse, and pids go round, but not within one tick."""
    fields = read_proc(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return int(fields[19]) if fields else 0, pid


def _newest_process() -> tuple[int, int]:
    tick = time.clock_gettime_ns(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK") // 10**9
    return tick, int(read_proc("/proc/loadavg").split()[-1])


class SessionJob(Job):
    def __init__(self, guest: Guest, header: headers.StartJob) -> None:
        super().__init__(guest, header["key"], "command")
        self.header = header
        self.session: Session | None = None
        self.begun = False
        self.fresh = False
        """It is the first job of its session's program."""
        self.interrupted = False
        self.since = 0, 0
        """The age of the newest process when it was handed over."""

    def processes(self) -> set[int]:
        program = self.session.pid if self.session else None
        tree = self.guest.children.tree(self.tag, program) - {program or 0} if self.begun else set()
        return tree - with_descendants([pid for pid in tree if _age(pid) <= self.since], living())

    def kill_processes(self) -> None:
        """Parents first. They are not stopped beforehand: Linux may then send HUP to their whole process group."""
        killed: set[int] = set()
        for _ in range(100):
            if not (fresh := self.processes() - killed):
                break
            signal_each(sorted(fresh, key=_age), signal.SIGKILL)
            killed |= fresh

    def report(self) -> Reply:
        return {**super().report(), "fresh": self.fresh}

    def end(self, reason: str, grace: float, call: Call | None = None) -> None:
        self.mark_ending(reason)
        if self.session and self.exit_code is None and not self.interrupted:
            self.interrupted = True
            self.session.interrupt(self)
        if call:
            self.answer(call, lambda: self.ended, self.report)


class Session:
    """A kind of session says how its program is started, handed a job, and asked to give one up."""

    def __init__(self, guest: Guest, name: str) -> None:
        self.guest, self.name = guest, name
        self.pid: int | None = None
        self.job: SessionJob | None = None
        self.env: dict[str, str] = {}
        """The variables that it has been given to keep: the guest's own, which can change too, and the host's."""
        self._queue: list[SessionJob] = []
        self._orders: Stdin | None = None
        self._reports = -1
        self._unread = b""
        self._tag = 0
        self._ids = 0, 0
        self._rules: set[Rule] = set()
        """Those that its program was started with, and those that a job was told that it lacks."""

    def launch(self, job: SessionJob, env: dict[str, str], orders: int, reports: int) -> int:
        """Start the program, with `spawn`. It reads from `orders` and writes to `reports`."""
        raise NotImplementedError

    def order(self, job: SessionJob, lasting_env: dict[str, str]) -> bytes:
        """What to tell the program, to have it set these variables and run the job."""
        raise NotImplementedError

    def began(self, job: SessionJob) -> None:
        """The program has taken up the job."""

    def ask_to_give_up(self, pid: int, job: SessionJob, seconds: float) -> None:
        """Called again and again, with the time since the first call."""
        raise NotImplementedError

    def release(self, job: SessionJob) -> None:
        """The job is over. Free what was made for it."""

    def closed(self) -> None:
        """The program has ended."""

    def spawn(self, argv: list[str], env: dict[str, str], fds: list[int]) -> int:
        assert self.job
        cwd = working_folder(self.guest, self.job.header.get("startIn"))
        self._tag = self.guest.children.new_tag()
        launch = self.job.launch
        launch.hand_over(fds)
        env = {**env, "PWD": cwd}
        return self.guest.children.spawn(argv[0], argv, env, cwd, fds, self._exited, self._tag, launch.run)

    def submit(self, job: SessionJob) -> None:
        job.session = self
        self._queue.append(job)
        self._next()

    def _next(self) -> None:
        while self._queue and not self.job:
            job = self.job = self._queue.pop(0)
            try:
                self._hand_over(job)
            except (OSError, ValueError, Refused) as error:
                self.job = None
                self.release(job)
                job.refuse(error)
        if not (self.job or self.pid):
            SESSIONS.pop(self.name, None)

    def _hand_over(self, job: SessionJob) -> None:
        if self.guest.terminating:
            raise Refused("conflict", "the Computer is going to sleep")
        env = job.launch.environment(job.header.get("env", {}))
        if self.pid is None:
            self._start(job, env)
            self.env, self._ids, job.fresh = env, job.launch.ids, True
            self._rules = set(job.launch.rules)
        elif job.launch.ids != self._ids:
            raise Refused("conflict", f"{describe(self.name)} runs as another user. Give this one a name of its own")
        elif not self._rules.issuperset(job.launch.rules):  # A running program's filter cannot be widened.
            self._rules.update(job.launch.rules)
            job.remark(
                f"{describe(self.name)} was started before other users were needed, so files look like root's in it, "
                "and `su` may fail. If that matters, exit or reset it and send this again"
            )
        assert self.pid and self._orders
        job.tag, job.since = self._tag, _newest_process()
        order = self.order(job, {name: value for name, value in env.items() if self.env.get(name) != value})
        self.env = env
        self._orders.write(order, None, end=False)

    def _start(self, job: SessionJob, env: dict[str, str]) -> None:
        fds: list[int] = []
        try:
            fds += os.pipe()
            fds += os.pipe()
            self.pid = self.launch(job, env, fds[0], fds[3])
            self._orders, self._reports = Stdin(self.guest, fds.pop(1)), fds.pop(1)
        finally:
            for fd in fds:
                os.close(fd)
        self.guest.hang_ups.add(self._hang_up)
        os.set_blocking(self._reports, False)
        self.guest.loop.watch(self._reports, READ, self._read_reports)

    def _read_reports(self) -> None:
        try:
            data = os.read(self._reports, 4096)
        except BlockingIOError:
            return
        if not data:  # It has exited, or has become another program by `exec`. Its exit ends the job.
            self.guest.loop.forget(self._reports)
        *lines, self._unread = (self._unread[-64:] + data).split(b"\n")
        for line in lines:
            if self.job and line == b"begun" and not self.job.begun:
                self.job.begun = True
                self.began(self.job)
            elif self.job and line.isdigit():
                self._finish(int(line) & 0xFF)

    def _finish(self, code: int) -> None:
        job, self.job = self.job, None
        if job:
            if job.interrupted:
                job.kill_processes()
            job.exited(code)
            self.release(job)
        self._next()

    def _exited(self, code: int) -> None:
        self.pid, queue, self._queue = None, self._queue, []  # Or a last report would start the next job too soon.
        if self.job:
            self._read_reports()
        self.guest.loop.forget(self._reports)
        os.close(self._reports)
        self._hang_up()
        self.guest.hang_ups.discard(self._hang_up)
        if job := self.job:
            if job.reason == "exit" or job.interrupted:
                job.remark(f"{describe(self.name)} has ended, and its state is lost")
            self._finish(code)
        self.closed()
        if queue:
            SESSIONS[self.name], self._queue = self, queue
        self._next()

    def _hang_up(self) -> None:
        if self._orders:
            self._orders.close()

    def interrupt(self, job: SessionJob) -> None:
        if job in self._queue:
            self._queue.remove(job)
            job.remark(f"it did not start, because {describe(self.name)} was busy with an earlier one")
            self.release(job)
            job.exited(130)
            return
        since = time.monotonic()

        def look(pause: float) -> None:
            if self.job is not job or not self.pid:
                return
            if (seconds := time.monotonic() - since) > _INTERRUPT_SECONDS:
                signal_each([self.pid], signal.SIGKILL)
            elif job.begun:
                self.ask_to_give_up(self.pid, job, seconds)
                job.kill_processes()
            self.guest.loop.later(pause, lambda: look(min(pause * 2, 0.1)))

        look(0.005)


def describe(name: str) -> str:
    language, _, own = name.partition(":")
    return f"the shell {own!r}" if language == "shell" else f"the {language} context {own!r}"

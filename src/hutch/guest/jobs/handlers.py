"""The operations on jobs. Each names its job by a key that the host chose."""

from __future__ import annotations

import os

from hutch.guest.calls import Refused
from hutch.guest.children import signal_each
from hutch.guest.jobs.job import JOBS, Job
from hutch.guest.jobs.output import Capture
from hutch.guest.jobs.stdin import Stdin
from hutch.guest.stdlib import signal
from hutch.guest.users.launch import Launch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    from hutch.channel import headers
    from hutch.guest.calls import Call, Reply
    from hutch.guest.state import Guest

    J = TypeVar("J", bound=Job)

# The text travels in a variable that the shell hides at once. As an argument it would let `pkill -f` match the shell.
# The shell also makes itself the OOM killer's first choice. The guest does that too, but it may have forked by then.
RUN_COMMAND = '{ echo 1000 >/proc/self/oom_score_adj || :; } 2>&-; _c=$_HUTCH; unset _HUTCH; eval "$_c"'
# What `bash -l` reads. Debian's profile replaces PATH, so the Computer's own is put back, behind any additions.
_READ_PROFILES = (
    '_p=$PATH; [ ! -r /etc/profile ] || . /etc/profile; case $PATH in *"$_p"*) ;; '
    "*) PATH=${PATH%%/usr/local/[sb]*}$_p:$PATH ;; esac; "
    'for _p in ~/.bash_profile ~/.bash_login ~/.profile; do [ ! -r "$_p" ] || { . "$_p"; break; }; done; unset _p; '
)
_RUN_AFTER_LOGIN = RUN_COMMAND.replace("eval", f"{_READ_PROFILES}eval")
_TERMINAL_SIZE = 50, 200
_SHELLS = {"bash": ("bash",), "sh": ("sh",), "auto": ("bash", "sh")}


def find(call: Call[headers.JobKey]) -> Job:
    if job := JOBS.get(call.header["key"]):
        return job
    raise Refused("not_found", "The guest has no such job.")


def find_shell(guest: Guest, shell: str) -> str:
    """The path of `bash`, `sh` or `auto`. A plan's PATH is not searched, so that it cannot hide the shell."""
    for name in _SHELLS[shell]:
        for folder in ("/bin", "/usr/bin", *guest.env.get("PATH", "").split(":")):
            if os.access(f"{folder}/{name}", os.X_OK):
                return f"{folder}/{name}"
    advice = " Use `exec`, which runs sh." if shell == "bash" else ""
    raise Refused("no_shell", f"this image has no {name}.{advice}")


def working_folder(guest: Guest, asked: str | None) -> str:
    """Where a job starts."""
    folder = guest.real_path(asked or guest.settings.get("cwd") or "/workspace")
    is_default = folder == "/workspace" or (not asked and guest.settings.get("cwd"))
    if is_default and not os.path.lexists(folder):  # Or `rm -rf /workspace` would stop every command.
        os.makedirs(folder)
    return folder


def start(call: Call[headers.StartJob]) -> None:
    start_once(call, lambda: _new_job(call), _spawn)


def _new_job(call: Call[headers.StartJob]) -> Job:
    if call.header.get("restart"):
        from hutch.guest.jobs.restarting import RestartingJob

        return RestartingJob(call.guest, call.header["key"], lambda job: _spawn(job, call))
    return Job(call.guest, call.header["key"], call.header["kind"])


def start_once(
    call: Call[headers.StartJob], make: Callable[[], J], begin: Callable[[J, Call[headers.StartJob]], None]
) -> None:
    """Start a job, unless one with its key exists. Either way, answer as `wait` does."""
    header, guest = call.header, call.guest
    _forget(call)
    if header["key"] not in JOBS:
        job = make()
        JOBS[job.key] = job
        try:
            if guest.terminating:
                raise Refused("conflict", "the Computer is going to sleep")
            begin(job, call)
        except (OSError, ValueError, Refused) as error:
            job.refuse(error)
        if header.get("hold") and not job.ended:
            job.hold([0] * len(job.logs))
        if header.get("timeoutMs") and not job.ended:
            job.time_out_at(guest.running_seconds() + header["timeoutMs"] / 1000)
    wait(call)


def _hints(guest: Guest, env: dict[str, str]) -> dict[int, str]:
    hints = {}
    if {"$PATH", "${PATH}"}.intersection(env.get("PATH", "").split(":")):
        hints[127] = "PATH holds `$PATH` as it was typed. To add to it, use the plan's `extendEnv`, or --extend-env"
    if "freshFolders" in guest.settings:  # A container, whose filter sends this signal for nothing else.
        hints[128 + signal.SIGSYS] = "a container runs no 32-bit program. Use a 64-bit build"
    return hints


def _spawn(job: Job, call: Call[headers.StartJob]) -> None:
    guest, header = call.guest, call.header
    shell = find_shell(guest, header["shell"])
    cwd = working_folder(guest, header.get("cwd"))
    job.set_launch(Launch(guest, header["command"], header.get("user")))
    env = {**job.launch.environment(header.get("env", {})), "PWD": cwd, "_HUTCH": header["command"]}
    job.hints = _hints(guest, env)
    job.stop_signal = guest.settings.get("stopSignals", {}).get(header["command"], job.stop_signal)
    argv = [shell.rpartition("/")[2], "-c", _RUN_AFTER_LOGIN if header.get("login") else RUN_COMMAND]
    if header.get("input") and job.writes is None:
        job.writes = {}
    if header.get("input") == "terminal":
        from hutch.guest.jobs import pseudo_terminal

        env["TERM"] = header.get("env", {}).get("TERM", "dumb")  # Nobody answers its queries, or draws its screen.
        os.close(pseudo_terminal.spawn(job, shell, argv, env, cwd, _TERMINAL_SIZE))
    else:
        _spawn_on_pipes(job, call, shell, argv, env, cwd)
    if guest.stopped is not None and job.pid:  # It was on its way when the others were stopped.
        guest.stopped.append(-job.pid)
        signal_each([-job.pid], signal.SIGSTOP)


def _spawn_on_pipes(
    job: Job, call: Call[headers.StartJob], shell: str, argv: list[str], env: dict[str, str], cwd: str
) -> None:
    guest, header, launch = call.guest, call.header, job.launch
    theirs: list[int] = []
    try:
        if header.get("stdin") or header.get("input"):
            reader, writer = os.pipe()
            theirs.append(reader)
            job.stdin = Stdin(guest, writer)
            job.stdin.write(call.body, 0, end=header.get("stdin") == "whole")
        else:
            theirs.append(os.open("/dev/null", os.O_RDONLY))
        for log in job.logs:
            reader, writer = os.pipe()
            theirs.append(writer)
            job.read_from(reader, log)
        launch.hand_over(theirs)
        job.pid = guest.children.spawn(
            shell, argv, env, cwd, (*theirs[:2], theirs[-1]), job.exited, job.tag, launch.run
        )
    finally:
        for fd in theirs:
            os.close(fd)


def wait(call: Call[headers.WaitForJob]) -> None:
    """Report on a job: at once, or with its kept output once it has `ended` or `drained`."""
    job, until = find(call), call.header.get("until")
    if until is None:
        call.finish(job.report())
    else:
        job.answer(call, lambda: job.drained if until == "drained" else job.ended, lambda: _outcome(job))


def _outcome(job: Job) -> tuple[Reply, bytes]:
    heads = [log for log in job.logs if isinstance(log, Capture)]
    header = {**job.report(), "kept": [len(log.head) for log in heads], "files": [log.path for log in heads]}
    if job.turns:
        header["turns"] = job.turns
    return header, b"".join([log.head for log in heads])


def follow(call: Call[headers.FollowJob]) -> None:
    """Each piece is a log's index (one byte), an offset (eight) and the bytes there."""
    find(call).follow(call, call.header["offsets"], call.header.get("paces", False))


def read(call: Call[headers.ReadLog]) -> None:
    """A window of a job's first log; with no offset, its last."""
    log, limit, offset = find(call).logs[0], call.header["limit"], call.header.get("offset")
    offset, data = log.read(log.total - limit if offset is None else offset, limit)
    call.finish({"offset": offset, "start": log.start, "total": log.total}, data)


def write(call: Call[headers.WriteStdin]) -> None:
    if stdin := find(call).stdin:
        stdin.write(call.body, call.header.get("offset"), call.header.get("end", False), call)
    else:
        call.finish({"open": False})


def end(call: Call[headers.EndJob]) -> None:
    job = find(call)
    if job.ended and job.kind == "command":  # A cancel that comes too late spares what the command left running.
        call.finish(job.report())
    else:
        job.end("cancelled", call.header.get("graceMs", 0) / 1000, call)


def _forget(call: Call[headers.StartJob | headers.SurveyJobs]) -> None:
    for key in call.header.get("forget", ()):
        if job := JOBS.pop(key, None):
            job.forget()


def survey(call: Call[headers.SurveyJobs]) -> None:
    """Forget the jobs whose results the host has recorded, and say what is alive."""
    _forget(call)
    call.finish({"running": [key for key, job in JOBS.items() if not job.ended]})


def list_jobs(call: Call[headers.ListJobs]) -> None:
    """Those that run, or the one with `key`. One that never had a process of its own is left out."""
    key = call.header["key"]
    running = [
        {
            "id": job.key, "kind": job.kind, "pid": job.pid or job.last_pid,
            "outputBytes": [log.total for log in job.logs], "inputBytes": job.stdin.received if job.stdin else 0,
        }
        for job in JOBS.values()
        if (job.key == key if key else not job.ended) and (job.pid or job.last_pid)
    ]  # fmt: skip
    call.finish({"running": running})


def shutdown(call: Call[headers.Empty]) -> None:
    call.finish()
    call.guest.exit()

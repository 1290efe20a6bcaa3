"""Terminals: jobs on a pseudo-terminal. Their output is followed like any job's."""

from __future__ import annotations

import os
import termios

from hutch.guest.calls import Refused
from hutch.guest.children import signal_each
from hutch.guest.jobs import pseudo_terminal
from hutch.guest.jobs.handlers import RUN_COMMAND, find_shell, working_folder
from hutch.guest.jobs.job import JOBS, Job
from hutch.guest.stdlib import signal
from hutch.guest.users.launch import Launch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.channel import headers
    from hutch.guest.calls import Call, Reply
    from hutch.guest.state import Guest

_GRACE_SECONDS = 1


class Terminal(Job):
    def __init__(self, guest: Guest, header: headers.StartTerminal) -> None:
        super().__init__(guest, header["key"], "terminal")
        self.command: str | None = header["command"] and header["command"][:1024]
        self.started_at: int = header["startedAt"]
        self.size: tuple[int, int] = header["rows"], header["columns"]
        self.master: int | None = None
        """Until its first process exits."""

    def describe(self) -> Reply:
        rows, columns = self.size
        about = {"key": self.key, "command": self.command, "startedAt": self.started_at}
        return {**self.report(), **about, "rows": rows, "columns": columns}

    def exited(self, code: int) -> None:
        if self.master is not None:
            os.close(self.master)
            self.master = None
        super().exited(code)


def _terminals(guest: Guest) -> list[Terminal]:
    return [job for job in JOBS.values() if isinstance(job, Terminal)]


def _find(call: Call[headers.JobKey]) -> Terminal:
    if isinstance(job := JOBS.get(call.header["key"]), Terminal):
        return job
    raise Refused("not_found", "The guest has no such terminal.")


def start(call: Call[headers.StartTerminal]) -> None:
    """Open a terminal, unless it exists. At most `limit` run, and as many that have ended are remembered."""
    guest, header = call.guest, call.header
    if header["key"] not in JOBS:
        limit, ended = header["limit"], [terminal for terminal in _terminals(guest) if terminal.ended]
        if len(_terminals(guest)) - len(ended) >= limit:
            raise Refused("process_limit", f"{limit} terminals are running, which is the limit. Close one first.")
        terminal = Terminal(guest, header)
        try:
            _spawn(terminal, call)
        except Refused as error:
            raise Refused("invalid_request", f"The terminal cannot start: {error}") from None
        except OSError as error:
            if error.filename:
                cause = f"{error.filename}: {error.strerror}"
                raise Refused("invalid_request", f"The terminal cannot start: {cause}. Check `cwd`.") from None
            raise Refused("process_limit", f"The terminal cannot start: {error.strerror}. End something.") from None
        JOBS[terminal.key] = terminal
        for old in ended[:-limit]:
            del JOBS[old.key]
    call.finish(_find(call).describe())


def _spawn(terminal: Terminal, call: Call[headers.StartTerminal]) -> None:
    guest, header = call.guest, call.header
    shell, cwd = find_shell(guest, "auto"), working_folder(guest, header.get("cwd"))
    terminal.set_launch(launch := Launch(guest, header["command"] or "", header.get("user"), is_shell=True))
    env = launch.environment({"TERM": "xterm-256color", "PS1": header["prompt"], **header["env"], "PWD": cwd})
    argv = [shell.rpartition("/")[2], "-i"]  # Not a login shell, whose profile would replace the plan's PATH.
    if header["command"]:
        argv[1:], env["_HUTCH"] = ["-c", RUN_COMMAND], header["command"]
    terminal.master = pseudo_terminal.spawn(terminal, shell, argv, env, cwd, terminal.size)
    terminal.hold([0])  # For whoever has opened it, and is about to attach.


def survey(call: Call[headers.Empty]) -> None:
    call.finish({"terminals": [terminal.describe() for terminal in _terminals(call.guest)]})


def write(call: Call[headers.JobKey]) -> None:
    """Type the body. It is answered before the program reads it, so that a signal can follow a paste that is stuck."""
    try:
        if stdin := _find(call).stdin:
            stdin.write(call.body, None, end=False)
    except Refused as refusal:
        if refusal.code != "conflict":
            raise
        call.finish({"taken": False})
    call.finish({"taken": True})


def resize(call: Call[headers.ResizeTerminal]) -> None:
    terminal = _find(call)
    if terminal.master is not None:
        terminal.size = call.header["rows"], call.header["columns"]
        termios.tcsetwinsize(terminal.master, terminal.size)
    call.finish()


def send_signal(call: Call[headers.SignalTerminal]) -> None:
    """Signal the foreground job."""
    terminal = _find(call)
    if terminal.master is not None and (group := os.tcgetpgrp(terminal.master)) > 1:
        signal_each([-group], getattr(signal, call.header["signal"]))
    call.finish()


def hang_up(call: Call[headers.JobKey]) -> None:
    """HUP comes first because an interactive shell ignores TERM, and saves its history on HUP."""
    terminal = _find(call)
    signal_each(call.guest.children.tree(terminal.tag, terminal.pid), signal.SIGHUP)
    terminal.end("cancelled", _GRACE_SECONDS, call)

"""A named shell. It reads a script that never ends, and we add a line to that for each command.

A command is evaluated at the shell's top level, so that whatever it sets stays set. Its streams are new named pipes, so
that what an earlier command's children print cannot get into a later one's output. It reports on a spare
descriptor, which a command does not have and to which no trap prints.
"""

from __future__ import annotations

import os

from hutch.guest.children import signal_each
from hutch.guest.jobs.handlers import find_shell
from hutch.guest.jobs.stdin import Stdin
from hutch.guest.sessions.session import Session, SessionJob

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.guest.state import Guest

_GIVE_UP_SIGNAL = 61
"""A real-time one, which scripts leave alone."""

# `set -e` and `set -u` last for one command. Left on, they would let any later slip end the shell.
# `set -x` is off between commands, or it would print our own lines, with the variables that a caller passed.
_PRELUDE = """
exec {spare}>&1 >/dev/null
__hutch_status() {{ return "$1"; }}
__hutch_done() {{
  __hutch_last=$1 __hutch_in= __hutch_trace=
  case $- in *x*) __hutch_trace='set -x\n';; esac
  set +eux
  command printf '%s\\n' "$1" >&{spare}
}}
__hutch_last=0 __hutch_in= __hutch_trace=
"""
# bash has no way to abandon a command from a trap. But with `extdebug`, a DEBUG trap that fails skips the next simple
# command. This one also leaves a function or a loop, until nothing is left of the command but our own next line.
# The ERR trap does nothing, but lets a pending signal's trap turn off `set -e` before that can end the shell.
_BASH_PRELUDE = f"""
shopt -s expand_aliases; set -E; trap '\\:' ERR
__hutch_unwind='case $BASH_COMMAND in *__hutch_done*) trap - DEBUG; shopt -u extdebug;;
  *) return 130 2>/dev/null; ! break 2>/dev/null;; esac'
trap 'if [ "$__hutch_in" ]; then __hutch_in=; set +e; shopt -s extdebug
  trap "$__hutch_unwind" DEBUG; fi' {_GIVE_UP_SIGNAL}
"""
_SH_PRELUDE = f"""
trap 'if [ "$__hutch_in" ]; then set +e; break 9999; fi' {_GIVE_UP_SIGNAL}
"""


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


def _assignments(env: dict[str, str]) -> str:
    for name in env:
        if not (name.isascii() and name.isidentifier()):
            raise ValueError(f"a shell that is running cannot be given a variable named {name[:64]!r}")
    return "".join([f"{name}={_quoted(value)} " for name, value in env.items()])


class Shell(Session):
    def __init__(self, guest: Guest, name: str) -> None:
        super().__init__(guest, name)
        self._is_bash = True
        self._pipes: dict[SessionJob, dict[int, tuple[str, int]]] = {}
        """Until the shell has opened them: a job's named pipes, by its descriptor, each with our own end."""

    def launch(self, job: SessionJob, env: dict[str, str], orders: int, reports: int) -> int:
        program = find_shell(self.guest, job.header["shell"])
        self._is_bash = program.endswith("/bash")
        nowhere = os.open("/dev/null", os.O_WRONLY)
        try:
            return self.spawn([program, "-s"], env, [orders, reports, nowhere])
        finally:
            os.close(nowhere)

    def _make_pipe(self, job: SessionJob, number: int, flags: int) -> int:
        path = f"/dev/shm/.hutch-{os.urandom(12).hex()}"
        os.mkfifo(path, 0o600)
        fd = os.open(path, flags | os.O_NONBLOCK)
        job.launch.hand_over([fd])
        self._pipes.setdefault(job, {})[number] = path, fd
        return fd

    def open_stdin(self, job: SessionJob) -> Stdin:
        """Our end reads too, so that what is written before the shell has opened the pipe is kept."""
        return Stdin(self.guest, os.dup(self._make_pipe(job, 0, os.O_RDWR)))

    def order(self, job: SessionJob, lasting_env: dict[str, str]) -> bytes:
        header, first = job.header, ""
        spare, evaluate = (47, "\\eval") if self._is_bash else (9, "command eval")
        if job.fresh:
            first = _PRELUDE.format(spare=spare) + (_BASH_PRELUDE if self._is_bash else _SH_PRELUDE)
        if lasting_env:
            first += f"export {_assignments(lasting_env)}\n"
        own_env = _assignments(header.get("ownEnv", {}))
        for number in (1, 2):
            self._make_pipe(job, number, os.O_RDONLY)
        paths = {0: "/dev/null"} | {number: path for number, (path, _) in self._pipes[job].items()}
        cd = f"command cd -- {_quoted(self.guest.real_path(cwd))} && " if (cwd := header["cwd"]) else ""
        text = f'"$__hutch_trace"{_quoted(header["command"])}'
        run = f'{cd}{{ __hutch_status "$__hutch_last" && :; {own_env}{evaluate} {text}; }}'  # `&&` spares an ERR trap.
        # The report has a line of its own, because after some errors bash drops the rest of a line.
        # The empty line resets the parser of bash 5.2, which an open quote in `eval` leaves confused.
        line = (
            f"for __hutch_in in 1; do {{ command printf 'begun\\n' >&{spare}; {run} {spare}>&-; }} "
            f'<{paths[0]} >{paths[1]} 2>{paths[2]}; done\n\n__hutch_done "$?"\n'
        )
        return (first + line).encode(errors="surrogateescape")

    def began(self, job: SessionJob) -> None:
        for number, (_, fd) in self._pipes[job].items():
            if number:
                job.read_from(os.dup(fd), job.logs[number - 1])
        self.release(job)

    def ask_to_give_up(self, pid: int, job: SessionJob, seconds: float) -> None:
        job.stop_listening()  # The shell would add a line for each process that is killed.
        signal_each([pid], _GIVE_UP_SIGNAL)

    def release(self, job: SessionJob) -> None:
        for path, fd in self._pipes.pop(job, {}).values():
            os.close(fd)
            try:
                os.unlink(path)
            except OSError:
                pass

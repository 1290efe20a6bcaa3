"""Starting a job's program on a pseudo-terminal."""

from __future__ import annotations

import fcntl
import os
import termios

from hutch.guest.jobs.job import Job
from hutch.guest.jobs.stdin import Stdin
from hutch.guest.stdlib import signal

_IUTF8 = 0o40000


def spawn(job: Job, program: str, argv: list[str], env: dict[str, str], cwd: str, size: tuple[int, int]) -> int:
    """Returns a descriptor of the terminal's master side, which the caller owns. `size` is rows and columns."""
    master, slave = os.openpty()
    owned = [master]
    try:
        job.launch.hand_over([slave])
        modes = termios.tcgetattr(slave)
        modes[0] |= _IUTF8  # Backspace then erases a character, and not a byte of one.
        if job.kind == "process":  # Its output is read as a log, so an LF stays an LF.
            modes[1] &= ~termios.ONLCR
        termios.tcsetattr(slave, termios.TCSANOW, modes)
        termios.tcsetwinsize(slave, size)
        for _ in range(2):  # The loop watches a descriptor for one purpose.
            owned.append(os.dup(master))
        job.pid = job.guest.children.start(
            lambda: job.launch.run(lambda: fork_session(program, argv, env, slave)), cwd, job.exited, job.tag
        )
    except BaseException:
        for fd in owned:
            os.close(fd)
        raise
    finally:
        os.close(slave)
    job.stdin = Stdin(job.guest, owned[1])
    job.read_from(owned[2], job.logs[0])
    return master


def fork_session(program: str, argv: list[str], env: dict[str, str], slave: int) -> int:
    """Start a session on the terminal, which `posix_spawn` cannot do in every build. Returns once the program runs."""
    started, starting = os.pipe()
    try:
        if not (pid := os.fork()):
            _become(program, argv, env, slave)
    except OSError:
        os.close(started)
        raise
    finally:
        os.close(starting)
    os.read(started, 1)  # Ends at the exec. From then on the terminal has a foreground job to signal.
    os.close(started)
    return pid


def _become(program: str, argv: list[str], env: dict[str, str], slave: int) -> None:
    try:
        os.setsid()
        fcntl.ioctl(slave, termios.TIOCSCTTY, 0)
        for number in range(3):
            os.dup2(slave, number)
        # A signal that is ignored here would stay ignored in all that the shell starts.
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.execve(program, argv, env)
    except Exception as error:
        os.write(slave, f"[hutch: cannot start the terminal: {error}]\n".encode(errors="replace"))
    finally:
        os._exit(126)

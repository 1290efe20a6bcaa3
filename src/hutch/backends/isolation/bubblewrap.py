"""Starting one program in bubblewrap, with the flags and the seccomp filter of `boundary.py`."""

import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from typing import IO

import msgspec

from hutch import _linux
from hutch.backends import ids, processes
from hutch.backends.isolation import boundary, diagnosis, host_image, stage
from hutch.backends.store import Store
from hutch.contract.errors import BackendUnavailableError

# Pid 1 exits when the command does, or when its stdin ends. `--die-with-parent` will not do: until bubblewrap's two
# processes have met, it ends only the outer one, and the inner one then waits for ever.
# The command is started last, so that its pids are always the same: tar writes its own into an export.
_WATCH_HOST = ("sh", "-c", 'trap "exit 1" TERM; exec 3<&0; { read _ <&3; kill $$; } >&- & "$@" 3<&- & wait $!', "sh")

_NOT_ENTERED = 77

Started = tuple["subprocess.Popen[bytes]", processes.ProcessName | None]
"""bubblewrap's outer process and the sandbox's pid 1, which is None if bubblewrap failed before it had one."""


def program() -> str:
    if not (bwrap := shutil.which("bwrap")):
        raise BackendUnavailableError(diagnosis.NOT_INSTALLED)
    return bwrap


def keeps_capabilities(store: Store) -> bool:
    """A security module can deny their use and leave them listed, so the first call tries one."""
    return store.once(_try_capability)


def _try_capability(store: Store) -> bool:
    tree = [*host_image.mounts(store.seen(host_image.ensure_etc(store))), "--perms", "0", "--dir", "/closed"]
    command = ["/bin/sh", "-c", f"cd /closed || exit {_NOT_ENTERED}"]
    with open(_linux.memory_file("stderr"), "w+b", buffering=0) as stderr:
        seccomp = boundary.seccomp_program(ignore_chown=True)
        outer, _ = _start(store, [*boundary.USERS_FLAGS, *tree], command, stderr, seccomp, subordinates=False)
        if outer.wait() not in (0, _NOT_ENTERED):
            stderr.seek(0)
            raise BackendUnavailableError(diagnosis.explain(stderr.read(2000).decode(errors="replace").strip()))
    return outer.returncode == 0


def has_real_users(store: Store) -> bool:
    """Root of a sandbox with `users` can own and become other users. That takes both ids and capabilities."""
    return ids.has_subordinates() and keeps_capabilities(store)


def start(
    store: Store, tree: stage.Tree, command: Sequence[str],
    *, stderr: IO[bytes], stdout: int = subprocess.DEVNULL, fds: Sequence[int] = (), users: bool = False,
    ends_with_host: bool = False, fakes_chown: bool = False,
) -> Started:  # fmt: skip
    """With `users`, root may own and become other users. `ends_with_host` needs `sh` in the sandbox.

    With `fakes_chown`, the program answers for changes of owner that a single id cannot make.
    """
    tree = [*(boundary.USERS_FLAGS if users else ()), *tree]
    subordinates = users and has_real_users(store)
    seccomp = boundary.seccomp_program(ignore_chown=not (subordinates or fakes_chown))
    with contextlib.suppress(stage.Denied):  # The stage remembers, and leaves the next try's mounts to bubblewrap.
        return _start(store, tree, command, stderr, seccomp, subordinates, stdout, fds, ends_with_host)
    return _start(store, tree, command, stderr, seccomp, subordinates, stdout, fds, ends_with_host)


def start_fork_server(
    store: Store, tree: stage.Tree, command: Sequence[str], stderr: IO[bytes], fd: int, users: bool
) -> Started:
    """It has no filter, and every capability within the ids that its forks are to have."""
    flags = boundary.FORK_SERVER_FLAGS
    return _run(store, [*flags, *tree], command, stderr, users and has_real_users(store), fds=[fd])


def _start(
    store: Store, tree: stage.Tree, command: Sequence[str], stderr: IO[bytes], seccomp: bytes, subordinates: bool,
    stdout: int = subprocess.DEVNULL, fds: Sequence[int] = (), ends_with_host: bool = False,
) -> Started:  # fmt: skip
    with open(_linux.memory_file("seccomp"), "w+b", buffering=0) as rules:
        rules.write(seccomp)
        rules.seek(0)
        options: stage.Tree = [*boundary.FLAGS, "--seccomp", str(rules.fileno()), *tree]
        return _run(store, options, command, stderr, subordinates, stdout, (rules.fileno(), *fds), ends_with_host)


def _run(
    store: Store, options: stage.Tree, command: Sequence[str], stderr: IO[bytes], subordinates: bool,
    stdout: int = subprocess.DEVNULL, fds: Sequence[int] = (), ends_with_host: bool = False,
) -> Started:  # fmt: skip
    bwrap = program()
    arguments, mounts = stage.of(store).split(options)
    with contextlib.ExitStack() as stack:
        reader, only_writer = os.pipe()
        info = stack.enter_context(open(reader, "rb"))
        # Open for reading too, so that the pipe never breaks. Otherwise, if the host died now, SIGPIPE would kill
        # bubblewrap and leave its child waiting for ever.
        try:
            writer = os.open(f"/proc/self/fd/{only_writer}", os.O_RDWR)
        finally:
            os.close(only_writer)
        try:
            argv = [
                *store.launcher(), *ids.in_profile(), bwrap, *arguments, "--info-fd", str(writer), "--chdir", "/",
                # bubblewrap waits for a byte or EOF on stdin. Any other descriptor would stay open in the sandbox.
                "--userns-block-fd", "0", *(_WATCH_HOST if ends_with_host else ()), *command,
            ]  # fmt: skip
            outer = subprocess.Popen(
                argv, executable=shutil.which(argv[0]), env={}, cwd="/", start_new_session=True, umask=0o022,
                stdin=subprocess.PIPE, stdout=stdout, stderr=stderr, pass_fds=(writer, *fds),
            )  # fmt: skip
        finally:
            os.close(writer)
        assert outer.stdin
        closing = stack.enter_context(contextlib.ExitStack())
        closing.enter_context(outer.stdin)
        if not (reported := info.read()):
            return outer, None
        pid: int = msgspec.json.decode(reported)["child-pid"]
        try:
            _assign_ids(pid, subordinates)
            if mounts:
                stage.of(store).run(pid, mounts)
            name = processes.name_of(pid)
        except BaseException:
            os.killpg(outer.pid, signal.SIGKILL)  # Pid 1 has not left the group yet.
            outer.communicate()
            raise
        if ends_with_host:
            with contextlib.suppress(BrokenPipeError):  # Its stderr will say why it ended.
                os.write(outer.stdin.fileno(), b"\n")
            closing.pop_all()
        return outer, name


def reap(outer: "subprocess.Popen[bytes]") -> None:
    """For one whose program has ended, or is about to."""
    try:
        outer.wait(2)
    except subprocess.TimeoutExpired:
        outer.kill()
        outer.wait()


def _assign_ids(pid: int, subordinates: bool) -> None:
    try:
        ids.assign(pid, subordinates)
    except OSError as error:
        raise BackendUnavailableError(diagnosis.explain(f"setting up uid map: {error}")) from None

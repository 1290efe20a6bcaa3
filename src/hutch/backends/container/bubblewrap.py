"""Starting one program behind the boundary."""

import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from typing import IO

import msgspec

from hutch.backends import ids, processes
from hutch.backends.container import boundary, diagnosis
from hutch.backends.store import Store
from hutch.contract.errors import BackendUnavailableError


def start(
    store: Store, arguments: Sequence[str], command: Sequence[str],
    *, stderr: IO[bytes], stdout: int = subprocess.DEVNULL, fds: Sequence[int] = (), users: bool = False,
) -> tuple["subprocess.Popen[bytes]", processes.ProcessName | None]:  # fmt: skip
    """bubblewrap's outer process and the sandbox's pid 1, which is None if bubblewrap failed before it had one.

    With `users`, root may own and become other users.
    """
    if not (bwrap := shutil.which("bwrap")):
        raise BackendUnavailableError(diagnosis.NOT_INSTALLED)
    many = users and ids.has_subordinates()
    with contextlib.ExitStack() as stack:
        rules = stack.enter_context(open(os.memfd_create("seccomp"), "w+b", buffering=0))
        rules.write(boundary.seccomp_program(ignore_chown=not many))
        rules.seek(0)
        reader, only_writer = os.pipe()
        # Open for reading too, so that it never breaks. If the host died now, bubblewrap would end of that, and leave
        # its child waiting for ever.
        writer = os.open(f"/proc/self/fd/{only_writer}", os.O_RDWR)
        os.close(only_writer)
        info = stack.enter_context(open(reader, "rb"))
        try:
            argv = [
                *store.launcher(), bwrap, *boundary.FLAGS, *(boundary.USERS_FLAGS if users else ()), *arguments,
                "--seccomp", str(rules.fileno()), "--info-fd", str(writer), "--chdir", "/",
                # It waits for the end of its stdin. Any other descriptor would stay open in the sandbox.
                "--userns-block-fd", "0", *command,
            ]  # fmt: skip
            outer = subprocess.Popen(
                argv, executable=shutil.which(argv[0]), env={}, cwd="/", start_new_session=True, umask=0o022,
                stdin=subprocess.PIPE, stdout=stdout, stderr=stderr, pass_fds=(rules.fileno(), writer, *fds),
            )  # fmt: skip
        finally:
            os.close(writer)
        assert outer.stdin
        stack.enter_context(outer.stdin)
        if not (told := info.read()):
            return outer, None
        pid: int = msgspec.json.decode(told)["child-pid"]
        try:
            ids.assign(pid, many)
        except OSError as error:
            os.killpg(outer.pid, signal.SIGKILL)  # Pid 1 has not left the group yet.
            outer.wait()
            raise BackendUnavailableError(diagnosis.explain(f"setting up uid map: {error}")) from None
        return outer, processes.name_of(pid)

"""The guest's half of `sudo`. No program in a container can gain privilege, so the guest starts the command itself.

`sudo_command.py` is the other half. It sends its three descriptors and its request, and then a byte for each signal.
The answers are STARTED; EXITED, and a byte for the code; or REFUSED, and a message.
"""

from __future__ import annotations

import marshal
import os
import struct

from hutch.guest.calls import Refused
from hutch.guest.children import signal_each
from hutch.guest.intercept import start_thread
from hutch.guest.jobs.pseudo_terminal import fork_session
from hutch.guest.loop import READ
from hutch.guest.stdlib import accept_connection, signal, socket
from hutch.guest.sudo_command import ADDRESS, EXITED, REFUSED, STARTED
from hutch.guest.users import accounts, acting, faked_ids
from hutch.guest.users.launch import SUDO_FOLDER, Launch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.guest.state import Guest
    from hutch.guest.sudo_command import Request

_FOR_LOGIN_SHELLS = "/usr/local/bin/sudo"
"""Their profile replaces PATH."""
_FOR_ONE_PROCESS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
_KEPT = ("TERM", "COLORTERM", "DISPLAY", "LANG", "LANGUAGE", "TZ", "PS1", "PS2")


def serve(guest: Guest, command: list[str]) -> None:
    """`command` starts the other half."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    listener.bind(ADDRESS)
    listener.listen(128)
    guest.loop.watch(listener.fileno(), READ, lambda: _admit(guest, socket.socket(fileno=accept_connection(listener))))
    os.makedirs(SUDO_FOLDER, exist_ok=True)
    with open(os.open(f"{SUDO_FOLDER}/sudo", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o755), "wb") as script:
        script.write(os.fsencode("#!/bin/sh\nexec " + " ".join(f"'{word}'" for word in command) + ' "$@"\n'))
    try:
        os.symlink(f"{SUDO_FOLDER}/sudo", _FOR_LOGIN_SHELLS)
    except OSError:  # It is there already, or /usr is read-only.
        pass


def _admit(guest: Guest, connection: socket.socket) -> None:
    """The kernel says who is asking. Nothing is read from any other user."""
    try:
        pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if acting.are_faked(guest):
            uid = faked_ids.of(pid)[faked_ids.USER][faked_ids.EFFECTIVE]
        caller, allowed = accounts.find(str(uid)), acting.account_for(guest, None)
        if uid and not (allowed and allowed.uid == uid):
            raise Refused("invalid_request", f"{caller.name} may not use sudo. Only the plan's user may.")
        start_thread(lambda: _converse(guest, connection, pid, caller))
    except (OSError, Refused) as error:
        _say(connection, REFUSED + os.fsencode(str(error)))
        connection.close()


def _say(connection: socket.socket, data: bytes) -> None:
    try:
        connection.send(data, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
    except OSError:  # It has gone, and the command goes on without it.
        pass


def _converse(guest: Guest, connection: socket.socket, pid: int, caller: accounts.Account) -> None:
    fds: list[int] = []
    try:
        try:
            _, rights, _, _ = connection.recvmsg(1, socket.CMSG_LEN(12), socket.MSG_CMSG_CLOEXEC)
            fds += [fd for _, _, data in rights for (fd,) in struct.iter_unpack("i", data)]
            size = int.from_bytes(connection.recv(4, socket.MSG_WAITALL))
            request = marshal.loads(connection.recv(size, socket.MSG_WAITALL))
            running = _Running(guest, connection, request, caller, fds, guest.children.tag_of(pid))
        finally:
            for fd in fds:
                os.close(fd)
        while numbers := connection.recv(64):
            for number in numbers:
                running.send_signal(number)
    except (OSError, ValueError, EOFError, Refused) as error:
        cause = f"{error.filename or 'it cannot start'}: {error.strerror}" if isinstance(error, OSError) else error
        _say(connection, REFUSED + os.fsencode(str(cause)))
    finally:
        connection.close()


class _Running:
    """One command. It has the tag of its caller's job, so a timeout or a kill ends it too."""

    def __init__(
        self, guest: Guest, connection: socket.socket, request: Request, caller: accounts.Account, fds: list[int],
        tag: int | None,
    ) -> None:  # fmt: skip
        self._connection, self._ended = connection, False
        if guest.terminating or len(fds) != 3:
            raise Refused("conflict", "the Computer is going to sleep, or has no descriptor to spare")
        launch, target = Launch(guest, "sudo", request["user"]), accounts.find(request["user"])
        launch.starts_anywhere = True
        env = _environment(launch, request, caller, target)
        program, argv = _arguments(request, target, env)
        cwd = request["cwd"] or (target.home if os.path.isdir(target.home) else "/")
        if request["terminal"]:
            launch.hand_over(fds[:1])

            def create() -> int:
                return launch.run(lambda: fork_session(program, argv, env, fds[0]))

            self._pid = guest.children.start(create, cwd, self._exited, tag)
        else:
            self._pid = guest.children.spawn(program, argv, env, cwd, fds, self._exited, tag, launch.run)
        _say(connection, STARTED)

    def _exited(self, code: int) -> None:
        self._ended = True
        _say(self._connection, EXITED + bytes([code]))

    def send_signal(self, number: int) -> None:
        if not self._ended:
            signal_each([self._pid if number in _FOR_ONE_PROCESS else -self._pid], number)


def _environment(
    launch: Launch, request: Request, caller: accounts.Account, target: accounts.Account
) -> dict[str, str]:
    """As sudo's `env_reset` has it, on top of the image's variables. The proxy's are kept, for the network."""
    theirs = request["env"]
    kept = {
        name: value
        for name, value in theirs.items()
        if name not in ("PATH", "HOME")
        and (request["preserve"] or name in _KEPT or name.startswith("LC_") or name.lower().endswith("_proxy"))
    }
    kept |= {"USER": target.name, "LOGNAME": target.name, "SHELL": target.shell}
    kept |= {"SUDO_USER": caller.name, "SUDO_UID": str(caller.uid), "SUDO_GID": str(caller.gid)}
    return launch.environment({**kept, "SUDO_COMMAND": " ".join(request["command"])[:4096], **request["set"]})


def _arguments(request: Request, target: accounts.Account, env: dict[str, str]) -> tuple[str, list[str]]:
    command = request["command"]
    if request["shell"]:
        is_login = request["shell"] == "login"
        program = target.shell if is_login else request["env"].get("SHELL") or target.shell
        name = ("-" if is_login else "") + program.rpartition("/")[2]
        return program, [name, "-c", " ".join(map(_escaped, command))] if command else [name]
    if "/" in command[0]:
        places = [os.path.join(request["cwd"] or "/", command[0])]
    else:
        places = [f"{folder}/{command[0]}" for folder in env.get("PATH", "").split(":") if folder.startswith("/")]
    for program in places:
        if os.path.isfile(program) and os.access(program, os.X_OK):
            return program, command
    raise Refused("not_found", f"{command[0]}: command not found")


def _escaped(word: str) -> str:
    """As sudo gives a word to a shell: only `$` keeps its meaning."""
    return "".join(it if it.isalnum() or it in "_-$" else "'\n'" if it == "\n" else f"\\{it}" for it in word) or "''"

"""The `sudo` of a Computer whose plan has it. A program of its own, with no privilege: `jobs/sudo.py` does the work.

The command gets this program's own descriptors. On a terminal it gets a new one, as under sudo's `use_pty`, because a
terminal cannot be the controlling one of two sessions.
"""

from __future__ import annotations

import marshal
import os
import select
import struct
import sys
import termios

from hutch.guest.stdlib import signal, socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal, TypedDict

    class Request(TypedDict):
        user: str
        command: list[str]
        shell: Literal["login", "plain"] | None
        cwd: str | None
        """None for the user's home."""
        env: dict[str, str]
        preserve: bool
        set: dict[str, str]
        terminal: bool


ADDRESS = "\0hutch-sudo"
STARTED, EXITED, REFUSED = b"S", b"X", b"R"

_USAGE = "usage: sudo [-bEHiKklnSsVv] [-D directory] [-g group] [-p prompt] [-u user] [NAME=value] [command ...]"
_LONG = {
    "askpass": "A", "background": "b", "bell": "B", "chdir": "D", "preserve-env": "E", "group": "g", "help": "h",
    "set-home": "H", "login": "i", "reset-timestamp": "k", "remove-timestamp": "K", "list": "l", "no-update": "N",
    "non-interactive": "n", "prompt": "p", "shell": "s", "stdin": "S", "user": "u", "validate": "v", "version": "V",
}  # fmt: skip
_TAKE_A_VALUE = ("D", "g", "p", "u")
_PASSED_ON = [
    getattr(signal, f"SIG{name}") for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "WINCH", "TSTP")
]


def _parse(words: list[str]) -> tuple[dict[str, str], dict[str, str], list[str]]:
    """The options by their letters, the variables to set, and the command."""
    options, variables = {}, {}
    while words and (words[0].startswith("-") or words[0].find("=") > 0):
        if (word := words.pop(0)) == "--":
            break
        name, equals, value = word.partition("=")
        if not word.startswith("-"):
            variables[name] = value
        elif name == "--preserve-env" and equals:
            variables |= {kept: os.environ[kept] for kept in value.split(",") if kept in os.environ}
        else:
            letter, rest = (_LONG.get(name[2:]), value) if word.startswith("--") else (word[1:2], word[2:])
            if not letter or letter not in _LONG.values() or (letter in _TAKE_A_VALUE and not (rest or words)):
                raise SystemExit(f"sudo: {word} is not an option of this sudo, or lacks its value\n{_USAGE}")
            if letter in _TAKE_A_VALUE:
                options[letter] = rest or words.pop(0)
            else:
                options[letter] = ""
                words[:0] = [f"-{rest}"] if rest else []
    return options, variables, words


def _request(options: dict[str, str], variables: dict[str, str], command: list[str]) -> Request:
    user = options.get("u", str(os.getuid()) if "g" in options else "root").lstrip("#")
    cwd = None if "i" in options and "D" not in options else os.path.abspath(options.get("D", "."))
    is_foreground = all(map(os.isatty, range(3))) and "b" not in options and _has_the_terminal()
    return {
        "user": f"{user}:{options['g'].lstrip('#')}" if "g" in options else user,
        "command": command,
        "shell": "login" if "i" in options else "plain" if "s" in options else None,
        "cwd": cwd,
        "env": dict(os.environ),
        "preserve": "E" in options,
        "set": variables,
        "terminal": is_foreground,
    }


def _has_the_terminal() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


class _Terminal:
    """The command's own terminal. The caller's is raw meanwhile, so that every key reaches the command's."""

    def __init__(self) -> None:
        self.master, self.slave = os.openpty()
        os.set_blocking(self.master, False)
        self._modes = termios.tcgetattr(0)
        termios.tcsetattr(self.slave, termios.TCSANOW, self._modes)
        self.resize()
        self.typed = b""
        raw = termios.tcgetattr(0)
        raw[0] &= ~(termios.ICRNL | termios.INLCR | termios.IGNCR | termios.IXON | termios.ISTRIP)
        raw[1] &= ~termios.OPOST
        raw[3] &= ~(termios.ECHO | termios.ICANON | termios.ISIG | termios.IEXTEN)
        raw[6][termios.VMIN], raw[6][termios.VTIME] = 1, 0
        termios.tcsetattr(0, termios.TCSADRAIN, raw)

    def resize(self) -> None:
        termios.tcsetwinsize(self.master, termios.tcgetwinsize(0))

    def relay_until(self, readable: int) -> None:
        while True:
            typing = [self.master] if self.typed else []
            ready, room, _ = select.select([readable, self.master, *([] if typing else [0])], typing, [])
            if self.master in ready:
                self._show()
            if room:
                self.typed = self.typed[os.write(self.master, self.typed) :]
            if readable in ready:
                return
            if 0 in ready:
                self.typed = os.read(0, 4096)
                if not self.typed:
                    raise SystemExit(128 + signal.SIGHUP)

    def _show(self) -> bool:
        try:
            printed = os.read(self.master, 65_536)
        except BlockingIOError:
            return False
        while printed:
            printed = printed[os.write(1, printed) :]
        return True

    def close(self) -> None:
        for _ in range(64):  # More than a terminal holds. A child that was left behind may print for ever.
            if not self._show():
                break
        termios.tcsetattr(0, termios.TCSADRAIN, self._modes)


def _pass_signals_on(connection: socket.socket, terminal: _Terminal | None) -> None:
    def send(number: int) -> None:
        try:
            connection.send(bytes([number]))
        except OSError:  # The answer says why.
            pass

    def received(number: int, _: object) -> None:
        if terminal and number == signal.SIGWINCH:
            terminal.resize()
        elif number == signal.SIGTSTP:
            send(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            send(signal.SIGCONT)
        else:
            send(number)

    for number in _PASSED_ON:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, received)


def _run(request: Request, waits: bool) -> int:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(ADDRESS)
    terminal = _Terminal() if request["terminal"] else None
    try:
        rights = struct.pack("3i", *([terminal.slave] * 3 if terminal else range(3)))
        data = marshal.dumps(request)  # type: ignore[arg-type]
        # The command may start before this returns. A signal must then neither end sudo nor land inside the request.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
        try:
            connection.sendmsg([b"\0"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)])
            connection.sendall(len(data).to_bytes(4) + data)
        except ConnectionError:  # The refusal can still be read.
            pass
        _pass_signals_on(connection, terminal)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        while True:
            if terminal:
                terminal.relay_until(connection.fileno())
            if (kind := connection.recv(1)) == EXITED:
                return connection.recv(1)[0]
            if kind != STARTED:
                raise SystemExit(f"sudo: {os.fsdecode(connection.recv(8192)) or 'the guest did not answer'}")
            if not waits:
                return 0
    finally:
        if terminal:
            terminal.close()


def main() -> None:
    options, variables, command = _parse(sys.argv[1:])
    if "h" in options or "V" in options:
        print(_USAGE if "h" in options else "Sudo for a Hutch Computer")
        return
    if "l" in options:
        command = ["echo", " ".join(command) or "(ALL : ALL) NOPASSWD: ALL"]
    elif not (command or options.keys() & {"i", "s"}):
        if not options.keys() & {"v", "k", "K"}:
            raise SystemExit(_USAGE)
        command = ["sh", "-c", ":"]
    for fd in range(3):
        try:
            os.fstat(fd)
        except OSError:  # It is closed, and so the lowest that is free.
            os.open(os.devnull, os.O_RDWR)
    try:
        code = _run(_request(options, variables, command), waits="b" not in options)
    except OSError as error:
        raise SystemExit(f"sudo: {error.strerror}") from None
    if code == 128 + signal.SIGINT:  # A shell ends its loop only if its child has died of the signal.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGINT)
    os._exit(code)

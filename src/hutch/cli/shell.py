"""`hutch shell`."""

import contextlib
import os
import re
import select
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

import hutch
from hutch.cli.options import command_text, computer_names, user_option
from hutch.cli.show import json_option, moment, print_listing
from hutch.contract import ConflictError, HostUnavailableError, NotFoundError, OutcomeUnknownError

if TYPE_CHECKING:
    from hutch.client.terminals import Viewer

_LEAVING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
_OTHER_SCREEN = re.compile(rb"\x1b\[\?(?:1049|1047|47)([hl])")
# Colours, the cursor, the keypad, and reports of the mouse, the focus, pastes and modifiers, as a shell expects them.
_PLAIN_MODES = b"\x1b[m\x1b[?25h\x1b[?1l\x1b>\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?1004l\x1b[?2004l\x1b[>4m"


class _Options(click.Command):
    """As with ssh, options may come before or after NAME, and all from the command's first word on is the command's."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        valued = {
            name for it in self.params if isinstance(it, click.Option) and not it.is_flag for name in it.opts
        }  # fmt: skip
        before = ["", *args]
        words = [n for n, word in enumerate(args) if not word.startswith("-") and before[n] not in valued]
        if len(words) > 1 and "--" not in args[: words[1]]:
            args.insert(words[1], "--")
        return super().parse_args(context, args)


@click.command(cls=_Options)
@click.argument("name", shell_complete=computer_names)
@click.argument("command", nargs=-1)
@click.option("--cwd", metavar="PATH", help="Default: the image's WORKDIR, or else /workspace.")
@click.option("--backend", metavar="ID", help="Which of the Computer's backends runs it.")
@user_option
@click.option("--attach", metavar="ID", help="Join a terminal, with its recent output.")
@click.option("--close", metavar="ID", help="End a terminal, and all that was started on it.")
@click.option("--list", "listing", is_flag=True, help="List the Computer's terminals.")
@json_option
def shell(
    name: str, command: tuple[str, ...], cwd: str | None, backend: str | None, attach: str | None, close: str | None,
    listing: bool, as_json: bool, user: str | None,
) -> None:  # fmt: skip
    """Open a terminal in a Computer, which is created if need be.

    It exits with the shell's or the command's code. Enter followed by `~.` detaches and leaves the terminal running.
    """
    if sum(map(bool, (command or cwd or backend or user, attach, close, listing or as_json))) > 1:
        raise click.UsageError("Give only one of: a new terminal's command and options, --attach, --close and --list.")
    if not (listing or as_json or close or os.isatty(0)):
        raise click.UsageError(f"Its input is not a terminal. For piped input, use: hutch run -c {name} COMMAND")
    with hutch.connect() as client:
        if listing or as_json:
            _list(client.get(name), as_json)
        elif close:
            computer = client.get(name)
            computer.terminals.close(_full_id(computer, close))
        elif attach:
            computer = client.get(name)
            _view(computer, _full_id(computer, attach))
        else:
            computer, (columns, rows) = client.computer(name), _size()
            text = command_text(command) if command else None
            opened = computer.terminals.open(text, cwd=cwd, backend=backend, columns=columns, rows=rows, user=user)
            _view(computer, opened.id)


def _list(computer: "hutch.Computer", as_json: bool) -> None:
    terminals = computer.terminals.list().terminals
    rows = [(t.id[-8:], t.state, t.exit_code, t.viewers, moment(t.started_at), t.command) for t in terminals]
    print_listing(terminals, as_json, ("ID", "STATE", "EXIT", "VIEWERS", "STARTED", "COMMAND"), rows)


def _full_id(computer: "hutch.Computer", ending: str) -> str:
    found = [terminal.id for terminal in computer.terminals.list().terminals if terminal.id.endswith(ending)]
    if len(found) != 1:
        raise NotFoundError(f"That names {len(found)} terminals. See `hutch shell {computer.name} --list`.")
    return found[0]


def _size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(0)
    return columns or 80, rows or 24


def _view(computer: "hutch.Computer", terminal_id: str) -> None:
    with computer.terminals.attach(terminal_id) as viewer, _raw(), _signal_pipe() as (wakes, wake):
        screen = _Screen(viewer, wake)
        screen.start()
        cause = _forward_input(viewer, wakes)
        exited = screen.ended and not screen.failure
        viewer.detach()
        screen.join(1)
        if not (exited and viewer.exit_code is not None):
            with contextlib.suppress(OSError):
                os.write(1, b"\x1b[?1049l" * screen.on_other_screen + _PLAIN_MODES + b"\r\n")
    if exited and viewer.exit_code is None:
        raise OutcomeUnknownError(f"The terminal ended when {computer.name} was put to sleep, deleted or lost.")
    if exited:
        sys.exit(viewer.exit_code)
    with contextlib.suppress(OSError):
        click.echo(f"Detached. Go back with: hutch shell {computer.name} --attach {terminal_id[-8:]}", err=True)
    if screen.failure:
        raise screen.failure
    sys.exit(cause and 128 + cause)


@contextlib.contextmanager
def _raw() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)  # What has been typed ahead is kept.
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # The window may have been closed.
            termios.tcsetattr(0, termios.TCSADRAIN, before)


@contextlib.contextmanager
def _signal_pipe() -> Iterator[tuple[int, int]]:
    """A pipe that gets each signal's number. A handler could not use the viewer, since it may interrupt a write."""
    wakes, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)
    before = {number: signal.signal(number, lambda *_: None) for number in (signal.SIGWINCH, *_LEAVING_SIGNALS)}
    try:
        yield wakes, wake
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(-1)


class _Screen(threading.Thread):
    """Copies output, and then writes a zero to `wake`."""

    def __init__(self, viewer: "Viewer", wake: int) -> None:
        super().__init__(daemon=True)
        self.ended = self.on_other_screen = False
        self.failure: Exception | None = None
        self._viewer, self._wake = viewer, wake

    def run(self) -> None:
        try:
            while data := self._read():
                if switches := _OTHER_SCREEN.findall(data):
                    self.on_other_screen = switches[-1] == b"h"
                while data:
                    select.select([], [1], [])  # Another program may have left it non-blocking.
                    data = data[os.write(1, data) :]
        except Exception as error:
            self.failure = error
        self.ended = True
        os.write(self._wake, b"\0")

    def _read(self) -> bytes:
        while True:
            with contextlib.suppress(OutcomeUnknownError):  # Keys may have been lost, which the screen will show.
                return self._viewer.read()


class _Escape:
    """As in ssh: `~.` at the start of a line leaves, and `~~` there is one tilde."""

    def __init__(self) -> None:
        self.asked = False
        self._line_start = True
        self._after_tilde = False

    def filter(self, keys: bytes) -> bytes:
        passed = bytearray()
        for key in keys:
            if self._after_tilde and key == ord("."):
                self.asked = True
                break
            if self._after_tilde and key != ord("~"):
                passed += b"~"
            self._after_tilde = self._line_start and key == ord("~")
            self._line_start = key in b"\r\n"
            if not self._after_tilde:
                passed.append(key)
        return bytes(passed)


def _forward_input(viewer: "Viewer", wakes: int) -> int:
    """Pass on keys and sizes until the output ends or the user leaves. Returns the signal that ended it, or 0."""
    escape, resized = _Escape(), True
    while not escape.asked:
        try:
            # While the viewer reconnects, keys are dropped: they were typed at a screen that is out of date.
            with contextlib.suppress(HostUnavailableError, ConflictError):
                if resized:
                    viewer.resize(*_size())
                    resized = False
            ready = select.select([0, wakes], [], [], 0.2 if resized else None)[0]
            for number in os.read(wakes, 64) if wakes in ready else b"":
                if number != signal.SIGWINCH:
                    return number
                resized = True
            if 0 in ready:
                if not (keys := os.read(0, 65_536)):
                    return signal.SIGHUP
                with contextlib.suppress(HostUnavailableError, ConflictError):
                    viewer.write(escape.filter(keys))
        except OSError:  # The window has been closed.
            return signal.SIGHUP
    return 0

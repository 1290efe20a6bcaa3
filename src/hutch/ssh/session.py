"""A session: a command, a terminal or SFTP."""

import asyncio
import contextlib
import shlex
from typing import Any

from hutch.client.computer import AsyncComputer
from hutch.client.terminals import AsyncViewer
from hutch.contract.errors import HutchError, OutcomeUnknownError
from hutch.ssh.channel import Channel, Spawn, alongside
from hutch.ssh.command import GOODBYE_SECONDS, Command, runtime_program

_AT_HOME = "cd; "
"""Programs that use ssh take it that a command starts in the user's home. scp spells `~/x` as `x`."""
_FAILED, _BROKEN_PIPE = 255, 141
_MOST_CELLS = 10_000


class Session(Channel):
    def __init__(self, spawn: Spawn, computer: AsyncComputer, user: str | None) -> None:
        super().__init__(spawn)
        self._computer, self._user = computer, user
        self._text: str | None = None
        self._size: tuple[int, int] | None = None
        """Columns and rows, if it has a terminal."""
        self._resized = asyncio.Event()

    def connection_made(self, chan: Any) -> None:
        super().connection_made(chan)
        # OpenSSH's word that nobody reads its stdout any more, as after `| head`. asyncssh has no hook for it.
        chan._process_eow_at_openssh_dot_com_request = lambda _: self._reader_gone()

    def _reader_gone(self) -> bool:
        self.ssh.exit(_BROKEN_PIPE)
        self.connection_lost(None)
        return True

    def pty_requested(self, term_type: str, term_size: tuple[int, int, int, int], term_modes: Any) -> bool:
        self.terminal_size_changed(*term_size)
        return True

    def terminal_size_changed(self, width: int, height: int, pixwidth: int, pixheight: int) -> None:
        self._size = min(width or 80, _MOST_CELLS), min(height or 24, _MOST_CELLS)
        self._resized.set()

    def shell_requested(self) -> bool:
        return True

    def exec_requested(self, command: str) -> bool:
        self._text = _AT_HOME + command
        return True

    def subsystem_requested(self, subsystem: str) -> bool:
        return subsystem == "sftp" and self.exec_requested(runtime_program("sftp-server"))

    async def serve(self) -> None:
        # Most clients send their locale unasked, and an image seldom has it.
        sent: dict[str, str] = self.ssh.get_environment()
        env = {name: value for name, value in sent.items() if name != "LANG" and not name.startswith("LC_")}
        try:
            code = await (self._run_on_terminal(env, *self._size) if self._size else self._run(env))
        except HutchError as error:
            code = _FAILED
            with contextlib.suppress(BrokenPipeError):
                line = f"hutch: {error.message}" + ("\r\n" if self._size else "\n")
                await self.write(line.encode(errors="replace"), stderr=True)
        except BrokenPipeError:
            code = _BROKEN_PIPE
        self.ssh.write_eof()
        self.ssh.exit(code)

    async def _run(self, env: dict[str, str]) -> int:
        command = Command(self._computer, self._text or f'{_AT_HOME}exec "$0"', self._user, env)
        async with contextlib.aclosing(command.run(self)) as output:
            async for chunk in output:
                await self.write(chunk.data, stderr=chunk.stream == "stderr")
        return command.exit_code or 0

    async def _run_on_terminal(self, env: dict[str, str], columns: int, rows: int) -> int:
        terminals, text = self._computer.terminals, self._text
        if self.ssh.get_terminal_type() == "dumb":  # Any other is served by xterm's, which every image knows.
            env["TERM"] = "dumb"
        if env:
            text = f"export {shlex.join(map('='.join, env.items()))}; " + (text or 'exec "$0" -i')
        opening = asyncio.ensure_future(terminals.open(text, columns=columns, rows=rows, user=self._user))
        try:
            viewer = await terminals.attach((await asyncio.shield(opening)).id)
        except asyncio.CancelledError:
            with contextlib.suppress(HutchError):
                await terminals.close((await opening).id)
            raise
        async with viewer:
            try:
                with alongside(self._type(viewer)), alongside(self._resize(viewer)):
                    async for data in viewer:
                        await self.write(data)
            except (asyncio.CancelledError, BrokenPipeError):
                await asyncio.create_task(_hang_up(viewer))  # Before 3.11.3, a cancelled task cannot time out.
                raise
        if viewer.exit_code is None:
            raise OutcomeUnknownError("The terminal ended with its guest, so its exit code is unknown.")
        return viewer.exit_code

    async def _type(self, viewer: AsyncViewer) -> None:
        while keys := await self.read():
            try:
                await viewer.write(keys)
            except HutchError as error:
                with contextlib.suppress(BrokenPipeError):
                    await self.write(f"\r\n[hutch: keys were lost. {error.message}]\r\n".encode(), stderr=True)

    async def _resize(self, viewer: AsyncViewer) -> None:
        while await self._resized.wait() and self._size:
            self._resized.clear()
            with contextlib.suppress(HutchError):
                await viewer.resize(*self._size)


async def _hang_up(viewer: AsyncViewer) -> None:
    """HUP for each foreground job in turn, and so at last for the shell. `terminals.close` would also end tmux."""
    with contextlib.suppress(HutchError, TimeoutError):
        async with asyncio.timeout(GOODBYE_SECONDS):
            while True:
                await viewer.signal("SIGHUP")
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(0.2):
                        async for _ in viewer:
                            pass
                    return

"""Dialling the host and obeying its orders, again after every cut, until the user or the host ends it."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

import hutch
from hutch._home import find_home
from hutch.attach.claim import Claim
from hutch.attach.confinement import check_lent
from hutch.attach.machine import Machine
from hutch.backends.backend import GuestGone
from hutch.backends.local import messages
from hutch.backends.local.messages import Answer, Closed, Dismissed, Hello, Leaving, Order, Welcome
from hutch.backends.local.tunnel import Tunnel
from hutch.client.backends import AsyncBackends
from hutch.contract.computers import ComputerInfo
from hutch.contract.errors import (
    BackendUnavailableError,
    ComputerNotFoundError,
    ForbiddenError,
    HutchError,
    InvalidRequestError,
    UnauthorizedError,
)
from hutch.contract.operation import Socket

_LONGEST_PAUSE_SECONDS = 1.0
_LEAVING_SECONDS = 20
_MOST_UNREAD = 64
_FINAL = (ComputerNotFoundError, UnauthorizedError, ForbiddenError)


def run(name: str, folder: Path, lent: Sequence[Path], *, confined: bool) -> None:
    """Prints the backend's id on stdout once it can be used, and all else on stderr."""
    if lent and not confined:
        raise InvalidRequestError("--lend is for a confined backend. With --unconfined, commands can read everything.")
    folder, lent = Path(os.path.realpath(folder)), [path.resolve() for path in lent]
    check_lent(lent, folder)
    with hutch.connect() as client:
        computer = client.get(name).info()
    try:
        claim = Claim(Path(find_home(), "attached"), folder, computer)
        asyncio.run(_Offer(computer, Machine(claim, lent, confined)).run())
    except (OSError, subprocess.CalledProcessError) as error:
        raise BackendUnavailableError(f"{folder} cannot be attached: {error}.") from None


def _print_notice(text: str) -> None:
    """The text may come from the host, which must not send control sequences to the user's terminal."""
    with contextlib.suppress(OSError):  # The terminal has gone, which is no reason to leave a guest behind.
        print(_printable(text), file=sys.stderr, flush=True)


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


class _Offer:
    def __init__(self, computer: ComputerInfo, machine: Machine) -> None:
        self._computer, self._machine = computer, machine
        self._tunnel: Tunnel | None = None
        """While the host has welcomed it."""
        self._announced = self._leaving = False
        self._current_order: asyncio.Task[Answer] | None = None

    async def run(self) -> None:
        try:
            await self._machine.prepare()
            await self._stay_attached()
        finally:
            if self._current_order:
                await asyncio.wait([self._current_order])
            await self._machine.stop("")
            self._machine.claim.note_contents()

    async def _stay_attached(self) -> None:
        dialling = asyncio.create_task(self._dial_until_dismissed())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                asyncio.get_running_loop().add_signal_handler(number, self._leave, dialling)
        await asyncio.wait([dialling])
        said = None if dialling.cancelled() else dialling.result()
        if said != messages.FAREWELL and (said or self._machine.claim.guest):
            raise BackendUnavailableError(_printable(said or f"It left before the host was done. {messages.BEHIND}"))

    def _leave(self, dialling: "asyncio.Task[str | None]") -> None:
        if self._leaving or not self._tunnel:
            dialling.cancel()
            return
        self._leaving = True
        _print_notice("Ending what runs here and handing its changes back. Ctrl-C again stops at once.")
        self._tunnel.say(Leaving())
        asyncio.get_running_loop().call_later(_LEAVING_SECONDS, dialling.cancel)

    async def _dial_until_dismissed(self) -> str | None:
        """Returns the reason that the host gave for ending it, if any."""
        pause = 0.0
        # It starts no host: that would undo `hutch stop`.
        async with hutch.connect_async(retry_seconds=0, start=False) as client:
            backends = AsyncBackends(client._transport, self._computer.name)
            while True:
                try:
                    dialling = backends._dial(self._computer.created_at)
                    reason = await self._serve(await asyncio.wait_for(dialling, messages.SILENCE_SECONDS))
                except (HutchError, TimeoutError) as error:
                    final = isinstance(error, _FINAL) or not self._announced
                    reason = (str(error) or "The host did not answer.") if final else None
                if reason or self._leaving:
                    return reason
                if self._tunnel:
                    self._tunnel, pause = None, 0.0
                    _print_notice("The connection to the host was cut. Commands go on; dialling again.")
                pause = min(pause * 2 + 0.05, _LONGEST_PAUSE_SECONDS)
                await asyncio.sleep(pause)

    async def _serve(self, host: Socket) -> str | None:
        """One connection. Returns the reason if the host has dismissed the machine."""
        tunnel, claim = Tunnel(), self._machine.claim
        place = socket.gethostname(), os.fsencode(claim.folder).decode(errors="replace")
        tunnel.say(Hello(messages.VERSION, claim.key, claim.epoch, *place, self._machine.confined, self._announced))

        async def speak() -> None:
            while (message := await tunnel.next()) is not None:
                await host.send(message)

        listening = asyncio.create_task(self._listen(host, tunnel))
        tasks = [listening, asyncio.create_task(speak()), asyncio.create_task(tunnel.closed.wait())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return listening.result() if listening.done() else None
        finally:
            tunnel.close()
            host.close()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _listen(self, host: Socket, tunnel: Tunnel) -> str | None:
        while tunnel.backlog < _MOST_UNREAD and (message := await host.receive()) is not None:
            tunnel.heard()
            if isinstance(message, bytes):
                await tunnel.deliver(message)
                continue
            try:
                said = messages.FROM_HOST.decode(message)
            except (msgspec.DecodeError, RecursionError) as error:
                return f"The host said something unknown ({str(error)[:200]}). Use the same Hutch on both machines."
            if isinstance(said, Dismissed):
                return said.reason or "The host dismissed this machine."
            if isinstance(said, Welcome):
                self._on_welcome(tunnel)
            elif isinstance(said, Closed):
                tunnel.hang_up(said.number)
            elif isinstance(said, Order):
                if self._current_order:  # One from a connection that was cut may still be under way.
                    await asyncio.wait([self._current_order])
                self._current_order = asyncio.create_task(self._run_order(said, tunnel))
                tunnel.say(await asyncio.shield(self._current_order))
        return None

    def _on_welcome(self, tunnel: Tunnel) -> None:
        claim, name = self._machine.claim, self._computer.name
        if not self._announced:
            print(claim.id, flush=True)
            reach = f"are confined to {claim.folder}" if self._machine.confined else "can do ALL that you can do here"
            _print_notice(f"Attached to {name}. Its commands {reach}. Ctrl-C detaches.")
            _print_notice(f"Try: hutch run -c {name} --backend {claim.id} 'uname -a'")
        elif not self._tunnel:
            _print_notice("Connected again.")
        self._tunnel, self._announced = tunnel, True

    async def _run_order(self, order: Order, tunnel: Tunnel) -> Answer:
        machine = self._machine
        try:
            if order.do == "stop":
                return Answer(order.number, "done", (await machine.stop(order.boot))[:4096])
            stream, boot = await machine.start() if order.do == "start" else (machine.connect(order.boot), order.boot)
        except GuestGone:
            return Answer(order.number, "gone")
        except (HutchError, OSError, subprocess.CalledProcessError) as error:
            return Answer(order.number, "failed", str(error)[:4096])
        await tunnel.carry(order.number, stream)
        return Answer(order.number, "done", "", boot, machine.image, machine.env)

"""The local backend's side of `Backend`. The machine starts and stops the guest; the host only asks."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from hutch.backends.backend import Backend, GuestGone, Identity, Spec, Started, State, refuse_mounts
from hutch.backends.local.dial import Dial
from hutch.backends.local.messages import Answer
from hutch.contract.errors import BackendUnavailableError

_REDIAL_SECONDS = 2.5
"""For this long after a cut or the host's start, a request waits for the machine to dial again."""


class LocalBackend(Backend):
    patience = 30.0
    disk_format = None
    may_be_away = True
    has_users = False

    def __init__(self, backend_id: str, is_known: Callable[[], bool]) -> None:
        self._id, self._is_known = backend_id, is_known
        self._dials: dict[str, Dial] = {}
        """By Computer's name."""
        self._expected_until = asyncio.get_running_loop().time() + _REDIAL_SECONDS
        self._dialled = asyncio.Event()

    def dial(self, name: str) -> Dial | None:
        """The open connection that offers this backend to a Computer."""
        dial = self._dials.get(name)
        return dial if dial and dial.open else None

    def state(self, name: str) -> State:
        return State(self.dial(name) is not None, f"not attached yet: run `hutch attach {name}` on its machine")

    def has_own_network(self, identity: Identity) -> bool:
        return bool(identity["ownNetwork"])

    def take(self, name: str, dial: Dial) -> None:
        """The newest connection displaces any other, which is most likely one that was cut unnoticed."""
        self.dismiss(name, "The same folder was attached again, by another `hutch attach`.")
        self._dials[name] = dial
        self._dialled.set()
        self._dialled.clear()

    def dismiss(self, name: str, reason: str) -> None:
        if dial := self._dials.pop(name, None):
            dial.dismiss(reason)
            self._expected_until = 0

    async def check(self, spec: Spec) -> None:
        refuse_mounts(spec.plan, self._id)
        if spec.plan.backends[0] == self._id:
            raise BackendUnavailableError(
                f"{self._id} cannot hold a Computer's files, since it may be away. Put `container` or a VM first.",
                badPlan=True,
            )
        if not self._is_known():
            raise BackendUnavailableError(
                f"{self._id} has never attached to this host. Leave it out of the plan: `hutch attach` adds it.",
                badPlan=True,
            )

    async def start(self, spec: Spec) -> Started:
        dial = await self._reach(spec.name)
        stream, answer = await self._open(dial, spec.name, "start")
        identity = {"boot": answer.boot, "ownNetwork": not (dial.hello and dial.hello.confined)}
        return Started(stream, identity, f"sha256:{answer.image:0>64}", {"env": answer.env})

    async def connect(self, spec: Spec, identity: Identity) -> socket.socket:
        return (await self._open(await self._reach(spec.name), spec.name, "connect", identity["boot"]))[0]

    async def _reach(self, name: str) -> Dial:
        cut_at = self._dials[name].closed_at if name in self._dials else None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(cut_at + _REDIAL_SECONDS if cut_at else self._expected_until):
                while not self.dial(name):
                    await self._dialled.wait()
        if dial := self.dial(name):
            return dial
        raise self._away(name)

    def _away(self, name: str) -> BackendUnavailableError:
        return BackendUnavailableError(
            f"{self._id} is not connected, so nothing was run. On its machine, run: hutch attach {name} --dir FOLDER"
        )

    async def _open(
        self, dial: Dial, name: str, do: Literal["start", "connect"], boot: str = ""
    ) -> tuple[socket.socket, Answer]:
        ours, theirs = socket.socketpair()
        with contextlib.ExitStack() as undo:
            undo.enter_context(ours)
            if (answer := await dial.order(do, boot, theirs)) is None:
                raise self._away(name)
            if answer.outcome == "gone" and do == "connect":
                raise GuestGone
            if answer.outcome != "done":
                raise BackendUnavailableError(f"{self._id} could not start a guest, so nothing was run. {answer.said}")
            undo.pop_all()
        return ours, answer

    async def stop(self, spec: Spec, identity: Identity) -> str:
        """A machine that is away is told when it comes back."""
        dial = self.dial(spec.name)
        answer = await dial.order("stop", identity["boot"]) if dial else None
        return answer.said if answer else ""

    async def snapshot(self, spec: Spec, identity: Identity | None, into: Path, previous: Path | None) -> None:
        raise BackendUnavailableError("A local backend never holds a Computer's files, so it takes no snapshots.")

    async def close(self) -> None:
        for dial in self._dials.values():
            dial.close()

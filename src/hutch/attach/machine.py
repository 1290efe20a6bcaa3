"""The one guest of an attached folder. The host knows it only by the name of its boot."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

from hutch import _linux
from hutch._home import socket_address
from hutch.attach import confinement
from hutch.attach.claim import Claim, attachments_lock
from hutch.backends import processes, runtime
from hutch.backends.backend import GuestGone, Identity
from hutch.backends.container import sandbox
from hutch.contract.errors import BackendUnavailableError

_CHOOSING_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_OF_THE_USER = ("PATH", "HOME", "USER", "LD_LIBRARY_PATH")


class Machine:
    def __init__(self, claim: Claim, lent: Sequence[Path], confined: bool) -> None:
        self.claim, self.confined, self._lent = claim, confined, lent
        with attachments_lock(claim.root):
            self._store = confinement.StoreWithMounts(claim.root)
        self.image = self._store.runtime().name
        self._settings = [claim.epoch, confined, *(path.as_uri() for path in lent)]
        """A guest that was started with other settings is not adopted."""
        self._unconfined: subprocess.Popen[bytes] | None = None
        inherited = _CHOOSING_GPUS if confined else _CHOOSING_GPUS + _OF_THE_USER
        own = confinement.environment(lent) if confined else {"LANG": "C.UTF-8"}
        self.env = own | {name: os.environ[name] for name in inherited if name in os.environ}

    async def prepare(self) -> None:
        """Show that a guest can start here before the machine is offered, unless one lives."""
        if (guest := self.claim.guest) and guest["terms"] == self._settings and processes.is_alive(guest["process"]):
            return
        stream, _ = await self.start()
        with stream:
            stream.shutdown(socket.SHUT_WR)  # An unbound guest takes the connection, and then exits.
            try:
                await asyncio.get_running_loop().sock_recv(stream, 1)
            except ConnectionError:  # It ended without having taken it.
                raise BackendUnavailableError(f"A guest cannot start on this machine. {await self.stop('')}") from None
        await self.stop("")

    async def start(self) -> tuple[socket.socket, str]:
        await self.stop("")
        if not self.claim.is_intact():
            raise BackendUnavailableError("Its folder was removed or replaced. Start `hutch attach` again.")
        stream, identity = await asyncio.to_thread(self._launch if self.confined else self._launch_unconfined)
        self.claim.note_guest(identity | {"terms": self._settings, "confined": self.confined})
        return stream, identity["boot"]

    def _launch(self) -> tuple[socket.socket, Identity]:
        with attachments_lock(self.claim.root):
            tree = confinement.tree(self._store, self.claim.id, self.claim.folder, self._lent)
        return sandbox.launch(self._store, tree)[:2]

    def _launch_unconfined(self) -> tuple[socket.socket, Identity]:
        """Its socket and log are where a sandbox's would be, so that it is reached and cleared like one."""
        boot, where = os.urandom(12).hex(), str(self._store.runtime())
        command = [word.replace(runtime.MOUNT, where, 1) for word in runtime.guest_command("unconfined")]
        with socket.socket(socket.AF_UNIX) as listener, open(self._store.run / f"{boot}.log", "wb") as log:
            with socket_address(self._store.run / f"{boot}.sock") as address:
                listener.bind(address)
            listener.listen()
            self._unconfined = subprocess.Popen(
                [*command, str(listener.fileno()), self.claim.folder], env={}, cwd="/", start_new_session=True,
                stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=log, pass_fds=[listener.fileno()],
            )  # fmt: skip
            if (name := processes.name_of(self._unconfined.pid)) is None:
                raise GuestGone
            identity = {"boot": boot, "process": name}
            return sandbox.connect(self._store, identity), identity

    def connect(self, boot: str) -> socket.socket:
        if not self.claim.guest or self.claim.guest["boot"] != boot:
            raise GuestGone
        return sandbox.connect(self._store, self.claim.guest)

    async def stop(self, boot: str) -> str:
        """End the guest, if it is that boot or `boot` is empty. Returns what it last wrote to stderr."""
        guest = self.claim.guest
        if not guest or boot not in ("", guest["boot"]):
            return ""
        if not guest["confined"]:
            await _ask_to_end(guest["process"])
        said = await sandbox.stop(self._store, guest)
        if self._unconfined:
            self._unconfined.poll()
        self.claim.note_guest(None)
        return said


async def _ask_to_end(name: processes.ProcessName) -> None:
    """Only the guest itself knows its descendants. It gets a few seconds to end them."""
    pid = processes.pid_of(name)
    with contextlib.suppress(ProcessLookupError, TimeoutError), open(_linux.pidfd_open(pid)) as handle:
        if processes.is_alive(name):
            _linux.pidfd_send_signal(handle.fileno(), signal.SIGTERM)
            await asyncio.wait_for(processes.readable(handle.fileno()), 5)

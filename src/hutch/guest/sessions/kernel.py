"""A code context: one of the programs in `hutch/kernels`, run by the image's own interpreter.

A kernel reads one JSON line for each cell on descriptor 3, and reports on 4. Its stdout and stderr, and its results on
descriptor 5, go to whichever cell is running. What a thread prints between two cells is dropped.

R and Java come with no reader of JSON. Their line is words, each an `x` and then UTF-8 in hex: the code, the
folder, and for each variable `lasting` or `own`, its name and its value.
"""

from __future__ import annotations

import os
import sys

from hutch.channel.codecs import dumps
from hutch.guest.calls import Refused
from hutch.guest.children import signal_each
from hutch.guest.loop import READ
from hutch.guest.sessions.session import Session, SessionJob
from hutch.guest.stdlib import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.guest.state import Guest

_KERNELS = {
    "python": (("python3", "python"), ["python_kernel.py"]),
    "javascript": (("node", "nodejs"), ["node_kernel.cjs"]),
    "typescript": (("node", "nodejs"), ["node_kernel.cjs", "typescript"]),
    "r": (("Rscript",), ["r_kernel.R"]),
    "java": (("java",), ["java_kernel.java"]),
}
"""By language: the programs that can run its kernel, and the kernel's file with its arguments."""
_WITHOUT_JSON = ("r", "java")


class Kernel(Session):
    def __init__(self, guest: Guest, name: str) -> None:
        super().__init__(guest, name)
        self._streams: list[int] = []
        self._interrupts = 0

    def launch(self, job: SessionJob, env: dict[str, str], orders: int, reports: int) -> int:
        names, (file, *arguments) = _KERNELS[self.name.partition(":")[0]]
        found = [f"{folder}/{name}" for name in names for folder in env.get("PATH", "").split(":")]
        if not (program := next((path for path in found if os.access(path, os.X_OK)), None)):
            raise Refused("no_shell", f"there is no {names[0]} on this Computer's PATH")
        theirs = [os.open("/dev/null", os.O_RDONLY)]
        try:
            for _ in range(3):
                ours, their_end = os.pipe()
                os.set_blocking(ours, False)
                self._streams.append(ours)
                theirs.append(their_end)
            kernel = os.path.normpath(f"{sys.path[0]}/../kernels/{file}")
            return self.spawn([program, kernel, *arguments], env, [*theirs[:3], orders, reports, theirs[3]])
        except OSError:
            self.closed()
            raise
        finally:
            for fd in theirs:
                os.close(fd)

    def order(self, job: SessionJob, lasting_env: dict[str, str]) -> bytes:
        self._interrupts = 0
        for fd, log in zip(self._streams, job.logs, strict=True):
            self.guest.loop.forget(fd)
            job.read_from(os.dup(fd), log)
        header = job.header
        cwd = header["cwd"] and self.guest.real_path(header["cwd"])
        cell = {"code": header["command"], "cwd": cwd, "env": lasting_env, "ownEnv": header.get("ownEnv", {})}
        if self.name.partition(":")[0] not in _WITHOUT_JSON:
            return dumps(cell) + b"\n"
        kinds = ("lasting", lasting_env), ("own", header.get("ownEnv", {}))
        variables = [word for kind, env in kinds for pair in env.items() for word in (kind, *pair)]
        words = [header["command"], cwd or "", *variables]
        return " ".join(["x" + word.encode(errors="replace").hex() for word in words]).encode() + b"\n"

    def ask_to_give_up(self, pid: int, job: SessionJob, seconds: float) -> None:
        if seconds >= self._interrupts:  # Once a second, so that its `finally` blocks can run.
            self._interrupts += 1
            signal_each([pid], signal.SIGINT)

    def release(self, job: SessionJob) -> None:
        job.stop_listening(close=True)
        for fd in () if self.job else self._streams:
            self._discard_from(fd)

    def _discard_from(self, fd: int) -> None:
        def discard() -> None:
            try:
                if not os.read(fd, 65_536):
                    self.guest.loop.forget(fd)
            except BlockingIOError:
                pass

        self.guest.loop.watch(fd, READ, discard)

    def closed(self) -> None:
        while self._streams:
            self.guest.loop.forget(fd := self._streams.pop())
            os.close(fd)

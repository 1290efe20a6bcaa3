"""Naming and ending a process of this machine in a way that pid reuse cannot fool."""

import asyncio
import contextlib
import functools
import os
import select
import signal
from collections.abc import Iterator
from pathlib import Path

from hutch import _linux
from hutch.backends import shortages

ProcessName = str
"""`boot id/pid/start time`: no two processes ever share one."""
_PF_EXITING = 4


@functools.cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _stat(pid: int) -> list[bytes]:
    """From its state on. Empty if there is no such process."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.readall().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return []


def name_of(pid: int) -> ProcessName | None:
    """None if there is no such process, or it is a zombie."""
    if not (fields := _stat(pid)):
        return None
    return None if fields[0] in b"ZX" and int(fields[17]) <= 1 else f"{boot_id()}/{pid}/{int(fields[19])}"


def pid_of(name: ProcessName) -> int:
    return int(name.split("/")[1])


def is_alive(name: ProcessName) -> bool:
    return name_of(pid_of(name)) == name


def thread_count(name: ProcessName) -> int:
    return int(fields[17]) if (fields := _stat(pid_of(name))) else 0


def is_ending(name: ProcessName) -> bool:
    """Or has ended. A sandbox that was killed stays alive for as long as its namespaces take to go."""
    fields = _stat(pid_of(name))
    return not fields or bool(int(fields[6]) & _PF_EXITING) or not name.endswith(f"/{int(fields[19])}")


@contextlib.contextmanager
def _handle(name: ProcessName) -> Iterator[int | None]:
    """A pidfd, opened before the name is checked, so that it can be of no later process."""
    try:
        fd = _linux.pidfd_open(pid_of(name))
    except (ProcessLookupError, FileNotFoundError):
        yield None
        return
    try:
        yield fd if is_alive(name) else None
    finally:
        os.close(fd)


def kill(name: ProcessName) -> None:
    """Like `end`, for a thread."""
    with _handle(name) as fd:
        if fd is not None:
            _send_kill(fd)
            ended = select.poll()
            ended.register(fd, select.POLLIN)
            ended.poll()


def _send_kill(fd: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        _linux.pidfd_send_signal(fd, signal.SIGKILL)


async def readable(fd: int) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(fd)


async def end(name: ProcessName) -> None:
    """Kill the process and wait until it has gone."""
    await shortages.wait_out(lambda: _end(name))


async def _end(name: ProcessName) -> None:
    with _handle(name) as fd:
        if fd is not None:
            _send_kill(fd)
            await readable(fd)

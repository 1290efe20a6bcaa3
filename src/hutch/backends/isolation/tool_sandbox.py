"""A sandbox in which the host's own tools work on files that it does not trust.

Images, imported snapshots and Computers' disks are never opened by the host itself. The tools see this machine's /usr
and the folders that they are given, and have no network. They have the ids of a Computer on an image, so they can
read whatever it has written, whoever owns it. They end with the host.
"""

import asyncio
import contextlib
import os
import subprocess
from collections.abc import AsyncGenerator, Mapping, Sequence
from pathlib import Path
from typing import IO

from hutch import _linux
from hutch.backends import processes, runtime, threads
from hutch.backends.isolation import bubblewrap, diagnosis, host_image, stage
from hutch.backends.store import Store
from hutch.contract.errors import BackendUnavailableError, ConflictError, DiskFullError

Folders = Mapping[str, Path]
"""Folders of the store, by their mount points in the sandbox."""

PATH = "/usr/local/bin:/usr/bin:/bin"
TAR = ("sh", "-c", 'tar "$@" || [ $? = 1 ]', "tar", "--numeric-owner", "--warning=no-file-changed")
"""For packing what never changes. tar would count a new hard link to a file as a change, and exit with 1."""
BOUNDED = ("prlimit", f"--data={2 << 30}")
"""For reading an upload. A header of a few bytes can have a tool allocate any amount of memory."""
_NONE: Folders = {}
_KEPT_BYTES = 1 << 20


class Failed(ConflictError):
    """The tool did not succeed. The text is the end of its stderr."""


async def run(
    store: Store, command: Sequence[str], *, reads: Folders = _NONE, writes: Folders = _NONE, extra: stage.Tree = ()
) -> bytes:
    """The start of what a tool prints."""
    printed = b""
    async with contextlib.aclosing(stream(store, command, reads=reads, writes=writes, extra=extra)) as output:
        async for piece in output:
            printed += piece[: _KEPT_BYTES - len(printed)]
    return printed


async def stream(
    store: Store, command: Sequence[str], *, reads: Folders = _NONE, writes: Folders = _NONE, extra: stage.Tree = ()
) -> AsyncGenerator[bytes, None]:
    """What a tool prints. However this ends, the tool has ended first."""
    arguments = list(extra)
    for option, folders in (("--ro-bind", reads), ("--bind", writes)):
        for place, folder in folders.items():
            arguments += [option, store.seen(folder), place]
    # Bounded, since an archive may have millions of members for a tool to complain of.
    with open(_linux.memory_file("stderr", size=_KEPT_BYTES), "w+b", buffering=0) as stderr:
        starting = asyncio.get_running_loop().run_in_executor(None, start, store, arguments, command, stderr)
        try:
            outer, _ = await asyncio.shield(starting)
            assert outer.stdout
            while True:
                await processes.readable(outer.stdout.fileno())
                if not (data := os.read(outer.stdout.fileno(), 1 << 20)):
                    break
                yield data
            code = await asyncio.to_thread(outer.wait)
        finally:
            await threads.uninterrupted(_end(starting))
        stderr.seek(max(0, stderr.tell() - 1000))
        text = stderr.read(1000).rstrip(b"\0").decode(errors="replace").strip()
    if code and any(words in text.lower() for words in ("no space left on device", "quota exceeded")):
        raise DiskFullError(f"The disk that holds {store.path.parent} is full. Free some space and try again.")
    if code and text.startswith(("bwrap:", "nsenter:")):
        raise BackendUnavailableError(diagnosis.explain(text))
    if code:
        raise Failed(text or f"exit code {code}")


def start(store: Store, arguments: stage.Tree, command: Sequence[str], stderr: IO[bytes]) -> bubblewrap.Started:
    """The tool ends when the stdin of what comes back is closed."""
    tree = [
        *host_image.mounts(store.seen(host_image.ensure_etc(store))),
        "--ro-bind", store.seen(store.runtime()), runtime.MOUNT,
        "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--tmpfs", "/run",
        "--setenv", "PATH", PATH, "--setenv", "HOME", "/tmp",
    ]  # fmt: skip
    return bubblewrap.start(
        store, [*tree, *arguments], command, stdout=subprocess.PIPE, stderr=stderr, users=True, ends_with_host=True
    )


async def _end(starting: "asyncio.Future[bubblewrap.Started]") -> None:
    outer, name = await starting
    try:
        if name:
            await processes.end(name)
    finally:  # Closing its stdin ends it too.
        await asyncio.to_thread(outer.__exit__, None, None, None)

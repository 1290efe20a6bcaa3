"""A sandbox that is half started when its host dies, and one whose tool is at work."""

import contextlib
import subprocess
import sys
from pathlib import Path

from hosts import eventually
from needs import needs

_HOST = """
import asyncio, os, pathlib, subprocess, sys
from hutch.backends import ids
from hutch.backends.isolation import bubblewrap, tool_sandbox
from hutch.backends.store import Store

async def main(home, moment):
    store, popen = Store(pathlib.Path(home)), subprocess.Popen
    store.runtime(), store.launcher(), bubblewrap.has_real_users(store)

    def spawn(argv, **options):
        process = popen(argv, **options)
        return os._exit(7) if "--info-fd" in argv else process

    if moment == "spawned":
        subprocess.Popen = spawn
    if moment == "named":
        ids.assign = lambda *_: os._exit(7)
    async for _ in tool_sandbox.stream(store, ["sh", "-c", "echo; sleep 100; exit", home]):
        os._exit(7)

asyncio.run(main(*sys.argv[1:]))
"""


def _mentions(word):
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if word in path.read_bytes():
                return True
    return False


def test_the_tool_sandbox_ends_with_its_host(folder):
    needs("bwrap")
    for moment in ("spawned", "named", "working"):
        assert subprocess.run([sys.executable, "-c", _HOST, folder, moment]).returncode == 7
        eventually(lambda: not _mentions(bytes(folder)), 15)

"""A Dask scheduler and workers, each a process with a folder of its own, on loopback and with no dashboard."""

import contextlib
import subprocess
import sys

import distributed
import psutil
import unprivileged
from hosts import eventually, plain_environment, scratch

SCHEDULER = """
import asyncio, distributed
async def main():
    async with distributed.Scheduler(host="127.0.0.1", port=0, dashboard=False, dashboard_address="127.0.0.1:0") as it:
        print(it.address, flush=True)
        await it.finished()
asyncio.run(main())
"""
WORKER = """
import asyncio, distributed, sys
async def main(scheduler, folder):
    async with distributed.Worker(
        scheduler, host="127.0.0.1", dashboard=False, dashboard_address="127.0.0.1:0", local_directory=folder,
        name=folder, nthreads=3, memory_limit="2GiB",
    ) as it:
        await it.finished()
asyncio.run(main(*sys.argv[1:]))
"""
QUIET = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
    "DASK_DISTRIBUTED__WORKER__MEMORY__MONITOR_INTERVAL": "5s",
}
"""Dask watching itself costs CPU that no test needs."""


class Cluster:
    def __enter__(self):
        self._stack = contextlib.ExitStack()
        with self._stack:
            self.folder = self._stack.enter_context(scratch())
            self.workers = {}
            self.scheduler = self._start([sys.executable, "-c", SCHEDULER], self.folder, stdout=subprocess.PIPE)
            self.address = self.scheduler.stdout.readline().decode().strip()
            self.client = self._stack.enter_context(distributed.Client(self.address, set_as_default=False))
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self, argv, folder, env=None, **options):
        env = plain_environment() | QUIET | {"HOME": str(folder), "TMPDIR": str(folder)} | (env or {})
        process = self._stack.enter_context(subprocess.Popen(argv, env=env, cwd="/", **options))
        self._stack.callback(process.kill)
        return process

    def add_worker(self, name, *, ordinary_user=False, env=None):
        (folder := self.folder / name).mkdir()
        if ordinary_user:
            unprivileged.give(folder)
        argv = [*(unprivileged.prefix() if ordinary_user else []), sys.executable, "-c", WORKER, self.address, folder]
        self.workers[name] = self._start(argv, folder, env)

    @contextlib.contextmanager
    def joined_by(self, name, **options):
        """One more worker, for a while."""
        self.add_worker(name, **options)
        try:
            self.wait_for(len(self.workers))
            yield
        finally:
            self.workers.pop(name).kill()
            self.wait_for(len(self.workers))
            eventually(lambda: not list(self.folder.glob(f"{name}/*/hutch-*")))

    def wait_for(self, count):
        eventually(lambda: len(self.client.nthreads()) == count, 120)

    def homes(self):
        return list(self.folder.glob("*/*/hutch-*"))

    def descendants(self):
        return [child for worker in self.workers.values() for child in psutil.Process(worker.pid).children(True)]


def lives(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False

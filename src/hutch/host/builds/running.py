"""One RUN: a Computer on the image so far, one command in it, and what that wrote as a layer."""

import asyncio
import codecs
import contextlib
import os
import shlex
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from hutch import _lease_locks
from hutch.backends import runtime
from hutch.backends.container import copies, root
from hutch.backends.images.deriving import LeftOut
from hutch.backends.store import Store
from hutch.contract import mounts
from hutch.contract.commands import StreamRequest
from hutch.contract.computers import Limits, Network, Plan
from hutch.contract.errors import ConflictError, NotFoundError
from hutch.contract.leases import Lease
from hutch.contract.seam import Carriage
from hutch.contract.shape import Empty, keeping_env
from hutch.host.builds.layers import Held, Layers
from hutch.host.builds.steps import Mount, Run, fingerprint, is_root
from hutch.host.computers.computer import Computer
from hutch.host.computers.registry import Computers
from hutch.host.core.locks import Locks
from hutch.host.core.request import OWNER, Request
from hutch.host.core.tasks import Tasks
from hutch.host.jobs.commands.operations import Commands
from hutch.host.storage.volumes import Volumes

_CACHE_PREFIX = "build-cache-"
_MOST_COMMAND_BYTES = 120_000
"""Linux takes no longer argument or variable than 128 KiB."""


class Failed(Exception):
    def __init__(self, reason: str, exit_code: int | None = None) -> None:
        super().__init__(reason)
        self.exit_code = exit_code


@dataclass(frozen=True)
class Given:
    """What a build gives each RUN, and the cache takes no account of."""

    allow: tuple[str, ...]
    limits: Limits
    secrets: Mapping[str, bytes]
    proxies: dict[str, str]
    context: Any
    """For the hooks."""
    on_output: Callable[[str], None]
    sudo: bool


def _volume(mount: Mount) -> str:
    return _CACHE_PREFIX + fingerprint(mount.id, mount.uid, mount.gid, mount.mode)[:24]


def _lent(step: Run, secrets: Mapping[str, bytes]) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """What `guest/building/lend.py` is to do first, and the variables that hold secrets."""
    lent: list[dict[str, Any]] = []
    env = {}
    if step.script:
        lent.append({"target": step.argv[0], "content": step.script.encode().hex(), "uid": 0, "gid": 0, "mode": 0o755})
    for mount in step.mounts:
        asked = {"target": mount.target, "content": None, "uid": mount.uid, "gid": mount.gid, "mode": mount.mode}
        if mount.kind == "cache":
            if (mount.uid, mount.gid, mount.mode) != (0, 0, 0o755) and not mount.read_only:
                lent.append(asked)
        elif (secret := secrets.get(mount.id)) is not None:
            if mount.target:
                lent.append(asked | {"content": secret.hex()})
            if mount.variable:
                env[mount.variable] = secret.decode(errors="replace")
        elif mount.required:
            raise ValueError(f"it needs the secret {mount.id}. Give it with --secret")
    return lent, env


class StepRunner:
    def __init__(
        self, home: Path, store: Store, tasks: Tasks, computers: Computers, commands: Commands, volumes: Volumes,
        layers: Layers,
    ) -> None:  # fmt: skip
        self._home, self._store, self._tasks, self._computers = home, store, tasks, computers
        self._commands, self._volumes, self._layers = commands, volumes, layers
        self._caches = Locks()

    async def run(self, held: Held, parent: str, step: Run, made_by: str, given: Given) -> str:
        """Raises ValueError for a step that cannot be tried, and Failed for one that does not succeed."""
        lent, secret_env = _lent(step, given.secrets)
        caches = [mount for mount in step.mounts if mount.kind == "cache"]
        plan = Plan(
            parent, network=Network(() if step.offline else given.allow), limits=given.limits,
            labels={"hutch.build": made_by[:256]},
            mounts=tuple(mounts.Mount(str(each.target), None, _volume(each), each.read_only) for each in caches),
        )  # fmt: skip
        if given.sudo and not is_root(step.user):
            plan = msgspec.structs.replace(plan, user=step.user, sudo=True)
        # As in Docker, a working folder that an earlier step removed is made again.
        cwd, argv = shlex.quote(step.cwd), keeping_env(step.argv, step.env)
        command = f"cd {cwd} 2>&- || {{ mkdir -p {cwd} && cd {cwd}; }} && unset OLDPWD && exec {shlex.join(argv)}"
        if len(command.encode()) > _MOST_COMMAND_BYTES:
            raise ValueError(f"the command is longer than {_MOST_COMMAND_BYTES} bytes. COPY it in as a script")
        carriage = Carriage(given.proxies | step.env | secret_env)
        files = [each["target"] for each in lent if each["content"] is not None]
        left_out = LeftOut(lent_files=files, lent_folders=[mount.target for mount in plan.mounts])
        async with contextlib.AsyncExitStack() as stack:
            for name in sorted({_volume(mount) for mount in caches if mount.exclusive}):
                await stack.enter_async_context(self._caches[name])
            for mount in caches:
                await self._volumes.create(Request(OWNER), mounts.VolumeName(_volume(mount)))
            computer = await stack.enter_async_context(self._computer(plan))
            if lent:
                lend = f"exec {shlex.join(runtime.guest_command('building.lend'))}"
                await self._execute(
                    computer, lend, plan.user and "root", Carriage(stdin=msgspec.json.encode(lent)), given
                )
            await self._execute(computer, command, None if is_root(step.user) else step.user, carriage, given)
            await computer.sleep(0)
            computer.check_exists()
            if copies.find(disk := computer.spec("container").folder):
                async with self._layers.snapshot_of(computer) as snapshot:
                    return await self._layers.add_snapshot(held, parent, snapshot, made_by, left_out)
            with self._store.scratch_folder() as folder:
                (disk / "files").rename(folder / "layer")
                return await self._layers.add(held, parent, folder, made_by, left_out)

    @contextlib.asynccontextmanager
    async def _computer(self, plan: Plan) -> AsyncIterator[Computer]:
        """It has a lease that this host holds, so the next host deletes it if this one is killed."""
        name, lease = f"build-{os.urandom(8).hex()}", Lease(int.from_bytes(os.urandom(6)), locked=True)
        lock = _lease_locks.open_folder(self._home)
        try:
            _lease_locks.lock(lock, lease.id)
            adding = self._tasks.spawn(self._computers.add(name, plan, os.urandom(12).hex(), plan.image, None, lease))
            try:
                computer = await asyncio.shield(adding)
                root.mark_for_building(self._store, computer.spec("container").folder)
                with computer.in_use():
                    yield computer
            finally:
                await asyncio.shield(self._tasks.spawn(self._computers.delete(await adding)))
        finally:
            os.close(lock)

    async def _execute(
        self, computer: Computer, command: str, user: str | None, carriage: Carriage, given: Given
    ) -> None:
        request = Request(OWNER, computer.name, carriage=carriage, context=given.context)
        asked = StreamRequest(command, cwd="/", shell="sh", whole_budget=True, user=user)
        decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}
        output = None
        async with contextlib.aclosing(self._commands.stream(request, computer, asked)) as events:  # type: ignore[type-var]
            async for event in events:
                if event.chunk and (text := decoders[event.chunk.stream].decode(event.chunk.data)):
                    given.on_output(text)
                output = event.result.output if event.result else None
        if output is None:
            raise Failed("its Computer was lost")
        if output.status != "completed":
            raise Failed(f"it ended with code {output.exit_code}", output.exit_code)

    async def delete_caches(self) -> int:
        """The volumes of cache mounts, but for those that a step has now."""
        deleted = 0
        for volume in (await self._volumes.list_volumes(Request(OWNER), Empty())).volumes:
            if volume.name.startswith(_CACHE_PREFIX) and len(volume.name) == len(_CACHE_PREFIX) + 24:
                with contextlib.suppress(ConflictError, NotFoundError):
                    await self._volumes.delete(Request(OWNER), mounts.VolumeName(volume.name))
                    deleted += 1
        return deleted

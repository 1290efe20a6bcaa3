"""The operations that build, commit and prune images. Equal builds that overlap are one."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

import msgspec

from hutch.backends.images import oci
from hutch.backends.images.deriving import LeftOut
from hutch.contract.builds import BuildEvent, BuildImage, CommitImage, ImagesPruned, PruneImages, UploadContext
from hutch.contract.errors import InvalidRequestError, NotFoundError
from hutch.contract.images import Image
from hutch.contract.shape import Empty
from hutch.host.builds import context, dockerfile
from hutch.host.builds.build import Build, Parts
from hutch.host.builds.instructions import Interpreter
from hutch.host.builds.layers import Held
from hutch.host.builds.progress import Progress
from hutch.host.builds.steps import fingerprint
from hutch.host.computers.registry import Computers
from hutch.host.core.errors import no_such_computer
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request
from hutch.host.core.tasks import Tasks
from hutch.host.ledger import Ledger
from hutch.host.network.policy import Policy
from hutch.host.storage.images import checked_name

_UNUSED_NAMES = (
    "SELECT name FROM image_names WHERE digest NOT IN ("
    "SELECT digest FROM image_names WHERE name != digest AND NOT ? "
    "UNION SELECT ifnull(image, '') FROM computers UNION SELECT ifnull(image, '') FROM snapshots)"
)


@dataclass
class _Shared:
    progress: Progress
    task: asyncio.Task[str]
    held: Held
    callers: int = 0


class Builds:
    def __init__(self, ledger: Ledger, tasks: Tasks, computers: Computers, parts: Parts) -> None:
        self._ledger, self._tasks, self._computers, self._parts = ledger, tasks, computers, parts
        self._running: dict[str, _Shared] = {}

    @handles("images.build")
    async def build(self, request: Request, asked: BuildImage) -> AsyncIterator[BuildEvent]:
        name = checked_name(asked.name) if asked.name else None
        Policy(asked.allow)
        context.check(asked.files)
        key = fingerprint(msgspec.structs.replace(asked, name=None))
        if not (shared := self._running.get(key)) or shared.task.done():
            shared = self._running[key] = self._start(asked, request)
        shared.callers += 1
        try:
            async with contextlib.aclosing(shared.progress.watch()) as events:
                async for event in events:
                    yield event
            image = await self._parts.images.give_name(await shared.task, name)
        finally:
            shared.callers -= 1
            if not shared.callers:
                if self._running.get(key) is shared:
                    del self._running[key]
                shared.task.cancel()
                self._tasks.spawn(self._release(shared))
        yield BuildEvent("done", image=image)

    def _start(self, asked: BuildImage, request: Request) -> _Shared:
        progress, held = Progress(self._parts.store), Held()
        task = self._tasks.spawn(Build(self._parts, asked, progress, held, request.context).run())
        task.add_done_callback(lambda _: progress.end())
        return _Shared(progress, task, held)

    async def _release(self, shared: _Shared) -> None:
        await asyncio.wait([shared.task])
        await shared.held.aclose()
        await self._parts.sources.reclaim()

    @handles("images.build.upload")
    async def upload(self, request: Request, asked: UploadContext) -> Empty:
        for progress in (shared.progress for shared in self._running.values()):
            if progress.wanted and progress.wanted.id == asked.upload:
                await progress.receive(request.body)
                return Empty()
        raise NotFoundError("No build is waiting for that upload. It has its files, or has ended.")

    @handles("images.commit")
    async def commit(self, request: Request, asked: CommitImage) -> Image:
        name, changes = checked_name(asked.name) if asked.name else None, dockerfile.read_changes(asked.changes)
        store, sources, layers = self._parts.store, self._parts.sources, self._parts.layers
        computer = self._computers.by_name.get(asked.computer or "")
        if asked.snapshot:
            row = sources.find_snapshot(request, asked.snapshot)
            what, base, backend_id = row["id"], row["image"], row["backend"]
        elif computer:
            what, base, backend_id = computer.name, computer.image, computer.plan.backends[0]
        else:
            raise no_such_computer(str(asked.computer))
        if not base:
            raise InvalidRequestError(
                f"{what} is on the `host` image, whose /usr is this machine's, so it cannot become an image. "
                "Export a snapshot of it, or start from an imported image."
            )
        if sources.disk_format(backend_id) != "folders":
            raise InvalidRequestError(f"{what} has its files on {backend_id}. Only a container's can become an image.")
        interpreter = Interpreter(
            dockerfile.Dockerfile([], "\\", {}), {}, oci.settings_of(store.image_folder(base)), {}
        )
        for instruction in changes:
            with dockerfile.at(instruction):
                interpreter.apply(instruction)
        try:
            async with Held() as held:
                held.enter_context(sources.holding(base, what if asked.snapshot else None))
                disk = (
                    await held.enter_async_context(layers.snapshot_of(computer))
                    if computer
                    else store.snapshot_disk(what)
                )
                digest = await layers.add_snapshot(held, base, disk, f"commit of {what}", LeftOut(mount_points=True))
                digest = await layers.with_settings(held, digest, interpreter.settings)
                return await self._parts.images.give_name(digest, name)
        finally:
            self._tasks.spawn(sources.reclaim())

    @handles("images.prune")
    async def prune(self, request: Request, asked: PruneImages) -> ImagesPruned:
        steps = await self._parts.cache.forget_all()
        sql = f"DELETE FROM image_names WHERE name IN ({_UNUSED_NAMES}) RETURNING name"
        names = await self._ledger.transact(lambda db: sorted(name for (name,) in db.execute(sql, (asked.all,))))
        cache_mounts = await self._parts.runner.delete_caches()
        await self._parts.sources.reclaim()
        return ImagesPruned(names, steps, cache_mounts)

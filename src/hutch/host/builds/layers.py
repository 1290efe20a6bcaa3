"""Making the images that a build goes through. Each is returned by its digest, and kept by the caller's `Held`."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import msgspec

from hutch.backends import runtime, threads
from hutch.backends.container import copies
from hutch.backends.images import deriving, oci, trees
from hutch.backends.images.settings import Settings
from hutch.backends.isolation import bubblewrap, tool_sandbox
from hutch.backends.store import Store
from hutch.contract.snapshots import Snapshot
from hutch.host.builds.steps import Copy
from hutch.host.computers.computer import Computer
from hutch.host.core.clock import Clock
from hutch.host.files.commits import Commits
from hutch.host.storage import writing
from hutch.host.storage.free_space import FreeSpace
from hutch.host.storage.images import Images
from hutch.host.storage.snapshots import Snapshots, mint_id
from hutch.host.storage.sources import Sources

Held = contextlib.AsyncExitStack


class Layers:
    def __init__(
        self, store: Store, clock: Clock, commits: Commits, sources: Sources, images: Images, snapshots: Snapshots,
        free_space: FreeSpace,
    ) -> None:  # fmt: skip
        self._store, self._clock, self._commits, self._sources = store, clock, commits, sources
        self._images, self._snapshots, self._free_space = images, snapshots, free_space

    async def fakes_users(self) -> bool:
        return not await threads.run(bubblewrap.has_real_users, self._store)

    async def files_of(self, digest: str) -> list[Path]:
        """From the bottom up. Where layers cannot be mounted, this is what unpacks an image."""
        store = self._store
        return await asyncio.to_thread(trees.folders, store, store.image_folder(digest), self._free_space.stop_at_floor)

    async def empty(self, held: Held) -> str:
        oci.require_tools()
        with self._store.scratch_folder() as folder:
            deriving.write_layout(folder, deriving.empty(), None)
            return await held.enter_async_context(self._images.stored(folder, None))

    async def with_settings(self, held: Held, parent: str, settings: Settings) -> str:
        """The image is on the disk when this returns, with all beneath it."""
        documents = deriving.with_settings(self._store.image_folder(parent), settings)
        held.enter_context(self._sources.holding(documents.digest))
        if not self._images.is_listed(documents.digest):
            if not self._store.image_folder(documents.digest).exists():
                with self._store.scratch_folder() as folder:
                    await self._store_as(folder, documents, parent, flushed=True)
            await self.files_of(documents.digest)
            await writing.flush(self._store)
        return documents.digest

    async def _store_as(self, folder: Path, documents: deriving.Documents, parent: str, flushed: bool = False) -> None:
        description = await asyncio.to_thread(deriving.write, folder, documents, self._store.image_folder(parent))
        if flushed:  # A later build may come to the same digest, and would trust what a power cut had left of it.
            await writing.flush(self._store)
        await self._images.store_derived(folder, description, parent)

    async def add(self, held: Held, parent: str, folder: Path, made_by: str, left_out: deriving.LeftOut) -> str:
        """With the layer that is in `folder`, which is taken over."""
        packing = deriving.pack(self._store, folder, await self.files_of(parent), left_out)
        layer = await self._free_space.stop_at_floor(packing)
        documents = deriving.with_layer(self._store.image_folder(parent), layer, made_by, self._clock.now_ms())
        held.enter_context(self._sources.holding(documents.digest))
        await self._store_as(folder, documents, parent)
        return documents.digest

    async def copy(
        self, held: Held, parent: str, step: Copy, source: Sequence[Path], source_name: str, made_by: str
    ) -> str:
        """Raises `tool_sandbox.Failed` with the reason if the step cannot be done."""
        store = self._store
        asked = msgspec.structs.asdict(step) | {"inline": [name for name, _ in step.inline]}
        asked |= {"source_name": source_name, "fakes_owners": await self.fakes_users()}
        command = [*tool_sandbox.BOUNDED, *runtime.guest_command("building.copy"), msgspec.json.encode(asked).decode()]
        mounts = [*trees.mount(store, await self.files_of(parent), "/image"), *trees.mount(store, source, "/source")]
        with store.scratch_folder() as folder, store.scratch_folder() as inline:
            for number, (_, text) in enumerate(step.inline):
                (path := inline / str(number)).write_bytes(text.encode())
                path.chmod(0o644)
                os.chown(path, inline.stat().st_uid, inline.stat().st_gid)
            store.make_folder(folder / "layer")
            reads, writes = {"/inline": inline}, {"/layer": folder / "layer"}
            await self._free_space.stop_at_floor(
                tool_sandbox.run(store, command, reads=reads, writes=writes, extra=mounts)
            )
            return await self.add(held, parent, folder, made_by, deriving.LeftOut())

    @contextlib.asynccontextmanager
    async def snapshot_of(self, computer: Computer) -> AsyncIterator[Path]:
        """The disk of a snapshot that lasts for the block."""
        backend_id = computer.plan.backends[0]
        snapshot = Snapshot(mint_id(), None, computer.name, backend_id, computer.image, None, self._clock.now_ms())
        async with self._snapshots.making(snapshot, None) as folder:
            async with self._commits.settled(computer):
                computer.check_exists()
                self._store.make_folder(folder)
                disk = self._store.snapshot_disk(snapshot.id)
                await self._free_space.stop_at_floor(self._snapshots.take(computer, backend_id, disk))
            yield disk

    async def add_snapshot(self, held: Held, parent: str, disk: Path, made_by: str, left_out: deriving.LeftOut) -> str:
        """It is copied, since snapshots share files by hard links, which programs would see."""
        with self._store.scratch_folder() as folder:
            command = ["cp", "-a", "--reflink=auto", "/disk/files", "/into/layer"]
            copying = tool_sandbox.run(self._store, command, reads={"/disk": disk}, writes={"/into": folder})
            await self._free_space.stop_at_floor(copying)
            left_out = left_out._replace(stand_ins=copies.has_stand_ins(disk))
            return await self.add(held, parent, folder, made_by, left_out)

"""`computer.snapshots` and `client.snapshots`."""

import contextlib
import os
from collections.abc import Awaitable, Callable
from typing import Any, Unpack

from hutch.client import archives
from hutch.client.archives import LocalPath, OnProgress
from hutch.client.client import AsyncClient, Opening, PlanKeys
from hutch.client.computer import AsyncComputer, Computer
from hutch.client.face import Blocking, Face, blocking, blocking_as, resolve, whole
from hutch.client.leases import HeldLease
from hutch.contract import snapshots
from hutch.contract.errors import HutchError, InvalidRequestError
from hutch.contract.leases import Lease
from hutch.contract.network import NetworkState, SetHeaderRules
from hutch.contract.snapshots import (
    CompareSnapshot,
    CreateSnapshot,
    ExportSnapshot,
    FileChange,
    ImportSnapshot,
    ListSnapshots,
    Snapshot,
    SnapshotList,
    SnapshotReference,
)

_Take = Callable[[Lease], Awaitable[Snapshot]]
_Which = Snapshot | str


def _reference(snapshot: _Which) -> str:
    return snapshot.id if isinstance(snapshot, Snapshot) else snapshot


class AsyncSnapshots(Face):
    """A `snapshot` is a Snapshot, or its id, name or digest. A fault of this machine's files is an OSError.

    `create`, `restore` and `fork` are for `computer.snapshots` only, as are `changes` and `patch` with no `to`.
    """

    _operations = snapshots.OPERATIONS

    def _computer(self) -> str:
        if not self._name:
            raise InvalidRequestError("This acts on one Computer. Call it on `computer.snapshots`.")
        return self._name

    async def create(self, name: str | None = None) -> Snapshot:
        """Save the Computer's files. Its processes pause while they are copied, and then go on."""
        self._computer()
        return await self._call("snapshots.create", CreateSnapshot(name), Snapshot)

    async def restore(self, snapshot: _Which) -> Snapshot:
        """End the Computer's processes and replace its files with the snapshot's. Its history stays."""
        self._computer()
        return await self._call("snapshots.restore", SnapshotReference(_reference(snapshot)), Snapshot)

    def fork(self, name: str | None = None, **plan: Unpack[PlanKeys]) -> Opening[AsyncComputer]:
        """A new Computer with this one's plan, but for the keys given, and its files as they are now or in `snapshot`.

        Without a name, it goes at the end of its `with` block, or else of this process.
        """
        return Opening(self._fork(name, plan, self._take))

    async def _take(self, lease: Lease) -> Snapshot:
        return await self._call("snapshots.create", CreateSnapshot(), Snapshot, lease=lease)

    async def _fork(self, name: str | None, keys: PlanKeys, take: _Take) -> AsyncComputer:
        parent = AsyncComputer(self._transport, self._computer())
        own = (info := await parent.info()).plan
        kept = [key for key in own.__struct_fields__ if key not in ("image", "snapshot", "service")]
        plan: Any = {key: getattr(own, key) for key in kept} | {"labels": info.labels}
        network = await parent.network.get()
        fork = await self._create_fork(name, plan | {"network": {"allow": network.allow}, **keys}, keys, take)
        if network.rules and ("network" not in keys or (await fork.network.get()).allow):
            async with fork._deleted_on_failure():
                await fork.network._call("network.set_rules", SetHeaderRules(copy_from=parent.name), NetworkState)
        return fork

    async def _create_fork(self, name: str | None, plan: Any, keys: PlanKeys, take: _Take) -> AsyncComputer:
        if keys.get("snapshot"):
            return await AsyncClient(self._transport).computer(name, **plan)
        held = HeldLease(self._transport)
        async with held.ended_on_failure():
            temporary = await take(held.lease)
            try:
                fork = await AsyncClient(self._transport).computer(name, **{**plan, "snapshot": temporary.id})
            except Exception:
                await self._drop(temporary)
                raise
            async with fork._deleted_on_failure():
                await self._drop(temporary)
        held.release()
        return fork

    async def _drop(self, temporary: Snapshot) -> None:
        with contextlib.suppress(HutchError):  # It then goes with its lease.
            await self.delete(temporary)

    async def _compare(
        self, operation: str, snapshot: _Which, path: LocalPath, to: _Which | None, gitignore: bool
    ) -> list[Any]:
        async with contextlib.AsyncExitStack() as stack:
            if to and not self._name:  # The host compares in a Computer's name, and any that fits will do.
                later = await self.get(to)
                opening = AsyncClient(self._transport).computer(snapshot=later.id, backends=[later.backend])
                name, to = (await stack.enter_async_context(opening)).name, None
            else:
                name = self._computer()
            asked = CompareSnapshot(_reference(snapshot), resolve(path), _reference(to) if to else None, gitignore)
            return await whole(lambda: self._transport.stream(self._operation(operation), name, asked))

    async def changes(
        self, snapshot: _Which, path: str | os.PathLike[str] = "/workspace",
        *, to: _Which | None = None, gitignore: bool = False,
    ) -> list[FileChange]:  # fmt: skip
        """What has been added, modified or deleted under `path` since the snapshot, in path order.

        `to` is a second snapshot, in place of the present files. `gitignore` leaves out what git ignores.
        """
        return await self._compare("snapshots.changes", snapshot, path, to, gitignore)

    async def patch(
        self, snapshot: _Which, path: str | os.PathLike[str] = "/workspace",
        *, to: _Which | None = None, gitignore: bool = False,
    ) -> bytes:  # fmt: skip
        """The same as a git diff, with names relative to /workspace."""
        return b"".join(await self._compare("snapshots.patch", snapshot, path, to, gitignore))

    async def get(self, snapshot: _Which) -> Snapshot:
        return await self._call("snapshots.get", SnapshotReference(_reference(snapshot)), Snapshot)

    async def delete(self, snapshot: _Which) -> Snapshot:
        """Computers that were made from it are not affected."""
        return await self._call("snapshots.delete", SnapshotReference(_reference(snapshot)), Snapshot)

    async def export(
        self, snapshot: _Which, path: LocalPath,
        *, on_progress: OnProgress | None = None, base: _Which | None = None, with_image: bool = True,
    ) -> str:  # fmt: skip
        """Write a snapshot, with its image, as one file. Returns the file's digest, which names it once imported.

        With `base`, the file has only what differs from that snapshot, and opens only in a home that has it.
        """
        asked = ExportSnapshot(_reference(snapshot), _reference(base) if base else None, with_image)
        pieces = self._transport.stream(self._operation("snapshots.export"), "", asked)
        return await archives.save(self._transport, pieces, path, on_progress)

    async def import_(
        self, path: LocalPath, *, name: str | None = None, digest: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> Snapshot:  # fmt: skip
        """Send a file that `export` wrote. It must have `digest`, if given."""
        body = await archives.body_of(self._transport, path, on_progress)
        return await self._call("snapshots.import", ImportSnapshot(name, digest), Snapshot, body=body)

    async def list(self, computer: str | None = None) -> list[Snapshot]:
        """Oldest first: those of this Computer or of the one named, or else all."""
        found: list[Snapshot] = []
        after = None
        while True:
            page = await self._call(
                "snapshots.list", ListSnapshots(computer or self._name or None, after), SnapshotList
            )
            found += page.snapshots
            if (after := page.next_after) is None:
                return found


class Snapshots(Blocking[AsyncSnapshots]):
    create = blocking(AsyncSnapshots.create)
    restore = blocking(AsyncSnapshots.restore)
    fork = blocking_as(Computer, AsyncSnapshots.fork)
    changes = blocking(AsyncSnapshots.changes)
    patch = blocking(AsyncSnapshots.patch)
    get = blocking(AsyncSnapshots.get)
    delete = blocking(AsyncSnapshots.delete)
    export = blocking(AsyncSnapshots.export)
    import_ = blocking(AsyncSnapshots.import_)
    list = blocking(AsyncSnapshots.list)

"""The REST routes of snapshots and forks. Both hold files, and no memory."""

import asyncio
import contextlib
from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta

from hutch.contract.errors import ConflictError, HutchError, InvalidRequestError
from hutch.contract.network import SetHeaderRules
from hutch.contract.shape import Name, convert
from hutch.contract.snapshots import CreateSnapshot, ListSnapshots, SnapshotReference
from hutch.server.e2b import wire
from hutch.server.e2b.operations import Operations
from hutch.server.e2b.sandboxes import Sandbox, Sandboxes, Timeout
from hutch.server.e2b.templates import DEFAULT_TAG, Templates, split
from hutch.server.e2b.views import Views
from hutch.server.e2b.wire import Failure, Message, reply


class _Fork(Timeout):
    count: Annotated[int, Meta(ge=1, le=100)] = 1
    memory: bool | None = None


class _Save(Message):
    name: Annotated[str, Meta(min_length=1, max_length=256)] | None = None
    memory: bool | None = None


class _ListSnapshots(Message):
    sandbox_id: str | None = msgspec.field(default=None, name="sandboxID")
    name: str | None = None
    limit: Annotated[int, Meta(ge=1)] = 100
    next_token: str = ""


class Snapshots:
    def __init__(self, operations: Operations, sandboxes: Sandboxes, templates: Templates, views: Views) -> None:
        self._operations, self._sandboxes, self._templates = operations, sandboxes, templates
        self._views, self._host = views, operations.host
        self.routes: wire.Routes = {
            "POST /sandboxes/*/fork": self._fork,
            "POST /sandboxes/*/snapshots": self._snapshot,
            "GET /snapshots": self._list_snapshots,
        }

    async def _fork(self, http: web.BaseRequest, sandbox_id: str) -> web.Response:
        asked, source = await wire.read(http, _Fork), self._sandboxes.get(sandbox_id)
        if asked.memory:
            raise InvalidRequestError("A fork on Hutch has its source's files, and no memory.")
        forks = await asyncio.shield(self._host.tasks.spawn(self._make_forks(source, asked)))
        return reply(
            [
                {"error": {"code": fork.status, "message": fork.message}}
                if isinstance(fork, Failure)
                else {"sandbox": self._views.access(http, fork)}
                for fork in forks
            ],
            201,
        )

    async def _make_forks(self, source: Sandbox, asked: _Fork) -> list[Sandbox | Failure]:
        snapshot = await source.call("snapshots.create", CreateSnapshot())
        template = msgspec.structs.replace(source.record.template, image="host", snapshot=snapshot.id)
        record = msgspec.structs.replace(source.record, template=template, timeout_seconds=asked.seconds)

        async def fork() -> Sandbox | Failure:
            try:
                mounts, rules = source.computer.plan.mounts, SetHeaderRules(copy_from=source.id)
                return await self._sandboxes.create(self._sandboxes.new_id(), record, mounts, False, rules)
            except HutchError as error:
                return Failure.of(error)

        try:
            return await asyncio.gather(*[fork() for _ in range(asked.count)])
        finally:
            await self._operations.call("snapshots.delete", "", SnapshotReference(snapshot.id))

    async def _snapshot(self, http: web.BaseRequest, sandbox_id: str) -> web.Response:
        asked, source = await wire.read(http, _Save), self._sandboxes.get(sandbox_id)
        if asked.memory:
            raise InvalidRequestError("A snapshot on Hutch holds files, and no memory. Pause the sandbox to keep that.")
        snapshot = None
        with contextlib.suppress(InvalidRequestError, ConflictError):  # Hutch's own names are fewer, and stay put.
            snapshot = await source.call("snapshots.create", CreateSnapshot(convert(asked.name, Name)))
        snapshot = snapshot or await source.call("snapshots.create", CreateSnapshot())
        template = msgspec.structs.replace(
            source.record.template, name=snapshot.id, image="host", snapshot=snapshot.id, build_id="",
            created_at=snapshot.created_at,
        )  # fmt: skip
        names = [split(asked.name)] if asked.name else []
        await self._templates.put([(snapshot.id, DEFAULT_TAG), *names], template)
        return reply({"snapshotID": snapshot.id, "names": [f"{name}:{tag}" for name, tag in names]}, 201)

    async def _list_snapshots(self, http: web.BaseRequest) -> web.Response:
        asked = wire.query(http, _ListSnapshots)
        names: dict[str, list[tuple[str, str]]] = {}
        for name, tag, template in self._templates.tagged():
            if template.snapshot:
                names.setdefault(template.snapshot, []).extend([(name, tag)] if name != template.snapshot else [])
        found: list[str] = []
        after: str | None = asked.next_token
        while after is not None and len(found) <= asked.limit:
            listed = await self._operations.call("snapshots.list", "", ListSnapshots(asked.sandbox_id, after))
            after = listed.next_after
            found += [
                snapshot.id
                for snapshot in listed.snapshots
                if snapshot.id in names
                and (asked.name in (None, snapshot.id) or split(asked.name) in names[snapshot.id])
            ]
        return wire.page(
            found, asked.limit, str, lambda key: {"snapshotID": key, "names": [":".join(pair) for pair in names[key]]}
        )

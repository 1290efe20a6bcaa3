"""Watching a folder: as a stream, or as a watcher whose events are fetched."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import msgspec
from aiohttp import web

from hutch.contract.errors import ComputerFileNotFoundError, HutchError, InvalidRequestError, NotFoundError
from hutch.contract.files import MAX_WATCHES, FileEvent, WatchFiles
from hutch.host.computers.computer import PerComputer
from hutch.host.core.tasks import Tasks
from hutch.server.e2b import wire
from hutch.server.e2b.entries import FOLDER, describe
from hutch.server.e2b.sandboxes import Sandbox
from hutch.server.e2b.wire import Failure, Message, reply

_KINDS = {"created": ["CREATE"], "modified": ["WRITE"], "removed": ["REMOVE"]}
_UNFETCHED_BYTES = 8 * 1024 * 1024
_SEEN_SECONDS = 3


class _Asked(Message):
    path: str = ""
    recursive: bool = False
    include_entry: bool = False
    watcher_id: str = ""


class _Watch:
    def __init__(self, sandbox: Sandbox, asked: _Asked, path: str, user: str) -> None:
        self._sandbox, self._asked, self._path, self._user = sandbox, asked, path, user
        self._prefix = path.rstrip("/") + "/"
        self.writes: dict[str, tuple[list[str], asyncio.Event]] = {}
        """By path: what an upload that is under way is to be reported as, and an event for when it has been."""
        self._unfetched: list[msgspec.Raw] = []
        self._unfetched_bytes = 0
        self.task: asyncio.Task[None] | None = None
        self.ended_by = Failure(404, "The watch has ended: its folder was removed, or the sandbox was started afresh.")

    def keep(self, event: dict[str, Any]) -> None:
        self._unfetched.append(encoded := msgspec.Raw(msgspec.json.encode(event)))
        self._unfetched_bytes += len(encoded)
        if self._unfetched_bytes > _UNFETCHED_BYTES:
            raise Failure(429, f"The watch has ended, with {_UNFETCHED_BYTES} bytes of events unfetched.")

    def take(self) -> list[msgspec.Raw]:
        events, self._unfetched, self._unfetched_bytes = self._unfetched, [], 0
        return events

    def covers(self, path: str) -> bool:
        if self.task and self.task.done():
            return False
        return path.startswith(self._prefix) and (self._asked.recursive or "/" not in path.removeprefix(self._prefix))

    async def events(self) -> AsyncGenerator[dict[str, Any], None]:
        """The first says that it has begun."""
        if (await describe(self._sandbox, self._path, self._user))["type"] != FOLDER:
            raise InvalidRequestError(f"{self._path} is not a folder. Watch the folder that holds it.")
        asked = WatchFiles(self._path, self._asked.recursive, user=self._user)
        async with self._sandbox.stream("files.watch", asked) as changes:
            async for change in changes:
                if change.kind == "ready":
                    yield {"start": {}}
                elif change.kind == "missed" and change.reason != "unreadable":
                    raise Failure(500, f"The watch has missed changes ({change.reason}). Start another.", "data_loss")
                elif change.kind == "ended":
                    await self._sandbox.check_not_stopped()
                elif change.kind in _KINDS:
                    upload = self.writes.pop(change.path, None) if change.kind == "created" else None
                    for event in await self._translate(change, upload[0] if upload else _KINDS[change.kind]):
                        yield {"filesystem": event}
                    if upload:
                        upload[1].set()

    async def _translate(self, change: FileEvent, kinds: list[str]) -> list[dict[str, Any]]:
        about: dict[str, Any] = {"name": change.path.removeprefix(self._prefix)}
        if self._asked.include_entry and change.kind != "removed" and self._sandbox.running:
            with contextlib.suppress(ComputerFileNotFoundError, InvalidRequestError):
                about["entry"] = await describe(self._sandbox, change.path, self._user)
        return [about | {"type": f"EVENT_TYPE_{kind}"} for kind in kinds]


class Watches:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._open: PerComputer[dict[str, _Watch]] = PerComputer(lambda _: {})
        self.routes: wire.Routes = {
            "POST /filesystem.Filesystem/WatchDir": self._stream,
            "POST /filesystem.Filesystem/CreateWatcher": self._create,
            "POST /filesystem.Filesystem/GetWatcherEvents": self._fetch,
            "POST /filesystem.Filesystem/RemoveWatcher": self._remove,
        }

    @contextlib.asynccontextmanager
    async def writing(self, sandbox: Sandbox, path: str) -> AsyncIterator[None]:
        """Around an upload. It is one rename, so watches would not know a write from a creation.

        They report it as E2B does, and have done so by the time that it is answered.
        """
        if not (watches := [watch for watch in self._open[sandbox.computer].values() if watch.covers(path)]):
            yield
            return
        kinds = ["CREATE", "CHMOD", "WRITE"]
        with contextlib.suppress(ComputerFileNotFoundError):
            await describe(sandbox, path, "root")
            kinds = ["WRITE"]
        seen = [watch.writes.setdefault(path, (kinds, asyncio.Event()))[1] for watch in watches]
        try:
            yield
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SEEN_SECONDS):
                    for event in seen:
                        await event.wait()
        finally:
            for watch in watches:
                watch.writes.pop(path, None)

    async def _new(self, http: web.BaseRequest, sandbox: Sandbox, asked: _Asked) -> tuple[str, _Watch]:
        user = sandbox.user_of(http)
        return os.urandom(12).hex(), _Watch(sandbox, asked, await sandbox.cwd(asked.path, user), user)

    async def _stream(self, http: web.BaseRequest, sandbox: Sandbox) -> web.StreamResponse:
        key, watch = await self._new(http, sandbox, await wire.only_message(http, _Asked))
        self._open[sandbox.computer][key] = watch
        try:
            return await wire.rpc_stream(http, watch.events(), {"keepalive": {}})
        finally:
            del self._open[sandbox.computer][key]

    async def _create(self, http: web.BaseRequest, sandbox: Sandbox) -> web.Response:
        key, watch = await self._new(http, sandbox, await wire.read(http, _Asked))
        await anext(events := watch.events())

        async def gather() -> None:
            try:
                async with contextlib.aclosing(events):
                    async for event in events:
                        watch.keep(event["filesystem"])
            except (Failure, HutchError) as error:
                watch.ended_by = Failure.of(error)

        watches = self._open[sandbox.computer]
        for ended in [old for old, it in watches.items() if it.task and it.task.done()][:-MAX_WATCHES]:
            del watches[ended]
        watch.task, watches[key] = self._tasks.spawn(gather()), watch
        return reply({"watcherId": key})

    async def _find(self, http: web.BaseRequest, sandbox: Sandbox) -> tuple[str, _Watch, asyncio.Task[None]]:
        key = (await wire.read(http, _Asked)).watcher_id
        if not ((watch := self._open[sandbox.computer].get(key)) and watch.task):
            raise NotFoundError("There is no such watcher. None outlasts a restart of the host.")
        return key, watch, watch.task

    async def _fetch(self, http: web.BaseRequest, sandbox: Sandbox) -> web.Response:
        _, watch, task = await self._find(http, sandbox)
        events = watch.take()
        if task.done() and not events:
            raise watch.ended_by
        return reply({"events": events})

    async def _remove(self, http: web.BaseRequest, sandbox: Sandbox) -> web.Response:
        key, _, task = await self._find(http, sandbox)
        del self._open[sandbox.computer][key]
        task.cancel()
        await asyncio.wait([task])
        return reply({})

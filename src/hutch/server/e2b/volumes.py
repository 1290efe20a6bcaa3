"""Volumes, which are Hutch's own. Their content is reached through a Computer that lasts as long as it is used."""

import collections
import contextlib
import posixpath
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from hutch.contract.computers import Plan
from hutch.contract.deadlines import SetDeadline
from hutch.contract.errors import (
    ComputerFileNotFoundError,
    ComputerNotFoundError,
    ConflictError,
    InvalidRequestError,
    NotFoundError,
)
from hutch.contract.files import (
    DescribeFiles,
    Download,
    FileDetails,
    MakeFolder,
    RemoveFile,
    SetAttributes,
    Upload,
)
from hutch.contract.mounts import Mount, VolumeName, plain_path
from hutch.contract.shape import Name, checked, convert
from hutch.host.core.locks import Locks
from hutch.server.e2b import wire
from hutch.server.e2b.entries import listing, only
from hutch.server.e2b.operations import LONGEST_MS, Operations, same
from hutch.server.e2b.sandboxes import USER
from hutch.server.e2b.wire import Message, reply, time_text

_TOP = "/volume"
_KEPT_MS = 60_000


class _New(Message):
    name: str


class _Asked(Message):
    path: str = "/"
    depth: int = 1
    uid: int | None = None
    gid: int | None = None
    mode: int | None = None
    force: bool = False

    @property
    def place(self) -> str:
        return plain_path(_TOP + plain_path(self.path))


def _entry(details: FileDetails) -> dict[str, Any]:
    path = details.path.removeprefix(_TOP) or "/"
    return {
        "name": posixpath.basename(path), "path": path, "type": details.type.replace("other", "unknown"),
        "size": details.size, "mode": details.mode, "uid": details.uid, "gid": details.gid,
        "atime": time_text(details.accessed_at), "mtime": time_text(details.modified_at),
        "ctime": time_text(details.changed_at),
        **({"target": details.target.removeprefix(_TOP)} if details.target else {}),
    }  # fmt: skip


class Volumes:
    def __init__(self, operations: Operations) -> None:
        self._operations, self._call = operations, operations.call
        self._opening, self._users = Locks(), collections.Counter[str]()
        self.routes: wire.Routes = {
            "POST /volumes": self._create,
            "GET /volumes": self._list,
            "GET /volumes/*": self._get,
            "DELETE /volumes/*": self._delete,
        }
        self.content_routes: wire.Routes = {
            "GET /volumecontent/*/file": self._read,
            "PUT /volumecontent/*/file": self._write,
            "GET /volumecontent/*/dir": self._list_folder,
            "POST /volumecontent/*/dir": self._make_folder,
            "GET /volumecontent/*/path": self._stat,
            "PATCH /volumecontent/*/path": self._change,
            "DELETE /volumecontent/*/path": self._remove,
        }

    def token(self, volume: str) -> str:
        """It holds the time at which the volume was made, so it does not reach a later one of the same name."""
        made_at = self._operations.host.home.store.volume_files(volume).parent.stat().st_mtime_ns
        return self._operations.token("volume", f"{volume}:{made_at}")

    def admits(self, volume: str, authorization: str | None) -> bool:
        try:
            return same(authorization, f"Bearer {self.token(convert(volume, Name))}")
        except (InvalidRequestError, FileNotFoundError):
            return False

    async def discard_computers(self) -> None:
        """Those that a killed host was using have no near deadline, and would keep their volumes from deletion."""
        for volume in await self._names():
            await self._delete_computer(volume)

    async def _delete_computer(self, volume: str) -> None:
        if computer := self._operations.host.computers.by_name.get(self._computer(volume)):
            await self._operations.host.computers.delete(computer)

    def _computer(self, volume: str) -> str:
        return f"e2b-volume-{self._operations.token('computer', volume)[:12]}"

    async def _names(self) -> list[str]:
        return [volume.name for volume in (await self._call("volumes.list")).volumes]

    @contextlib.asynccontextmanager
    async def _mounted(self, volume: str) -> AsyncIterator[str]:
        """The name of a Computer that has it. Its plan has a sandbox's user, so that it sees the same owners."""
        name, plan = self._computer(volume), checked(Plan(mounts=(Mount(_TOP, volume=volume),), user=USER))
        self._users[volume] += 1
        try:
            async with self._opening[volume]:
                with contextlib.suppress(ComputerNotFoundError):  # First, so that it is not deleted just now.
                    await self._call("deadline.set", name, SetDeadline(LONGEST_MS))
                await self._call("computers.create", name, plan)
            yield name
        finally:
            async with self._opening[volume]:
                self._users -= collections.Counter([volume])
                if not self._users[volume]:
                    with contextlib.suppress(ComputerNotFoundError):
                        await self._call("deadline.set", name, SetDeadline(_KEPT_MS))

    async def _create(self, http: web.BaseRequest) -> web.Response:
        given = (await wire.read(http, _New)).name
        if (volume := checked(VolumeName(given.lower())).name) in await self._names():
            raise ConflictError(f"There is a volume {volume} already.")
        await self._call("volumes.create", "", VolumeName(volume))
        async with self._mounted(volume) as name:  # Whichever uid an image gives its user, that may write.
            await self._call("files.setAttributes", name, SetAttributes(_TOP, 0o777, user="root"))
        return reply({"volumeID": volume, "name": given, "token": self.token(volume)}, 201)

    async def _list(self, http: web.BaseRequest) -> web.Response:
        return reply([{"volumeID": volume, "name": volume} for volume in await self._names()])

    async def _get(self, http: web.BaseRequest, volume: str) -> web.Response:
        if volume not in await self._names():
            raise NotFoundError(f"There is no volume {volume[:64]}.")
        return reply({"volumeID": volume, "name": volume, "token": self.token(volume)})

    async def _delete(self, http: web.BaseRequest, volume: str) -> web.Response:
        await self._get(http, volume)
        async with self._opening[volume]:
            await self._delete_computer(volume)
            await self._call("volumes.delete", "", VolumeName(volume))
        return reply()

    async def _describe(self, name: str, place: str) -> dict[str, Any]:
        async with self._operations.stream("files.describe", name, checked(DescribeFiles(place, user="root"))) as found:
            return _entry(await only(found))

    async def _set(self, name: str, place: str, uid: int | None, gid: int | None, mode: int | None) -> dict[str, Any]:
        await self._call("files.setAttributes", name, checked(SetAttributes(place, mode, uid, gid, user="root")))
        return await self._describe(name, place)

    async def _make_room(self, name: str, asked: _Asked) -> None:
        """With `force`, the folders above are made, and what is there may be replaced."""
        checked(SetAttributes(asked.place, asked.mode, asked.uid, asked.gid))
        if asked.force:
            with contextlib.suppress(InvalidRequestError):  # One of them is root's alone, and root will go on.
                await self._call("mkdir", name, MakeFolder(posixpath.dirname(asked.place)))
            return
        await self._describe(name, posixpath.dirname(asked.place))
        with contextlib.suppress(ComputerFileNotFoundError):
            await self._describe(name, asked.place)
            raise ConflictError(f"{asked.path} exists already. Set `force` to go on.")

    async def _give(self, name: str, asked: _Asked) -> web.Response:
        """What is new belongs to a sandbox's user, unless another is asked for."""
        own = await self._describe(name, f"/home/{USER}")
        uid, gid = own["uid"] if asked.uid is None else asked.uid, own["gid"] if asked.gid is None else asked.gid
        return reply(await self._set(name, asked.place, uid, gid, asked.mode), 201)

    async def _read(self, http: web.BaseRequest, volume: str) -> web.StreamResponse:
        asked = checked(Download(wire.query(http, _Asked).place, user="root"))
        async with self._mounted(volume) as name, self._operations.stream("files.download", name, asked) as pieces:
            return await wire.stream(http, "application/octet-stream", pieces)

    async def _write(self, http: web.BaseRequest, volume: str) -> web.Response:
        asked = wire.query(http, _Asked)
        async with self._mounted(volume) as name:
            await self._make_room(name, asked)
            await self._call("files.upload", name, Upload(asked.place, user="root"), body=wire.content(http))
            return await self._give(name, asked)

    async def _make_folder(self, http: web.BaseRequest, volume: str) -> web.Response:
        asked = wire.query(http, _Asked)
        async with self._mounted(volume) as name:
            await self._make_room(name, asked)
            await self._call("mkdir", name, MakeFolder(asked.place, user="root"))
            return await self._give(name, asked)

    async def _list_folder(self, http: web.BaseRequest, volume: str) -> web.Response:
        asked = wire.query(http, _Asked)
        below = checked(DescribeFiles(asked.place, max(asked.depth, 1), user="root"))
        async with self._mounted(volume) as name, self._operations.stream("files.describe", name, below) as found:
            return reply(await listing(found, _entry))

    async def _stat(self, http: web.BaseRequest, volume: str) -> web.Response:
        async with self._mounted(volume) as name:
            return reply(await self._describe(name, wire.query(http, _Asked).place))

    async def _change(self, http: web.BaseRequest, volume: str) -> web.Response:
        place, asked = wire.query(http, _Asked).place, await wire.read(http, _Asked)
        async with self._mounted(volume) as name:
            return reply(await self._set(name, place, asked.uid, asked.gid, asked.mode))

    async def _remove(self, http: web.BaseRequest, volume: str) -> web.Response:
        asked = wire.query(http, _Asked)
        async with self._mounted(volume) as name:
            if not (
                await self._call("files.remove", name, checked(RemoveFile(asked.place, True, user="root")))
            ).removed:
                raise ComputerFileNotFoundError(f"{asked.path} does not exist.")
        return reply()

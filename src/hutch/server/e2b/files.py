"""Files: their content at /files, and the `Filesystem` service."""

import contextlib
import email.message
import posixpath
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError
from msgspec import Meta

from hutch.contract.errors import ComputerFileNotFoundError, InvalidRequestError
from hutch.contract.files import (
    Download,
    MakeFolder,
    MoveFile,
    RemoveFile,
    SetAttributes,
    Upload,
)
from hutch.contract.shape import checked
from hutch.server.e2b import wire
from hutch.server.e2b.entries import FOLDER, METADATA_ATTRIBUTE, describe, describe_all
from hutch.server.e2b.sandboxes import Sandbox
from hutch.server.e2b.watches import Watches
from hutch.server.e2b.wire import Failure, Message, reply

_METADATA_HEADER = "x-metadata-"
_PART_BYTES = 1024 * 1024


class _Path(Message):
    path: str = ""
    depth: Annotated[int, Meta(ge=0)] = 1


class _Move(Message):
    source: str
    destination: str


async def _parts(http: web.BaseRequest) -> AsyncIterator[tuple[str, AsyncIterator[bytes]]]:
    """The files of a form, each with its name."""

    async def pieces(part: BodyPartReader) -> AsyncIterator[bytes]:
        with _malformed_form():
            while not part.at_eof():
                yield await part.read_chunk(_PART_BYTES)

    with _malformed_form():
        reader = await http.multipart()
        while isinstance(part := await reader.next(), BodyPartReader):
            head = email.message.Message()  # aiohttp's own reading takes the first slash off a path.
            head["Content-Disposition"] = part.headers.get("Content-Disposition", "").encode().decode("latin-1")
            if head.get_param("name", header="Content-Disposition") == "file":
                name = (head.get_filename() or "").encode("latin-1").decode().replace("%22", '"')
                yield name, pieces(part)


@contextlib.contextmanager
def _malformed_form() -> Iterator[None]:
    try:
        yield
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError) as error:
        raise InvalidRequestError(f"The form is malformed or cut off: {str(error)[:200]}") from None


class Files:
    def __init__(self, watches: Watches) -> None:
        self._watches = watches
        self.routes: wire.Routes = {
            "GET /files": self._download,
            "POST /files": self._upload,
            "POST /filesystem.Filesystem/Stat": self._stat,
            "POST /filesystem.Filesystem/ListDir": self._list,
            "POST /filesystem.Filesystem/MakeDir": self._make_folder,
            "POST /filesystem.Filesystem/Move": self._move,
            "POST /filesystem.Filesystem/Remove": self._remove,
        }

    async def _download(self, http: web.BaseRequest, sandbox: Sandbox) -> web.StreamResponse:
        user = sandbox.user_of(http)
        asked = Download(await sandbox.resolve(http.query.get("path", ""), user), user=user)
        async with sandbox.stream("files.download", asked) as pieces:
            return await wire.stream(http, "application/octet-stream", pieces)

    async def _upload(self, http: web.BaseRequest, sandbox: Sandbox) -> web.Response:
        user, given = sandbox.user_of(http), http.query.get("path")
        metadata = {
            name.lower().removeprefix(_METADATA_HEADER): value
            for name, value in http.headers.items()
            if name.lower().startswith(_METADATA_HEADER)
        }
        attributes = checked(SetAttributes("/", attributes={METADATA_ATTRIBUTE + k: v for k, v in metadata.items()}))

        async def write(name: str | None, body: AsyncIterator[bytes]) -> dict[str, Any]:
            if not name:
                raise InvalidRequestError("A file needs a path. Give `path`, or a filename in the form.")
            path = await sandbox.resolve(name, user)
            async with self._watches.writing(sandbox, path):
                await sandbox.call("files.upload", Upload(path, user=user), body=body)
            if metadata:
                await sandbox.call(
                    "files.setAttributes", SetAttributes(path, attributes=attributes.attributes, user=user)
                )
            written = {"name": posixpath.basename(path), "path": path, "type": "file"}
            return written | {"metadata": metadata} if metadata else written

        if http.content_type != "multipart/form-data":
            return reply([await write(given, wire.content(http))])
        return reply([await write(given or name, body) async for name, body in _parts(http)])

    async def _asked(self, http: web.BaseRequest, sandbox: Sandbox) -> tuple[str, str, int]:
        asked, user = await wire.read(http, _Path), sandbox.user_of(http)
        return await sandbox.cwd(asked.path, user), user, asked.depth or 1

    async def _stat(self, http: web.BaseRequest, sandbox: Sandbox) -> web.Response:
        path, user, _ = await self._asked(http, sandbox)
        return reply({"entry": await describe(sandbox, path, user)})

    async def _list(self, http: web.BaseRequest, sandbox: Sandbox) -> web.Response:
        return reply({"entries": await describe_all(sandbox, *await self._asked(http, sandbox))})

    async def _make_folder(self, http: web.BaseRequest, sandbox: Sandbox) -> web.Response:
        path, user, _ = await self._asked(http, sandbox)
        with contextlib.suppress(ComputerFileNotFoundError):
            if (await describe(sandbox, path, user))["type"] == FOLDER:
                raise Failure(409, f"The folder {path} exists already.", "already_exists")
            raise InvalidRequestError(f"{path} exists, and is not a folder.")
        await sandbox.call("mkdir", MakeFolder(path, user=user))
        return reply({"entry": await describe(sandbox, path, user)})

    async def _move(self, http: web.BaseRequest, sandbox: Sandbox) -> web.Response:
        asked, user = await wire.read(http, _Move), sandbox.user_of(http)
        source, to = await sandbox.resolve(asked.source, user), await sandbox.resolve(asked.destination, user)
        await sandbox.call("files.move", MoveFile(source, to, overwrite=True, user=user))
        return reply({"entry": await describe(sandbox, to, user)})

    async def _remove(self, http: web.BaseRequest, sandbox: Sandbox) -> web.Response:
        asked, user = await wire.read(http, _Path), sandbox.user_of(http)
        if not asked.path:
            raise InvalidRequestError("Give the path to remove.")
        await sandbox.call("files.remove", RemoveFile(await sandbox.resolve(asked.path, user), True, user=user))
        return reply({})

"""Streams of any size, in and out. The host holds only the channel's window of one."""

import posixpath
from collections.abc import AsyncIterator
from typing import TypeVar, cast

from hutch.channel import actions, headers
from hutch.channel.payloads import PIECE_BYTES
from hutch.contract import files
from hutch.contract.errors import ComputerFileTooLargeError, InvalidRequestError
from hutch.contract.limits import MAX_FILE_BYTES
from hutch.host.computers.computer import Computer
from hutch.host.computers.link import Done, H
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request
from hutch.host.files import commits, turns

T = TypeVar("T")

_PATIENCE = 600
"""Seconds. The guest says nothing while it surveys a folder, or flushes what it has received."""
_COMPRESSED = b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04"
"""How gzip, xz, zstd and zip begin."""


def _check(size: int) -> None:
    if size > files.MAX_TRANSFER_BYTES:
        raise ComputerFileTooLargeError(f"One transfer holds {files.MAX_TRANSFER_BYTES} bytes. Send it in parts.")


class _Body:
    """A request's body in large pieces, however it arrives: each piece has a fixed cost at both ends."""

    def __init__(self, request: Request) -> None:
        if request.body is None:
            raise InvalidRequestError("The request has no body. Send the bytes as its body.")
        self._parts = request.body
        self.size = 0
        self.ended = False

    async def piece(self) -> bytes:
        """No bytes at the end. Only the last is smaller than a piece of the channel."""
        parts, start = [], self.size
        while self.size - start < PIECE_BYTES and not self.ended:
            if (part := await anext(self._parts, None)) is None:
                self.ended = True
            else:
                parts.append(part)
                self.size += len(part)
                _check(self.size)
        return b"".join(parts)


async def _write(computer: Computer, header: headers.WriteFile, data: bytes) -> None:
    await turns.call(computer, "quick", actions.FILES_COMMIT_WRITE, header, Done, data)


class Transfers:
    def __init__(self, commits: commits.Commits) -> None:
        self._commits = commits

    async def _stream(
        self, computer: Computer, action: "actions.Action[H]", header: H, shape: type[T], body: _Body, piece: bytes
    ) -> T:
        user = cast("str | None", header.get("user"))
        async with turns.TransferTurn(computer) as turn:
            link = await computer.link()
            with link.open(action, header, patience=_PATIENCE) as exchange:
                async with self._commits.staging(computer, link, await exchange.receive(), user):
                    while piece:
                        await exchange.send(piece)
                        async with turn.waiting_for_client():
                            piece = await body.piece()
                    exchange.end()
                    return (await exchange.result(shape))[0]

    @handles("files.writeBytes")
    async def write_bytes(self, request: Request, computer: Computer, asked: files.WriteBytes) -> files.FileWritten:
        if len(data := await _Body(request).piece()) > MAX_FILE_BYTES:
            raise ComputerFileTooLargeError(f"One write holds {MAX_FILE_BYTES} bytes. Send this body to files.upload.")
        await _write(computer, headers.WriteFile(path=asked.path, user=asked.user), data)
        return files.FileWritten(asked.path, len(data))

    @handles("files.upload")
    async def upload(self, request: Request, computer: Computer, asked: files.Upload) -> files.Transferred:
        body = _Body(request)
        piece = await body.piece()
        if not asked.archive:
            header = headers.WriteFile(path=asked.path, user=asked.user, mode=asked.mode, streamed=not body.ended)
            if body.ended:
                await _write(computer, header, piece)
            else:
                await self._stream(computer, actions.FILES_COMMIT_WRITE, header, Done, body, piece)
            return files.Transferred(asked.path, 1, body.size)
        if asked.mode is not None:
            raise InvalidRequestError("`mode` is for one file, and an archive holds its own modes. Leave it out.")
        if piece.startswith(_COMPRESSED):
            raise InvalidRequestError(
                "The archive is compressed. Send a plain tar, or upload it as a file and run `tar`."
            )
        unpack = headers.Unpack(path=asked.path, user=asked.user, entries=files.MAX_TRANSFER_ENTRIES, streamed=True)
        return await self._stream(computer, actions.FILES_ARCHIVE_UNPACK, unpack, files.Transferred, body, piece)

    @handles("files.download")
    async def download(self, request: Request, computer: Computer, asked: files.Download) -> AsyncIterator[bytes]:
        action = actions.FILES_ARCHIVE_PACK if asked.archive else actions.FILES_EXPORT
        header = headers.Download(
            path=asked.path, user=asked.user, limit=files.MAX_TRANSFER_BYTES, entries=files.MAX_TRANSFER_ENTRIES
        )
        if asked.archive and (asked.gitignore or asked.exclude):
            (await computer.guest()).require_release(2, "`gitignore` and `exclude`")
            header["gitignore"], header["exclude"] = asked.gitignore, asked.exclude
        if asked.archive and asked.top_folder:
            (await computer.guest()).require_release(2, "`topFolder`")
            header["top"] = posixpath.basename(posixpath.normpath(asked.path)) or "."
        size = 0
        async with turns.TransferTurn(computer) as turn:
            link = await computer.link()
            with link.open(action, header, patience=_PATIENCE) as exchange:
                async for piece in exchange:
                    _check(size := size + len(piece))
                    async with turn.waiting_for_client():
                        yield piece
                await exchange.result(Done)

"""Moving an image's or a snapshot's file between this machine and a host."""

import contextlib
import hashlib
import os
from collections.abc import AsyncGenerator, Callable

from hutch.client.files_receiving import FileSink
from hutch.client.files_sending import Source, SourceBody
from hutch.client.transport import Body, Transport

LocalPath = str | os.PathLike[str]
OnProgress = Callable[[int, int | None], object]
"""Gets the bytes done, and the total if that is known."""


async def body_of(transport: Transport, path: LocalPath, on_progress: OnProgress | None) -> Body:
    """A file's bytes, or a folder as a tar archive."""
    source = await transport.waiting.offload(Source, os.fspath(path))
    return SourceBody(source, transport.waiting, on_progress)


async def save(
    transport: Transport, pieces: AsyncGenerator[bytes, None], path: LocalPath, on_progress: OnProgress | None
) -> str:
    """Write a download to a file, which appears whole or not at all. Returns the file's digest."""
    with contextlib.closing(FileSink(os.fspath(path), 0o600)) as sink:
        return await pour(transport, pieces, sink, on_progress)


async def pour(
    transport: Transport, pieces: AsyncGenerator[bytes, None], sink: FileSink, on_progress: OnProgress | None
) -> str:
    digest = hashlib.sha256()
    async with contextlib.aclosing(pieces):
        async for piece in pieces:
            digest.update(piece)
            await transport.waiting.offload(sink.feed, piece)
            if on_progress:
                on_progress(sink.done, None)
    await transport.waiting.offload(sink.finish)
    return f"sha256:{digest.hexdigest()}"

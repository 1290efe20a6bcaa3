"""The operations on files' owners and extended attributes."""

from collections.abc import AsyncIterator

import msgspec

from hutch.channel import actions, headers
from hutch.contract import files
from hutch.host.computers.computer import Computer
from hutch.host.computers.link import Done
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request
from hutch.host.files import turns

_LINE_BYTES = 1024 * 1024


@handles("files.describe")
async def describe(
    request: Request, computer: Computer, asked: files.DescribeFiles
) -> AsyncIterator[files.FileDetails]:
    header, rest = headers.DescribeFiles(path=asked.path, user=asked.user, depth=asked.depth), b""
    async with turns.TransferTurn(computer) as turn:
        link = await computer.link()
        with link.open(actions.FILES_DETAILS_DESCRIBE, header) as exchange:
            async for piece in exchange:
                lines, _, rest = (rest + piece).rpartition(b"\n")
                try:
                    found = msgspec.json.Decoder(files.FileDetails).decode_lines(lines)
                except ValueError:
                    raise link.drop("a malformed description of a file") from None
                if len(rest) > _LINE_BYTES:
                    raise link.drop("an endless description of a file")
                async with turn.waiting_for_client():
                    for details in found:
                        yield details


@handles("files.setAttributes")
async def set_attributes(request: Request, computer: Computer, asked: files.SetAttributes) -> files.FilePath:
    header = headers.SetAttributes(
        path=asked.path, user=asked.user, mode=asked.mode, uid=asked.uid, gid=asked.gid, attributes=asked.attributes
    )
    await turns.call(computer, "quick", actions.FILES_DETAILS_SET, header, Done)
    return files.FilePath(asked.path)

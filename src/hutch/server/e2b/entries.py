"""Describing files as E2B does."""

import posixpath
import stat
from collections.abc import AsyncIterator, Callable
from typing import Any

import msgspec

from hutch.contract.errors import InvalidRequestError
from hutch.contract.files import DescribeFiles, FileDetails
from hutch.server.e2b import wire
from hutch.server.e2b.sandboxes import Sandbox

_LISTED_BYTES = 64 * 1024 * 1024
"""Some 250,000 entries. It is a size, since the guest says how large each one is."""
METADATA_ATTRIBUTE = "e2b."
"""A file's metadata is its extended attributes with this prefix."""
FOLDER = "FILE_TYPE_DIRECTORY"
_TYPES = {"file": "FILE_TYPE_FILE", "other": "FILE_TYPE_FILE", "directory": FOLDER}
_TYPE_BITS = {"directory": stat.S_IFDIR, "symlink": stat.S_IFLNK}


def _entry(details: FileDetails) -> dict[str, Any]:
    """A symlink has its target's type, if it has a target."""
    shown = {
        "name": posixpath.basename(details.path) or "/", "path": details.path, "size": details.size,
        "type": _TYPES.get(details.target_type or details.type, "FILE_TYPE_SYMLINK"), "mode": details.mode & 0o777,
        "permissions": stat.filemode(details.mode | _TYPE_BITS.get(details.type, stat.S_IFREG)),
        "owner": details.owner, "group": details.group, "modifiedTime": wire.time_text(details.modified_at),
    }  # fmt: skip
    # The oldest SDKs refuse a key that they do not know, so these are there only where they say something.
    if details.target is not None:
        shown |= {"symlinkTarget": details.target, "isSymlink": True}
    prefix = METADATA_ATTRIBUTE
    if metadata := {key.removeprefix(prefix): it for key, it in details.attributes.items() if key.startswith(prefix)}:
        shown["metadata"] = metadata
    return shown


async def listing(described: AsyncIterator[FileDetails], show: Callable[[FileDetails], Any]) -> list[msgspec.Raw]:
    found, size = [], 0
    async for details in described:
        found.append(entry := msgspec.Raw(msgspec.json.encode(show(details))))
        if (size := size + len(entry)) > _LISTED_BYTES:
            raise InvalidRequestError(f"That folder's list is larger than {_LISTED_BYTES} bytes. Ask for less depth.")
    return found


async def only(described: AsyncIterator[FileDetails]) -> FileDetails:
    """The stream is read to its end, which is where an error comes."""
    details = await anext(described, None)
    if details is None or await anext(described, None) is not None:
        raise wire.Failure(500, "The guest did not describe the one file that it was asked about.")
    return details


async def describe(sandbox: Sandbox, path: str, user: str) -> dict[str, Any]:
    async with sandbox.stream("files.describe", DescribeFiles(path, user=user)) as described:
        return _entry(await only(described))


async def describe_all(sandbox: Sandbox, path: str, user: str, depth: int) -> list[msgspec.Raw]:
    async with sandbox.stream("files.describe", DescribeFiles(path, min(depth, 1000), user=user)) as described:
        return await listing(described, _entry)

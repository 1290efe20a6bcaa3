"""Describing files as E2B does."""

import posixpath
import stat
from typing import Any

from hutch.contract.errors import InvalidRequestError
from hutch.contract.files import DescribeFiles, FileDetails
from hutch.server.e2b import wire
from hutch.server.e2b.sandboxes import Sandbox

MAX_LISTED = 200_000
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


async def describe(sandbox: Sandbox, path: str, user: str, depth: int = 0) -> list[dict[str, Any]]:
    found = []
    async with sandbox.stream("files.describe", DescribeFiles(path, min(depth, 1000), user=user)) as described:
        async for details in described:
            found.append(_entry(details))
            if len(found) > MAX_LISTED:
                raise InvalidRequestError(f"{path} holds more than {MAX_LISTED} entries. List it with less depth.")
    return found

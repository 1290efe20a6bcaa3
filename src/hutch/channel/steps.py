"""The records in which a host and a guest exchange files for steps. A path is absolute, and is bytes.

A record is a list of fields, of which the first is its kind. A file's chunks come before `FOUND`, and after `PUT`.

| sent for    | record                                       | means                                                  |
|-------------|----------------------------------------------|--------------------------------------------------------|
| a look      | `TREE`, path                                 | what is at or under it, and is not listed, has gone    |
|             | `SEEN`, path, stamp                          | it is there. With no stamp it must be read             |
| a read      | `WANTED`, path, the digests of known chunks  | from the host                                          |
|             | `KNOWN`                                      | the next chunk has the digest that the host gave       |
|             | `FOUND`, path, stamp, status, target, xattrs | a mode of 0 says that it cannot be recorded            |
|             | `GONE`, path                                 |                                                        |
| a rewind    | `UNLINK`, `RMDIR` or `MKDIR`, path           |                                                        |
|             | `PUT`, path, status, target, xattrs          | a file's target is the path that it is a hard link of  |
|             | `SET`, path, status, nothing, xattrs         | only its status and its attributes change              |
|             | `MARK` or `UNMARK`, path                     | see `host/steps/marks.py`. A base of `*` is every one  |
| both        | `DATA`, bytes; or `HOLE`                     | the next chunk, or a whole one of zeros                |

A status is decimal numbers: mode, user, group, size and modification time, and in `FOUND` also device, inode and links.
"""

from __future__ import annotations

TREE, SEEN, WANTED, KNOWN, FOUND, GONE, DATA, HOLE = b"t", b"s", b"w", b"k", b"f", b"g", b"d", b"h"
UNLINK, RMDIR, MKDIR, PUT, SET, MARK, UNMARK = b"U", b"R", b"M", b"P", b"S", b"K", b"N"

CHUNK_BYTES = 256 * 1024
DIGEST_BYTES = 32
MAX_FILE_BYTES = 64 * 1024**3
MAX_PATH_BYTES = 8192
MAX_PATHS = 2_000_000
_MAX_RECORD_BYTES = MAX_FILE_BYTES // CHUNK_BYTES * DIGEST_BYTES + 2 * MAX_PATH_BYTES


def pack(*fields: bytes) -> bytes:
    body = b"".join([len(field).to_bytes(4) + field for field in fields])
    return len(body).to_bytes(4) + body


class Reader:
    """Takes a stream in any pieces, and gives its records."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, piece: bytes) -> list[list[bytes]]:
        """Raises ValueError for a record that is too long."""
        data, at, records = self._rest + piece, 0, []
        while at + 4 <= len(data):
            if (size := int.from_bytes(data[at : at + 4])) > _MAX_RECORD_BYTES:
                raise ValueError("a record that is too long")
            if (end := at + 4 + size) > len(data):
                break
            fields, at = [], at + 4
            while at < end:
                start = at + 4
                at = start + int.from_bytes(data[at:start])
                fields.append(data[start : min(at, end)])
            records.append(fields)
            at = end
        self._rest = data[at:]
        return records


def is_under(path: bytes, folder: bytes) -> bool:
    """Or is that folder itself."""
    return path.startswith(folder) and (folder == b"/" or path[len(folder) : len(folder) + 1] in (b"", b"/"))


def parent(path: bytes) -> bytes:
    return path.rpartition(b"/")[0] or b"/"


def ancestors(path: bytes) -> list[bytes]:
    """The nearest first."""
    found = []
    while path != b"/":
        found.append(path := parent(path))
    return found

"""Taking out of a layer's ACLs the users and groups that this sandbox has no id for, since the kernel refuses those.

A program of its own, which the host runs between two pipes. Each ACL keeps its mask, so its group gains nothing.
"""

from __future__ import annotations

import struct

from hutch.guest import tar_headers

_KEYS = (b"SCHILY.xattr.system.posix_acl_access", b"SCHILY.xattr.system.posix_acl_default")
_VERSION_BYTES = 4
_ENTRY = struct.Struct("<HHI")
"""Its kind, its permissions and its id."""
_NAMED_USER, _NAMED_GROUP = 2, 8


def _id_count(kind: str) -> int:
    """A sandbox's ids run from 0 with no gap."""
    with open(f"/proc/self/{kind}_map") as rows:
        return sum(int(row.split()[2]) for row in rows)


def _narrowed(record: bytes, counts: dict[int, int]) -> bytes:
    key, _, acl = record[:-1].partition(b" ")[2].partition(b"=")
    if key not in _KEYS or len(acl) % _ENTRY.size != _VERSION_BYTES:
        return record
    entries = _ENTRY.iter_unpack(acl[_VERSION_BYTES:])
    kept = [_ENTRY.pack(kind, bits, who) for kind, bits, who in entries if kind not in counts or who < counts[kind]]
    body = b" %s=%s\n" % (key, acl[:_VERSION_BYTES] + b"".join(kept))
    digits = len(str(len(body) + len(str(len(body)))))  # A record's length counts its own digits.
    return b"%d%s" % (len(body) + digits, body)


def main() -> None:
    counts = {_NAMED_USER: _id_count("uid"), _NAMED_GROUP: _id_count("gid")}

    def change(header: bytearray, records: list[bytes]) -> None:
        records[:] = [_narrowed(record, counts) for record in records]

    tar_headers.rewrite(change)

"""Owners and extended attributes: describing files with them, and setting them."""

from __future__ import annotations

import os
import stat

from hutch.channel.codecs import dumps
from hutch.guest import scan
from hutch.guest.files.paths import check_folder, kind, on_path, shown
from hutch.guest.users import accounts, acting, faked_owners

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.channel import headers
    from hutch.guest.calls import Call, Reply

_NAMESPACE = "user."
_OWN_ATTRIBUTES = ("user.rootlesscontainers", "user.overlay.")
_SEND_BYTES = 64 * 1024


def _owner(call: Call, path: str, status: os.stat_result) -> tuple[int, int]:
    return faked_owners.of(path, follow=False) if acting.are_faked(call.guest) else (status.st_uid, status.st_gid)


def _attributes(path: str) -> dict[str, str]:
    try:
        return {
            shown(name).removeprefix(_NAMESPACE): shown(os.getxattr(path, name, follow_symlinks=False))
            for name in os.listxattr(path, follow_symlinks=False)
            if name.startswith(_NAMESPACE) and not name.startswith(_OWN_ATTRIBUTES)
        }
    except OSError:  # Its file system has none, or the user may not read it.
        return {}


@on_path
def describe(call: Call[headers.DescribeFiles], path: str) -> Reply:
    """Stream a line of JSON for the path itself, or with a `depth` for each thing under it."""
    users = {account.uid: account.name for account in reversed(accounts.listed())}
    groups, depth, unsent = accounts.group_names(), call.header["depth"], bytearray()

    def tell(place: str, name: str) -> int:
        status = os.lstat(place)
        uid, gid = _owner(call, place, status)
        facts = {
            "path": shown(name), "type": kind(status.st_mode), "size": status.st_size,
            "mode": stat.S_IMODE(status.st_mode), "modifiedAt": status.st_mtime_ns // 1_000_000,
            "accessedAt": status.st_atime_ns // 1_000_000, "changedAt": status.st_ctime_ns // 1_000_000,
            "uid": uid, "gid": gid, "owner": shown(users.get(uid, str(uid))), "group": shown(groups.get(gid, str(gid))),
            "attributes": _attributes(place),
        }  # fmt: skip
        if stat.S_ISLNK(status.st_mode):
            facts["target"] = shown(os.path.realpath(place))
            facts["targetType"] = kind(os.stat(place).st_mode) if os.path.exists(place) else None
        unsent.extend(dumps(facts) + b"\n")
        if len(unsent) > _SEND_BYTES:
            call.write(bytes(unsent))
            unsent.clear()
        return status.st_mode

    if not depth:
        tell(path, call.header["path"])
    else:
        check_folder(path)
        for entry in scan.walk(f"{path}/."):
            try:
                name = call.header["path"].rstrip("/") + entry.path
                if not entry.depth or (stat.S_ISDIR(tell(path + entry.path, name)) and entry.depth < depth):
                    entry.enter(sorted(os.listdir(entry.fd())))
            except OSError:  # It has gone meanwhile, or is closed to this user.
                if not entry.depth:
                    raise
    call.write(bytes(unsent))
    return {}


@on_path
def set_attributes(call: Call[headers.SetAttributes], path: str) -> Reply:
    asked, path = call.header, os.path.realpath(path)
    uid, gid = _owner(call, path, os.stat(path))
    for name, value in asked["attributes"].items():
        os.setxattr(path, _NAMESPACE + name, value.encode())
    if asked["uid"] is not None or asked["gid"] is not None:
        uid, gid = uid if asked["uid"] is None else asked["uid"], gid if asked["gid"] is None else asked["gid"]
        acting.give(call.guest, path, accounts.Account("", uid, gid))
    if asked["mode"] is not None:
        os.chmod(path, asked["mode"])
    return {}

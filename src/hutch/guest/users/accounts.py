"""The Computer's own /etc/passwd and /etc/group. The C library's lookups would load code from the image."""

from __future__ import annotations

import os

from hutch.guest.calls import Refused

_MOST_BYTES = 16 << 20
_HIGHEST_ID = 2**31 - 1
_FIRST_ADDED_ID = 1000
_ADDED_IDS = range(100, 65_534)
_UNUSED_ACCOUNTS = ("_apt", "node", "ubuntu")
"""Base images come with these."""
_has_added: dict[str, bool] = {}
"""For the last text of /etc/passwd."""


class Account:
    def __init__(self, name: str, uid: int, gid: int, home: str = "/", shell: str = "") -> None:
        self.name, self.uid, self.gid, self.home, self.shell = name, uid, gid, home or "/", shell or "/bin/sh"
        self.groups: tuple[int, ...] = (gid,)


def _read(name: str) -> str:
    try:
        fd = os.open(f"/etc/{name}", os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.fsdecode(os.read(fd, min(os.fstat(fd).st_size, _MOST_BYTES)))
        finally:
            os.close(fd)
    except OSError:
        return ""


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= _HIGHEST_ID


def _rows(text: str, fields: int) -> list[list[str]]:
    return [row for line in text.splitlines() if len(row := line.split(":")) == fields and _is_id(row[2])]


def _groups() -> list[list[str]]:
    return _rows(_read("group"), 4)


def _accounts_in(passwd: str) -> list[Account]:
    rows = [row for row in _rows(passwd, 7) if _is_id(row[3])]
    return [Account(name, int(uid), int(gid), home, shell) for name, _, uid, gid, _, home, shell in rows]


def listed() -> list[Account]:
    return _accounts_in(_read("passwd"))


def group_names() -> dict[int, str]:
    return {int(gid): name for name, _, gid, _ in reversed(_groups())}


def has_added() -> bool:
    """Whether a person or a package has added an account. Every command asks."""
    if (answer := _has_added.get(text := _read("passwd"))) is None:
        answer = any(it.uid in _ADDED_IDS and it.name not in _UNUSED_ACCOUNTS for it in _accounts_in(text))
        _has_added.clear()
        _has_added[text] = answer
    return answer


def _listed_as(user: str) -> Account | None:
    found = (it for it in listed() if (it.uid == int(user) if _is_id(user) else it.name == user))
    return next(found, None) or (Account("root", 0, 0, "/root") if user in ("root", "0") else None)


def find(text: str) -> Account:
    """From USER or USER:GROUP, each a name or a number. A number needs no account."""
    user, _, group = text.partition(":")
    if not (account := _listed_as(user) or (Account(user, int(user), int(user)) if _is_id(user) else None)):
        raise Refused("invalid_request", f"The Computer has no user {user}. Add one, or make it the plan's `user`.")
    groups = _groups()
    if group:
        if not (gid := group if _is_id(group) else next((row[2] for row in groups if row[0] == group), None)):
            raise Refused("invalid_request", f"The Computer has no group {group}. See its /etc/group.")
        account.gid = int(gid)
    account.groups = tuple(sorted({account.gid, *(int(row[2]) for row in groups if account.name in row[3].split(","))}))
    return account


def _append(name: str, line: str) -> None:
    """Unless a line has that name already, as after an attempt that was cut short."""
    text = _read(name)
    if f"\n{line.partition(':')[0]}:" not in f"\n{text}":
        with open(f"/etc/{name}", "ab", buffering=0) as file:
            file.write(os.fsencode(("\n" if text[-1:] not in ("", "\n") else "") + line + "\n"))
            os.fsync(file.fileno())


def add_if_missing(text: str) -> None:
    """With a group of the same name, and no password that could be typed."""
    if _listed_as(user := text.partition(":")[0]):
        return
    groups = {row[0]: int(row[2]) for row in _groups()}
    taken = {*(it.uid for it in listed()), *groups.values()}
    uid = int(user) if _is_id(user) else next(n for n in range(_FIRST_ADDED_ID, _HIGHEST_ID) if n not in taken)
    name = f"user{uid}" if _is_id(user) else user
    if (gid := groups.get(name, uid)) not in groups.values():
        _append("group", f"{name}:x:{gid}:")
    if has_shadow := os.path.exists("/etc/shadow"):
        _append("shadow", f"{name}:*:::::::")
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    _append("passwd", f"{name}:{'x' if has_shadow else '*'}:{uid}:{gid}::/home/{name}:{shell}")

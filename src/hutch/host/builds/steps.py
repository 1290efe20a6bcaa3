"""What an instruction asks to be done to an image's files, once its variables are filled in."""

import hashlib
from typing import Literal

import msgspec

_ROOT = ("", "root", "0")
_USER_PROGRAMS = frozenset({
    "useradd", "adduser", "usermod", "chown", "chgrp", "su", "runuser", "setpriv", "gosu", "sudo", "setfacl",
})  # fmt: skip
_BETWEEN_WORDS = str.maketrans(dict.fromkeys("/;&|()`'\"", " "))


def is_root(user: str) -> bool:
    return all(part in _ROOT for part in user.split(":"))


class Mount(msgspec.Struct, frozen=True):
    kind: Literal["cache", "secret"]
    id: str
    target: str | None
    mode: int
    uid: int = 0
    gid: int = 0
    read_only: bool = False
    exclusive: bool = False
    required: bool = False
    variable: str | None = None


class Run(msgspec.Struct, frozen=True, tag=True):
    argv: list[str]
    env: dict[str, str]
    cwd: str
    user: str
    mounts: list[Mount] = []
    offline: bool = False
    script: str | None = None
    """A heredoc that names its own interpreter. It is to be the file `argv[0]`."""

    def involves_users(self) -> bool:
        words = " ".join([*self.argv, self.script or ""]).translate(_BETWEEN_WORDS).split()
        return not (is_root(self.user) and _USER_PROGRAMS.isdisjoint(words))


class Copy(msgspec.Struct, frozen=True, tag=True):
    """With no sources, it only makes the folder `target`."""

    target: str
    sources: list[str] = []
    inline: list[tuple[str, str]] = []
    """Each heredoc's name and text."""
    chown: str = ""
    chmod: int | None = None
    unpacks: bool = False

    def involves_users(self) -> bool:
        return not is_root(self.chown)


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()

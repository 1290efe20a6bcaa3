"""Giving an unpacked image what a container runtime would supply. A program of its own, which the host runs."""

from __future__ import annotations

import errno
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

FILES = {
    "/etc/hosts": b"127.0.0.1 localhost hutch\n::1 localhost ip6-localhost\n",
    "/etc/hostname": b"hutch\n",
    "/etc/resolv.conf": b"nameserver 127.0.0.1\n",
}
GIT_IDENTITY = "[user]\n\tname = Hutch\n\temail = hutch@example.com\n"
_MAX_LINKS = 40


def resolve(root: str, path: str) -> str:
    """Follow links as they will be followed in a Computer, whose root this is. chroot would take a capability."""
    return root + follow(lambda inner: root + inner, path) or "/"


def follow(locate: Callable[[str], str], path: str) -> str:
    """The same path with no link in it, and empty for the root. `locate` says where a path's file really is."""
    left, done, links = path.split("/"), "", 0
    while left:
        if (name := left.pop(0)) == "..":
            done = done.rpartition("/")[0]
        elif name in ("", "."):
            continue
        elif not os.path.islink(place := locate(f"{done}/{name}")):
            done += f"/{name}"
        elif (links := links + 1) > _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        else:
            left[:0] = (target := os.readlink(place)).split("/")
            done = "" if target.startswith("/") else done
    return done


def prepare(working_dir: str, root: str = "") -> None:
    try:
        for folder in ("/etc", "/root", "/workspace", working_dir):
            os.makedirs(resolve(root, folder), exist_ok=True)
        for path, content in FILES.items():
            folder, name = os.path.split(path)
            if os.path.lexists(place := f"{resolve(root, folder)}/{name}"):
                os.unlink(place)
            with open(place, "xb") as file:
                file.write(content)
        _add_git_identity(resolve(root, "/etc/gitconfig"))
    except OSError as error:
        raise SystemExit(f"{str(error.filename).removeprefix(root)} cannot be made: {error.strerror}") from None


def _add_git_identity(path: str) -> None:
    """At the top, so that whatever the image says wins."""
    if os.path.isfile(path) or (not os.path.lexists(path) and os.path.isdir(os.path.dirname(path))):
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o644), "r+b") as file:
            own = file.read().removeprefix(b"\xef\xbb\xbf")  # git takes a byte order mark only at the start.
            file.seek(0)
            file.write(GIT_IDENTITY.encode() + own)


def main() -> None:
    root, working_dir = sys.argv[1:]
    os.umask(0o022)
    prepare(working_dir, root)

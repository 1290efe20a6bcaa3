"""What the machine's packages put in /etc and /var, as far as it is safe to lend.

A file is safe if it has the bytes that its package came with, since anyone can download those, and if every user of the
machine may read it. Whatever an administrator or an installation script wrote or changed may hold a secret.
"""

import contextlib
import hashlib
import os
import re
import stat
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

DATABASES = ("var/lib/dpkg/status", "var/lib/rpm", "usr/lib/sysimage/rpm")
"""One of these changes whenever a package does."""

_LEFT_OUT = re.compile(
    r"etc/(profile|bash\.bashrc|bashrc)$"  # They would replace a Computer's PATH and prompt.
    r"|etc/(systemd|rc.\.d|localtime)(/|$)"  # Their links tell how the machine is set up.
    r"|etc/pam\.d(/|$)"  # Its files include others, which are generated.
    r"|var/(run|lock|tmp)(/|$)"
)
_HASHES = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}
_MOST_BYTES = 4 << 20
_PART_BYTES = 32 << 10
"""A package's list can be of megabytes, which malloc would keep for the thread that read it whole."""

Digests = dict[str, str]
"""By path, with no leading slash. That of a folder or a link is empty."""


class Safe(NamedTuple):
    folders: set[str]
    files: dict[str, tuple[bytes, int]]
    """The very bytes that were checked, and the mode."""
    links: dict[str, str]


def _dpkg(machine: Path) -> Digests:
    def found(pattern: str, files: str) -> Iterator[re.Match[str]]:
        for file in (machine / "var/lib/dpkg").glob(files):
            with contextlib.suppress(OSError), open(file, "rb") as lines:
                while part := lines.read(_PART_BYTES) + lines.readline():
                    yield from re.finditer(pattern, "\n" + os.fsdecode(part))

    digests = {match[1]: "" for match in found(r"\n/((?:etc|var)/.*)", "info/*.list")}
    return digests | {match[1]: match[2] for match in found(r"\n /(etc/.*) ([0-9a-f]{32})\b", "status")}


def _rpm(machine: Path) -> Digests:
    if not any((machine / name).exists() for name in DATABASES[1:]):
        return {}
    query = ["rpm", "--root", str(machine), "-qa", "--queryformat", r"[%{FILEDIGESTS} %{FILENAMES}\n]"]
    try:
        listed = os.fsdecode(subprocess.run(query, capture_output=True, timeout=60).stdout)
    except (OSError, subprocess.TimeoutExpired):
        return {}
    return {path: digest for digest, path in re.findall(r"(?m)^([0-9a-f]*) /((?:etc|var)/.*)", listed)}


def _is_public(path: Path, kind: int, access: int) -> bool:
    mode = path.lstat().st_mode
    return stat.S_IFMT(mode) == kind and mode & access == access


def find(machine: Path = Path("/")) -> Safe:
    safe = Safe({"etc", "var"}, {}, {})
    for name, digest in sorted((_dpkg(machine) | _rpm(machine)).items()):
        if _LEFT_OUT.match(name) or os.path.dirname(name) not in safe.folders or os.path.normpath(name) != name:
            continue
        with contextlib.suppress(OSError, ValueError):  # It has been removed, or the machine forbids that hash.
            if _is_public(path := machine / name, stat.S_IFDIR, 0o005):
                safe.folders.add(name)
            elif name.startswith("etc/") and len(digest) in _HASHES and _is_public(path, stat.S_IFREG, 0o004):
                with open(path, "rb") as file:
                    content, mode = file.read(_MOST_BYTES), os.fstat(file.fileno()).st_mode
                if hashlib.new(_HASHES[len(digest)], content, usedforsecurity=False).hexdigest() == digest:
                    safe.files[name] = content, 0o755 if mode & 0o001 else 0o644
    safe.links.update(_links(machine, safe))
    return safe


def _links(machine: Path, safe: Safe) -> Iterator[tuple[str, str]]:
    """Packages turn their parts on with links, such as nginx's default site. Those to what is lent are lent too."""
    for folder in safe.folders:
        with contextlib.suppress(OSError):
            for entry in os.scandir(machine / folder) if folder.startswith("etc") else ():
                if entry.is_symlink() and not _LEFT_OUT.match(name := f"{folder}/{entry.name}"):
                    place = os.path.normpath(os.path.join("/", folder, target := os.readlink(entry)))[1:]
                    if place.startswith("usr/") or place in safe.files or place in safe.folders:
                        yield name, target

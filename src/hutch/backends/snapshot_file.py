"""A snapshot as one file: a gzipped POSIX tar archive.

| member                   | what it is                                              |
|--------------------------|---------------------------------------------------------|
| `snapshot/snapshot.json` | the `Label`, whose `version` is that of the whole file  |
| `snapshot/disk/`         | as its backend wrote it                                 |
| `image/`                 | the OCI layout of its image, unless that is `host`      |

One snapshot always gives the same bytes, so the file's digest names it. gzip's checksum tells a file that is damaged.
"""

import errno
import os
import shlex
import stat
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from hutch.backends import runtime, shortages, threads
from hutch.backends.container import copies, layers
from hutch.backends.isolation import probes, tool_sandbox
from hutch.backends.store import Store
from hutch.contract.errors import InvalidRequestError
from hutch.contract.images import Digest
from hutch.contract.limits import MAX_COMPUTER_PROCESSES
from hutch.contract.processes import StartProcess
from hutch.contract.shape import BackendId, Offset
from hutch.contract.snapshots import Snapshot

WHOLE, PARTIAL = 1, 2
"""The versions. The second is that of `partial_snapshots.py`."""
KEPT = (
    "--xattrs", "--xattrs-include=user.*", "--xattrs-include=security.capability",
    "--xattrs-include=system.posix_acl_*", "--anchored", f"--exclude=snapshot/disk/{layers.STAMPS}",
)  # fmt: skip
CREATE = (
    "-c", "--sort=name", "--sparse", "--sparse-version=1.0", "--format=posix",
    "--pax-option=exthdr.name=%d/PaxHeaders/%f,delete=atime,delete=ctime",
)  # fmt: skip
# tar packs a path of any length, and unpacks none longer than PATH_MAX.
_UNPACK_AGAIN = 'find /into -mindepth 1 -delete && < /source/upload {decode} | "$@"'
_PIPELINE = ("bash", "-o", "pipefail", "-c")
"""Runs a pipeline that fails if any of its programs does."""
GZIP = "gzip -1 -n"
_STAND_INS = shlex.join(runtime.guest_command("snapshots.stand_ins"))
_NO_MARKER = f"--exclude=snapshot/disk/{copies.STAND_INS}"


class _Versioned(msgspec.Struct, rename="camel", frozen=True):
    version: int


class Label(_Versioned, frozen=True, omit_defaults=True):
    backend: BackendId
    image: Digest | None
    created_at: Offset
    id: str
    """In the home that took it. It makes the files of two snapshots differ."""
    processes: Annotated[list[StartProcess], Meta(max_length=MAX_COMPUTER_PROCESSES)] = []
    """Those that are started at each wake."""
    base: str | None = None


def label(folder: Path, snapshot: Snapshot, processes: list[StartProcess]) -> None:
    write_label(folder, Label(WHOLE, snapshot.backend, snapshot.image, snapshot.created_at, snapshot.id, processes))


def write_label(folder: Path, made: Label) -> None:
    (path := folder / "snapshot.json").write_bytes(msgspec.json.encode(made))
    path.chmod(0o644)
    os.chown(path, folder.stat().st_uid, folder.stat().st_gid)


def read_label(folder: Path) -> Label:
    return msgspec.json.decode((folder / "snapshot.json").read_bytes(), type=Label)


def processes_of(folder: Path) -> list[StartProcess]:
    return read_label(folder).processes


def _through(pipeline: str) -> str:
    """tar's option for passing its archive through programs."""
    return f"--use-compress-program={shlex.join([*_PIPELINE, pipeline, 'bash'])}"


def pack(store: Store, folder: Path, image: Path | None) -> AsyncGenerator[bytes, None]:
    members = {"snapshot": folder} | ({"image": image / "oci"} if image else {})
    packer = _through(f"{_STAND_INS} out | {GZIP}") if copies.has_stand_ins(folder / "disk") else f"-I{GZIP}"
    command = [*tool_sandbox.TAR, *KEPT, _NO_MARKER, *CREATE, packer, "-C", "/from", *members]
    return tool_sandbox.stream(store, command, reads={f"/from/{name}": path for name, path in members.items()})


async def unpack(store: Store, source: Path, into: Path, disk_format: Callable[[str], str | None]) -> Label:
    """Unpack `source`/upload. Every path that the host or bubblewrap will later follow is checked to be no link.

    `disk_format` gives that of a backend, by its id.
    """
    stand_ins = await threads.run(probes.overlay_fault, store) is not None
    try:
        await extract(store, source, into, stand_ins)
        found = inspect(into / "snapshot", disk_format, PARTIAL)
        if stand_ins and disk_format(found.backend) == "folders":
            (into / "snapshot/disk" / copies.STAND_INS).touch(0o644, exist_ok=False)
        return found
    except (tool_sandbox.Failed, ValueError, OSError) as error:
        if shortages.lacking(error) or shortages.is_disk_full(error) or getattr(error, "errno", None) == errno.EIO:
            raise  # This machine is at fault, and not the file.
        said = error.strerror if isinstance(error, OSError) else error
        raise InvalidRequestError(
            f"The file is damaged, or is not from `hutch snapshot export`, so nothing was stored. ({said})"
        ) from None


async def extract(store: Store, source: Path, into: Path, stand_ins: bool = False) -> None:
    async def run(*command: str) -> None:
        bounded = [*tool_sandbox.BOUNDED, *command]
        await tool_sandbox.run(store, bounded, reads={"/source": source}, writes={"/into": into})

    decode = f"gzip -d | {_STAND_INS} in" if stand_ins else "gzip -d"
    options = "--numeric-owner", "--warning=no-timestamp", *KEPT, _NO_MARKER, _through(decode) if stand_ins else "-z"
    try:
        await run("tar", *options, "-xpf", "/source/upload", "-C", "/into")
    except tool_sandbox.Failed as error:
        if "File name too long" not in error.message:
            raise
        unpacker = runtime.guest_command("snapshots.unpack")
        await run(
            *_PIPELINE,
            _UNPACK_AGAIN.format(decode=decode),
            "bash",
            *unpacker,
            "/into",
            f"snapshot/disk/{layers.STAMPS}",
        )


def inspect(folder: Path, disk_format: Callable[[str], str | None], newest: int = WHOLE) -> Label:
    require(stat.S_ISDIR, folder, folder / "disk")
    require(stat.S_ISREG, folder / "snapshot.json")
    for status in (folder.stat(), (folder / "disk").stat()):
        if (status.st_mode, status.st_uid) != (folder.parent.stat().st_mode, folder.parent.stat().st_uid):
            raise ValueError("its folders have another mode or owner than Hutch gives them")
    with open(folder / "snapshot.json", "rb") as file:
        text = file.read(16 * 1024 * 1024)
    if (version := msgspec.json.decode(text, type=_Versioned).version) > newest:
        raise InvalidRequestError(f"The file has format {version}, and this Hutch knows up to {newest}. Upgrade Hutch.")
    found = msgspec.json.decode(text, type=Label)
    if disk_format(found.backend) == "folders":
        require_mountable(folder / "disk")
    else:
        require(stat.S_ISREG, *(folder / "disk").iterdir())
    return found


def require_mountable(disk: Path) -> None:
    require(stat.S_ISDIR, disk / "files")


def require(is_kind: Callable[[int], bool], *paths: Path) -> None:
    for path in paths:
        if not is_kind(path.lstat().st_mode):
            raise ValueError(f"its {path.name} is a link, or of the wrong kind")

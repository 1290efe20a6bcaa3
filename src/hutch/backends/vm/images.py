"""VM images. An image, a snapshot and a Computer's disk are the same kind of folder: these files, and layers."""

import errno
import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta

from hutch.backends.store import Store, sync_folder
from hutch.backends.vm import layers
from hutch.contract.errors import BackendUnavailableError
from hutch.contract.shape import Reply

MANIFEST, KERNEL, MODULES = "manifest.json", "kernel", "modules.cpio"
_MAX_MANIFEST_BYTES = 1024 * 1024
_MAX_BOOT_FILE_BYTES = 256 * 1024 * 1024


class Manifest(Reply, frozen=True):
    format: Literal[1]
    suite: str
    packages: list[str]
    kernel: str
    disk_bytes: Annotated[int, Meta(ge=1, le=2**41)]
    files: dict[str, str]
    """The digest of each."""
    created_at: int


class Image(NamedTuple):
    folder: Path
    manifest: Manifest
    digest: str


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def folder_of(store: Store, name: str = "") -> Path:
    return store.path / "vm-images" / name


def names(store: Store) -> list[str]:
    return sorted(path.parent.name for path in folder_of(store).glob(f"*/{MANIFEST}"))


def read(folder: Path) -> Image:
    try:
        with (folder / MANIFEST).open("rb") as file:
            text = file.read(_MAX_MANIFEST_BYTES)
        return Image(folder, msgspec.json.decode(text, type=Manifest), f"sha256:{hashlib.sha256(text).hexdigest()}")
    except (FileNotFoundError, ValueError, RecursionError) as error:
        raise BackendUnavailableError(
            f"The VM manifest of {folder.name} cannot be read ({str(error)[:200]}). It is damaged, or "
            "from a newer Hutch. Upgrade, or build the image again."
        ) from None


def has_driver(store: Store, name: str, driver: str) -> bool:
    return f"-{driver}\0".encode() in (folder_of(store, name) / MODULES).read_bytes()


def was_built_here(store: Store, image: Image) -> bool:
    return any(digest_of(folder_of(store, name) / MANIFEST) == image.digest for name in names(store))


def verify(image: Image) -> None:
    """What is booted must be what the digest stands for: Computers with the same digest share the saved boot."""
    for name in (KERNEL, MODULES):
        path = image.folder / name
        fits = path.is_file() and path.stat().st_size <= _MAX_BOOT_FILE_BYTES
        if not fits or digest_of(path) != image.manifest.files.get(name):
            raise BackendUnavailableError(
                f"The VM image's `{name}` is not the one in its manifest. Build it again, or use another snapshot."
            )


def share(source: Path, numbers: Iterable[int], target: Path) -> None:
    """Give `target` the image of `source` and these layers of it, durably."""
    for name in (MANIFEST, KERNEL, MODULES, *(layers.path_of(source, number).name for number in numbers)):
        link_or_copy(source / name, target / name)
    sync_folder(target)


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError as error:
        if error.errno not in (errno.EMLINK, errno.EXDEV, errno.EPERM):
            raise
        with source.open("rb") as original, target.open("xb") as copy:
            shutil.copyfileobj(original, copy)
            copy.flush()
            os.fchmod(copy.fileno(), 0o644)
            os.fsync(copy.fileno())

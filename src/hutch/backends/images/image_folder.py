"""An image's folder, whose files never change: `oci`, its layout; `rootfs`, that unpacked; and `image.json`.

A built image has only its own `layer`, if any, until `trees.py` finds that it needs `rootfs` too.
The VM backend adds `vm-<size>.qcow2`, the image as a disk.
"""

from pathlib import Path

import msgspec

from hutch.contract.images import Digest


class Description(msgspec.Struct, rename="camel", frozen=True):
    digest: str
    size: int
    env: dict[str, str]
    working_dir: str | None
    version: int = 1
    layers: list[Digest] = []
    """The images that hold a built one's files: the first in `rootfs`, and each of the others in `layer`."""


def describe(folder: Path) -> Description:
    return msgspec.json.decode((folder / "image.json").read_bytes(), type=Description)


def save(folder: Path, description: Description) -> None:
    (path := folder / "image.json").write_bytes(msgspec.json.encode(description))
    path.chmod(0o644)

"""An imported image's folder, which never changes: `oci`, its layout; `rootfs`, that unpacked; and `image.json`.

Only the VM backend adds to it: `vm-<size>.qcow2`, the image as a disk.
"""

from pathlib import Path

import msgspec


class Description(msgspec.Struct, rename="camel", frozen=True):
    digest: str
    size: int
    env: dict[str, str]
    working_dir: str | None
    version: int = 1


def describe(folder: Path) -> Description:
    return msgspec.json.decode((folder / "image.json").read_bytes(), type=Description)

"""VM images: each is a kernel and a disk, which the backend `vm-<name>` boots."""

from typing import Annotated

import msgspec
from msgspec import Meta

from hutch.contract.operation import Operation
from hutch.contract.shape import Empty, Input, Name, Reply, whole

_Package = Annotated[str, Meta(pattern=whole("[a-z0-9][a-z0-9+.-]{1,127}"))]
_Suite = Annotated[str, Meta(pattern=whole("[a-z][a-z-]{0,62}"))]
_Mirror = Annotated[str, Meta(pattern=whole("https?://[!-~]{1,500}"), description="Default: Debian's own.")]


class VmImage(Reply, frozen=True):
    name: str
    digest: Annotated[str, Meta(description="Of its manifest. Every frame to and from its guests carries it.")]
    suite: str
    packages: list[str]
    kernel: str
    disk_gib: int = msgspec.field(name="diskGiB")
    size: Annotated[int, Meta(description="Bytes that it takes, once, however many Computers use it.")]
    created_at: int


class BuildVm(Input, frozen=True):
    name: Name
    packages: Annotated[tuple[_Package, ...], Meta(max_length=512, description="Debian's, besides the usual.")] = ()
    suite: _Suite = "bookworm"
    mirror: _Mirror | None = None
    disk_gib: Annotated[int, Meta(ge=2, le=1024)] = msgspec.field(default=32, name="diskGiB")


class VmBuildEvent(Reply, frozen=True):
    """The step that a build has come to. The last event has the image."""

    step: str
    image: VmImage | None = None


class VmName(Input, frozen=True):
    name: Name


class VmList(Reply, frozen=True):
    images: list[VmImage]
    acceleration: Annotated[str, Meta(description="Whether VMs run under KVM or software emulation, and why.")]


OPERATIONS = (
    Operation(
        "vms.build", BuildVm, VmBuildEvent, "Build a VM image, in place of any of that name, and stream the progress.",
        effect="repeatable", mode="events", subject="host", access="unlimited", adds_to_disk=True,
    ),
    Operation("vms.list", Empty, VmList, "List VM images, and say how VMs are run.", subject="host"),
    Operation(
        "vms.delete", VmName, VmImage, "Remove a VM image. Computers that have booted it are not affected.",
        effect="once", subject="host", destructive=True, access="unlimited",
    ),
)  # fmt: skip

"""Images: root file systems that Computers start from."""

from typing import Annotated, Literal

from msgspec import Meta

from hutch.contract.operation import Operation
from hutch.contract.shape import Empty, Input, Reply, whole

Digest = Annotated[str, Meta(pattern=whole("sha256:[0-9a-f]{64}"))]
_Text = Annotated[str, Meta(min_length=1, max_length=512)]


class ImageHealthcheck(Reply, frozen=True):
    """An image's way to tell that its program works. Null means that the image does not say."""

    test: Annotated[list[str], Meta(description="`CMD` and arguments, `CMD-SHELL` and a text, or `NONE`.")]
    interval_ms: int | None = None
    timeout_ms: int | None = None
    start_period_ms: int | None = None
    start_interval_ms: int | None = None
    retries: int | None = None


class Image(Reply, frozen=True):
    """The fields after `created_at` are what the image asks of whoever runs its program. A Computer ignores them."""

    digest: Annotated[str, Meta(description="Of its OCI manifest. An export and an import keep it.")]
    names: list[str]
    size: Annotated[int, Meta(description="Bytes of its compressed layers.")]
    env: dict[str, str]
    working_dir: str | None
    created_at: Annotated[int, Meta(description="When this home got it.")]
    entrypoint: list[str] = []
    cmd: list[str] = []
    user: str | None = None
    healthcheck: ImageHealthcheck | None = None
    exposed_ports: Annotated[list[str], Meta(description="Such as 80/tcp.")] = []
    volumes: list[str] = []
    stop_signal: str | None = None
    labels: dict[str, str] = {}


class PullImage(Input, frozen=True):
    reference: Annotated[_Text, Meta(description="Such as python:3.12 or registry.example.com/team/tool@sha256:...")]
    name: Annotated[_Text, Meta(description="What plans call it. Default: the reference.")] | None = None
    insecure: Annotated[bool, Meta(description="Allow plain HTTP and unverified TLS, as on loopback.")] = False


class PullEvent(Reply, frozen=True):
    """How far a pull has come. The last event has the image."""

    stage: Literal["downloading", "unpacking", "done"]
    downloaded_bytes: int
    image: Image | None = None


class ImportImage(Input, frozen=True):
    name: Annotated[_Text, Meta(description="What plans call it. Default: its digest.")] | None = None
    digest: Annotated[Digest, Meta(description="Refuse the image unless it has this digest.")] | None = None


class ImageReference(Input, frozen=True):
    image: Annotated[_Text, Meta(description="An image's name or digest.")]


class ImageList(Reply, frozen=True):
    images: list[Image]


def short_name(name: str) -> str:
    """One spelling for `python`, `python:latest` and `docker.io/library/python:latest`."""
    if name.startswith("docker.io/") and "." not in name.split("/")[1]:
        name = name.removeprefix("docker.io/").removeprefix("library/")
    return name.removesuffix(":latest")


OPERATIONS = (
    Operation(
        "images.pull", PullImage, PullEvent, "Fetch an image from a registry, and stream the progress.",
        effect="repeatable", mode="events", subject="host", access="unlimited", adds_to_disk=True,
    ),
    Operation(
        "images.import", ImportImage, Image, "Upload an OCI archive, a `docker save` archive or a root tarball.",
        effect="repeatable", mode="upload", subject="host", access="unlimited", adds_to_disk=True,
    ),
    Operation("images.list", Empty, ImageList, "List images, oldest first.", subject="host"),
    Operation("images.get", ImageReference, Image, "Describe an image.", subject="host"),
    Operation(
        "images.delete", ImageReference, Image,
        "Remove one name of an image, or by its digest all of them. What was made from it is not affected.",
        effect="once", subject="host", destructive=True, access="unlimited",
    ),
    Operation(
        "images.export", ImageReference, bytes, "Download an image as an OCI archive.",
        mode="download", subject="host", access="unlimited",
    ),
)  # fmt: skip

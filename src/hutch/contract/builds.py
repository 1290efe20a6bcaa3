"""Making images: from a Dockerfile, or from a Computer's files."""

import fnmatch
import posixpath
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta

from hutch.contract.computers import Limits
from hutch.contract.images import Digest, Image
from hutch.contract.operation import Operation
from hutch.contract.shape import Empty, Input, Name, Offset, Reply, check_env

MAX_DOCKERFILE_LENGTH = 1 << 20
MAX_CONTEXT_FILES = 100_000

_Text = Annotated[str, Meta(min_length=1, max_length=512)]
_ImageName = Annotated[_Text, Meta(description="What plans call it. Default: its digest.")]
_Path = Annotated[str, Meta(min_length=1, max_length=4096)]


class ContextFile(Input, frozen=True, omit_defaults=True):
    """A file has a `digest`, a symlink has a `link`, and a folder has neither."""

    path: Annotated[_Path, Meta(description="From the top of the context. Its folder must be listed before it.")]
    mode: Annotated[int, Meta(ge=0, le=0o7777)]
    modified: Annotated[int, Meta(ge=0, le=2**33, description="Seconds since 1970. The cache ignores it.")] = 0
    size: Offset = 0
    digest: Digest | None = None
    link: _Path | None = None


class BuildImage(Input, frozen=True):
    dockerfile: Annotated[str, Meta(max_length=MAX_DOCKERFILE_LENGTH, description="Its text.")]
    name: _ImageName | None = None
    files: Annotated[list[ContextFile], Meta(max_length=MAX_CONTEXT_FILES, description="What COPY may read.")] = []
    build_args: dict[str, str] = {}
    target: Annotated[_Text, Meta(description="The stage to build. Default: the last.")] | None = None
    no_cache: bool = False
    allow: Annotated[tuple[_Text, ...], Meta(max_length=256, description="The hosts that RUN may reach.")] = ("*",)
    secrets: dict[_Text, Annotated[bytes, Meta(max_length=512 * 1024)]] = {}
    labels: dict[str, str] = {}
    real_users: Annotated[bool, Meta(description="Refuse a step that involves users who would be faked.")] = False
    limits: Annotated[Limits, Meta(description="Of each RUN's Computer.")] = Limits()
    sudo: Annotated[bool, Meta(description="A RUN's user is added if the image lacks it, and has `sudo`.")] = False
    bases: Annotated[
        dict[_Text, _Text], Meta(description="The images that some names in the Dockerfile stand for.")
    ] = {}

    def __post_init__(self) -> None:
        check_env(self.build_args)

    def __repr__(self) -> str:
        return "BuildImage(...)"


class BuildEvent(Reply, frozen=True, omit_defaults=True):
    """`waiting` only keeps the connection open. `wanted` asks for `images.build.upload`. The last has the image."""

    kind: Literal["step", "output", "warning", "wanted", "waiting", "done"]
    text: str = ""
    line: int = 0
    cached: bool = False
    upload: str = ""
    paths: list[str] = []
    image: Image | None = None


class UploadContext(Input, frozen=True):
    upload: Annotated[_Text, Meta(description="From the event whose `paths` are in the body, end to end.")]


class BuildInfo(Reply, frozen=True):
    """One request for a build or a pull."""

    id: Annotated[str, Meta(description="The request's Idempotency-Key, if it had one.")]
    kind: Literal["build", "pull"]
    name: str | None
    status: Literal["running", "succeeded", "failed", "cancelled"]
    started_at: int
    ended_at: int | None = None
    digest: str | None = None
    downloaded_bytes: Annotated[int, Meta(description="Of a pull.")] = 0


class BuildList(Reply, frozen=True):
    builds: list[BuildInfo]


class ReadBuildLog(Input, frozen=True):
    id: _Text
    offset: Annotated[Offset, Meta(description="How many events to pass over.")] = 0


class BuildLog(Reply, frozen=True):
    build: BuildInfo
    offset: Annotated[int, Meta(description="Of the first event. More than was asked for if some are no longer kept.")]
    events: list[BuildEvent]
    error: str | None


class CommitImage(Input, frozen=True):
    computer: Name | None = None
    snapshot: _Text | None = None
    name: _ImageName | None = None
    changes: Annotated[
        list[Annotated[str, Meta(max_length=16_384)]], Meta(max_length=64, description="Such as `ENV A=b`.")
    ] = []

    def __post_init__(self) -> None:
        if (self.computer is None) == (self.snapshot is None):
            raise ValueError("A commit needs either `computer` or `snapshot`")


class PruneImages(Input, frozen=True):
    all: Annotated[bool, Meta(description="Also remove named images that no Computer or snapshot has.")] = False


class ImagesPruned(Reply, frozen=True):
    images: Annotated[list[str], Meta(description="The names that were removed, or digests for those with none.")]
    steps: int
    cache_mounts: int


class Reach:
    """Which paths of a context these sources of COPY may read. It errs towards too many."""

    def __init__(self, sources: Sequence[str]) -> None:
        self._patterns = [[part for part in posixpath.normpath(f"/{each}").split("/") if part] for each in sources]

    def _depths(self, path: str) -> list[int]:
        """Of the sources that the path lies above, at or under."""
        names = path.split("/")
        return [
            len(parts)
            for parts in self._patterns
            if all(
                name == part or fnmatch.fnmatchcase(name, part.replace("[^", "[!"))
                for name, part in zip(names, parts, strict=False)
            )
        ]

    def includes(self, path: str) -> bool:
        return bool(self._depths(path))

    def follows(self, link: str) -> bool:
        """Whether a source leads through this symlink, and so may read anything."""
        return any(depth > link.count("/") for depth in self._depths(link))


OPERATIONS = (
    Operation(
        "images.build", BuildImage, BuildEvent, "Build an image from a Dockerfile, and stream the progress.",
        effect="repeatable", mode="events", subject="host", access="unlimited", adds_to_disk=True,
    ),
    Operation(
        "images.build.upload", UploadContext, Empty, "Send the files that a build has asked for.",
        effect="repeatable", mode="upload", subject="host", access="unlimited", adds_to_disk=True,
    ),
    Operation(
        "images.builds", Empty, BuildList, "List the builds and pulls that run or have lately ended, oldest first.",
        subject="host", access="unlimited",
    ),
    Operation(
        "images.build.log", ReadBuildLog, BuildLog, "Read the steps and the output of a listed build or pull.",
        subject="host", access="unlimited",
    ),
    Operation(
        "images.commit", CommitImage, Image, "Make an image of a Computer's files, or of a snapshot's.",
        effect="once", subject="host", access="unlimited", adds_to_disk=True,
    ),
    Operation(
        "images.prune", PruneImages, ImagesPruned, "Remove the cache of builds, and unused images that have no name.",
        effect="once", subject="host", destructive=True, access="unlimited",
    ),
)  # fmt: skip

"""From an archive to an OCI layout, and from that to an image's folder.

Every image becomes the same kind of layout: one manifest, and layers in gzip. Such a layout passes through unchanged,
so an image keeps its digest from one home to the next.
"""

import contextlib
import os
import platform
import posixpath
import re
import shutil
from collections.abc import AsyncGenerator, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from hutch.backends import ids, runtime, threads
from hutch.backends.images import image_folder, settings
from hutch.backends.images.image_folder import Description
from hutch.backends.isolation import bubblewrap, tool_sandbox
from hutch.backends.store import Store
from hutch.contract.errors import BackendUnavailableError, InvalidRequestError
from hutch.contract.images import Digest
from hutch.contract.shape import check_env

T = TypeVar("T")

COPY = ("copy", "--quiet", "--format=oci", "--remove-signatures", "--dest-compress-format=gzip")
DESTINATION = "oci:oci:image"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_MAX_JSON_BYTES = 4 * 1024 * 1024
_KINDS = "an OCI archive, a `docker save` archive or a tarball of a root with /bin or /usr"
_DECOMPRESSORS = {b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
# Leaves the upload uncompressed, and prints skopeo's name for its kind. A root tarball's time would go into its digest.
_IDENTIFY = r"""
set -e; cd /source
if [ "$1" ]; then "$1" -dc < upload > plain; touch -d @0 plain; mv -f plain upload; fi
tar -tf upload > names; [ -s names ] || { echo it is empty >&2; exit 1; }
has() { grep -aqE "^[./]*($1)(/|$)" names; }
if has 'bin|usr'; then echo tarball
elif has 'manifest\.json'; then echo docker-archive
elif has 'index\.json'; then echo oci-archive
fi
"""
# A layer may lack the empty block that ends an archive.
_FILTER_LAYER = '{ gzip -dcf "$0" && head -c 512 /dev/zero; } | "${@:2}" > "$1"'


class _Blob(msgspec.Struct):
    digest: Digest
    size: int


class _Index(msgspec.Struct):
    manifests: Annotated[list[_Blob], msgspec.Meta(min_length=1)]


class _Manifest(msgspec.Struct):
    config: _Blob
    layers: list[_Blob]


class _Runtime(msgspec.Struct, rename="pascal"):
    env: list[str] | None = None
    working_dir: str | None = None


class _Configuration(msgspec.Struct):
    architecture: str = ""
    os: str = ""
    config: _Runtime | None = None


def require_tools(tools: Sequence[str] = ("skopeo", "umoci")) -> None:
    if missing := [tool for tool in tools if not shutil.which(tool, path=tool_sandbox.PATH)]:
        packages = " ".join(missing).replace("xz", "xz-utils")
        raise BackendUnavailableError(f"This image needs {' and '.join(missing)}. Run: sudo apt-get install {packages}")


def architecture() -> str:
    """This machine's, as images name it."""
    return _ARCHITECTURES.get(platform.machine(), platform.machine())


def last_message(said: str) -> str:
    """Without the time and level of a log line."""
    return re.sub(r'^.*level=\w+ msg="(.*)"$', r"\1", said.strip().rpartition("\n")[2])[:1000].strip(" \u2a2f")


@contextlib.contextmanager
def _as_bad_image() -> Iterator[None]:
    try:
        yield
    except (tool_sandbox.Failed, ValueError) as error:
        raise InvalidRequestError(
            f"The image cannot be used, so it was not stored: {last_message(str(error))}"
        ) from None


async def convert_archive(store: Store, source: Path, folder: Path) -> None:
    """Write the layout of the archive `source`/upload as `folder`/oci."""
    with open(source / "upload", "rb") as file:
        start = file.read(8)
    tools = [tool for magic, tool in _DECOMPRESSORS.items() if start.startswith(magic)]
    require_tools(tools)
    os.utime(source / "upload", (0, 0))
    command = [*tool_sandbox.BOUNDED, "sh", "-c", _IDENTIFY, "sh", *tools]
    try:
        transport = (await tool_sandbox.run(store, command, writes={"/source": source})).decode().strip()
    except tool_sandbox.Failed as error:
        raise InvalidRequestError(
            f"The file is cut short, or is not {_KINDS}: plain, gzip, bzip2, xz or zstd. ({str(error).splitlines()[0]})"
        ) from None
    if transport not in ("tarball", "docker-archive", "oci-archive"):
        raise InvalidRequestError(f"The file is a tar archive, but not {_KINDS}.")
    await convert(store, transport, source, "upload", folder)


async def convert(store: Store, transport: str, source: Path, name: str, folder: Path) -> None:
    """Write the layout of what skopeo finds at `source`/`name` as `folder`/oci."""
    with store.scratch_folder() as temporary, _as_bad_image():
        places = f"{transport}:/source/{name}", "oci:/image/oci:image"
        command = [*tool_sandbox.BOUNDED, "skopeo", "--insecure-policy", *COPY, *places]
        await tool_sandbox.run(
            store, command, reads={"/source": source}, writes={"/image": folder, "/var/tmp": temporary}
        )


def _read(path: Path, shape: type[T]) -> T:
    with open(path, "rb") as file:
        return msgspec.json.decode(file.read(_MAX_JSON_BYTES), type=shape)


def _manifest(folder: Path) -> tuple[str, _Manifest]:
    digest = _read(folder / "oci/index.json", _Index).manifests[0].digest
    return digest, _read(_blob(folder, digest), _Manifest)


def _blob(folder: Path, digest: str) -> Path:
    return folder / "oci/blobs" / digest.replace(":", "/")


def layer_files(folder: Path) -> list[Path]:
    """The lowest first."""
    return [_blob(folder, layer.digest) for layer in _manifest(folder)[1].layers]


def descriptors(folder: Path) -> list[dict[str, Any]]:
    """Of its layers, as its manifest has them."""
    return list(_read(_blob(folder, _manifest(folder)[0]), dict[str, Any])["layers"])


def configuration(folder: Path) -> dict[str, Any]:
    """The image's configuration, with every key that it has."""
    return _read(_blob(folder, _manifest(folder)[1].config.digest), dict[str, Any])


def settings_of(folder: Path) -> settings.Settings:
    return settings.read(configuration(folder).get("config"))


def link_stored_layers(store: Store, folder: Path) -> None:
    """Link the layers of every stored image into a layout before it is written, so that none is fetched twice."""
    (folder / "oci/blobs/sha256").mkdir(parents=True)
    for image in store.images.iterdir():
        with contextlib.suppress(FileNotFoundError):  # It has been reclaimed meanwhile.
            for layer in _manifest(image)[1].layers:
                if not _blob(folder, layer.digest).exists():
                    os.link(_blob(image, layer.digest), _blob(folder, layer.digest))


def inspect(folder: Path) -> Description:
    """Describe the layout that skopeo wrote, or refuse one that cannot run here."""
    with _as_bad_image():
        digest, manifest = _manifest(folder)
        found = _read(_blob(folder, manifest.config.digest), _Configuration)
        wanted = architecture()
        if (found.os or "linux", found.architecture or wanted) != ("linux", wanted):
            raise ValueError(f"it is for {found.os}/{found.architecture}, and this machine is linux/{wanted}")
        given = found.config or _Runtime()
        env = {name: value for name, _, value in (entry.partition("=") for entry in given.env or ())}
        check_env(env)
        # Builders write "/" for an image that chose none.
        cwd = posixpath.normpath(f"/{(given.working_dir or '').lstrip('/')}")
        if "\0" in cwd or len(cwd) > 1024:
            raise ValueError("its WorkingDir is not a path")
    return Description(digest, sum(layer.size for layer in manifest.layers), env, None if cwd == "/" else cwd)


def normalize(folder: Path) -> None:
    """Leave in a layout only what its image needs."""
    digest, manifest = _manifest(folder)
    own = [digest, *(blob.digest for blob in (manifest.config, *manifest.layers))]
    for path in {*folder.glob("oci/blobs/*/*")} - {_blob(folder, each) for each in own}:
        path.unlink()
    for path in (folder / "oci", *(folder / "oci").rglob("*")):  # So that every home exports the same bytes.
        if ids.is_root():
            os.lchown(path, ids.SANDBOX_ID, ids.SANDBOX_ID)
        path.chmod(0o755 if path.is_dir() else 0o644)
        os.utime(path, (0, 0))


async def unpack(store: Store, folder: Path, description: Description) -> None:
    """Add `rootfs` and `image.json` to a folder that holds an image's layout."""
    normalize(folder)
    await unpack_tree(store, folder, folder / "rootfs", description)
    image_folder.save(folder, description)


async def unpack_tree(store: Store, folder: Path, rootfs: Path, description: Description) -> None:
    with _as_bad_image():
        try:
            await _unpack_layout(store, folder / "oci", rootfs, description)
        except tool_sandbox.Failed as error:
            if "xattr" not in error.message:
                raise
            # umoci gives up at an ACL that names an id which the sandbox lacks. That is too rare to look for first.
            store.discard(rootfs)
            with store.scratch_folder() as narrowed:
                await _narrow_acls(store, folder, narrowed)
                await _unpack_layout(store, narrowed / "oci", rootfs, description)


async def _unpack_layout(store: Store, layout: Path, rootfs: Path, description: Description) -> None:
    store.make_folder(rootfs)
    prepare = [*runtime.guest_command("images.prepare_image"), "/rootfs", description.working_dir or "/workspace"]
    reads, writes = {"/oci": layout}, {"/rootfs": rootfs}
    umoci = [*tool_sandbox.BOUNDED, "umoci", "raw", "unpack", "--image", "/oci:image"]
    if await threads.run(bubblewrap.has_real_users, store):
        commands = [[*umoci, "/rootfs"], prepare]
    elif await threads.run(
        bubblewrap.keeps_capabilities, store
    ):  # Owners are kept where the guest looks for faked ones.
        commands = [[*umoci, "--rootless", "/rootfs"], prepare]
    else:  # Root is then bound by the modes of its own files, and images count on its not being so.
        commands = [[*umoci, "--rootless", "/rootfs"], ["chmod", "-R", "u+rwX", "/rootfs"], prepare]
    for command in commands:
        await tool_sandbox.run(store, command, reads=reads, writes=writes)


async def _narrow_acls(store: Store, folder: Path, into: Path) -> None:
    """Write `into`/oci, with the image's layers as a container can hold them. The image itself keeps its ACLs."""
    program = [*tool_sandbox.BOUNDED, "bash", "-o", "pipefail", "-c", _FILTER_LAYER]
    layers = layer_files(folder)
    with store.scratch_folder() as plain:
        for number, layer in enumerate(layers):
            command = [*program, f"/{layer.relative_to(folder)}", f"/source/{number}"]
            command += runtime.guest_command("images.narrow_acls")
            await tool_sandbox.run(store, command, reads={"/oci": folder / "oci"}, writes={"/source": plain})
        await convert(store, "tarball", plain, ":/source/".join(map(str, range(len(layers)))), into)


def archive(store: Store, folder: Path) -> AsyncGenerator[bytes, None]:
    """An image as an OCI archive."""
    command = [*tool_sandbox.TAR, "-c", "--sort=name", "-C", "/oci", "oci-layout", "index.json", "blobs"]
    return tool_sandbox.stream(store, command, reads={"/oci": folder / "oci"})

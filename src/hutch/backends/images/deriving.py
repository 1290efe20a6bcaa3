"""Making an image from another: with one more layer, or with other settings. It shares the other's files."""

import asyncio
import contextlib
import datetime
import hashlib
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from hutch.backends import runtime, threads
from hutch.backends.images import image_folder, oci, trees
from hutch.backends.images.image_folder import Description
from hutch.backends.images.settings import Settings
from hutch.backends.isolation import bubblewrap, tool_sandbox
from hutch.backends.store import Store

_BATCH_BYTES = 1 << 20
_GZIP = 16 + zlib.MAX_WBITS


class Layer(NamedTuple):
    digest: str
    size: int
    plain_digest: str


class LeftOut(NamedTuple):
    """What a layer's folder has that is no file of the image."""

    lent_files: Sequence[str] = ()
    lent_folders: Sequence[str] = ()
    mount_points: bool = False
    """/tmp and /run were mounted over."""
    stand_ins: bool = False


class Documents(NamedTuple):
    manifest: bytes
    configuration: bytes

    @property
    def digest(self) -> str:
        return _digest_of(self.manifest)


def _digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _descriptor(kind: str, digest: str, size: int) -> dict[str, Any]:
    return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest, "size": size}


def _documents(configuration: dict[str, Any], layers: list[dict[str, Any]]) -> Documents:
    encoded = msgspec.json.encode(configuration, order="sorted")
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": _descriptor("config.v1+json", _digest_of(encoded), len(encoded)),
        "layers": layers,
    }
    return Documents(msgspec.json.encode(manifest), encoded)


def empty() -> Documents:
    """What Dockerfiles call `scratch`."""
    rootfs = {"type": "layers", "diff_ids": []}
    return _documents({"architecture": oci.architecture(), "os": "linux", "config": {}, "rootfs": rootfs}, [])


def with_settings(parent: Path, settings: Settings) -> Documents:
    """The same for the same settings, so a build that changes nothing keeps its digest."""
    configuration = oci.configuration(parent)
    known = {field.encode_name for field in msgspec.structs.fields(Settings)}
    others = {key: value for key, value in (configuration.get("config") or {}).items() if key not in known}
    return _documents(configuration | {"config": others | msgspec.to_builtins(settings)}, oci.descriptors(parent))


def with_layer(parent: Path, layer: Layer, made_by: str, now_ms: int) -> Documents:
    configuration, layers = oci.configuration(parent), oci.descriptors(parent)
    created = f"{datetime.datetime.fromtimestamp(now_ms / 1000, datetime.UTC):%Y-%m-%dT%H:%M:%S.%f}Z"
    history = configuration.get("history") or [{"created": created} for _ in layers]
    configuration |= {
        "created": created,
        "history": [*history, {"created": created, "created_by": made_by[:1000]}],
        "rootfs": {"type": "layers", "diff_ids": [*configuration["rootfs"]["diff_ids"], layer.plain_digest]},
    }
    return _documents(configuration, [*layers, _descriptor("layer.v1.tar+gzip", layer.digest, layer.size)])


def write_layout(folder: Path, documents: Documents, parent: Path | None) -> None:
    (blobs := folder / "oci/blobs/sha256").mkdir(parents=True, exist_ok=True)
    for document in documents:
        (blobs / hashlib.sha256(document).hexdigest()).write_bytes(document)
    for layer in oci.layer_files(parent) if parent else ():
        with contextlib.suppress(FileExistsError):  # Two layers may be alike.
            os.link(layer, blobs / layer.name)
    listed = _descriptor("manifest.v1+json", documents.digest, len(documents.manifest))
    listed["annotations"] = {"org.opencontainers.image.ref.name": "image"}
    (folder / "oci/index.json").write_bytes(msgspec.json.encode({"schemaVersion": 2, "manifests": [listed]}))
    (folder / "oci/oci-layout").write_bytes(b'{"imageLayoutVersion":"1.0.0"}')
    oci.normalize(folder)


def write(folder: Path, documents: Documents, parent: Path) -> Description:
    """Complete an image's folder, which has its `layer` if it adds one that an overlay can take."""
    write_layout(folder, documents, parent)
    below = image_folder.describe(parent)
    layers = [below.digest] if (parent / "rootfs").exists() else below.layers
    if (folder / "layer").exists():
        layers = layers and [*layers, documents.digest]
    elif len(oci.layer_files(folder)) > len(oci.layer_files(parent)):
        layers = []
    description = msgspec.structs.replace(oci.inspect(folder), layers=layers)
    image_folder.save(folder, description)
    return description


async def pack(store: Store, folder: Path, beneath: Sequence[Path], left_out: LeftOut) -> Layer:
    """Put `folder`/layer into the layout that `folder` will have."""
    asked = left_out._asdict() | {"fakes_owners": not await threads.run(bubblewrap.has_real_users, store)}
    command = [*runtime.guest_command("building.pack"), msgspec.json.encode(asked).decode()]
    archive = tool_sandbox.stream(
        store, command, writes={"/layer": folder / "layer"}, extra=trees.mount(store, beneath, "/image")
    )
    plain, packed, compressor = hashlib.sha256(), hashlib.sha256(), zlib.compressobj(1, wbits=_GZIP)
    (blobs := folder / "oci/blobs/sha256").mkdir(parents=True)
    with open(blobs / "new", "wb") as file:

        def take(batch: bytearray, is_last: bool) -> None:
            plain.update(batch)
            packed.update(data := compressor.compress(batch) + (compressor.flush() if is_last else b""))
            file.write(data)

        held = bytearray()
        async with contextlib.aclosing(archive):
            async for piece in archive:
                held += piece
                if len(held) >= _BATCH_BYTES:
                    await asyncio.to_thread(take, held, False)
                    held = bytearray()
        await asyncio.to_thread(take, held, True)
        size = file.tell()
    (blobs / "new").rename(blobs / packed.hexdigest())
    if left_out.stand_ins:  # No overlay could take it.
        store.discard(folder / "layer")
    return Layer(f"sha256:{packed.hexdigest()}", size, f"sha256:{plain.hexdigest()}")

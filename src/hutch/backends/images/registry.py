"""Downloading an image from a registry. skopeo does it, with the host user's logins, mirrors and signature policy."""

import asyncio
import contextlib
import re
import subprocess
from pathlib import Path

from hutch.backends.images import oci
from hutch.backends.store import Store
from hutch.contract.errors import BackendUnavailableError, HutchError, InvalidRequestError, NotFoundError

_REFERENCE = re.compile(
    r"(?P<repository>(?:(?P<host>[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9a-f:]+\])(?::\d+)?/)?[a-z0-9][a-z0-9._/-]*)"
    r"(?P<tag>:\w[\w.-]{0,127})?(?P<digest>@sha256:[0-9a-f]{64})?",
    re.ASCII,
)
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")


def checked(reference: str) -> str:
    reference = reference.removeprefix("docker://")
    if not _REFERENCE.fullmatch(reference):
        raise InvalidRequestError(
            f"`reference` {reference!r} is not like python:3.12 or registry.example.com/team/tool:1. "
            "For a file or a folder, use `hutch image import`."
        )
    return reference


async def download(store: Store, reference: str, insecure: bool, folder: Path) -> None:
    """Write the image as a layout, `folder`/oci. skopeo checks every blob against its digest, and unpacks none."""
    parts = _REFERENCE.fullmatch(reference)
    assert parts
    source = f"docker://{parts['repository']}{parts['digest'] or parts['tag'] or ''}"
    trust = ["--src-tls-verify=false"] if insecure or parts["host"] in _LOOPBACK else []
    argv = ["setpriv", "--pdeathsig", "KILL", "skopeo", *oci.COPY, "--retry-times=2", *trust, source, oci.DESTINATION]
    await asyncio.to_thread(oci.link_stored_layers, store, folder)
    process = await asyncio.create_subprocess_exec(
        *argv, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    try:
        _, said = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        raise _explain(reference, oci.last_message(said.decode(errors="replace")))


def _explain(reference: str, said: str) -> HutchError:
    if any(
        words in said
        for words in ("manifest unknown", "name unknown", "no image found", "status code from registry 404")
    ):
        return NotFoundError(f"The registry has no {reference} for this machine. Check its name and tag.\n({said})")
    if any(words in said for words in ("unauthorized", "denied", "authentication required")):
        return NotFoundError(f"{reference} does not exist, or needs `skopeo login` as the host's user.\n({said})")
    hint = " If the registry has no trusted TLS, pass --insecure." if "x509" in said or "HTTPS client" in said else ""
    return BackendUnavailableError(f"{reference} could not be pulled.{hint}\n({said})")


def downloaded_bytes(folder: Path) -> int:
    """A layer that was linked from another image does not count."""
    total = 0
    for path in folder.glob("oci/**/*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size if path.is_file() and path.stat().st_nlink == 1 else 0
    return total

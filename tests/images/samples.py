"""Images to test with, made on the spot, and a registry to pull them from."""

import contextlib
import fcntl
import gzip
import hashlib
import io
import json
import os
import platform
import re
import shutil
import socket
import struct
import subprocess
import tarfile
import tempfile
from pathlib import Path

from hosts import eventually, free_port, plain_environment
from needs import needs

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
_DEBIAN = ("mmdebstrap", "--quiet", "--variant=apt")
_UNUSED = r"\./usr/(share/(doc|info|locale|man|perl)|lib/[^/]+/(gconv|perl))/."
"""Three fifths of Debian's bytes and files, which every import and export would have to move."""


def entry(name, content=b"", **fields):
    member = tarfile.TarInfo(name)
    for field, value in {"size": len(content), **fields}.items():
        setattr(member, field, value)
    return member, content


def folder(name, **fields):
    return entry(name, **{"type": tarfile.DIRTYPE, "mode": 0o755, **fields})


def link(name, target):
    return entry(name, type=tarfile.SYMTYPE, linkname=str(target))


def acl(*users):
    """The fields of a folder whose ACL, and the one that it hands on, let just these users read."""
    entries = [(1, 7, -1), *[(2, 5, user) for user in users], (4, 0, -1), (16, 5, -1), (32, 0, -1)]
    value = os.fsdecode(struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries))
    return {
        "mode": 0o750,
        "pax_headers": {f"SCHILY.xattr.system.posix_acl_{kind}": value for kind in ("access", "default")},
    }


def tar(*entries):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for member, content in entries:
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def busybox():
    """The entries of a root with nothing else: no libc, no Python and no bash."""
    needs("busybox", "skopeo", "umoci")
    applets = set(subprocess.check_output(["busybox", "--list"], text=True).split()) - {"busybox"}
    program = entry("bin/busybox", Path(shutil.which("busybox")).read_bytes(), mode=0o755)
    return [folder("bin"), program, *[link(f"bin/{name}", "busybox") for name in sorted(applets)]]


def layout(path, *layers, architecture=ARCHITECTURE, **config):
    """Write an OCI layout of these tar archives, and return its digest."""
    (path / "blobs/sha256").mkdir(parents=True)

    def blob(kind, data):
        (path / "blobs/sha256" / hashlib.sha256(data).hexdigest()).write_bytes(data)
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest_of(data), "size": len(data)}

    rootfs = {"type": "layers", "diff_ids": [digest_of(layer) for layer in layers]}
    settings = {"architecture": architecture, "os": "linux", "config": config, "rootfs": rootfs}
    manifest = {
        "schemaVersion": 2,
        "config": blob("config.v1+json", json.dumps(settings).encode()),
        "layers": [blob("layer.v1.tar+gzip", gzip.compress(layer, 1, mtime=0)) for layer in layers],
    }
    listed = blob("manifest.v1+json", json.dumps(manifest).encode())
    (path / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [listed]}))
    (path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return listed["digest"]


def archive(*layers):
    """The bytes of an OCI archive of these tar archives."""
    data = io.BytesIO()
    with tempfile.TemporaryDirectory() as path, tarfile.open(fileobj=data, mode="w") as packed:
        layout(Path(path), *layers)
        packed.add(path, ".")
    return data.getvalue()


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def skopeo_copy(*arguments):
    subprocess.run(["skopeo", "copy", "--quiet", *arguments], check=True, env=plain_environment())


@contextlib.contextmanager
def registry(data):
    """Debian's docker-registry on loopback. Yields its address."""
    needs("docker-registry")
    port = free_port()
    settings = {"storage": {"filesystem": {"rootdirectory": str(data)}}, "http": {"addr": f"127.0.0.1:{port}"}}
    (data / "registry.yml").write_text(json.dumps({"version": "0.1", **settings}))

    def listens():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    argv = ["docker-registry", "serve", data / "registry.yml"]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(listens)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


def debian(packages=None, unused=_UNUSED):
    """An OCI layout with apt. Like an installed package, it is fetched once and kept, under the name of its recipe."""
    needs("mmdebstrap", "skopeo", "umoci")
    cache = Path(f"/var/tmp/hutch-test-cache-{os.geteuid()}")
    cache.mkdir(exist_ok=True)
    command = _DEBIAN + (f"--include={packages}",) * bool(packages)
    whole, slim = (
        cache / f"debian-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]}.{kind}"
        for kind, recipe in (("tar", (command, "bookworm")), ("oci", (command, "bookworm", unused)))
    )
    with open(cache / "debian.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not whole.exists():
            subprocess.run(
                ["unshare", "--mount"] * (not os.geteuid()) + [*command, "bookworm", cache / "new.tar"], check=True
            )
            (cache / "new.tar").rename(whole)
        if not slim.exists():
            with tarfile.open(whole) as source:
                kept = [member for member in source if not re.match(unused, member.name)]
                root = tar(*[(member, source.extractfile(member).read() if member.isreg() else b"") for member in kept])
            shutil.rmtree(cache / "new", ignore_errors=True)
            layout(cache / "new", root)
            (cache / "new").rename(slim)
    return slim


def debian_with_daemons():
    """With programs that change their user. PostgreSQL's compiler, which is left out, would double its size."""
    packages = "sudo,nginx-light,cron,postfix,postgresql,openssh-server,openssh-client,git,procps,curl"
    unused = r"\./usr/(share/(doc|info|locale|man|i18n)/.|lib/[^/]+/(gconv/.|libLLVM|libz3)|lib/.*/bitcode/.)"
    return debian(packages, unused)


if __name__ == "__main__":
    print(debian(), debian_with_daemons(), sep="\n")

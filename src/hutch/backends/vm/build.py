"""Building an image from Debian's packages, with no privilege."""

import asyncio
import collections
import contextlib
import lzma
import os
import re
import shutil
import signal
import subprocess
from collections.abc import AsyncGenerator
from pathlib import Path

import msgspec

from hutch.backends.store import Store, is_root, sync_folder
from hutch.backends.vm import images, initramfs, layers, qemu
from hutch.contract.errors import BackendUnavailableError
from hutch.contract.ids import now_ms
from hutch.contract.vms import BuildVm

_PACKAGES = (
    "ca-certificates", "curl", "git", "less", "make", "mount", "netbase", "patch", "procps", "python3", "python3-venv",
    "ripgrep", "xz-utils",
)  # fmt: skip
_TOOLS = {"mmdebstrap": "mmdebstrap", "fakeroot": "fakeroot", "mke2fs": "e2fsprogs", "qemu-img": "qemu-utils"}
_DRIVERS = (
    "virtio_mmio", "virtio_console", "virtio_blk", "virtio_balloon", "ext4", "overlay", "fuse", "loop",
    "nft_chain_nat", "nft_redir",  # For plain TCP to allowed hosts.
)  # fmt: skip

# The kernel's package is fetched and not installed: it would bring an initramfs generator and 100 MB of drivers.
_FETCH_KERNEL = """cd "$1" && export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG" &&
package=$(apt-cache depends linux-image-cloud-amd64 | grep -o 'linux-image-[0-9].*-cloud-amd64' | head -n 1) &&
apt-get -qq -o APT::Sandbox::User=root download "$package" && mv linux-image-*.deb kernel.deb"""
# Under fakeroot, files keep their owners and modes from the archive to the disk. What mmdebstrap copied from this
# machine's /etc is replaced.
_MAKE_DISK = r"""set -e
mkdir root && tar -xpf root.tar -C root --numeric-owner && rm root.tar
dpkg-deb -x root/kernel.deb linux && rm root/kernel.deb
mkdir -p root/workspace root/.hutch
rm -f root/etc/resolv.conf root/etc/hostname root/etc/hosts root/etc/dpkg/dpkg.cfg.d/99mmdebstrap
: > root/etc/resolv.conf
echo hutch > root/etc/hostname
printf '127.0.0.1 localhost hutch\n::1 localhost ip6-localhost\n' > root/etc/hosts
printf '[user]\n\tname = Hutch\n\temail = hutch@example.com\n[init]\n\tdefaultBranch = main\n' >> root/etc/gitconfig
mke2fs -q -t ext4 -m 0 -J size=64 -E lazy_itable_init=1,lazy_journal_init=1 -d root disk.raw "$1"
rm -rf root
"""


def _environment() -> dict[str, str]:
    """mke2fs is in a folder that an ordinary user's PATH may lack."""
    return {**os.environ, "PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin", "LC_ALL": "C.UTF-8"}


async def build(store: Store, asked: BuildVm) -> AsyncGenerator[str, None]:
    """Yields each step as it begins. The name gets its new image at the end, whole, or not at all."""
    qemu.program()
    if missing := [package for tool, package in _TOOLS.items() if not shutil.which(tool, path=_environment()["PATH"])]:
        raise BackendUnavailableError(f"Building a VM image needs more: sudo apt-get install {' '.join(missing)}")
    packages, size = sorted({*_PACKAGES, *asked.packages}), asked.disk_gib * 2**30
    bootstrap = [
        "mmdebstrap", f"--mode={'unshare' if is_root() else 'auto'}", "--variant=apt", "--architectures=amd64",
        f"--include={','.join(packages)}", "--dpkgopt=force-unsafe-io", f"--customize-hook={_FETCH_KERNEL}",
        "--", asked.suite, "root.tar", *([asked.mirror] if asked.mirror else []),
    ]  # fmt: skip
    with store.scratch_folder() as scratch:
        store.make_folder(made := scratch / "image")
        steps = {
            "fetching Debian": bootstrap,
            "making the disk": ["fakeroot", "sh", "-c", _MAKE_DISK, "sh", f"{asked.disk_gib}G"],
            "packing the disk": ["qemu-img", "convert", "-f", "raw", "-O", "qcow2", "disk.raw", "image/0.qcow2"],
        }
        for step, argv in steps.items():
            yield step
            async with contextlib.aclosing(_run(step, argv, scratch)) as lines:
                async for line in lines:
                    if said := re.fullmatch(r"I: (.*)\.\.\.", line):
                        yield said[1]
        yield "writing the manifest"
        await asyncio.to_thread(_finish, scratch / "linux", made, asked.suite, packages, size)
        store.make_folder(images.folder_of(store))
        store.discard(images.folder_of(store, asked.name))
        made.rename(images.folder_of(store, asked.name))
        sync_folder(images.folder_of(store))


async def _run(step: str, argv: list[str], folder: Path) -> AsyncGenerator[str, None]:
    child = await asyncio.create_subprocess_exec(
        *argv, cwd=folder, env=_environment(), start_new_session=True, limit=2**20,
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip
    said: collections.deque[str] = collections.deque(maxlen=15)
    try:
        while child.stdout and (line := await child.stdout.readline()):
            said.append(line.decode(errors="replace").rstrip()[:300])
            yield said[-1]
        await child.wait()
    finally:
        if child.returncode is None:
            os.killpg(child.pid, signal.SIGTERM)  # mmdebstrap then removes its own temporary files.
            await child.communicate()
    if child.returncode:
        advice = "Check the suite, the packages' names and the network."
        if any("unable to pick chroot mode" in line for line in said):
            advice = "This user needs ids in /etc/subuid, with the package uidmap; or install fakechroot."
        raise BackendUnavailableError(f"The VM image's build failed while {step}. {advice}\n" + "\n".join(said))


def _finish(linux: Path, made: Path, suite: str, packages: list[str], size: int) -> None:
    (kernel,) = linux.glob("boot/vmlinuz-*")
    shutil.copyfile(kernel, made / images.KERNEL)
    modules = [(f"modules/{index:02}-{name}", code) for index, (name, code) in enumerate(_drivers(linux).items())]
    (made / images.MODULES).write_bytes(initramfs.archive([("modules", None), *modules]))
    layers.check(made, size)
    files = {path.name: images.digest_of(path) for path in sorted(made.iterdir())}
    manifest = images.Manifest(1, suite, packages, kernel.name.removeprefix("vmlinuz-"), size, files, now_ms())
    (made / images.MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
    for path in made.iterdir():
        path.chmod(0o644)
        with path.open("rb") as file:
            os.fsync(file.fileno())
    sync_folder(made)


def _drivers(linux: Path) -> dict[str, bytes]:
    """The modules that a VM needs, each after those that it depends on. One that has no file is built in."""
    paths = {path.name.partition(".")[0].replace("-", "_"): path for path in linux.rglob("*.ko*")}
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in paths and name not in ordered:
            code = paths[name].read_bytes()
            code = lzma.decompress(code) if paths[name].suffix == ".xz" else code
            for needed in re.findall(rb"\0depends=([^\0]*)", code)[0].decode().replace("-", "_").split(","):
                add(needed)
            ordered[name] = code

    for name in _DRIVERS:
        add(name)
    return ordered

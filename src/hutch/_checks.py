"""What works on this machine, found by trying it in a scratch home."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator

import msgspec

import hutch
from hutch.backends.ids import has_subordinates

_NO_CGROUP = (
    "Memory is limited for each process only, and CPU not at all. For limits on a whole Computer, start the host with: "
    "systemd-run --user --scope -p Delegate=yes hutch serve"
)
_VM_PACKAGES = {
    "qemu-system-x86_64": "qemu-system-x86", "qemu-img": "qemu-utils", "mmdebstrap": "mmdebstrap",
    "fakeroot": "fakeroot", "fakechroot": "fakechroot",
}  # fmt: skip
_NO_USERS = (
    "An image has only root, so chown does nothing and su fails. For more: sudo apt-get install uidmap && "
    "sudo usermod --add-subuids 200000-265535 --add-subgids 200000-265535 $USER"
)
_NO_OVERLAYS = (
    "Imported images, and forks that copy nothing, need bubblewrap 0.11 or later. Install it from your distribution's "
    "backports, or with: conda install -c conda-forge bubblewrap"
)


class Finding(msgspec.Struct, frozen=True):
    name: str
    works: bool
    needed: bool
    """No Computer runs without it."""
    detail: str


def examine() -> Iterator[Finding]:
    with tempfile.TemporaryDirectory(prefix="hutch-doctor-") as home:
        yield from _try_sandbox(home)
    yield _programs("search", "files.grep and files.glob", {"rg": "ripgrep"})
    yield _programs("images", "hutch image", {"skopeo": "skopeo", "umoci": "umoci"})
    yield _overlays()
    users = has_subordinates()
    yield Finding("users", users, False, "images can have users of their own" if users else _NO_USERS)


def _try_sandbox(home: str) -> Iterator[Finding]:
    try:
        with hutch.Host(home) as host, host.computer() as computer:
            computer.exec("true")
            yield Finding("sandbox", True, True, "a Computer starts and runs commands")
            held = computer.limits.usage().limits
            works = held.memory_mib.enforced_by == held.processes.enforced_by == "cgroup"
            yield Finding("cgroups", works, False, "limits hold for a whole Computer" if works else _NO_CGROUP)
            if (missing := _programs("vm", "microVMs", _VM_PACKAGES)).works:
                yield Finding("vm", True, False, host.vms.list().acceleration)
            else:
                yield missing
    except hutch.HutchError as error:
        yield Finding("sandbox", False, True, error.message)


def _overlays() -> Finding:
    bwrap = shutil.which("bwrap")
    works = bool(bwrap and b"--overlay" in subprocess.run([bwrap, "--help"], capture_output=True).stdout)
    return Finding("overlays", works, False, "bubblewrap has them, for images and forks" if works else _NO_OVERLAYS)


def _programs(name: str, purpose: str, packages: dict[str, str]) -> Finding:
    if missing := sorted({package for program, package in packages.items() if not shutil.which(program)}):
        return Finding(name, False, False, f"For {purpose}: sudo apt-get install {' '.join(missing)}")
    return Finding(name, True, False, f"{', '.join(packages)} found, for {purpose}")

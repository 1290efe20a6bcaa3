"""What works on this machine, found by trying it in a scratch home."""

import shutil
import tempfile
import time
from collections.abc import Iterator

import msgspec

import hutch

_NO_CGROUP = (
    "Memory is limited for each process only, and CPU not at all. For limits on a whole Computer, start the host with: "
    "systemd-run --user --scope -p Delegate=yes hutch serve"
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


def _try_sandbox(home: str) -> Iterator[Finding]:
    try:
        with hutch.Host(home) as host, host.computer() as computer:
            began = time.monotonic()
            computer.exec("true")
            yield Finding("sandbox", True, True, f"ran a command in {(time.monotonic() - began) * 1000:.0f} ms")
            held = computer.limits.usage().limits
            works = held.memory_mib.enforced_by == held.processes.enforced_by == "cgroup"
            yield Finding("cgroups", works, False, "limits hold for a whole Computer" if works else _NO_CGROUP)
    except hutch.HutchError as error:
        yield Finding("sandbox", False, True, error.message)


def _programs(name: str, purpose: str, packages: dict[str, str]) -> Finding:
    if missing := sorted({package for program, package in packages.items() if not shutil.which(program)}):
        return Finding(name, False, False, f"For {purpose}: sudo apt-get install {' '.join(missing)}")
    return Finding(name, True, False, f"{', '.join(packages)} found, for {purpose}")

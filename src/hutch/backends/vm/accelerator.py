"""KVM or software emulation.

/dev/kvm can exist and still not run a guest, as in some nested machines, where a boot hangs. So the first boot under
KVM is a probe with a time limit, and its verdict is kept until this machine restarts or QEMU changes.
"""

import contextlib
import os
import stat
from pathlib import Path
from typing import NamedTuple

import msgspec

from hutch.backends.store import Store, is_root
from hutch.backends.vm import qemu
from hutch.contract.errors import BackendUnavailableError

SETTING = "HUTCH_VM_ACCEL"
PROBE_SECONDS = 15


class Choice(NamedTuple):
    accelerator: str
    reason: str
    settled: bool = True
    """False if the next boot is the probe."""

    def __str__(self) -> str:
        return f"{'KVM' if self.accelerator == 'kvm' else 'software emulation'}: {self.reason}"


def _why_no_kvm() -> str | None:
    """Why QEMU's user cannot open the device."""
    if not os.path.exists(qemu.KVM):
        return f"this machine has no {qemu.KVM}"
    found = os.stat(qemu.KVM)
    if is_root():
        usable = found.st_mode & (stat.S_IWOTH | (stat.S_IWGRP if found.st_gid else 0))
        return None if usable else f"only root may open {qemu.KVM}, and QEMU is never run as root; give it a group"
    fix = "join its group" if found.st_gid and found.st_mode & stat.S_IWGRP else "give it a group, and join that"
    return None if os.access(qemu.KVM, os.R_OK | os.W_OK) else f"this user may not open {qemu.KVM}; {fix}"


def _probe_record(store: Store) -> tuple[Path, str]:
    return store.path / "kvm.json", qemu.stamp() + Path("/proc/sys/kernel/random/boot_id").read_text()


def choose(store: Store) -> Choice:
    setting = os.environ.get(SETTING) or "auto"
    if setting not in ("auto", "kvm", "tcg"):
        raise BackendUnavailableError(f"{SETTING} is {setting!r}. Make it auto, kvm or tcg, and restart the host.")
    reason = _why_no_kvm()
    if setting == "kvm" and reason:
        raise BackendUnavailableError(f"{SETTING} is kvm, but {reason}.")
    if setting != "auto":
        return Choice(setting, f"{SETTING} says so")
    if reason:
        return Choice("tcg", reason)
    path, stamp = _probe_record(store)
    with contextlib.suppress(FileNotFoundError, ValueError):
        probed, works = msgspec.json.decode(path.read_bytes(), type=tuple[str, bool])
        if probed == stamp and works:
            return Choice("kvm", "a probe booted under it")
        if probed == stamp:
            return Choice("tcg", f"a probe did not boot under KVM within {PROBE_SECONDS} s; {SETTING}=kvm overrides")
    return Choice("kvm", "if the first boot shows that it works", settled=False)


def record(store: Store, works: bool) -> None:
    path, stamp = _probe_record(store)
    path.write_bytes(msgspec.json.encode([stamp, works]))

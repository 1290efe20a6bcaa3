"""What sandboxes can do on this machine and in this home, found by trying.

Each call blocks, so make it from a thread. It raises BackendUnavailableError if no sandbox starts at all.
"""

import asyncio
import fcntl
import os
import re
import shutil
import subprocess
import tempfile

from hutch import _linux
from hutch.backends.isolation import bubblewrap, stage, tool_sandbox
from hutch.backends.store import Store
from hutch.contract.errors import BackendUnavailableError

_FICLONE = 0x4004_9409


def bubblewrap_version() -> str:
    """Such as 0.8.0. Nothing is decided by it."""
    said = subprocess.run([bubblewrap.program(), "--version"], capture_output=True).stdout
    return found[0].decode() if (found := re.search(rb"\d[\d.]*", said)) else "unknown"


def stage_fault(store: Store) -> str | None:
    """Why the set-up stage cannot work. Without it, a Computer needs bubblewrap 0.7, and an overlay 0.11."""
    try:
        asyncio.run(tool_sandbox.run(store, ["true"], extra=[stage.Tmpfs("/trial", 4096)]))
    except BackendUnavailableError:
        if not stage.of(store).denial:
            raise
    return stage.of(store).denial


def network_fault(store: Store, requests: list[tuple[int, bytes]]) -> str | None:
    """Why a running sandbox cannot have low ports, which its name server needs, or take these netlink requests."""
    command = ["sh", "-c", "cat /proc/sys/net/ipv4/ip_unprivileged_port_start || echo; sleep 600"]
    with open(_linux.memory_file("stderr"), "w+b", buffering=0) as stderr:
        outer, name = tool_sandbox.start(store, [stage.Tmpfs("/trial", 4096)], command, stderr)
    with outer:
        if not (name and outer.stdout and outer.stdout.read(1) == b"0"):
            return stage.of(store).denial or "/proc/sys/net cannot be written, so there are no low ports or ping either"
        try:
            stage.of(store).configure_network(name, requests)
        except BackendUnavailableError as error:
            return error.message
    return None


def keeps_capabilities(store: Store) -> bool:
    """False where AppArmor denies them to bubblewrap's children. An image then has one user, whom file modes bind."""
    return bubblewrap.keeps_capabilities(store)


def overlay_fault(store: Store) -> str | None:
    """Why no overlay can be mounted in this home. Each fork, and each Computer on an image, is then a copy."""
    return store.once(_try_overlay)


def _try_overlay(store: Store) -> str | None:
    trial = store.scratch / os.urandom(12).hex()
    overlay = stage.Overlay("/trial", [trial / "lower"], trial / "upper", trial / "work")
    # Some file systems take the mount, and then cannot record a deletion.
    command = ["sh", "-c", "cd /trial && rm -r folder && mkdir folder && ! test -e folder/inner"]
    try:
        for name in (".", "lower", "lower/folder", "lower/folder/inner", "upper", "work"):
            store.make_folder(trial / name)
        asyncio.run(tool_sandbox.run(store, command, extra=[overlay]))
    except tool_sandbox.Failed as error:
        return f"An overlay cannot record a deletion here: {error.message}"
    except BackendUnavailableError as error:
        if "overlay" not in error.message:
            raise
        return error.message
    finally:
        try:
            for folder in trial.glob("work/*"):
                folder.chmod(0o700)
            shutil.rmtree(trial)
        except OSError:
            store.leftovers.add(trial)
    return None


def copies_share_blocks(store: Store) -> bool:
    """The home's file system has reflinks, so a copy takes time for each file but next to no space."""
    with tempfile.TemporaryFile(dir=store.scratch) as source, tempfile.TemporaryFile(dir=store.scratch) as target:
        os.write(source.fileno(), bytes(4096))
        try:
            fcntl.ioctl(target, _FICLONE, source.fileno())
        except OSError:
            return False
    return True

"""Trying each thing that Computers can use, as this host and in this home.

To add a check, write a method that returns its detail or raises `Off`, and give it a row in `_checks`.
"""

import asyncio
import shutil
from collections.abc import Callable, Iterator

from hutch import _systemd
from hutch.backends import apparmor, ids, runtime
from hutch.backends.backend import Spec
from hutch.backends.isolation import bubblewrap, forking, probes, tool_sandbox
from hutch.backends.store import Store
from hutch.contract.checks import Check, CheckList
from hutch.contract.computers import Limits, Plan
from hutch.contract.errors import HutchError
from hutch.contract.shape import Empty
from hutch.host.computers.backends import Backends
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request
from hutch.host.network import redirect

_NO_CPU_CONTROLLER = """\
Memory and processes are limited for a whole Computer, but `cpus` is refused: this cgroup has no CPU controller.
To give users one, run this and restart the machine:
  sudo mkdir -p /etc/systemd/system/user@.service.d
  printf '[Service]\\nDelegate=cpu memory pids\\n' | sudo tee /etc/systemd/system/user@.service.d/delegate.conf"""
_VM_BUILD_PACKAGES = {"qemu-img": "qemu-utils", "mmdebstrap": "mmdebstrap", "fakeroot": "fakeroot"}


class Off(Exception):
    """The text says what is lost, and how to get it."""


class Checks:
    def __init__(self, store: Store, backends: Backends) -> None:
        self._store, self._backends = store, backends

    def _checks(self) -> dict[str, Callable[[], str]]:
        """In the order shown. The others are tried only if the first works."""
        return {
            "sandbox": self._sandbox,
            "set-up": self._set_up,
            "starts": self._starts,
            "overlays": self._overlays,
            "users": self._users,
            "network": self._network,
            "cgroups": self._cgroups,
            "search": self._search,
            "images": self._images,
            "vm": self._vm,
        }

    @handles("host.check")
    async def check(self, request: Request, _: Empty) -> CheckList:
        return CheckList(await asyncio.to_thread(list, self._try_each()))

    def _try_each(self) -> Iterator[Check]:
        for place, (name, attempt) in enumerate(self._checks().items()):
            try:
                yield Check(name, True, place == 0, attempt())
            except (Off, HutchError, OSError) as error:
                yield Check(name, False, place == 0, error.message if isinstance(error, HutchError) else str(error))
                if place == 0:
                    return

    def _run(self, *command: str) -> str:
        """The first line that a program prints in a sandbox."""
        return asyncio.run(tool_sandbox.run(self._store, command)).decode(errors="replace").partition("\n")[0]

    def _version(self, package: str, purpose: str, *command: str) -> str:
        try:
            return self._run(*command, "--version")
        except tool_sandbox.Failed as error:
            raise Off(f"For {purpose}: sudo apt-get install {package}\n({error.message})") from None

    def _sandbox(self) -> str:
        self._run(*runtime.command("agent"), "-ISB", "-Xutf8", "-c", "import hutch.guest.main")
        return f"one starts, with bubblewrap {probes.bubblewrap_version()}"

    def _set_up(self) -> str:
        if not probes.keeps_capabilities(self._store):
            fix = apparmor.advice() if apparmor.restricts() else "Look at the security profile that Hutch runs under."
            raise Off(f"A sandbox's root is denied its capabilities, so an image has one user. {fix}")
        if fault := probes.stage_fault(self._store):
            fix = f" {apparmor.advice()}" if apparmor.restricts() else ""
            raise Off(f"Hutch may not make a sandbox's mounts, so overlays need bubblewrap 0.11.{fix}\n({fault})")
        return "Hutch can make a sandbox's mounts, and its root keeps its capabilities"

    def _starts(self) -> str:
        if not (forks := forking.of(self._store)).is_switched_on:
            return f"each guest that starts is a new Python, since {forking.SETTING} was set to off for this home"
        if fault := forks.try_one(users=False):
            needs = "That needs Linux 5.12, glibc 2.34, and user namespaces within one."
            fix = apparmor.advice() if apparmor.restricts() else needs
            raise Off(f"Guests cannot be forked, so a start takes about twice as long. {fix}\n({fault})")
        return "a guest with no network and no mount is forked from one that has loaded its code"

    def _overlays(self) -> str:
        if not (fault := probes.overlay_fault(self._store)):
            return "they mount in this home, so images and forks copy nothing"
        space = (
            "but little space, by reflinks" if probes.copies_share_blocks(self._store) else "and its full size on disk"
        )
        raise Off(
            f"Each fork, and each Computer on an image, starts as a copy: that takes time for every file, {space}. "
            f"Overlays need Linux 5.11, and a HUTCH_HOME that is not on an overlay or a network file system.\n({fault})"
        )

    def _users(self) -> str:
        if bubblewrap.has_real_users(self._store):
            self._run("sh", "-c", "touch /tmp/file && chown 1000:1000 /tmp/file && [ $(stat -c %u /tmp/file) = 1000 ]")
            return "an image can have real users of its own"
        cause = "Its root has no capabilities." if ids.has_subordinates() else "This host has no subordinate ids."
        raise Off(f"In a container, users other than root are faked; a VM has real ones. {cause} {apparmor.advice()}")

    def _network(self) -> str:
        from hutch.backends.vm import images

        if fault := probes.network_fault(self._store, redirect.requests()):
            raise Off(
                "A container reaches allowed hosts only through the HTTP proxy. DNS and plain TCP need the set-up "
                f"stage, and nftables with NAT: sudo modprobe -a nft_chain_nat nft_redir\n({fault})"
            )
        if old := [name for name in images.names(self._store) if not images.has_driver(self._store, name, "nft_redir")]:
            raise Off(
                f"VMs on these images reach allowed hosts only through the HTTP proxy: {', '.join(old)}. For DNS and "
                "plain TCP in new Computers, build them again: hutch vm build NAME"
            )
        return "allowed hosts can be reached with DNS and plain TCP"

    def _cgroups(self) -> str:
        plan = Plan(limits=Limits(cpus=1))
        limits = self._backends[plan.backends[0]].limits(Spec("", plan, self._store.scratch), None)
        if limits.memory_mib.enforced_by == limits.processes.enforced_by == "cgroup":
            if limits.cpus.enforced_by:
                return "memory, CPU and processes are limited for a whole Computer"
            raise Off(_NO_CPU_CONTROLLER)
        fix = (
            "To give the host a cgroup of its own, under cgroup v2: hutch service install"
            if _systemd.is_running()
            else "Start `hutch serve` alone in a cgroup that its user can write to."
        )
        raise Off(f"Memory is only watched, so a burst can pass its limit, and `cpus` is refused. {fix}")

    def _search(self) -> str:
        return self._version("ripgrep, then hutch stop", "files.grep and files.glob", *runtime.command("rg"))

    def _images(self) -> str:
        return ", ".join(self._version("skopeo umoci", "hutch image", tool) for tool in ("skopeo", "umoci"))

    def _vm(self) -> str:
        from hutch.backends.vm.backend import state

        if not (found := state(self._store)).usable:
            raise Off(found.detail)
        if missing := [package for tool, package in _VM_BUILD_PACKAGES.items() if not shutil.which(tool)]:
            raise Off(f"To build a VM's image: sudo apt-get install {' '.join(missing)}")
        return found.detail

"""A VM's start beside a cold boot of the same machine, and what it costs once it runs.

It uses the tests' image, which it builds if that is missing.
"""

import asyncio
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from measure import QUICK, medians, ratio, report, running_host, scratch, seconds

from hutch.backends.backend import Spec
from hutch.backends.store import Store
from hutch.backends.vm import images, templates
from hutch.backends.vm.backend import machine_for
from hutch.contract import Plan

PLAN = {"backends": ["vm-test"]}


def install(image, store):
    shutil.copytree(image, folder := store / "vm-images/test")
    for path in (folder, folder.parent):
        path.chmod(0o755)


def cold_boot(store, chosen):
    """From QEMU's start to the guest's first reply, with no disk mounted and no command run: the least it can be."""
    machine = machine_for(Spec("cold", Plan(), store.disks), chosen)
    return asyncio.run(templates.make(store, images.read(images.folder_of(store, "test")), machine))


def main():
    cached = Path(__file__).parent.parent / "tests/vm/cached.py"
    image = subprocess.run([sys.executable, cached], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    with running_host() as client, scratch() as folder:
        home = Path(os.environ["HUTCH_HOME"])
        for store in (home / "store", Path(folder, "store")):
            install(image, store)
        with client.computer(**PLAN) as vm, client.computer() as container:
            report("the first VM of an image and size", f"{seconds(vm.wake):.2f} s")
            acceleration = client.vms.list().acceleration
            report("VMs run under", acceleration)
            inside, outside = medians(30, lambda: vm.bash("true"), lambda: container.bash("true"))
            ratio("a warm command in a VM", inside, "one in a container", outside)
            (snapshot,) = medians(5, vm.snapshots.create)
            ratio("a snapshot of a running VM", snapshot, "a warm command", inside)

        store, starts, boots = Store(Path(folder)), [], []
        for _ in range(1 if QUICK else 7):
            boots.append(cold_boot(store, "kvm" if acceleration.startswith("KVM") else "tcg"))
            starts.append(seconds(lambda: client.computer("timed", **PLAN).bash("echo up")))
            client.get("timed").delete()
        store.close()
        ratio("VM: create to first output", statistics.median(starts), "a cold boot", statistics.median(boots), 0.2)


main()

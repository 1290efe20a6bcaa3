"""The tests' VM image. It is built once for each recipe, by an unprivileged `hutch vm build`, and kept like an install.

Run this file to build it ahead of the tests.
"""

import fcntl
import hashlib
import os
import platform
import shutil
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parent.parent)

from hosts import Host
from needs import lacking, needs

from hutch.backends.vm import build

BACKEND = "vm-test"
_CACHE = Path(f"/var/tmp/hutch-test-vm-images-{os.geteuid()}")


def image():
    needs("qemu-system-x86_64", "qemu-img", "mmdebstrap", "fakeroot")
    if platform.machine() != "x86_64":
        lacking("VMs need an x86-64 machine")
    folder = _CACHE / hashlib.sha256(Path(build.__file__).read_bytes()).hexdigest()[:16]
    _CACHE.mkdir(mode=0o700, exist_ok=True)
    with open(_CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            proxies = {name: value for name, value in os.environ.items() if name.lower().endswith("_proxy")}
            with Host(ordinary_user=True, env=proxies) as host:
                done = host.cli("vm", "build", "test", timeout=1200)
                assert done.returncode == 0, done.stderr
                shutil.rmtree(_CACHE / "partial", ignore_errors=True)
                shutil.copytree(host.home / "store/vm-images/test", _CACHE / "partial")
                (_CACHE / "partial").rename(folder)
    return folder


def install(host):
    """Give a host the image, and a folder of templates that this checkout's hosts share, which spares them boots."""
    source, store, owner = image(), host.home / "store", host.home.stat()
    if (store / "vm-images/test").exists():
        return
    checkout = hashlib.sha256(os.fsencode(__file__)).hexdigest()[:8]
    templates = Path(f"/var/tmp/hutch-test-vm-templates-{owner.st_uid}-{checkout}")
    templates.mkdir(mode=0o700, exist_ok=True)
    if not (store / "vm-templates").exists() and templates.stat().st_dev == owner.st_dev:
        (store / "vm-templates").symlink_to(templates)
    # Another user may not link to root's files, and would copy the image for each Computer.
    linkable = owner.st_uid == os.geteuid() and owner.st_dev == source.stat().st_dev
    shutil.copytree(source, store / "vm-images/test", copy_function=os.link if linkable else shutil.copy)
    for path in (templates, store / "vm-images", *(store / "vm-images").rglob("*")):
        os.chown(path, owner.st_uid, -1)


if __name__ == "__main__":
    print(image())

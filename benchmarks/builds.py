"""Building an image and starting from it, beside podman on the same Dockerfiles.

Run it as root, with Debian's podman, runc and busybox-static. Both are driven by their command lines.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

from measure import QUICK, medians, ratio, report, running_host, scratch, spawn
from peers import podman_in, root_in

BASE = "localhost/base"
LIBRARY = Path(sysconfig.get_path("stdlib"))
DOCKERFILE = f"""FROM {BASE}
ENV MODE=test
WORKDIR /app
COPY packages.tar /tmp/
RUN busybox mkdir /opt && busybox tar -xf /tmp/packages.tar -C /opt && busybox rm /tmp/packages.tar
COPY src src
RUN cat src/*.py > all.txt
CMD ["sh"]
"""
INSTALLED = {"a light task": ["json"], "a heavy task": ["."]}
"""What of Python's library each one unpacks, in the place of the packages that a task would download."""


def write_context(place, installed):
    """Returns how much it installs."""
    shutil.copytree(LIBRARY / "asyncio", place / "src")
    (place / "Dockerfile").write_text(DOCKERFILE)
    with tarfile.open(place / "packages.tar", "w") as archive:
        for name in installed:
            archive.add(LIBRARY / name, name, filter=lambda member: None if "-packages" in member.name else member)
        return f"{len(archive.members):,} files, {archive.offset / 1e6:.1f} MB"


def compare(what, rounds, ours, theirs, within):
    """`ours` has a work for each way to ask Hutch."""
    times = medians(rounds, *ours.values(), *([spawn(*theirs, stderr=subprocess.DEVNULL)] if theirs else []))
    for way, time in zip(ours, times, strict=False):
        if theirs:
            ratio(f"{what}, {way}", time, "podman", times[-1], within)
        else:
            report(f"{what}, {way}", f"{time * 1000:.0f} ms; podman is left out")


def measure(client, podman, place, title):
    hutch, limits = [sys.executable, "-m", "hutch"], ["--ulimit", "nofile=1024:1024", "--ulimit", "nproc=1024:1024"]
    build = [*hutch, "image", "build", place, "--name", "task", "--quiet"]
    theirs = podman and [*podman, "build", "--pull=never", "--network=none", *limits, "--quiet", "-t", "task", place]
    cold = {"by command": spawn(*build, "--no-cache")}
    compare(f"{title}: a cold build", 1 if QUICK else 3, cold, theirs and [*theirs, "--no-cache"], 1)
    warm = {"by command": spawn(*build), "by SDK": lambda: client.images.build(place, name="task")}
    compare(f"{title}: an unchanged rebuild", 5, warm, theirs, 0.2)

    def start():
        with client.computer(image="task") as computer:
            assert computer.exec("cat all.txt").status == "succeeded"

    starts = {"by command": spawn(*hutch, "run", "--image", "task", "cat all.txt"), "by SDK": start}
    theirs = podman and [*podman, "run", "--rm", "--network=none", *limits, "task", "cat", "all.txt"]
    compare(f"{title}: a start, a command and the removal", 5, starts, theirs, 0.2)


if __name__ == "__main__":
    has_podman = shutil.which("podman") and not QUICK and not os.geteuid()
    with scratch() as folder, running_host() as client:
        with tarfile.open(root := f"{folder}/root.tar", "w") as packed:
            packed.add(root_in(folder), ".")
        client.images.import_(root, name=BASE)
        if podman := has_podman and podman_in(folder, "overlay"):
            spawn(*podman, "import", "--quiet", root, BASE)()
        try:
            for title, installed in list(INSTALLED.items())[: 1 if QUICK else None]:
                report(title, write_context(place := Path(folder, title), installed))
                measure(client, podman, place, title)
        finally:
            subprocess.run(["umount", f"{folder}/a/overlay"], stderr=subprocess.DEVNULL)

"""A new VM Computer to its first output, from a template and from a cold boot; and what a VM costs once it runs.

The host is embedded, so that a cold boot can be put in the template's place with all else the same. The image is the
tests', which is built if it is missing.
"""

import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from unittest import mock

from measure import QUICK, medians, ratio, report, scratch, seconds

import hutch
from hutch.backends.vm import templates

BACKENDS = ["vm-test"]


def install_image(home):
    cached = Path(__file__).parent.parent / "tests/vm/cached.py"
    image = subprocess.run([sys.executable, cached], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    shutil.copytree(image, Path(home, "store/vm-images/test"))


def first_output(host):
    took = seconds(lambda: host.computer("timed", backends=BACKENDS).bash("echo up"))
    host.get("timed").delete()
    return took


def first_output_cold(host):
    with mock.patch.object(templates, "resume", lambda *given: templates.boot(*given, given[1].folder)):
        return first_output(host)


def measure(host):
    report("VM: the first of an image and size, which makes the template", f"{first_output(host):.2f} s")
    report("VM: run under", host.vms.list().acceleration.partition(":")[0])
    rounds = [(first_output(host), first_output_cold(host)) for _ in range(1 if QUICK else 7)]
    warm, cold = map(statistics.median, zip(*rounds, strict=True))
    ratio("VM: create to first output", warm, "the same by a cold boot", cold, 0.2)
    with host.computer(backends=BACKENDS) as vm, host.computer() as container:
        inside, outside, snapshot = medians(
            10, lambda: vm.bash("true"), lambda: container.bash("true"), vm.snapshots.create
        )
        ratio("VM: a warm command", inside, "one in a container", outside)
        ratio("VM: a snapshot while it runs", snapshot, "a warm command", inside)


if __name__ == "__main__":
    with scratch() as home, hutch.Host(home) as embedded:
        install_image(home)
        measure(embedded)

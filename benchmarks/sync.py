"""What keeping one workspace costs a command on an attached backend."""

import glob
import os
import subprocess
import sys

from measure import QUICK, medians, ratio, report, running_host, scratch, seconds, spawn

FILES = 1000 if QUICK else 20_000
LARGE_MIB = 8 if QUICK else 256
FILL = f"""
import os
for n in range({FILES}):
    os.makedirs(f"d{{n // 1000}}/e{{n // 25}}", exist_ok=True)
    with open(f"d{{n // 1000}}/e{{n // 25}}/f{{n}}.txt", "w") as file:
        file.write(f"{{n:>999}}")
"""


def measure(computer, backend, folder):
    def bash(command, **options):
        result = computer.bash(command, timeout_ms=600_000, **options)
        assert (result.status, result.output.stderr) == ("succeeded", ""), result

    def there(command="true"):
        bash(command, backend=backend)

    here, empty = medians(30, lambda: bash("true"), there)
    ratio("`true` on a local backend, with no files", empty, "in the container", here)

    bash("python3 -", stdin=FILL)
    report(f"first push of {FILES:,} files of 1 kB", f"{seconds(there):.2f} s")
    (held,) = glob.glob(f"{os.environ['HUTCH_HOME']}/store/disks/*/container/**/workspace", recursive=True)
    finds = [spawn("find", side, "-size", "+1G") for side in (held, folder)]  # It stats each, and prints nothing.
    unchanged, edited, *found = medians(20, there, lambda: there("echo >> d0/e0/f0.txt"), *finds)
    baseline = "a `find` that stats them on each side"
    ratio(f"`true` with {FILES:,} unchanged files", unchanged, baseline, sum(found), within=3)
    ratio("a command that changes one of them", edited, baseline, sum(found))

    bash(f"head -c {LARGE_MIB}M /dev/urandom > large")
    report(f"push of one file of {LARGE_MIB} MiB", f"{LARGE_MIB / seconds(there):.0f} MiB/s")


with running_host() as client, client.computer() as computer, scratch() as folder:
    argv = [sys.executable, "-m", "hutch", "attach", computer.name, "--dir", folder]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as attach:
        try:
            measure(computer, attach.stdout.readline().strip(), folder)
        finally:
            attach.terminate()

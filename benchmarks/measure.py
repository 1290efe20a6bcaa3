"""What the benchmarks share: a host to measure, timing in turns, and one way to report.

Each benchmark is a script. Speed is stated as a ratio to a baseline from the same run, since machines differ.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time

import hutch

QUICK = "--quick" in sys.argv
"""Small sizes, to check that a benchmark runs. Its figures mean little."""
BARE_BWRAP = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", "true"]


@contextlib.contextmanager
def scratch():
    """A temporary folder on a real disk."""
    folder = tempfile.mkdtemp(prefix="hutch-bench-", dir="/var/tmp")
    os.chmod(folder, 0o755)
    try:
        yield folder
    finally:
        subprocess.run(["rm", "-rf", folder])


@contextlib.contextmanager
def running_host():
    """A client of a background host on a fresh home, which HUTCH_HOME names meanwhile. Durability is on, as always."""
    with scratch() as folder:
        os.environ["HUTCH_HOME"] = f"{folder}/home"
        environment = dict(os.environ)
        with hutch.connect(home=f"{folder}/home") as client:
            client.info()
            try:
                yield client
            finally:
                subprocess.run([sys.executable, "-m", "hutch", "stop"], check=True, env=environment)


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def medians(rounds, *works):
    """The median seconds of each work. They take turns, so that a busy moment slows them alike."""
    for work in works:
        work()
    times = [[seconds(work) for work in works] for _ in range(min(rounds, 3) if QUICK else rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def spawn(*argv, **options):
    """A work that runs a program to its end."""
    return lambda: subprocess.run(argv, check=True, stdout=subprocess.DEVNULL, **options)


def memory_mib(pid, field="Pss"):
    with open(f"/proc/{pid}/smaps_rollup") as file:
        return next(int(line.split()[1]) for line in file if line.startswith(f"{field}:")) / 1024


def ratio(what, ours, baseline, theirs, within=None):
    """Report `ours` beside a baseline, both in seconds."""
    figure = f"{_time(ours)}, {ours / theirs:.2f} x {baseline} ({_time(theirs)})"
    report(what, figure, within and f"within {within} x", within and ours <= within * theirs)


def report(what, figure, target=None, met=None):
    """Print one row of a Markdown table."""
    print(f"| {what} | {figure} | {f'{target}: ' + ('met' if met else 'missed') if target else ''} |", flush=True)


def _time(value):
    return f"{value:.2f} s" if value >= 1 else f"{value * 1000:.3g} ms"

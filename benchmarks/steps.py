"""What recording steps costs, beside a commit into a hidden git repository after each."""

import itertools
import os
import statistics
import time
from pathlib import Path

from measure import QUICK, medians, ratio, report, running_host, seconds

SIZES = (200, 400) if QUICK else (20_000, 200_000)
SMALL_STEPS = 20 if QUICK else 1000
BATCH = 3 if QUICK else 20
GIT = "git --git-dir=/root/hidden --work-tree=. -c user.name=a -c user.email=a@example.com -c gc.auto=0"
MAKE = """python3 - <<'EOF'
import os
for number in range({0}):
    os.makedirs(folder := f"tree/{{number // 100}}", exist_ok=True)
    with open(f"{{folder}}/{{number}}", "w") as file:
        file.write(os.urandom(50).hex() * 10)
EOF"""
_counter = itertools.count()


def run(computer, command):
    result = computer.exec(command, timeout_ms=3_600_000)
    assert result.status == "succeeded", result
    return result.output


def change(computer):
    run(computer, f"echo {next(_counter)} > changed")


def batch(computer):
    for _ in range(BATCH):
        change(computer)
    computer.steps.get(-1)


def grow(computer, files):
    run(computer, MAKE.format(files))
    recording = seconds(lambda: computer.steps.get(-1))
    adding = seconds(lambda: run(computer, f"{GIT} init -q && {GIT} add -A && {GIT} commit -qm all"))
    ratio(f"recording {files:,} new files", recording, "git", adding)
    os.sync()


def back_to_back(computer, files):
    """A step's time is the whole command's, with its capture. git's is that of its two programs alone."""

    def git():
        timed = f"echo {next(_counter)} > changed; TIMEFORMAT=%R; time ({GIT} add -A && {GIT} commit -qm step)"
        took = float(computer.bash(timed, timeout_ms=600_000).output.stderr)
        computer.steps.get(-1)
        return took

    times = [(seconds(lambda: batch(computer)) / BATCH, git()) for _ in range(2 if QUICK else 9)]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    ratio(f"a step that changes one of {files:,} files, back to back", ours, "git add and commit", theirs, within=0.2)


def after_a_pause(computer, plain, files):
    def timed(each):
        time.sleep(0.05)
        return seconds(lambda: change(each))

    times = [(timed(computer), timed(plain)) for _ in range(2 if QUICK else 100)]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    added = (ours - theirs) * 1000
    report(f"added to a reply after a pause, at {files:,}", f"{added:.2f} ms to {theirs * 1000:.2f}", "1 ms", added < 1)


def stored_mib(computer):
    computer.sleep()
    return sum(path.stat().st_size for path in Path(os.environ["HUTCH_HOME"]).glob("store/steps/*/*")) / 2**20


def small_steps(computer):
    """Each adds a line to one of 100 files."""
    before = stored_mib(computer)
    for number in range(SMALL_STEPS):
        run(computer, f"echo line {number} >> tree/0/{number % 100}")
    more = stored_mib(computer) - before
    report(f"stored by {SMALL_STEPS:,} small steps", f"{more:.2f} MiB, beyond {before:.1f}", "10 MiB", more < 10)


def sizes(client):
    """The two Computers take turns, so that a busy moment slows them alike."""
    plain, computers = client.computer(), {files: client.computer(steps=True, idle_seconds=7200) for files in SIZES}
    for files, computer in computers.items():
        grow(computer, files)
        back_to_back(computer, files)
        after_a_pause(computer, plain, files)
    small, large = computers.values()
    few, many = medians(15, lambda: batch(small), lambda: batch(large))
    ratio(f"a step at {SIZES[1]:,} files", many / BATCH, f"at {SIZES[0]:,}", few / BATCH, within=2)
    few, many = medians(15, lambda: small.steps.rewind(-2), lambda: large.steps.rewind(-2))
    ratio(f"a rewind of one file among {SIZES[1]:,}", many, f"among {SIZES[0]:,}", few, within=2)
    for files, computer in computers.items():
        computer.sleep()
        report(f"a wake with {files:,} files", f"{seconds(computer.wake):.2f} s")
    large.delete()
    small_steps(small)


if __name__ == "__main__":
    with running_host() as host:
        sizes(host)

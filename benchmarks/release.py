"""Today's code beside the newest release, which is installed from git history.

Each version runs this file as a worker, with its own SDK and host. They take each measure in turns, and another goes
first in each round. A ratio is the median of the rounds' own ratios, so that a drift of the machine cancels out.
"""

import contextlib
import os
import runpy
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import files
import previews
import snapshots
import start
from measure import QUICK, medians, memory_mib, report, running_host, scratch, seconds, spawn

import hutch

FILES, LARGE_MIB, CROWD = (200, 8, 2) if QUICK else (2_000, 256, 20)
WITHIN = 1.1


def rollouts_ms(folder):
    def one(n):
        with host.computer() as computer:
            computer.files.write("n", str(n))
            assert computer.bash("cat n").output.stdout == str(n)

    with hutch.Host(f"{folder}/home-{os.getpid()}") as host, ThreadPoolExecutor(2) as pool:
        one(0)
        return 1000 * seconds(lambda: list(pool.map(one, range(2 * CROWD)))) / (2 * CROWD)


def measures(client, folder):
    """Yields each one's name, its unit, its number of rounds, and a function that takes one round's figure."""

    def timed(work, count):
        return lambda: 1000 * medians(count, work)[0]

    def settled(work):
        return lambda: 1000 * snapshots.settled(work)

    def idle_mib():
        guests, pids = start.sandboxes_of(host)
        return sum(map(memory_mib, pids)) / len(guests)

    host, crowd = client.info().pid, [client.computer() for _ in range(CROWD)]
    for each in crowd:
        each.bash("true")
    time.sleep(1)
    yield f"an idle Computer's PSS, among {CROWD}", "MiB", 2, idle_mib
    own = {host, *start.descendants(host)}.difference(start.sandboxes_of(host)[1])
    yield "the host's PSS meanwhile, with its set-up stage and fork server", "MiB", 2, lambda: sum(map(memory_mib, own))
    for each in crowd:
        each.delete()

    yield "create to first output, sustained", "ms", 16, lambda: 1000 * start.starts(client, 10, 0)
    yield "create to first output, after a pause", "ms", 12, lambda: 1000 * start.starts(client, 3, start.PAUSE)
    yield "a rollout on an embedded host, two at a time", "ms", 8, lambda: rollouts_ms(folder)
    computer = client.computer()
    yield (
        "wake to first output",
        "ms",
        60,
        lambda: computer.sleep() and 1000 * seconds(lambda: computer.bash("echo up")),
    )
    yield "warm `bash true`", "ms", 40, timed(lambda: computer.bash("true"), 20)
    run = spawn(sys.executable, "-m", "hutch", "run", "-c", computer.name, "true", stdin=subprocess.DEVNULL)
    yield "`hutch run`, whole process", "ms", 20, timed(run, 1)
    yield "a 4 KiB write and a read", "ms", 40, timed(lambda: files.write_and_read(computer.files), 20)

    url = previews.serve(computer)
    with previews.dial(url.port) as stream:
        for method in ("GET", "POST"):
            yield f"a preview's {method}", "ms", 40, timed(previews.fetch(stream, url.netloc, method, 1024), 80)
        download = previews.fetch(stream, url.netloc, "GET", LARGE_MIB << 20)
        yield f"{LARGE_MIB} MiB through a preview", "ms", 4, settled(download)

    yield f"{LARGE_MIB} MiB in", "ms", 4, settled(lambda: computer.files.upload(f"{folder}/large", "large"))
    yield f"{LARGE_MIB} MiB out", "ms", 4, settled(lambda: computer.files.download("large", f"{folder}/back"))
    computer.files.remove("large")

    def snapshot():
        """Of a new Computer, since a second one would copy nothing."""
        crowd.append(client.computer())
        crowd[-1].files.upload(f"{folder}/tree", "tree")
        return settled(crowd[-1].snapshots.create)()

    yield f"a snapshot of {FILES:,} files", "ms", 8, snapshot
    yield f"grep over {FILES:,} files", "ms", 30, timed(lambda: crowd[-1].files.grep("tree", "needle"), 3)
    plan = {"snapshot": crowd[-1].snapshots.list()[0].id}
    yield "a fork of it to first output", "ms", 30, lambda: 1000 * snapshots.first_output(client, plan)


def work(folder):
    """Print each measure's heading, and then a figure for each round. Nothing is done until a line asks for it."""
    with running_host() as client:
        for name, unit, rounds, measure in measures(client, folder):
            print(name, unit, rounds := 1 if QUICK else rounds, sep="\t", flush=True)
            for _ in range(rounds):
                input()
                print(measure(), flush=True)
            input()


def ask(worker):
    print(file=worker.stdin, flush=True)
    return worker.stdout.readline()


def compare(today, release):
    headings = [worker.stdout.readline() for worker in (today, release)]
    while all(headings):
        name, unit, rounds = headings[0].split("\t")
        figures = {today: [], release: []}
        for turn in range(int(rounds)):
            for worker in (release, today) if turn % 2 else (today, release):
                figures[worker].append(float(ask(worker)))
        ratio = statistics.median(ours / theirs for ours, theirs in zip(*figures.values(), strict=True))
        ours, theirs = map(statistics.median, figures.values())
        figure = f"{ours:.4g} {unit}, {ratio:.2f} x the release ({theirs:.4g} {unit})"
        report(name, figure, f"within {WITHIN} x", ratio <= WITHIN)
        headings = [ask(worker) for worker in (today, release)]


def main():
    releases = runpy.run_path(Path(__file__).parents[1] / "tests/release/releases.py")
    released = releases["install"](releases["RELEASES"][-1])
    with scratch() as folder, contextlib.ExitStack() as stack:
        # Today's code gets the same kind of environment, since one with more in it starts each Python more slowly.
        (releases["make_environment"](f"{folder}/today") / "hutch").symlink_to(Path(hutch.__file__).parent)
        files.make_tree(folder, FILES)
        files.make_large(folder, LARGE_MIB)
        os.sync()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
        workers = [
            stack.enter_context(subprocess.Popen([python, __file__, *sys.argv[1:], "--worker", folder], **pipes))
            for python in (f"{folder}/today/bin/python", released)
        ]
        compare(*workers)
    sys.exit(any(worker.returncode for worker in workers))


if __name__ == "__main__":
    work(sys.argv[-1]) if "--worker" in sys.argv else main()

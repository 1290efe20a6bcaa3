"""From creating a Computer to its first output, and what Computers cost while they wait.

`scale.py` has the warm command in a crowd.
"""

import shutil
import statistics
import time
from pathlib import Path

import peers
from measure import BARE_BWRAP, QUICK, medians, memory_mib, ratio, report, running_host, scratch, seconds, spawn

import hutch

ROUNDS, CROWDS, IDLE_SECONDS = (3, (2, 4), 0.3) if QUICK else (100, (20, 1000), 10)
PAUSE = 0.2
bare = spawn(*BARE_BWRAP)


def starts(client, rounds, pause):
    """The median seconds. Nothing is deleted meanwhile, since that would give the host time to get a spare ready."""
    made = []

    def first_output():
        made.append(client.computer())
        assert made[-1].bash("echo up").output.stdout == "up\n"

    times = []
    for _ in range(rounds + 1):
        time.sleep(pause)
        times.append(seconds(first_output))
    for computer in made:
        computer.delete()
    return statistics.median(times[1:])


def wakes(client, rounds, *baselines, **plan):
    """The median seconds of a wake, and of each baseline in turns with it."""
    computer = client.computer(**plan)
    assert computer.exec("echo up").output.stdout == "up\n"
    works = lambda: computer.exec("echo up"), *baselines
    times = [computer.sleep() and list(map(seconds, works)) for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def full_wake(client, rounds, folder):
    client.images.import_(root := peers.root_in(folder), name="base")
    baselines = {("bare bwrap", 6): bare}
    if shutil.which("podman") and not QUICK:
        run = *peers.podman_in(folder, "vfs"), "run", "--user=1000", *peers.podman_options(root), "echo"
        baselines["podman with no network", 0.2] = spawn(*run)
    plan = {"image": "base", "network": {"allow": ["example.com"]}, "user": "agent"}
    ours, *times = wakes(client, rounds, *baselines.values(), **plan)
    for (name, within), theirs in zip(baselines, times, strict=True):
        ratio("the same on an image, with a network and a user", ours, name, theirs, within)


def after_pause(work, rounds):
    """A baseline pauses too: an idle machine is slower to start anything."""
    return statistics.median(time.sleep(PAUSE) or seconds(work) for _ in range(rounds))


def children(pid):
    return [int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]


def cpu_seconds(pids):
    threads = [path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat")]
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def descendants(pid):
    return [each for child in children(pid) for each in (child, *descendants(child))]


def sandboxes_of(host):
    """The guests, and those with the bubblewrap of each that has its own. The spare is among them."""
    pids = descendants(host)
    guests = {pid for pid in pids if Path(f"/proc/{pid}/comm").read_text() == "hutch-guest\n"}
    return guests, [*guests, *(pid for pid in children(host) if guests.intersection(children(pid)))]


def alone():
    """A Computer that is woken by a new host has no spare beside it, so it pays for all of the fork server."""
    with running_host() as client:
        client.computer("one").wake()
        client.stop()
        with hutch.connect() as again:
            again.computer("one").bash("true")
            outer = [pid for pid in children(again.info().pid) if Path(f"/proc/{pid}/comm").read_text() == "bwrap\n"]
            pids = [each for pid in outer for each in (pid, *descendants(pid))]
            total, own = sum(map(memory_mib, pids)), sum(memory_mib(pid, "Pss_Anon") for pid in pids)
    figure = f"{total:.2f} MiB, of which {total - own:.2f} is files that further Computers share"
    report("an idle Computer's PSS, alone", figure, "within 5 MiB", total <= 5)


def crowds(client):
    host = client.info().pid
    host_before, awake = memory_mib(host), 0
    for size in CROWDS:
        for n in range(awake, size):
            client.computer(f"crowd-{n}", idle_seconds=3600).bash("true")
        awake = size
        time.sleep(1)
        guests, pids = sandboxes_of(host)
        each, share = sum(map(memory_mib, pids)) / len(guests), max(memory_mib(host) - host_before, 0) / size
        figure = f"{each + share:.2f} MiB, of which {share:.2f} is in the host"
        report(f"an idle Computer's PSS, among {size:,}", figure, "within 2 MiB", each + share <= 2)
    before = cpu_seconds(pids), cpu_seconds([host])
    time.sleep(IDLE_SECONDS)
    guests_ms, host_ms = (cpu_seconds(pids) - before[0]) * 1000, (cpu_seconds([host]) - before[1]) * 1000
    figure = f"{guests_ms:.1f} ms in the guests, {host_ms:.1f} ms in the host"
    report(f"CPU of {awake:,} idle Computers in {IDLE_SECONDS} s", figure, "none in the guests", guests_ms < 0.05)


def main():
    with running_host() as client:
        starts(client, 1, 0)  # The first start in a home builds the guest's runtime.
        turns = [
            (starts(client, ROUNDS // 5 + 1, 0), *medians(ROUNDS // 5 + 1, bare)) for _ in range(1 if QUICK else 5)
        ]
        sustained, baseline = map(statistics.median, zip(*turns, strict=True))
        ratio("create to first output, sustained", sustained, "bare bwrap", baseline, 2)
        rounds = max(ROUNDS // 3, 1)
        paused = starts(client, rounds, PAUSE)
        ratio("create to first output, after a pause", paused, "bare bwrap after one", after_pause(bare, rounds), 2)
        waking, baseline = wakes(client, rounds, bare)
        ratio("wake to first output, which takes no spare", waking, "bare bwrap", baseline, 3)
        if shutil.which("busybox"):
            with scratch() as folder:
                full_wake(client, rounds, folder)
    alone()
    with running_host() as client:  # A fresh one, which has no freed memory to hide its growth in.
        starts(client, 1, 0)
        crowds(client)


if __name__ == "__main__":
    main()

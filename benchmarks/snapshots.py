"""Snapshots, forks, and the cost of a Computer's disk."""

import os
import statistics
import subprocess
import time

from measure import QUICK, medians, ratio, report, running_host, scratch, seconds

FILES = 400 if QUICK else 20_000
ROUNDS = 1 if QUICK else 3
GIT = "git -c user.name=a -c user.email=a@example.com -c gc.auto=0"


def run(computer, command):
    result = computer.exec(command, timeout_ms=600_000)
    assert result.status == "succeeded", result


def shell(folder, command):
    subprocess.run(command, shell=True, check=True, cwd=folder)


def make_sources(folder):
    """A tree of 10 kB files, as a tar archive and as a git repository."""
    for number in range(FILES):
        os.makedirs(parent := f"{folder}/tree/{number // 100}", exist_ok=True)
        with open(f"{parent}/{number}", "wb") as file:
            file.write(os.urandom(500).hex().encode() * 10)
    os.mkdir(f"{folder}/sources")
    shell(folder, "tar -cf sources/tree.tar tree && git init -q --bare sources/repository")
    git = f"{GIT} --git-dir=sources/repository --work-tree=tree"
    shell(folder, f"{git} add -A && {git} commit -qm tree && {git} repack -adq")


def settled(work):
    """The time of a work that starts with nothing left to flush. No round deletes, which would slow the next."""
    os.sync()
    return seconds(work)


def in_turns(*works):
    times = [[settled(lambda work=work, turn=turn: work(turn)) for work in works] for turn in range(ROUNDS)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def snapshots(client, folder):
    computers = [client.computer() for _ in range(ROUNDS)]
    for computer in computers:
        computer.files.upload(f"{folder}/tree", "tree")
    ours, theirs = in_turns(
        lambda turn: computers[turn].snapshots.create(), lambda turn: shell(folder, f"cp -a tree copy-{turn} && sync")
    )
    ratio(f"a snapshot of {FILES:,} files", ours, "cp -a and sync", theirs, within=1.2)

    for computer in computers:
        run(computer, "for file in tree/0/?; do echo more >> $file; done")
    (again,) = in_turns(lambda turn: computers[turn].snapshots.create())
    ratio("a second one, after 10 have changed", again, "the first", ours)
    first, second = (
        {os.stat(f"{parent}/{name}").st_ino for parent, _, names in os.walk(files) for name in names}
        for snapshot in computers[0].snapshots.list()
        for files in [f"{os.environ['HUTCH_HOME']}/store/snapshots/{snapshot.id}/disk/files"]
    )
    report("files that the second one copied", len(second - first), "only the 10", len(second - first) == 10)
    return computers[0].snapshots.list()[0]


def first_output(client, **plan):
    """New Computers of one kind in a row, as a harness makes them, each after a pause."""
    times = []
    for _ in range(3 if QUICK else 8):
        time.sleep(0.2)
        began = time.perf_counter()
        with client.computer(**plan) as computer:
            run(computer, "echo hi")
            times.append(time.perf_counter() - began)
    return times[1:]  # The first finds a guest of the other kind started ahead.


def forks(client, snapshot):
    def start(**plan):
        with client.computer(**plan) as computer:
            run(computer, "echo hi")

    os.sync()
    runs = [(first_output(client, snapshot=snapshot.id), first_output(client)) for _ in range(1 if QUICK else 5)]
    fork, empty = (statistics.median(each for times in kind for each in times) for kind in zip(*runs, strict=True))
    ratio("a fork of that snapshot, to first output", fork, "an empty Computer", empty, within=1.5)
    fork, empty = medians(20, lambda: start(snapshot=snapshot.id), start)
    ratio("the same with no guest started ahead, and deleted", fork, "an empty Computer", empty, within=1.5)


def disk(client, folder):
    plain = client.computer()
    plain.files.upload(f"{folder}/sources", "sources")
    places = {"a Computer": plain, "a fork (an overlay)": plain.snapshots.fork()}
    for what, command in (
        ("untar", "mkdir untar-{0} && tar -xf sources/tree.tar -C untar-{0}"),
        ("git clone", "git clone -q --no-hardlinks sources/repository clone-{0}"),
    ):
        works = [lambda turn, each=each, text=command: run(each, text.format(turn)) for each in places.values()]
        bare, *inside = in_turns(lambda turn, text=command: shell(folder, text.format(turn)), *works)
        for place, ours in zip(places, inside, strict=True):
            ratio(f"{what} of {FILES:,} files in {place}", ours, "the bare disk", bare, within=1.1)


with scratch() as work, running_host() as host:
    make_sources(work)
    forks(host, snapshots(host, work))
    disk(host, work)

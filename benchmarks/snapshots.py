"""Snapshots, forks, and the cost of a Computer's disk."""

import functools
import os
import statistics
import subprocess
import time

from measure import QUICK, ratio, report, running_host, scratch, seconds

FILES = 400 if QUICK else 20_000
SOURCE_FILES = 200 if QUICK else 3_000
"""For untar and git clone, which have more places and rounds. Removing their files is what takes longest."""
ROUNDS = 1 if QUICK else 3
GIT = "git -c user.name=a -c user.email=a@example.com -c gc.auto=0"


def run(computer, command):
    result = computer.exec(command, timeout_ms=600_000)
    assert result.status == "succeeded", result


def shell(folder, command):
    """In a session of its own, as a guest is, since a busy kernel shares its time out by session."""
    subprocess.run(command, shell=True, check=True, cwd=folder, start_new_session=True)


def make_sources(folder):
    """A tree of 10 kB files, and a part of it as a tar archive and as a git repository."""
    for number in range(FILES):
        os.makedirs(parent := f"{folder}/tree/{number // 100}", exist_ok=True)
        with open(f"{parent}/{number}", "wb") as file:
            file.write(os.urandom(500).hex().encode() * 10)
    os.mkdir(f"{folder}/sources")
    part = " ".join(map(str, range(SOURCE_FILES // 100)))
    shell(folder, f"tar -cf tree.tar tree && tar -cf sources/tree.tar -C tree {part}")
    # Straight into one pack. For a while after many files are deleted, ext4 may be slow to make others.
    git = f"{GIT} -c core.bigFileThreshold=1 --git-dir=../sources/repository --work-tree=."
    shell(f"{folder}/tree", f"git init -q --bare ../sources/repository && {git} add {part} && {git} commit -qm tree")


def settled(work):
    """The time of a work that starts with nothing left to flush. No round deletes, which would slow the next."""
    os.sync()
    return seconds(work)


def in_turns(*works, rounds=ROUNDS):
    """The median time of each work. Another goes first in each round."""
    times = [[] for _ in works]
    for turn in range(rounds):
        for index in [(turn + step) % len(works) for step in range(len(works))]:
            times[index].append(settled(functools.partial(works[index], turn)))
    return [statistics.median(each) for each in times]


def snapshots(client, folder):
    computers = [client.computer() for _ in range(ROUNDS)]
    for computer in computers:
        computer.files.upload(f"{folder}/tree.tar", "tree.tar")
        run(computer, "tar -xf tree.tar && rm tree.tar")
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


def first_output(client, plan):
    """Seconds from asking for a new Computer to its first output. It is deleted off the clock."""
    time.sleep(0.1)
    began = time.perf_counter()
    with client.computer(**plan) as computer:
        run(computer, "echo hi")
        return time.perf_counter() - began


def forks(client, snapshot):
    """The host starts a guest ahead, of the last kind: the first of a run finds none, and the others do."""
    os.sync()
    plans = {"snapshot": snapshot.id}, {}
    runs = [[[first_output(client, plan) for _ in range(3)] for plan in plans] for _ in range(2 if QUICK else 20)]
    for what, part in (("to first output", slice(1, None)), ("with no guest started ahead", slice(1))):
        fork, empty = (
            statistics.median(each for times in kind for each in times[part]) for kind in zip(*runs, strict=True)
        )
        ratio(f"a fork of that snapshot, {what}", fork, "an empty Computer", empty, within=1.5)


def disk(client, folder):
    plain = client.computer()
    plain.files.upload(f"{folder}/sources", "sources")
    places = {"a Computer": plain, "a fork (an overlay)": plain.snapshots.fork()}
    for what, command in (
        ("untar", "mkdir untar-{0} && tar -xf sources/tree.tar -C untar-{0}"),
        ("git clone", "git clone -q --no-hardlinks sources/repository clone-{0}"),
    ):
        works = [lambda turn, each=each, text=command: run(each, text.format(turn)) for each in places.values()]
        bare, *inside = in_turns(lambda turn, text=command: shell(folder, text.format(turn)), *works, rounds=2 * ROUNDS)
        for place, ours in zip(places, inside, strict=True):
            ratio(f"{what} of {SOURCE_FILES:,} files in {place}", ours, "the bare disk", bare, within=1.1)


def renames(client):
    """In a fork the guest looks at every rename, and a folder's first one copies its files."""
    parent = client.computer()
    run(parent, f"touch a && mkdir tree && cd tree && seq {SOURCE_FILES} | split -l 1 -a 4")
    fork = parent.snapshots.fork()
    loop = """python3 -c 'import os; [os.rename(*pair) for pair in ["ab", "ba"] * 5000]'"""
    ours, theirs = in_turns(lambda _: run(fork, loop), lambda _: run(parent, loop))
    ratio("10,000 renames of a file in a fork", ours, "in its parent", theirs)
    copied, moved = in_turns(
        lambda _: run(fork, "cp -a tree copy && sync"), lambda _: run(fork, "mv tree to"), rounds=1
    )
    ratio(f"the first rename of a snapshot's folder of {SOURCE_FILES:,} files", moved, "cp -a and sync", copied)


if __name__ == "__main__":
    with scratch() as work, running_host() as host:
        make_sources(work)
        forks(host, snapshots(host, work))
        disk(host, work)
        renames(host)

"""What an item costs at ten times the usual size, beside its cost at that size. Over 1, it outgrows its job.

The cost is the processor time of the client, the host and the guests, so a busy machine changes it less than the time
on the clock. The parts run side by side, each with its own host. Name `builds`, `compose`, `watches` or `steps` to run
just one. Builds need busybox, skopeo and umoci. Services and watches go only as far as their limits allow.
"""

import contextlib
import ctypes
import itertools
import os
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import QUICK, ratio, running_host, scratch
from peers import root_in

from hutch.contract.files import MAX_WATCHES
from hutch.contract.services import MAX_SERVICES

WITHIN = 1.5
_SET_CHILD_SUBREAPER = 36
_counter = itertools.count()


def others_seconds():
    """Of every process beneath this one, with the children that each has waited for."""
    children, waited = {}, {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            children.setdefault(int(fields[1]), []).append(pid)
            waited[pid] = (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")
    total, left = waited[os.getpid()], children.get(os.getpid(), [])
    for pid in left:
        left += children.get(pid, [])
        with contextlib.suppress(OSError):
            total += waited[pid] + time.clock_gettime(~pid << 3 | 2)  # Its processor clock, finer than /proc's ticks.
    return total


def cost(work, times=1):
    others, own = others_seconds(), time.process_time()
    for _ in range(times := min(times, 2) if QUICK else times):
        work()
    return (time.process_time() - own + others_seconds() - others) / times


def compare(unit, usual, costs, large=None):
    """`costs` gives, for a size, the seconds of one item of each work."""
    sizes = (2, 4) if QUICK else (usual, large or usual * 10)
    few, many = map(costs, sizes)
    for what in few:
        ratio(f"{what}, at {sizes[1]:,} {unit}", many[what], f"at {sizes[0]:,}", few[what], WITHIN)


def each(count, costs):
    return {what: seconds / count for what, seconds in costs.items()}


def builds(client, folder):
    with tarfile.open(root := f"{folder}/root.tar", "w") as packed:
        packed.add(root_in(folder), ".")
    client.images.import_(root, name="base")

    def context(files, instructions, ignored=()):
        place = Path(folder, f"context-{next(_counter)}")
        for number in range(files):
            (path := place / f"src/{number // 20}/{number}.py").parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{place.name} {number}")
        (place / "Dockerfile").write_text("\n".join(["FROM base", *instructions]))
        (place / ".dockerignore").write_text("\n".join(ignored))
        return lambda: client.images.build(place, allow=[])

    def both(item, build):
        return {f"{item} of a cold build": cost(build), f"{item} of an unchanged rebuild": cost(build, 2)}

    def ignored(lines):
        return [("out{}", "*.x{}", "**/cache{}", "!src/keep{}")[n % 4].format(n) for n in range(lines)]

    def by_files(files):
        return each(files, both("a file", context(files, ["COPY . /app"], ignored(20))))

    def by_lines(lines):
        (build := context(20 if QUICK else 2000, ["COPY . /app"], ignored(lines)))()
        return each(lines, {"a line of .dockerignore in an unchanged rebuild": cost(build, 3)})

    def by_steps(steps):
        """Half of them copy a folder of their own, so the context grows with them."""
        instructions = [f"RUN echo > /{n}" if n % 2 else f"COPY src/{n // 2} /app/{n}" for n in range(steps)]
        return each(steps, both("a step", context(steps * 10, instructions)))

    context(1, ["COPY . /app", "RUN echo"])()
    compare("files", 2000, by_files)
    compare("lines", 20, by_lines)
    compare("steps", 10, by_steps)


def compose(client, folder):
    def by_services(count):
        """All share a network, each has a port, and each waits for the one before."""
        service = {"image": "host", "command": "sleep 3600", "ports": ["80"]}
        source = {"services": {f"s{n}": service | {"depends_on": [f"s{n - 1}"] * bool(n)} for n in range(count)}}
        costs = {
            "load": cost(lambda: client.compose.load(source, folder=folder), 20),
            "up": cost(lambda: client.compose.up(source, name="shop", folder=folder, allow=[])),
            "up again": cost(lambda: client.compose.up(source, name="shop", folder=folder, allow=[])),
            "ps": cost(client.compose.get("shop").ps, 10),
            "down": cost(lambda: client.compose.down("shop")),
        }
        return each(count, {f"a service's {what}": seconds for what, seconds in costs.items()})

    by_services(2)
    compare("services", 3, by_services, min(30, MAX_SERVICES))


def run(computer, command):
    result = computer.bash(command, timeout_ms=600_000)
    assert result.status == "succeeded", result


def watches(client, _):
    @contextlib.contextmanager
    def watching(computer, count=1):
        """Yields a function that runs a command, and reads every watch to the end of its changes."""

        def change(command):
            last = f"end-{next(_counter)}"
            run(computer, f"{command} && : > {last}")
            for events in streams:
                assert next(e for e in events if e.kind == "missed" or e.path.endswith(last)).kind != "missed"

        with contextlib.ExitStack() as stack:
            streams = [stack.enter_context(contextlib.closing(computer.files.watch())) for _ in range(count)]
            assert all(next(events).kind == "ready" for events in streams)
            yield change

    def by_folders(count):
        with client.computer() as computer, contextlib.ExitStack() as stack:
            run(computer, f"mkdir old new && cd old && seq {count} | xargs mkdir")
            with watching(computer):
                pass
            begun = []
            costs = {"a folder, as a watch begins": cost(lambda: begun.append(stack.enter_context(watching(computer))))}
            costs["a folder that is moved"] = cost(lambda: begun[0]("mv old/* new"))
            costs["a folder that is removed"] = cost(lambda: begun[0]("rmdir new/*"))
            return each(count, costs)

    def by_events(count, watchers=1):
        with client.computer() as computer, watching(computer, watchers) as change:
            change("true")
            return cost(lambda: change(f"for ((n = 0; n < {count}; n++)); do : > {next(_counter)}-$n; done")) / count

    compare("folders", 500, by_folders)
    compare("events", 1000, lambda count: {"an event": by_events(count)})
    compare("watches", 1, lambda count: {"an event of one watch": by_events(1000, count) / count}, MAX_WATCHES)


def steps(client, _):
    computer = client.computer(steps=True)

    def step():
        number = next(_counter)
        computer.files.write(f"src/{number % 100}", f"line {number}\n")

    def by_steps(count):
        for _ in range(count - computer.steps.get(-1).number):
            step()
        return {
            "a step of a list": cost(computer.steps.list, 5) / count,
            "a step of a list by path": cost(lambda: computer.steps.list("src/1"), 5) / count,
            "the diff of a step": cost(lambda: computer.steps.patch(-1), 20),
            "the diff of all steps": cost(lambda: computer.steps.patch(-1, since=0), 5),
            "the next step": cost(lambda: (step(), computer.steps.get(-1)), 20),
            "a rewind by one step": cost(lambda: computer.steps.rewind(-2), 20),
        }

    compare("steps", 300, by_steps)


def measure(part):
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # So that the host and its guests stay beneath this.
    with scratch() as folder, running_host() as client:
        part(client, folder)


def rows_of(name):
    return subprocess.check_output([sys.executable, __file__, name, *sys.argv[1:]], text=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (builds, compose, watches, steps)}
    if sys.argv[1:] and sys.argv[1] in parts:
        measure(parts[sys.argv[1]])
    else:
        with ThreadPoolExecutor(len(parts)) as pool:
            print(*pool.map(rows_of, parts), sep="", end="")

"""A warm command, `hutch run` as a whole process, and a long run of commands on one Computer."""

import os
import statistics
import sys
from pathlib import Path

from measure import QUICK, medians, memory_mib, ratio, report, running_host, seconds, spawn


def warm(computer):
    ours, direct = medians(1000, lambda: computer.bash("true"), spawn("bash", "-c", "true"))
    ratio("warm, durable `bash true`", ours, "`bash -c true`", direct, within=1.7)


def command_line(computer):
    hutch = Path(sys.executable).with_name("hutch")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with open(os.devnull) as nothing:
        run = spawn(hutch, "run", "-c", computer.name, "true", stdin=nothing, env=env)
        ours, bare = medians(40, run, spawn(sys.executable, "-c", "pass", env=env))
    ratio("`hutch run -c NAME true`, whole process", ours, "`python -c pass`", bare, within=8)


def long_run(client, computer):
    """Each stretch is timed in turns with a direct shell, so that a drift of the machine is not taken for Hutch's."""
    total, pid = 200 if QUICK else 100_000, client.info().pid
    direct, marks = spawn("bash", "-c", "true"), []
    for _ in range(10):
        times = [(seconds(lambda: computer.bash("true")), n % 20 or seconds(direct)) for n in range(total // 10)]
        relative = statistics.median(ours for ours, _ in times) / statistics.median(bare for _, bare in times[::20])
        ledger = sum(path.stat().st_size for path in Path(os.environ["HUTCH_HOME"]).glob("ledger.db*"))
        marks.append((relative, memory_mib(pid), ledger / 2**20))
    early, late = marks[1], marks[-1]
    what = f"{total:,} commands on one Computer, second tenth to last"
    report(f"{what}: latency", f"{early[0]:.2f} to {late[0]:.2f} x `bash -c true`", "flat", late[0] <= 1.2 * early[0])
    report(f"{what}: the host's PSS", f"{early[1]:.1f} to {late[1]:.1f} MiB", "flat", late[1] <= 1.1 * early[1])
    report(f"{what}: the ledger", f"{early[2]:.1f} to {late[2]:.1f} MiB")


if __name__ == "__main__":
    with running_host() as client:
        computer = client.computer("bench")
        warm(computer)
        command_line(computer)
        if "--short" not in sys.argv:
            long_run(client, computer)

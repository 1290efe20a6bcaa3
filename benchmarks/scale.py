"""A warm command on a host with 1,000 Computers awake and 10,000 asleep, beside one on a host with one."""

from measure import QUICK, medians, memory_mib, ratio, report, running_host

AWAKE, ASLEEP = (5, 20) if QUICK else (1000, 10_000)

if __name__ == "__main__":
    with running_host() as lone, running_host() as crowded:
        for n in range(ASLEEP):
            crowded.computer(f"asleep-{n}")
        awake = [crowded.computer(f"awake-{n}", idle_seconds=3600) for n in range(AWAKE)]
        for computer in awake:
            computer.exec("true")
        assert sum(info.state == "awake" for info in crowded.computers()) == AWAKE
        only = lone.computer("only")
        among, alone = medians(1000, lambda: awake[AWAKE // 2].bash("true"), lambda: only.bash("true"))
        ratio(f"warm command, {AWAKE:,} awake and {ASLEEP:,} asleep", among, "with one Computer", alone, within=1.5)
        report("that host's PSS", f"{memory_mib(crowded.info().pid):.0f} MiB")

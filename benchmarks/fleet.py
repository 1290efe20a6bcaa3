"""Rollouts on Dask, beside the same work on as many embedded hosts without it; and memory over many rollouts."""

import contextlib
import logging
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import dask
import distributed
from measure import QUICK, medians, memory_mib, ratio, report, scratch

import hutch
from hutch.fleet import Fleet

THREADS = 2
ROLLOUTS = 8 if QUICK else 200


def roll_out(computer, n):
    computer.files.write("n", str(n))
    return int(computer.bash("echo $(($(cat n) * 2))", timeout_ms=60_000).output.stdout)


def serve_shares(home, pipe):
    """An embedded host with no Dask, which is handed its whole share of the items at once."""

    def one(n):
        with host.computer() as computer:
            return roll_out(computer, n)

    with hutch.Host(home) as host, ThreadPoolExecutor(THREADS) as pool:
        while share := pipe.recv():
            pipe.send(list(pool.map(one, share)))


@contextlib.contextmanager
def without_dask(folder, workers):
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(workers)]
    hosts = [context.Process(target=serve_shares, args=(f"{folder}/{n}", far)) for n, (_, far) in enumerate(pipes)]
    for host in hosts:
        host.start()

    def work():
        for n, (near, _) in enumerate(pipes):
            near.send(range(n, ROLLOUTS, workers))
        assert sum(sum(near.recv()) for near, _ in pipes) == ROLLOUTS * (ROLLOUTS - 1)

    try:
        yield work
    finally:
        for (near, _), host in zip(pipes, hosts, strict=True):
            near.send(None)
            host.join()


def run(fleet, count):
    assert sum(outcome.value == outcome.item * 2 for outcome in fleet.map(roll_out, range(count))) == count


def measure_memory(fleet, pids):
    sizes = []
    for count in (ROLLOUTS, 9 * ROLLOUTS):
        run(fleet, count)
        sizes.append(sum(memory_mib(pid, "Anonymous") for pid in pids))
    report(
        f"memory of client, scheduler and workers after {ROLLOUTS} and after {10 * ROLLOUTS} rollouts",
        f"{sizes[0]:.0f} MiB, {sizes[1]:.0f} MiB", "within 1.1 x", sizes[1] <= 1.1 * sizes[0],
    )  # fmt: skip


def measure(workers):
    with (
        scratch() as folder,
        distributed.LocalCluster(
            host="127.0.0.1", protocol="tcp", dashboard_address=None, n_workers=workers, threads_per_worker=THREADS,
            local_directory=folder, silence_logs=logging.CRITICAL,
        ) as cluster,
        distributed.Client(cluster) as client,
        Fleet(client, progress=False) as fleet,
    ):  # fmt: skip
        if workers > 1:  # First, so that no earlier rollout has had the chance to grow it.
            measure_memory(fleet, [os.getpid(), *client.run(os.getpid).values()])
        with without_dask(folder, workers) as plain:
            ours, theirs = medians(3, lambda: run(fleet, ROLLOUTS), plain)
        on = "one worker" if workers == 1 else f"{workers} workers"
        report(f"rollouts a second on {on}", f"{ROLLOUTS / ours:.1f}")
        ratio(f"{ROLLOUTS} rollouts on {on}", ours, "as many embedded hosts without Dask", theirs, within=1.3)


if __name__ == "__main__":
    # Dask's profiler keeps an hour of samples for a dashboard, so a worker would grow with time and not with rollouts.
    dask.config.set({"distributed.worker.profile.enabled": False})
    measure(1)
    measure(2)

import itertools
import math
import os
import pickle
import subprocess
import sys
import threading
import time

import psutil
from fleet.clusters import Cluster, lives
from hosts import eventually, run
from images import samples

from hutch.fleet import Fleet, MachineLostError


def test_200_rollouts_are_right_though_a_worker_is_killed_among_them(client):
    def roll_out(computer, n):
        return os.getpid(), computer.bash(f"ls; echo $(({n} * {n})) | tee square", timeout_ms=60_000).output.stdout

    with Cluster() as cluster:
        cluster.add_worker("one")
        cluster.add_worker("two", ordinary_user=True)
        cluster.wait_for(2)
        pids = [process.pid for process in (cluster.scheduler, *cluster.workers.values())]
        assert {it.laddr.ip for pid in pids for it in psutil.Process(pid).net_connections()} == {"127.0.0.1"}
        outcomes, doomed, started = [], cluster.workers["two"], []
        for outcome in Fleet(cluster.client, source=client).map(roll_out, range(200)):
            outcomes.append(outcome)
            if not started and len(outcomes) >= 40 and doomed.pid in {it.value[0] for it in outcomes}:
                assert len(cluster.homes()) == 2
                started = cluster.descendants()
                children = [it for it in psutil.process_iter(["ppid", "cmdline"]) if it.info["ppid"] == doomed.pid]
                (cleaner,) = [it for it in children if "_temporary_home" in str(it.info["cmdline"])]
                cleaner.terminate()  # As a batch system would.
                doomed.kill()
        assert started and doomed.wait() == -9
        assert sorted((it.item, it.value[1], it.error) for it in outcomes) == [
            (n, f"{n * n}\n", None) for n in range(200)
        ]
        eventually(lambda: not cluster.homes() and not any(map(lives, started)))
        assert psutil.Process(cluster.workers["one"].pid).children() == []


def test_a_snapshot_travels_once_to_each_worker_also_one_that_joins_later(cluster, client, computer):
    run(computer, "head -c 9000000 /dev/urandom > data")  # More than one piece.
    digest, snapshot = run(computer, "sha256sum data"), computer.snapshots.create()

    def roll_out(computer, _):
        return os.getpid(), computer.bash("sha256sum data; rm data", timeout_ms=60_000).output.stdout

    def until_every_worker_has_run(fleet):
        unseen = {worker.pid for worker in cluster.workers.values()}
        while unseen:
            for outcome in fleet.map(roll_out, range(9), snapshot=snapshot.id):
                assert outcome.error is None and outcome.value[1] == digest
                unseen.discard(outcome.value[0])

    earlier = len(cluster.client.get_events("hutch"))
    with Fleet(cluster.client, source=client) as fleet:
        until_every_worker_has_run(fleet)
        with cluster.joined_by("late"):
            until_every_worker_has_run(fleet)
            fetches = [event["worker"] for _, event in cluster.client.get_events("hutch")[earlier:]]
            assert sorted(fetches) == sorted(cluster.client.nthreads())
    client.snapshots.delete(snapshot.id)


def test_a_rollouts_snapshot_starts_the_next_map_and_only_what_differs_travels(cluster, client, computer):
    run(computer, "head -c 2000000 /dev/urandom > data; echo 0 > log")
    digest, start = run(computer, "md5sum data"), computer.snapshots.create()

    def roll_out(computer, word):
        seen = computer.bash(f"echo {word} >> log; md5sum data; cat log", timeout_ms=60_000).output.stdout
        computer.snapshots.create()  # It is not returned, so it stays where it is.
        return seen, computer.snapshots.create(word).name if word == "named" else computer.snapshots.create().id

    def sizes(topic):
        return [event["bytes"] for _, event in cluster.client.get_events(topic)]

    known, fetched, returned = client.snapshots.list(), len(sizes("hutch")), len(sizes("hutch-returned"))
    with Fleet(cluster.client, source=client) as fleet:
        latest = start.id
        for word in ("first", "named", "last"):
            (outcome,) = fleet.map(roll_out, [word], snapshot=latest)
            seen, latest = outcome.value
    assert seen == f"{digest}0\nfirst\nnamed\nlast\n"
    with client.computer(snapshot=latest) as opened:
        assert run(opened, "md5sum data; cat log") == seen
    assert [size < 5000 for size in sizes("hutch-returned")[returned:]] == [True] * 3
    assert sum(size > 5000 for size in sizes("hutch")[fetched:]) <= len(cluster.workers)
    made = [it for it in client.snapshots.list() if it.id not in {each.id for each in known}]
    assert len(made) == 3
    for snapshot in (start, *made):
        client.snapshots.delete(snapshot)


def test_an_image_and_a_snapshot_on_it_travel_and_go_with_the_fleet(cluster, client, folder):
    (folder / "root.tar").write_bytes(samples.tar(*samples.busybox(), samples.entry("word", b"image ")))
    client.images.import_(folder / "root.tar", name="travels")
    with client.computer(image="travels") as computer:
        computer.exec("printf snapshot >> /word")
        snapshot = computer.snapshots.create()
    for plan, expected in (({"image": "travels"}, "image "), ({"snapshot": snapshot.id}, "image snapshot")):
        outcomes = Fleet(cluster.client, source=client).map(lambda it, path: it.files.read(path), ["/word"] * 6, **plan)
        assert [it.error or it.value.content for it in outcomes] == [expected] * 6
        assert cluster.homes() == []
    with Fleet(cluster.client, source=client) as fleet:
        (kept,) = fleet.map(lambda it, _: it.exec("printf kept >> /word"), [1], image="travels", keep=lambda _: True)
        (later,) = fleet.map(lambda it, path: it.files.read(path).content, ["/word"], snapshot=kept.snapshot.id)
    assert later.value == "image kept" and cluster.client.get_events("hutch-returned")[-1][1]["bytes"] < 5000
    client.snapshots.delete(kept.snapshot)
    client.snapshots.delete(snapshot.id)
    client.images.delete("travels")


def test_a_snapshot_that_is_damaged_on_its_way_is_never_used(cluster, client, computer):
    snapshot = computer.snapshots.create()

    def damage(dask_scheduler):
        (store,) = [plugin for name, plugin in dask_scheduler.plugins.items() if name.startswith("hutch-")]
        for file in store._files.values():
            os.pwrite(file.fileno(), b"damage", os.fstat(file.fileno()).st_size)

    def items():
        cluster.client.run_on_scheduler(damage)
        yield 1

    (outcome,) = Fleet(cluster.client, source=client).map(lambda *_: "ran", items(), snapshot=snapshot.id)
    assert isinstance(outcome.error, MachineLostError) and "sha256:" in str(outcome.error)
    client.snapshots.delete(snapshot.id)


def test_a_worker_that_cannot_start_computers_costs_few_items_and_no_wrong_one(cluster, client, folder):
    (folder / "bwrap").write_text("#!/bin/sh\nexit 1\n")
    (folder / "bwrap").chmod(0o755)
    with cluster.joined_by("broken", env={"PATH": f"{folder}:{os.environ['PATH']}"}):
        fleet, began = Fleet(cluster.client, source=client, retries=0), time.monotonic()
        outcomes = list(fleet.map(lambda computer, _: computer.bash("true", timeout_ms=60_000).status, range(48)))
        # Each of its 3 threads pauses after a loss, for as long as the worker has failed and at least 0.25 s.
        most = 3 * (1 + math.log2((time.monotonic() - began) / 0.25))
    lost = [it for it in outcomes if it.value != "succeeded"]
    assert 0 < len(lost) <= most and all(isinstance(it.error, MachineLostError) for it in lost)


def test_a_plans_limits_must_fit_the_worker(cluster, client):
    def roll_out(computer, _):
        began = time.monotonic()
        computer.bash("sleep 0.05")
        return os.getpid(), began, time.monotonic()

    outcomes = Fleet(cluster.client, source=client).map(roll_out, range(8), limits={"memory_mib": 1500})
    spans = sorted(it.value for it in outcomes if not isinstance(it.error, MachineLostError))
    assert spans and all(a[0] != b[0] or a[2] <= b[1] for a, b in itertools.pairwise(spans))


def test_a_result_that_cannot_travel_fails_its_own_item_and_errors_keep_their_traceback(cluster, client):
    class Fussy(Exception):
        def __init__(self, one, two):
            super().__init__(f"{one} and {two}")

    def roll_out(_, item):
        if item == "fussy":
            raise Fussy("this", "that")
        return threading.Lock() if item == "lock" else item.missing

    fleet = Fleet(cluster.client, source=client)
    errors = {it.item: it.error for it in fleet.map(roll_out, ["fussy", "lock", "plain"])}
    assert isinstance(errors["fussy"], pickle.PickleError) and "this and that" in str(errors["fussy"])
    assert isinstance(errors["lock"], pickle.PickleError) and "a lock" in str(errors["lock"])
    assert "in roll_out" in errors["plain"].__notes__[0]


def test_nothing_is_left_when_the_fleets_own_program_is_killed(cluster, host):
    program = (
        "import os, distributed, hutch.fleet\n"
        f"fleet = hutch.fleet.Fleet(distributed.Client({cluster.address!r}))\n"
        "for _ in fleet.map(lambda it, n: it.bash(f'sleep {n}', timeout_ms=99_000), [99, 0]): os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", program], env=host.env).returncode == -9
    eventually(lambda: not cluster.homes() and not cluster.descendants())

    def parts(dask_scheduler):
        return [name for name in (*dask_scheduler.plugins, *dask_scheduler.handlers) if name.startswith("hutch")]

    eventually(lambda: not cluster.client.run_on_scheduler(parts))

"""What holds with a cluster and without. Functions are local, so that they travel by value as a script's would."""

import asyncio
import contextlib
import itertools
import json
import os
import pty
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import distributed
import pytest
from hosts import eventually
from needs import needs

import hutch
from hutch import contract
from hutch.fleet import Fleet, MachineLostError


def names(client):
    return {info.name for info in client.computers()}


def test_each_item_gets_a_fresh_computer_and_a_failure_is_the_tasks_own(make_fleet, client):
    def roll_out(computer, item):
        seen = computer.bash("ls; echo $WORD; touch used").output.stdout
        return seen, 12 // item["by"]

    before = names(client)
    outcomes = list(make_fleet().map(roll_out, ({"by": n} for n in (0, 1, 2, 2, 3)), env={"WORD": "planned"}))
    failed, *good = sorted(outcomes, key=lambda outcome: outcome.item["by"])
    assert [(it.value, it.error) for it in good] == [(("planned\n", n), None) for n in (12, 6, 6, 4)]
    assert failed.value is None and isinstance(failed.error, ZeroDivisionError)
    assert names(client) <= before


def test_a_rollout_that_is_kept_can_be_opened_later(make_fleet, client):
    def roll_out(computer, n):
        computer.bash(f"echo {n} > answer; sleep 0.05")
        return n

    outcomes = make_fleet().map(roll_out, [0, 1], keep=lambda outcome: outcome.value == 0)
    failed, passed = sorted(outcomes, key=lambda outcome: outcome.item)
    assert passed.snapshot is None and failed.seconds >= 0.05 and failed.tries == 1
    with client.computer(snapshot=failed.snapshot.id) as opened:
        assert opened.files.read("answer").content == "0\n"
    client.snapshots.delete(failed.snapshot)


def test_a_rollout_has_its_trajectory_and_its_earlier_steps_and_forks_can_start_the_next(make_fleet, client):
    def roll_out(computer, word):
        computer.bash(f"echo {word} | tee answer")
        with computer.snapshots.fork() as fork:
            fork.bash("echo forked >> answer")
            computer.bash("rm answer")
            return json.dumps([computer.steps.snapshot(1).id, fork.snapshots.create().id])

    with make_fleet() as fleet:
        (outcome,) = fleet.map(roll_out, ["said"], trajectories=True)
        for snapshot, wanted in zip(json.loads(outcome.value), ("said\n", "said\nforked\n"), strict=True):
            (later,) = fleet.map(lambda it, path: it.files.read(path).content, ["answer"], snapshot=snapshot)
            assert (later.value, later.trajectory) == (wanted, None)
            client.snapshots.delete(snapshot)
    _, first, second = outcome.trajectory["steps"]
    assert first["observation"]["results"][0]["content"] == "said\n"
    assert second["tool_calls"][0]["arguments"]["command"] == "rm answer"


def test_a_lost_guest_never_becomes_a_value(make_fleet, host, folder):
    folder.chmod(0o777)
    hosts_home = host.home

    def kill_guest(computer):
        try:
            (home,) = Path(distributed.get_worker().local_directory).parent.glob("hutch-*")
        except ValueError:
            home = hosts_home
        with contextlib.closing(sqlite3.connect(f"file:{home}/ledger.db?mode=ro", uri=True)) as db:
            found = db.execute(
                "SELECT identity FROM guests JOIN computers ON id = computer WHERE name = ?", [computer.name]
            )
            os.kill(int(json.loads(found.fetchone()[0])["process"].split("/")[1]), signal.SIGKILL)

    def roll_out(computer, item):
        name, losses = item
        tempfile.mkdtemp(prefix=name, dir=folder)
        if len(list(folder.glob(f"{name}*"))) <= losses:
            kill_guest(computer)
            computer.bash("true")  # It may get a new guest, and notice nothing.
            return "a reward of zero"
        if name == "own":
            raise ValueError(name)
        return "a true reward"

    items = [("once", 1), ("always", 99), ("own", 0)]
    outcomes = {it.item[0]: it for it in make_fleet().map(roll_out, items)}
    assert (outcomes["once"].value, outcomes["once"].error) == ("a true reward", None)
    assert outcomes["always"].value is None and isinstance(outcomes["always"].error, MachineLostError)
    assert isinstance(outcomes["own"].error, ValueError)
    assert [len(list(folder.glob(f"{name}*"))) for name, _ in items] == [2, 3, 1]
    assert [(outcomes[name].tries, outcomes[name].seconds is None) for name, _ in items] == [
        (2, False), (3, True), (1, False),
    ]  # fmt: skip
    assert all(it.worker for it in outcomes.values())


def test_a_host_that_stops_under_a_rollout_gives_no_value(own_host):
    tries = itertools.count()

    def roll_out(computer, _):
        computer.files.write("/tmp/work", "done")
        if next(tries) == 0:
            own_host.client.stop()
            own_host.process.wait(30)
            own_host.start()
        return computer.bash("cat /tmp/work", timeout_ms=60_000).status

    assert [it.value for it in Fleet(source=own_host.client).map(roll_out, [1])] == ["succeeded"]
    assert own_host.client.computers() == [] and own_host.query("SELECT * FROM boots") == []


def test_a_full_disk_gives_no_value(folder, monkeypatch):
    needs("bwrap")
    with hutch.Host(folder / "home") as host:
        fleet = Fleet(source=host, retries=0)
        (outcome,) = fleet.map(
            lambda *_: monkeypatch.setattr("hutch.host.storage.free_space.FreeSpace._measure", lambda _: (0, 1)), [1]
        )
    assert isinstance(outcome.error, MachineLostError) and "disk was full" in str(outcome.error)


def test_a_function_may_sleep_or_delete_its_computer_or_report_an_outage(make_fleet):
    def roll_out(computer, item):
        if item == "outage":
            raise MachineLostError("the model's server is down")
        if item == "cancelled":
            raise asyncio.CancelledError
        getattr(computer, item)()
        return item

    outcomes = {it.item: it for it in make_fleet().map(roll_out, ["sleep", "delete", "outage", "cancelled"])}
    assert isinstance(outcomes["cancelled"].error, asyncio.CancelledError)
    assert [outcomes[item].value for item in ("sleep", "delete")] == ["sleep", "delete"]
    assert isinstance(outcomes["outage"].error, MachineLostError)


def test_computers_at_once_are_bounded(make_fleet):
    def roll_out(computer, _):
        began = time.monotonic()
        computer.bash("sleep 0.05")
        return os.getpid(), began, time.monotonic()

    spans = sorted(it.value for it in make_fleet(at_once=1).map(roll_out, range(8)))
    assert len(spans) == 8 and all(a[0] != b[0] or a[2] <= b[1] for a, b in itertools.pairwise(spans))


def test_endless_items_are_read_as_needed_and_stopping_leaves_nothing(make_fleet, client):
    items, before = itertools.count(), names(client)
    for outcome in make_fleet(at_once=3).map(
        lambda it, n: it.bash("sleep 99" if n > 1 else ":", timeout_ms=99_000), items
    ):
        assert outcome.item <= 1
        break
    assert next(items) < 200
    eventually(lambda: names(client) <= before)


def test_a_bad_call_is_refused_and_is_no_outcome(make_fleet):
    async def coroutine(computer, item): ...

    with pytest.raises(TypeError, match="plain function"):
        make_fleet().map(coroutine, [1])
    with pytest.raises(contract.InvalidRequestError, match="imgae"):
        list(make_fleet().map(print, [1], imgae="host"))
    with pytest.raises(contract.InvalidRequestError, match="not a host"):
        list(make_fleet().map(print, [1], network={"allow": ["not a host"]}))
    with pytest.raises(contract.NotFoundError):
        list(make_fleet().map(print, [1], snapshot="missing"))
    with pytest.raises(ValueError, match="at_once"):
        Fleet(at_once=0)
    assert list(make_fleet().map(print, [])) == []


def test_alone_it_needs_no_dask_and_shows_a_bar_on_a_terminal(host):
    program = (
        "import sys, hutch.fleet\n"
        "print(len(list(hutch.fleet.Fleet().map(lambda _, n: 1 / n, [0, 1, 2]))), 'distributed' in sys.modules)"
    )
    near, far = pty.openpty()
    with open(near, "rb", buffering=0) as terminal, open(far) as stderr:
        env = host.env | {"TERM": "xterm"}
        with subprocess.Popen([sys.executable, "-c", program], env=env, stdout=subprocess.PIPE, stderr=stderr) as run:
            shown = b""
            while b"3/3" not in shown or b"1 failed, 0 lost" not in shown:
                shown += terminal.read(65_536)
            assert run.stdout.read() == b"3 False\n"


def test_a_rollout_that_waits_for_its_model_stays_awake(make_fleet):
    def roll_out(computer, _):
        computer.files.write("/tmp/work", "kept")
        time.sleep(2.5)
        return computer.info().state, computer.files.read("/tmp/work").content

    assert [it.error or it.value for it in make_fleet().map(roll_out, [1], idle_seconds=1)] == [("awake", "kept")]


@pytest.mark.parametrize(
    ("backends", "cause"), [(["vm-missing"], "no VM image"), ([f"local-{'a' * 16}"], "cannot hold a Computer's files")]
)
def test_a_plan_that_can_never_start_is_no_outcome(make_fleet, backends, cause):
    with pytest.raises(contract.BackendUnavailableError, match=cause):
        list(make_fleet().map(print, [1], backends=backends))


def test_a_limit_that_cannot_be_enforced_is_no_outcome(ordinary_host):
    with (
        contextlib.suppress(contract.BackendUnavailableError),
        ordinary_host.client.computer(limits={"cpus": 1}) as computer,
    ):
        computer.wake()
        pytest.skip("this user may make cgroups")
    with pytest.raises(contract.BackendUnavailableError, match="cannot be enforced"):
        list(Fleet(source=ordinary_host.client).map(print, [1], limits={"cpus": 1}))

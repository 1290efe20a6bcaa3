"""Kills, repeated requests, limited tokens and bad files."""

import contextlib
import gzip
import json
import os
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from hosts import Host, eventually, run
from images import samples
from needs import needs_root
from snapshots.trees import is_reclaimed, kill_during, stored

import hutch
from hutch.contract import (
    ConflictError,
    DiskFullError,
    ForbiddenError,
    InvalidRequestError,
    NotFoundError,
    mint_request_id,
)


def alter_ledger(host, script):
    with contextlib.closing(sqlite3.connect(host.home / "ledger.db", timeout=60)) as db:
        db.executescript(script)


def stall_updates(host, table):
    """The host's next update of the table will never end."""
    alter_ledger(
        host,
        "CREATE VIEW endless AS WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT * FROM n;"
        f"CREATE TRIGGER stall BEFORE UPDATE ON {table} BEGIN SELECT count(*) FROM endless; END",
    )


def test_a_kill_during_a_snapshot_leaves_the_old_state_whole(own_host):
    computer = own_host.client.computer("a")
    run(computer, "echo old > file")
    old = computer.snapshots.create()
    run(computer, "mkdir many; cd many; seq 15000 | xargs touch; sleep 600 > /dev/null 2>&1 & echo $! > /tmp/pid")

    def copying():
        return any((own_host.home / "store/snapshots").glob("*/disk/files/workspace/many"))

    stall_updates(own_host, "snapshots")  # However late the kill comes, the snapshot is not yet listed.
    kill_during(own_host, "/v1/computers/a/snapshots.create", {"name": "new"}, copying)
    alter_ledger(own_host, "DROP TRIGGER stall")
    assert computer.snapshots.list() == [old]
    state, count = run(computer, "ps -o state= -p $(cat /tmp/pid); ls many | wc -l; rm -r many").split()
    assert state in ("S", "R") and count == "15000"  # Once continued, it is runnable until it gets a turn.
    eventually(lambda: stored(own_host, "snapshots") == [old.id])
    assert computer.snapshots.changes(old) == []
    assert computer.snapshots.create("new").name == "new"


def test_a_kill_during_a_restore_leaves_one_state_or_the_other(own_host):
    computer = own_host.client.computer("a")
    run(computer, "echo saved | tee one ~/two")
    snapshot = computer.snapshots.create()
    disk, before = "SELECT disk FROM computers", []
    for moment in (lambda: not own_host.guest_pids("a"), lambda: own_host.query(disk) != before):
        run(computer, "echo later | tee one ~/two")
        before[:] = own_host.query(disk)
        kill_during(own_host, "/v1/computers/a/snapshots.restore", {"snapshot": snapshot.id}, moment)
        assert run(computer, "cat one ~/two") == ("later\n" if own_host.query(disk) == before else "saved\n") * 2
        assert stored(own_host, "disks") == [own_host.query(disk)[0][0]]


def test_a_kill_before_a_restore_is_recorded_changes_nothing(own_host):
    computer = own_host.client.computer("a")
    snapshot = computer.snapshots.create()
    run(computer, "echo later > file")
    stall_updates(own_host, "computers")
    kill_during(
        own_host, "/v1/computers/a/snapshots.restore", {"snapshot": snapshot.id}, lambda: not own_host.guest_pids("a")
    )
    assert run(computer, "cat file") == "later\n"


def test_a_repeated_request_takes_effect_once(computer):
    key = mint_request_id()
    snapshot = computer.call("snapshots.create", request_id=key)
    assert computer.call("snapshots.create", request_id=key) == snapshot
    assert computer.snapshots.list() == [snapshot]
    key = mint_request_id()
    for line in ("one", "two"):
        assert computer.call("snapshots.restore", {"snapshot": snapshot.id}, request_id=key) == snapshot
        ran = computer.bash(f"echo {line} >> log")
    assert run(computer, "cat log") == "one\ntwo\n"
    computer.snapshots.restore(snapshot)
    assert computer.bash("echo two >> log", request_id=ran.request_id) == ran
    assert run(computer, "ls") == ""


def test_a_limited_token_has_only_its_own_computers_snapshots(own_host, folder):
    owner = own_host.client
    earlier = owner.computer("mine").snapshots.create()
    owner.computer("mine").delete()
    other = owner.computer("other").snapshots.create("named")
    digest = owner.snapshots.export(other, folder / "saved")
    with hutch.connect(own_host.url, owner.tokens.create("limited", computers=["mine", "fork"]).token) as client:
        mine = client.computer("mine").snapshots
        own = mine.create()
        assert client.snapshots.list() == [own] and client.snapshots.list("other") == []
        for reference in (earlier.id, other.id, "named", digest):
            for attempt in (
                mine.get, mine.delete, mine.restore, mine.changes, mine.patch,
                lambda which: mine.export(which, folder / "taken"),
                lambda which: client.computer("fork", snapshot=which),
            ):  # fmt: skip
                with pytest.raises(NotFoundError, match="There is no snapshot"):
                    attempt(reference)
        for attempt in (
            lambda: mine.create("named"), lambda: mine.import_(folder / "saved"),
            lambda: client.images.import_(folder / "saved"), lambda: client.images.delete("any"),
        ):  # fmt: skip
            with pytest.raises(ForbiddenError):
                attempt()
        assert run(mine.fork("fork", snapshot=own.id), "echo hi") == "hi\n"
    assert os.listdir(folder) == ["saved"]


def _file(*entries, **label):
    text = json.dumps({"version": 1, "backend": "container", "image": None, "createdAt": 1, "id": "x", **label})
    return gzip.compress(samples.tar(samples.entry("snapshot/snapshot.json", text.encode()), *entries), 1)


def test_a_bad_file_is_refused_and_leaves_nothing(own_host, folder):
    client, files = own_host.client, "snapshot/disk/files"
    lasting = samples.folder(f"{files}/root"), samples.folder(f"{files}/workspace")
    good = _file(*lasting, samples.entry(f"{files}/workspace/file", b"from format 1\n" * 999))
    (outside := folder / "outside").mkdir()
    outside.chmod(0o777)
    bad = [
        (b"", "damaged"),
        (good[:-6], "damaged"),
        (good[:-8] + bytes(8), "damaged"),
        (_file(*lasting, version=3), "Upgrade Hutch"),
        (_file(*lasting, samples.link("snapshot/absent", outside), version=2), "lacks `absent`"),
        (_file(samples.link(files, outside)), "files is a link"),
        (_file(samples.link("snapshot/disk", outside)), "disk is a link"),
        (_file(*lasting, samples.link("out", outside), samples.entry("out/file")), "damaged"),
        (_file(samples.link("snapshot/disk/0.qcow2", outside), backend="vm-a"), "0.qcow2 is a link"),
        (_file(*lasting, image=f"sha256:{'0' * 64}"), "image cannot be used"),
    ]
    for content, words in bad:
        (folder / "file").write_bytes(content)
        with pytest.raises(InvalidRequestError, match=words):
            client.snapshots.import_(folder / "file")
    (folder / "file").write_bytes(good)
    with pytest.raises(InvalidRequestError, match="has the digest"):
        client.snapshots.import_(folder / "file", digest=samples.digest_of(b""))
    assert is_reclaimed(own_host, "snapshots", "images") and not os.listdir(outside)

    snapshot = client.snapshots.import_(folder / "file", name="good")
    assert (snapshot.digest, client.snapshots.import_(folder / "file")) == (samples.digest_of(good), snapshot)
    computer = client.computer(snapshot="good")
    assert run(computer, "uniq file") == "from format 1\n"
    with pytest.raises(ConflictError, match="named good already"):
        computer.snapshots.create("good")
    (folder / "file").write_bytes(_file(samples.entry("snapshot/disk/0.qcow2"), backend="vm-a"))
    with pytest.raises(InvalidRequestError, match="`backends` start with vm-a"):
        client.computer(snapshot=client.snapshots.import_(folder / "file").id)


def test_what_does_not_fit_on_the_disk_is_refused_and_leaves_nothing(folder):
    needs_root("to mount a small disk")
    (disk := folder / "disk").mkdir()
    large = samples.entry("snapshot/disk/files/workspace/large", bytes(100 * 2**20))
    (folder / "snapshot").write_bytes(_file(large))
    samples.layout(folder / "image", samples.tar(*samples.busybox(), large))
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=112m", "tmpfs", disk], check=True)
    try:
        with Host(home=disk / "home") as host, host.client.computer() as computer:
            run(computer, "head -c 45M /dev/zero > large")
            for attempt in (
                computer.snapshots.create,
                lambda: host.client.snapshots.import_(folder / "snapshot"),
                lambda: host.client.images.import_(folder / "image"),
            ):
                with pytest.raises(DiskFullError):
                    attempt()
                assert is_reclaimed(host, "snapshots", "images")
            run(computer, "rm large")
            assert computer.snapshots.create()
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_commands_and_forks_may_race_with_snapshots_and_deletions(client, computer):
    def fork_or_miss(snapshot):
        with contextlib.suppress(NotFoundError), client.computer(snapshot=snapshot.id) as fork:
            first, second = map(int, run(fork, "wc -l < a; wc -l < z").split())
            assert 0 <= first - second <= 4

    run(computer, "touch a z")
    with ThreadPoolExecutor(4) as writers, ThreadPoolExecutor(3) as others:
        work = [writers.submit(run, computer, "echo >> a; echo >> z") for _ in range(200)]
        for _ in range(5):
            snapshot = computer.snapshots.create()
            work += [others.submit(each, snapshot) for each in (fork_or_miss, client.snapshots.delete, fork_or_miss)]
        for each in work:
            each.result()
    assert run(computer, "wc -l < z") == "200\n"


def test_a_new_host_clears_what_the_last_one_left(own_host):
    computer = own_host.client.computer("a")
    run(computer, "echo awake > /tmp/file")
    own_host.kill()
    store = own_host.home / "store"
    (store / "run/0123456789abcdef01234567.log").touch()
    (store / "scratch/half").mkdir()
    for name in ("runtimes", "etc"):
        (store / name / "older").mkdir()
        os.utime(store / name / "older", (0, 0))
    own_host.start()
    assert run(computer, "cat /tmp/file") == "awake\n"
    assert (len(stored(own_host, "run")), stored(own_host, "scratch")) == (2, [])
    assert "older" in stored(own_host, "runtimes")  # A live guest might have it mounted.
    computer.sleep()
    own_host.restart()
    assert [len(stored(own_host, name)) for name in ("run", "runtimes", "etc")] == [0, 1, 1]
    assert run(computer, "echo again") == "again\n"


def test_the_command_line(ordinary_host):
    def cli(*arguments):
        done = ordinary_host.cli(*arguments)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    with ordinary_host.client.computer() as computer:
        made = cli("snapshot", "create", computer.name, "--name", "by-cli").strip()
        run(computer, "echo new > file")
        assert cli("snapshot", "ls", computer.name).splitlines()[1].split()[:3] == [made, "by-cli", computer.name]
        assert cli("snapshot", "diff", computer.name, made).split()[3:] == ["added", "file", "/workspace/file"]
        assert cli("snapshot", "diff", computer.name, made, "--patch").endswith("+new\n")
        digest = cli("snapshot", "export", "by-cli", "café file").strip()
        assert digest == samples.digest_of((ordinary_host.folder / "café file").read_bytes())
        cli("snapshot", "rm", "by-cli")
        cli("snapshot", "restore", computer.name, cli("snapshot", "import", "café file").strip())
        assert run(computer, "ls") == ""
        failed = ordinary_host.cli("snapshot", "export", digest, "/proc/nowhere/file")
        assert failed.returncode == 1 and "Traceback" not in failed.stderr

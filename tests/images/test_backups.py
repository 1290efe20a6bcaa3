"""`hutch backup`. These tests are here for the hosts with and without subordinate ids."""

import asyncio
import contextlib
import gzip
import io
import itertools
import os
import sqlite3
import stat
import tarfile
import threading

import pytest
import unprivileged
from behaviour.test_deep_folders import DESCEND, DESCRIBE, FILL
from host.test_copies import start_waiting
from hosts import Host, eventually, run
from images import samples
from vm import cached

import hutch
from hutch.contract import mint_request_id
from hutch.host.network.authority import Authorities
from hutch.host.storage.restoring import restore


def succeed(host, *arguments):
    done = host.cli(*arguments)
    assert (done.returncode, done.stderr) == (0, "")


def restored_from(host):
    """A host like this one, on a home restored from its backup."""
    succeed(host, "backup", file := host.folder / "é backup")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    twin = Host(prefix=host.prefix)
    if host.home.stat().st_uid == unprivileged.UID:
        unprivileged.give(twin.folder)
    succeed(twin, "backup", "--restore", file)
    return twin


def test_a_live_home_comes_back_whole(any_host):
    with Host(prefix=any_host.prefix, home=any_host.folder / "backed up") as host:
        if any_host.prefix:
            unprivileged.give(host.folder)
        client = host.client
        samples.layout(host.folder / "layout", samples.tar(*samples.busybox(), samples.entry("mark", b"here")))
        client.images.import_(host.folder / "layout", name="box")
        boxed = client.computer("boxed", image="box")
        assert boxed.exec("rm /mark; echo a > /own; chown 70:80 /own; chmod 600 /own").status == "succeeded"
        dev, request_id = client.computer("dev"), mint_request_id()
        first = dev.bash("echo once >> log; mkdir gone; mkdir -m 0 shut; ln -s log link", request_id=request_id)
        dev.snapshots.create("saved")
        run(dev.snapshots.fork("fork"), "rmdir gone; echo fork >> log")
        client.get("fork").sleep()
        client.computer("unused", snapshot="saved")
        token = client.tokens.create("agent", computers=["dev"]).token
        send = start_waiting(dev)
        Authorities(host.home).proxy.certificate()
        for made in host.home.glob("proxy-ca.*"):
            os.chown(made, host.home.stat().st_uid, host.home.stat().st_gid)
        with client.computer(), restored_from(host) as twin:
            assert (twin.home / "proxy-ca.key").read_bytes() == (host.home / "proxy-ca.key").read_bytes()
            assert [info.name for info in twin.client.computers()] == ["boxed", "dev", "fork", "unused"]
            again = twin.client.get("dev")
            assert again.commands.status(request_id) == first and send(again).status == "unknown"
            assert run(again, "cat link runs; stat -c %a shut; echo twin >> log") == "once\nran\n0\n"
            assert run(twin.client.get("fork"), "cat log; ls") == "once\nfork\nlink\nlog\nshut\n"
            assert run(twin.client.get("unused"), "cat log") == "once\n"
            said = twin.client.get("boxed").exec("test ! -e /mark && stat -c '%u:%g %a' /own").output.stdout
            assert said == ("70:80 600\n" if any_host.has_users else "0:0 600\n")
            assert [snapshot.name for snapshot in twin.client.snapshots.list()] == ["saved"]
            assert twin.token == host.token and twin.http("GET", "/v1/computers/dev", token=token)[0] == 200
        assert run(dev, "cat log; touch /tmp/go") == "once\n" and send().status == "succeeded"
        eventually(lambda: len(list(host.home.glob("store/snapshots/*"))) == 2)  # `saved`, and the fork's.


def test_records_and_files_agree_under_load(own_host):
    computer, ids, stop = own_host.client.computer("dev"), [], threading.Event()

    def work():
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            ids.append(mint_request_id())
            computer.bash(f"echo {number} >> log", request_id=ids[-1], timeout_ms=60_000)

    (worker := threading.Thread(target=work)).start()
    try:
        eventually(lambda: len(ids) > 5)
        twin = restored_from(own_host)
    finally:
        stop.set()
        worker.join()
    with twin:
        again = twin.client.get("dev")
        recorded = twin.query("SELECT status FROM commands")
        done, lines = recorded.count(("succeeded",)), run(again, "cat log").split()
        assert lines == [str(number) for number in range(len(lines))] and 5 <= done <= len(lines) <= len(recorded)


def test_vms_come_back_as_the_first_backend_or_the_second(own_host):
    cached.install(own_host)
    plans = {"first": [cached.BACKEND, "container"], "second": ["container", cached.BACKEND]}
    for name, backends in plans.items():
        for backend in backends:
            run(own_host.client.computer(name, backends=backends), f"echo {name} > ~/{backend}", backend=backend)
    with restored_from(own_host) as twin:
        (twin.home / "store/vm-templates").symlink_to((own_host.home / "store/vm-templates").resolve())
        assert [image.name for image in twin.client.vms.list().images] == ["test"]
        for name, backends in plans.items():
            for backend in backends:
                assert run(twin.client.get(name), f"cat ~/{backend}", backend=backend) == f"{name}\n"


def test_a_vm_comes_back_on_its_imported_image(own_host):
    cached.install(own_host)
    samples.layout(own_host.folder / "layout", samples.tar(*samples.busybox()))
    own_host.client.images.import_(own_host.folder / "layout", name="box")
    boxed = own_host.client.computer("boxed", image="box", backends=[cached.BACKEND])
    assert boxed.exec("echo a > /own; chown 70:80 /own", timeout_ms=60_000).status == "succeeded"
    with restored_from(own_host) as twin:
        assert not list(twin.home.glob("store/images/*/vm-*"))
        (twin.home / "store/vm-templates").symlink_to((own_host.home / "store/vm-templates").resolve())
        assert twin.client.get("boxed").exec("stat -c %u:%g /own", timeout_ms=60_000).output.stdout == "70:80\n"


def test_a_paused_computer_stays_paused_and_a_deep_tree_comes_back(own_host):
    computer = own_host.client.computer("dev")
    run(computer, f"{DESCEND}{FILL}; ln b.md twin; rm /etc/hosts")
    before = run(computer, DESCRIBE)
    computer.pause()
    with restored_from(own_host) as twin:
        assert computer.info().state == "paused"
        assert run(twin.client.get("dev"), f"test ! -e /etc/hosts && {DESCRIBE}") == before


def test_it_moves_between_machines_with_and_without_overlays(folder, monkeypatch):
    """What was deleted stays deleted, on the first backend or the second, whether or not the Computer has woken."""
    plans = {"first": ["container"], "second": [cached.BACKEND, "container"]}

    async def no_vm(*_):
        """The VM is never started, so nothing is synced with it."""
        return []

    def check(host):
        for name in plans:
            said = run(host.computer(name), "cat /kept; ls /etc/hosts || true", backend="container")
            assert said == f"{name}\n"

    monkeypatch.setattr("hutch.backends.vm.backend.VmBackend.check", no_vm)
    for step in ("push", "pull", "pull_last"):
        monkeypatch.setattr(f"hutch.host.workspace.sync.Workspaces.{step}", no_vm)
    with hutch.Host(folder / "0") as host:
        for name, backends in plans.items():
            run(host.computer(name, backends=backends), f"echo {name} > /kept; rm /etc/hosts", backend="container")
        host.backup(folder / "backup")
    for number, (fault, wakes) in enumerate([("none here", True), ("none here", False), (None, True)], 1):
        monkeypatch.setattr("hutch.backends.isolation.probes.overlay_fault", lambda _, fault=fault: fault)
        asyncio.run(restore(str(folder / "backup"), str(home := folder / str(number))))
        assert not any(path.is_char_device() for path in home.glob("store/**/etc/hosts"))  # It may not store them.
        with hutch.Host(home) as host:
            if wakes:
                check(host)
            host.backup(folder / "backup")


@pytest.fixture(scope="module")
def backup():
    with Host() as host:
        samples.layout(host.folder / "layout", samples.tar(samples.entry("bin/sh")))
        host.client.images.import_(host.folder / "layout", name="box")
        run(host.client.computer("dev"), "echo hi > file")
        host.client.backup(host.folder / "backup")
        return (host.folder / "backup").read_bytes()


def rewritten(backup, folder, sql="", link=None):
    """With a change to its ledger, or with the folder whose name ends in `link` made a link."""
    made = io.BytesIO()
    with tarfile.open(fileobj=io.BytesIO(backup)) as old, tarfile.open(fileobj=made, mode="w:gz") as new:
        for member in old:
            data = old.extractfile(member).read() if member.isreg() else b""
            if member.name == "ledger.db":
                (folder / "db").write_bytes(data)
                with contextlib.closing(sqlite3.connect(folder / "db")) as db:
                    db.executescript(sql)
                data = (folder / "db").read_bytes()
            elif link and member.name.endswith(link):
                member.type, member.linkname = tarfile.SYMTYPE, str(folder)
            elif link and f"{link}/" in member.name:
                continue
            member.size, member.pax_headers = len(data), {}
            new.addfile(member, io.BytesIO(data))
    return made.getvalue()


FAULTS = {
    "empty": lambda backup, _: b"",
    "cut": lambda backup, _: backup[:-5],
    "no archive": lambda backup, _: gzip.compress(b"text"),
    "link": lambda *given: rewritten(*given, link="disk/files"),
    "link in an image": lambda *given: rewritten(*given, link="blobs/sha256"),
    "disk outside": lambda *given: rewritten(*given, "UPDATE computers SET disk = '../../other'"),
    "base outside": lambda *given: rewritten(*given, "UPDATE computers SET base = '..'"),
    "trigger": lambda *given: rewritten(*given, "CREATE TRIGGER t AFTER DELETE ON guests BEGIN SELECT 1; END"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_damaged_backup_is_refused_and_leaves_nothing(backup, fault):
    host = Host()
    with host.unstarted():
        (host.folder / "bad").write_bytes(FAULTS[fault](backup, host.folder))
        done = host.cli("backup", "--restore", "bad")
        assert done.returncode == 1 and done.stderr.startswith("hutch: bad is damaged"), done.stderr
        assert list(host.home.iterdir()) == []


def test_a_restore_names_the_program_that_failed_it(backup, host, folder):
    (folder / "backup").write_bytes(rewritten(backup, folder))
    (folder / "ldd").symlink_to("/bin/false")
    broken = {"HUTCH_HOME": str(folder / "new"), "PATH": f"{folder}:/usr/bin:/bin"}
    done = host.cli("backup", "--restore", folder / "backup", env=broken)
    assert done.returncode == 1 and "ldd failed" in done.stderr, done.stderr


def test_a_home_that_is_live_or_not_empty_is_refused(backup, host, folder):
    (folder / "backup").write_bytes(rewritten(backup, folder))
    assert "Another host" in host.cli("backup", "--restore", folder / "backup").stderr
    assert "is not empty" in host.cli("backup", "--restore", folder / "backup", env={"HUTCH_HOME": str(folder)}).stderr
    assert sorted(path.name for path in folder.iterdir()) == ["backup", "db"]
    fresh = {"HUTCH_HOME": str(folder / "new")}
    assert "There is no home" in host.cli("backup", folder / "backup", env=fresh).stderr
    assert host.cli("backup", "--restore", folder / "backup", env=fresh).returncode == 0

"""Images, forks and snapshots where no overlay can be mounted, and where bubblewrap's children have no capabilities."""

import contextlib
import shutil
import subprocess
import tarfile

import pytest
import unprivileged
from hosts import Host, eventually, scratch
from images.samples import busybox, entry, link, tar
from images.samples import folder as folder_entry
from needs import needs_root
from snapshots.trees import is_reclaimed, listing, sh

from hutch.contract import DiskFullError, NotFoundError

_ON_AN_OVERLAY = """
cd "$0" && mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay home/store && cd / && exec "$@"
"""
_NO_CAPABILITIES = """#!/bin/bash
kept=()
while (($#)); do if [[ $1 == --cap-add ]]; then shift; else kept+=("$1"); fi; shift; done
exec {} "${{kept[@]}}"
"""
_IMAGE = (
    folder_entry("data"),
    *[folder_entry(f"data/{name}") for name in ("emptied", "gone", "moved", "was-folder")],
    *[entry(f"data/{name}/file", b"old") for name in ("emptied", "gone", "moved", "was-folder")],
    *[entry(f"data/{name}", b"old") for name in ("kept", "deleted", "edited", "was-file", "later", "mode", "linked")],
    entry("data/second-name", type=tarfile.LNKTYPE, linkname="data/linked"),
    link("data/link", "kept"),
    entry("data/large", bytes(range(256)) * 4096),
)
_CHANGES = """
cd /data; rm -r deleted gone emptied was-file was-folder; mkdir emptied was-file; echo new > emptied/new
touch was-folder; mv moved renamed; chmod 600 mode; ln -sf edited link; mkfifo fifo
touch -r edited /tmp/time; printf new > edited; touch -r /tmp/time edited
"""


@contextlib.contextmanager
def host_on_an_overlay(ordinary_user):
    """As in a container with no volume. Such a home can store neither an overlay's top layer nor its whiteouts."""
    needs_root("to put a home on an overlay")
    host = Host(ordinary_user=ordinary_user)
    for name in ("lower", "upper", "work", "home", "home/store"):
        (host.folder / name).mkdir(0o700 if name == "home" else 0o755)
    if ordinary_user:
        unprivileged.give(host.folder)
    else:
        shutil.chown(host.folder / "upper", 0x7000_0000, 0x7000_0000)
    host.prefix = ["unshare", "--mount", "sh", "-c", _ON_AN_OVERLAY, str(host.folder), *host.prefix]
    with host:
        yield host


@pytest.fixture(scope="module", params=["root", "ordinary-user"])
def copying_host(request):
    with host_on_an_overlay(request.param == "ordinary-user") as host:
        yield host


@contextlib.contextmanager
def mounted(kind, options, place):
    place.mkdir()
    subprocess.run(["mount", "-t", kind, "-o", options, kind, place], check=True)
    try:
        yield place
    finally:
        subprocess.run(["umount", "--lazy", place], check=True)


@contextlib.contextmanager
def layer_over(layers, name, lower="empty"):
    """One step of a Docker image's life. What it writes is left in `layers`/`name`."""
    for made in (lower, name, f"{name}-work"):
        (layers / made).mkdir(exist_ok=True)
    unprivileged.give(layers / name)
    options = f"lowerdir={layers / lower},upperdir={layers / name},workdir={layers / name}-work,redirect_dir=nofollow"
    with mounted("overlay", options, layers / f"{name}-root") as root:
        yield root


def imported(host, *entries):
    with scratch() as folder:
        (folder / "root.tar").write_bytes(tar(*busybox(), *entries))
        return host.client.images.import_(folder / "root.tar").digest


def moved(snapshot, source, target, path):
    source.client.snapshots.export(snapshot.id, path)
    return target.client.snapshots.import_(path)


@pytest.mark.parametrize("copying_host", ["ordinary-user"], indirect=True)
def test_what_differs_from_a_base_goes_between_an_overlay_and_a_copy(copying_host, host, folder):
    with host.client.computer(image=imported(host, *_IMAGE)) as computer:
        sh(computer, "cd /data; head -c 300000 /dev/urandom > own; mkdir -p a/b c; touch a/b/1 a/2 c/3; rm kept")
        base = computer.snapshots.create()
        sh(computer, f"{_CHANGES} rm -r a/b; rm -r c; touch c")
        later, wanted = computer.snapshots.create(), listing(computer, "/data")
    host.client.snapshots.export(later, folder / "part", base=base)
    with pytest.raises(NotFoundError, match=base.id):
        copying_host.client.snapshots.import_(folder / "part")
    moved(base, host, copying_host, folder / "whole")
    assert copying_host.client.snapshots.import_(folder / "part").id == later.id
    with copying_host.client.computer(snapshot=later.id) as copy:
        assert listing(copy, "/data") == wanted
        sh(copy, "cd /data; rm later a/2; rm -r emptied; echo more >> edited")
        last, wanted = copy.snapshots.create(), listing(copy, "/data")
    copying_host.client.snapshots.export(last, folder / "back", base=later.id)
    with host.client.computer(snapshot=host.client.snapshots.import_(folder / "back").id) as returned:
        assert listing(returned, "/data") == wanted
    assert max((folder / name).stat().st_size for name in ("part", "back")) < 10_000
    for snapshot in (base, later, last):
        host.client.snapshots.delete(snapshot.id)


def test_forks_of_the_host_image_are_copies(copying_host):
    with copying_host.client.computer() as computer:
        sh(computer, "echo kept > kept; touch gone; ln kept again; mkdir /app; rm /etc/hosts")
        with computer.snapshots.fork() as fork:
            sh(fork, "rm gone; echo more >> again")
            fork.sleep()
            with fork.snapshots.fork() as last:
                assert sh(last, "ls -d /app /etc/hosts /etc/passwd 2>&-; :") == "/app\n/etc/passwd\n"
                assert sh(last, "ls; cat kept") == "again\nkept\nkept\nmore\n"
        assert sh(computer, "cat kept gone") == "kept\n"


def test_a_snapshot_of_a_copy_holds_only_changes_and_opens_under_an_overlay(copying_host, host, folder):
    with copying_host.client.computer(image=imported(copying_host, *_IMAGE)) as computer:
        assert sh(computer, "stat -c %h /data/linked") == "2\n"
        sh(computer, f"{_CHANGES} mkdir odd; chmod g+s odd")
        expected, snapshot = listing(computer, "/data"), computer.snapshots.create()
        computer.sleep()
        assert listing(computer, "/data") == expected
        sh(computer, "rm /data/kept")
        computer.snapshots.restore(snapshot.id)
        again = computer.snapshots.create()  # Before it has started.
        assert listing(computer, "/data") == expected
    for taken in (snapshot, again):
        with host.client.computer(snapshot=moved(taken, copying_host, host, folder / taken.id).id) as fork:
            assert listing(fork, "/data") == expected
        with tarfile.open(folder / taken.id) as file:
            members = {member.name.removeprefix("snapshot/disk/"): member for member in file}
        assert members["files/data/deleted"].ischr() and not {"files/data/large", "stand-ins"} & members.keys()


def test_a_snapshot_of_an_overlay_opens_as_a_copy_and_goes_back(copying_host, host, folder):
    with host.client.computer(image=imported(host, *_IMAGE)) as computer:
        sh(computer, _CHANGES)
        expected, snapshot = listing(computer, "/data"), computer.snapshots.create()
    arrived = moved(snapshot, host, copying_host, folder / "there")
    with copying_host.client.computer(snapshot=arrived.id) as fork:
        assert listing(fork, "/data") == expected
        sh(fork, "rm /data/later; echo more > /data/emptied/more")
        later, second = listing(fork, "/data"), fork.snapshots.create()
    host.client.snapshots.delete(snapshot.id)
    for taken, files in ((arrived, expected), (second, later)):
        with host.client.computer(snapshot=moved(taken, copying_host, host, folder / taken.id).id) as fork:
            assert listing(fork, "/data") == files

    (folder / "cut").write_bytes((folder / "there").read_bytes()[:-4])
    assert "is damaged" in copying_host.cli("snapshot", "import", folder / "cut").stderr


def test_links_in_a_copied_image_lead_nowhere_outside_it(copying_host, folder):
    (outside := folder / "outside").mkdir()
    outside.chmod(0o777)
    links = [link(name, f"/oldroot{outside}") for name in ("proc", "dev", "tmp", "run", ".hutch")]
    with copying_host.client.computer(image=imported(copying_host, *links)) as computer:
        assert sh(computer, "mv /run /x 2>/dev/null; stat -c %F /run /tmp") == "directory\n" * 2
        with computer.snapshots.fork() as fork:
            assert sh(fork, "touch /tmp/a /run/b; ls /proc/1/stat") == "/proc/1/stat\n"
    assert not list(outside.iterdir())


def test_a_computer_on_an_overlay_becomes_a_copy_when_its_home_loses_them():
    needs_root("to put a home on an overlay")
    with Host() as host:
        computer = host.client.computer("dev", image=imported(host, *_IMAGE))
        sh(computer, "echo new > /data/edited")
        with host.client.computer() as plain:
            sh(plain, "echo old > a; echo old > b")
            fork = host.client.computer("fork", snapshot=plain.snapshots.create().id)
        sh(fork, "echo new > b")
        host.client.stop()
        host.process.wait(30)
        (host.home / "store").rename(host.folder / "upper")
        for name in ("lower", "work", "home/store"):
            (host.folder / name).mkdir()
        host.prefix = ["unshare", "--mount", "sh", "-c", _ON_AN_OVERLAY, str(host.folder)]
        host.start()
        assert sh(computer, "cat /data/edited /data/kept") == "new\nold"
        assert sh(fork, "cat a b") == "old\nnew\n"


@pytest.mark.parametrize("ordinary_user", [False, True])
def test_images_work_where_capabilities_are_denied(folder, ordinary_user):
    """AppArmor's denial is played by a bubblewrap that grants none."""
    (folder / "bwrap").write_text(_NO_CAPABILITIES.format(shutil.which("bwrap")))
    (folder / "bwrap").chmod(0o755)
    closed = folder_entry("closed", mode=0o555), entry("closed/shadow", b"secret", mode=0, uid=42)
    with Host(env={"PATH": f"{folder}:/usr/bin:/bin"}, ordinary_user=ordinary_user) as host:
        computer = host.client.computer("dev", image=imported(host, *_IMAGE, *closed, link("etc", "/data/../closed")))
        assert sh(computer, "grep CapEff /proc/self/status").split()[1] == "0" * 16
        sh(computer, f"{_CHANGES} touch /closed/new; chown 42 /closed/new")
        with computer.snapshots.fork() as fork:
            assert sh(fork, "cat /closed/shadow /closed/hostname") == "secrethutch\n"
            assert listing(fork, "/data") == listing(computer, "/data")


def test_a_copy_stops_at_the_floor_and_leaves_nothing(folder):
    needs_root("to mount a small disk")
    with (
        mounted("tmpfs", "size=256m", folder / "disk") as disk,
        layer_over(disk, "top") as root,
        Host(home=root / "home") as host,
    ):
        # The floor is looked at only so often, so empty files make the copy go on for a while after the large one.
        after = [entry(f"z{number}", b"") for number in range(15_000)]
        computer = host.client.computer(image=imported(host, entry("large", b"x" * 2**24), *after))
        is_reclaimed(host)
        # The copy would fit, but only below the floor of 32 MiB.
        subprocess.run(["fallocate", "-l", str(shutil.disk_usage(disk).free - 34 * 2**20), disk / "other"], check=True)
        with pytest.raises(DiskFullError, match="nearly full"):
            computer.wake()
        eventually(lambda: shutil.disk_usage(disk).free > 32 * 2**20)
        (disk / "other").unlink()
        assert sh(computer, "wc -c < /large") == f"{2**24}\n"


@pytest.mark.parametrize("ordinary_user", [False, True])
def test_a_home_that_is_baked_into_a_lower_layer_works(folder, ordinary_user):
    needs_root("to put a home on an overlay")
    with layer_over(folder, "baked") as root, Host(home=root / "home", ordinary_user=ordinary_user) as host:
        image = imported(host)
        computer = host.client.computer("dev", image=image)
        sh(computer, "echo baked > /note; mkdir -p /closed/inner; chmod 0 /closed")
        snapshot = computer.snapshots.create()
        for name in ("spares/left/over", "scratch/left/over"):
            (host.home / "store" / name).mkdir(parents=True)
        if ordinary_user:
            unprivileged.give(host.home / "store")
    with layer_over(folder, "run", "baked") as root, Host(home=root / "home", ordinary_user=ordinary_user) as host:
        computer = host.client.computer("dev")
        assert sh(computer, "echo more >> /note; cat /note") == "baked\nmore\n"
        with computer.snapshots.fork() as fork:
            assert sh(fork, "cat /note") == "baked\nmore\n"
        computer.snapshots.restore(snapshot.id)
        assert sh(computer, "cat /note") == "baked\n"
        computer.delete()
        host.client.snapshots.delete(snapshot.id)
        host.client.images.delete(image)
        assert is_reclaimed(host, "disks", "snapshots", "images")

"""Imported images as the roots of VMs, on an unprivileged host with no subordinate ids."""

import concurrent.futures
import contextlib
import http.server
import shutil
import struct
import subprocess
import tarfile
import threading

import pytest
from hosts import Host, eventually, run, scratch
from images import samples
from images.samples import entry, folder, link, tar
from needs import needs_root
from vm import cached

from hutch.contract import BackendUnavailableError, DiskFullError

ON_VM = {"backends": [cached.BACKEND]}
ODD = 'odd "näme"\nrm -r etc'
NET_RAW = struct.pack("<5I", 0x0200_0001, 1 << 13, 0, 0, 0)


def xattrs(**values):
    return {
        f"SCHILY.xattr.{name.replace('_', '.')}": value.decode(errors="surrogateescape")
        for name, value in values.items()
    }


def sh(computer, command):
    result = computer.exec(command, timeout_ms=60_000)
    assert result.status == "succeeded", result
    return result.output.stdout


def add_image(host, name, *layers, **config):
    samples.layout(host.folder / name, *layers, **config)
    return host.client.images.import_(host.folder / name, name=name)


def disks(host, image):
    return list((host.home / "store/images" / image.digest.removeprefix("sha256:")).glob("*.qcow2"))


@pytest.fixture(scope="module")
def host():
    with Host(ordinary_user=True) as made:
        cached.install(made)
        yield made


@pytest.fixture(scope="module")
def tiny(host):
    """busybox, with no libc and no bash, under a layer that does all that a layer can."""
    (host.folder / "outside").mkdir(mode=0o777)
    lower = tar(
        *samples.busybox(),
        entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\nann:x:1000:1000::/:/bin/sh\n"),
        folder("for-ann", **samples.acl(1000)),
        folder("for-another", **samples.acl(1001)),
        entry("etc/hosts", b"the builder's", uid=7, mode=0o600),
        folder("data"),
        *[entry(f"data/{name}", b"old", uid=9) for name in ("gone", "replaced", "emptied/old", "emptied/sub/old")],
        entry("data/was-folder/a"),
        entry("data/first-name", b"linked", uid=1000, gid=50, mode=0o640, mtime=86_400),
        entry("data/second-name", type=tarfile.LNKTYPE, linkname="data/first-name"),
        entry("data/third-name", type=tarfile.LNKTYPE, linkname="data/first-name"),
        link("by-link", "/data"),
        link("out", host.folder / "outside"),
        folder(str(host.folder / "outside")[1:]),
    )
    upper = tar(
        entry("data/.wh.gone"),
        entry("data/.wh.first-name"),
        entry("data/replaced", b"new"),
        entry("data/emptied/sub/new"),
        entry("data/emptied/.wh..wh..opq"),
        entry("data/was-folder", mode=0),
        entry("by-link/set-id", uid=1000, gid=42, mode=0o6755),
        entry(f"data/{ODD}", uid=33),
        folder("data/shared", gid=50, mode=0o3775),
        entry("data/link", type=tarfile.SYMTYPE, linkname="replaced", uid=5),
        entry("data/zero", type=tarfile.CHRTYPE, devmajor=1, devminor=5, mode=0o666),
        entry("out/planted"),
        folder("run/daemon", uid=1000, mode=0o2750),
        folder("tmp", mode=0o1777),
        entry("tmp/given", b"given", uid=1000),
    )
    return add_image(host, "tiny", lower, upper, Env=["PATH=/bin", "COLOUR=green"], WorkingDir="/srv/app")


def test_the_root_is_the_image_as_its_layers_have_it(host, tiny):
    with host.client.computer(image="tiny", **ON_VM) as vm:
        assert sh(vm, "pwd; echo $COLOUR $PATH; ls /usr/bin/git 2>&-; uname -r").split() == [
            *("/srv/app", "green", "/bin"),
            host.client.vms.list().images[0].kernel,
        ]
        listing = "cd /data; find * ! -name 'odd*' | sort | xargs stat -c '%n %A %u:%g'; stat -c %u odd*"
        assert sh(vm, listing).splitlines() == [
            "emptied drwxr-xr-x 0:0",
            "emptied/sub drwxr-xr-x 0:0",
            "emptied/sub/new -rw-r--r-- 0:0",
            "link lrwxrwxrwx 5:0",
            "replaced -rw-r--r-- 0:0",
            "second-name -rw-r----- 1000:50",
            "set-id -rwsr-sr-x 1000:42",
            "shared drwxrwsr-t 0:50",
            "third-name -rw-r----- 1000:50",
            "was-folder ---------- 0:0",
            "zero crw-rw-rw- 0:0",
            "33",
        ]
        facts = (
            "cd /data; cat link; stat -c ' %h %Y' third-name; head -c 3 zero | wc -c; stat -c %u:%a /etc/hosts /run/d*"
        )
        assert sh(vm, facts).split() == ["new", "2", "86400", "3", "0:644", "1000:2750"]
        assert sh(vm, "cat /tmp/given; stat -c ' %u:%a' /tmp/given /tmp").split() == ["given", "1000:644", "0:1777"]
        assert vm.files.read(f"/data/{ODD}").content == ""
        assert sh(vm, "ls /out/; su ann -c 'id -u; cat /data/was-folder 2>&- || echo denied'").split() == [
            *("planted", "1000", "denied")
        ]
        assert sh(vm, "su ann -c 'cd /for-ann && pwd; cd /for-another 2>&- || echo denied'") == "/for-ann\ndenied\n"
    assert not list((host.folder / "outside").iterdir())
    subprocess.run(["qemu-img", "convert", "-fqcow2", *disks(host, tiny), host.folder / "raw"], check=True)
    subprocess.run(["/sbin/e2fsck", "-fn", host.folder / "raw"], check=True)


def test_snapshots_forks_an_attached_container_and_the_allow_list_work(host, tiny, own_host):
    class Hello(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 5\r\n\r\nhello")

    with http.server.HTTPServer(("127.0.0.1", 0), Hello) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        plan = {"image": "tiny", "backends": [cached.BACKEND, "container"], "network": {"allow": [address]}}
        with host.client.computer(**plan) as vm:
            sh(vm, f"wget -qO /workspace/page http://{address}/; chown 1000 /data/replaced")
            server.shutdown()
            assert vm.exec("cat /workspace/page; echo $COLOUR", backend="container").output.stdout == "hellogreen\n"
            snapshot = vm.snapshots.create()
            sh(vm, "rm /data/replaced")
            changes = [(change.path, change.change) for change in vm.snapshots.changes(snapshot, path="/data")]
            assert changes == [("/data/replaced", "deleted")]
            vm.snapshots.restore(snapshot)
            assert sh(vm, "stat -c %u /data/replaced") == "1000\n"
    host.client.snapshots.export(snapshot, own_host.folder / "snapshot")
    cached.install(own_host)
    own_host.client.vms.delete("test")
    brought = own_host.client.snapshots.import_(own_host.folder / "snapshot")
    with own_host.client.computer(snapshot=brought.id, **ON_VM) as fork:
        assert sh(fork, "pwd; echo $COLOUR; stat -c %u /data/replaced").split() == ["/srv/app", "green", "1000"]
    assert not disks(own_host, tiny)


def test_users_set_id_programs_capabilities_mounts_and_sandboxes_are_real(host):
    with tarfile.open(max(samples.debian().glob("blobs/*/*"), key=lambda path: path.stat().st_size)) as root:
        grep = root.extractfile(next(m for m in root if m.name.endswith("bin/grep") and m.isreg())).read()
        debian = tar(*[(member, root.extractfile(member).read() if member.isreg() else b"") for member in root])
    programs = tar(
        samples.busybox()[1],
        link("bin/mount", "busybox"),
        entry("set-id-grep", grep, mode=0o4755),
        entry("capable-grep", grep, mode=0o755, pax_headers=xattrs(security_capability=NET_RAW)),
    )
    add_image(host, "debian", debian, programs)
    with host.client.computer(image="debian", **ON_VM) as vm:
        as_ann = """
            grep -c ^root /etc/shadow; /set-id-grep -c ^root /etc/shadow; /capable-grep CapEff /proc/self/status
            unshare -Urmpf --mount-proc sh -c "mount -t tmpfs none /mnt && id -u && echo \\$\\$"
        """
        said = run(vm, f"stat -c %G /etc/shadow; mount -t tmpfs none /opt; useradd ann; su ann -c '{as_ann}'")
        assert said.split() == ["shadow", "1", "CapEff:", f"{1 << 13:016x}", "0", "1"]


def test_an_image_is_converted_once_and_its_disk_goes_with_it(own_host):
    """A snapshot of a Computer that has never woken makes its disk, and boots nothing."""
    cached.install(own_host)
    client, work = own_host.client, own_host.home / "store/scratch"
    image = add_image(own_host, "many", tar(*samples.busybox(), *[entry(f"d{n % 50}/{n}", b"x") for n in range(3000)]))
    computers = [client.computer(image="many", **ON_VM) for _ in range(3)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        taking = [pool.submit(computer.snapshots.create) for computer in computers]
        eventually(lambda: list(work.glob("*/tree")))
        own_host.kill()
        assert len(list(work.glob("*/tree"))) == 1 and not disks(own_host, image)
        own_host.start()
        snapshots = [each.result() for each in taking]
    (disk,) = disks(own_host, image)
    assert [path.samefile(disk) for path in own_host.home.glob("store/disks/*/*/0.qcow2")] == [True] * 3
    client.images.delete("many")
    for computer, snapshot in zip(computers, snapshots, strict=True):
        assert disk.exists()
        computer.delete()
        client.snapshots.delete(snapshot)
    eventually(lambda: not [*own_host.home.glob("store/images/*"), *work.iterdir()])


def test_a_conversion_that_fails_says_why_and_leaves_nothing(host):
    image = add_image(host, "damaged", tar(*samples.busybox()))
    blobs = (host.home / "store/images" / image.digest.removeprefix("sha256:")).glob("oci/blobs/*/*")
    layer = max(blobs, key=lambda path: path.stat().st_size)
    layer.write_bytes(layer.read_bytes()[:50_000])
    with pytest.raises(BackendUnavailableError, match=r"(?s)made into a VM's disk.*a layer"):
        host.client.computer(image="damaged", **ON_VM).wake()
    assert not disks(host, image) and not list((host.home / "store/scratch").iterdir())


def test_a_conversion_stops_at_the_floor_of_free_disk():
    needs_root("to mount a small disk")
    with scratch() as disk, contextlib.ExitStack() as mounted:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "tmpfs", disk], check=True)
        mounted.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
        with Host(home=disk / "home") as host:
            (host.home / "store/vm-images").mkdir()
            (host.home / "store/vm-images/test").symlink_to(cached.image())
            image = add_image(host, "large", tar(folder("bin"), entry("large", b"x" * 60 * 2**20)))
            vm = host.client.computer(image="large", **ON_VM)
            with pytest.raises(DiskFullError):
                vm.wake()
            eventually(lambda: shutil.disk_usage(disk).free > 20 * 2**20)
            assert not disks(host, image)

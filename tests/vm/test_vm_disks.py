"""A disk from elsewhere is not trusted, and one that is damaged gets a clear error."""

import os
import subprocess

import pytest
from vm import cached

from hutch.backends.backend import Spec
from hutch.backends.store import Store
from hutch.backends.vm import images, layers, qemu, templates
from hutch.backends.vm.backend import VmBackend
from hutch.contract import BackendUnavailableError, Plan

SIZE = 32 * 2**30


@pytest.fixture
def store(folder):
    made = Store(folder)
    yield made
    made.close()


@pytest.fixture
def spec(store):
    """Of a Computer that starts from a snapshot, which the test tampers with."""
    store.make_folder(snapshot := store.snapshots / "imported")
    images.share(cached.image(), [0], snapshot)
    return Spec("a", Plan(backends=("vm-a",)), store.disks / "disk/vm-a", None, snapshot)


def qemu_img(*arguments):
    return subprocess.run(["qemu-img", *map(str, arguments)], check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("size", [2**31, SIZE, 2**40])
def test_an_empty_layer_is_a_sound_qcow2_file(folder, size):
    cached.image()
    assert [layers.add(folder, size), layers.add(folder, size)] == [0, 1]
    assert "No errors" in qemu_img("check", "-f", "qcow2", folder / "1.qcow2")
    assert f"({size} bytes)" in qemu_img("info", "-f", "qcow2", folder / "1.qcow2")
    layers.check(folder, size)


def replace(path, data, size=None):
    path.unlink()
    path.write_bytes(data)
    os.truncate(path, size or len(data))


@pytest.mark.parametrize(
    ("tamper", "said"),
    [
        (lambda at: qemu_img("create", "-fqcow2", f"-odata_file={at}/outside", at / "1.qcow2", SIZE), "not a plain"),
        (lambda at: qemu_img("create", "-fvmdk", at / "1.qcow2", SIZE), "not a plain"),
        (lambda at: qemu_img("create", "-fqcow2", at / "1.qcow2", SIZE * 2), "not a plain"),
        (lambda at: (at / "1.qcow2").symlink_to(at / "0.qcow2"), "not a plain"),
        (lambda at: (at / "0.qcow2").unlink(), "lacks its first layer"),
        (lambda at: (at / "999999999.qcow2").hardlink_to(at / "0.qcow2"), "too many"),
        (lambda at: replace(at / "kernel", b"another"), "not the one in its manifest"),
        (lambda at: replace(at / "modules.cpio", b"", 2**40), "not the one in its manifest"),
        (lambda at: (at / "modules.cpio").unlink(), "not the one in its manifest"),
        (lambda at: replace(at / "manifest.json", b'{"format": 2}'), "newer Hutch"),
        (lambda at: (at / "manifest.json").unlink(), "not of a VM"),
    ],
)
async def test_a_disk_that_hutch_would_not_have_made_is_refused(store, spec, tamper, said):
    await VmBackend(store, "a", None).check(spec)
    tamper(spec.snapshot)
    with pytest.raises(BackendUnavailableError, match=said):
        await VmBackend(store, "a", None).check(spec)


def test_a_backing_path_in_a_header_is_not_followed(host, new_vm, vm):
    vm.files.write("a", "own")
    vm.sleep()
    snapshot = vm.snapshots.create()
    disk = host.home / "store/snapshots" / snapshot.id / "disk"
    # Were it followed, QEMU would fail to open it, or the disk would have no file system.
    qemu_img("create", "-fqcow2", "-u", "-b/usr/bin/true", "-Fraw", disk / "2.qcow2", SIZE)
    with new_vm(snapshot=snapshot.id) as fork:
        assert fork.files.read("a").content == "own"


def test_a_disk_with_no_file_system_says_so_and_a_snapshot_restores_it(vm):
    vm.files.write("a", "kept")
    snapshot = vm.snapshots.create()
    vm.bash("dd if=/dev/zero of=/dev/vda bs=1M count=1 oflag=direct && echo b > /proc/sysrq-trigger", timeout_ms=60_000)
    with pytest.raises(BackendUnavailableError, match="disk could not be mounted"):
        vm.wake()
    vm.snapshots.restore(snapshot)
    assert vm.files.read("a").content == "kept"


async def test_a_boot_that_takes_too_long_is_ended_and_leaves_nothing(store, spec):
    with pytest.raises(BackendUnavailableError, match="did not boot within"):
        await templates.make(store, images.read(spec.snapshot), qemu.Machine("tcg", 256, 1), 0.01)
    assert not [*store.run.iterdir(), *store.scratch.iterdir(), *store.path.glob("vm-templates/*")]


def test_an_image_with_a_damaged_manifest_is_listed_and_can_be_removed(host):
    cached.install(host)
    (folder := host.home / "store/vm-images/damaged").mkdir()
    (folder / "manifest.json").write_text("{")
    listed = {image.name: image.suite for image in host.client.vms.list().images}
    assert (listed["damaged"], listed["test"]) == ("unreadable", "bookworm")
    with pytest.raises(BackendUnavailableError, match="build the image again"):
        host.client.computer(backends=["vm-damaged"])
    host.client.vms.delete("damaged")
    assert not folder.exists()

"""A disk from elsewhere is not trusted. These tests drive the backend itself."""

import subprocess

import pytest
from vm import cached

from hutch.backends.backend import Spec
from hutch.backends.store import Store
from hutch.backends.vm import images, layers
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


def replace(path, data):
    path.unlink()
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("tamper", "said"),
    [
        (lambda at: qemu_img("create", "-fqcow2", f"-odata_file={at}/outside", at / "1.qcow2", SIZE), "not a plain"),
        (lambda at: qemu_img("create", "-fvmdk", at / "1.qcow2", SIZE), "not a plain"),
        (lambda at: qemu_img("create", "-fqcow2", at / "1.qcow2", SIZE * 2), "not a plain"),
        (lambda at: (at / "1.qcow2").symlink_to(at / "0.qcow2"), "not a plain"),
        (lambda at: (at / "0.qcow2").unlink(), "lacks its first layer"),
        (lambda at: replace(at / "kernel", b"another"), "not the one in its manifest"),
        (lambda at: (at / "modules.cpio").unlink(), "not the one in its manifest"),
        (lambda at: replace(at / "manifest.json", b'{"format": 2}'), "newer Hutch"),
        (lambda at: (at / "manifest.json").unlink(), "not of a VM"),
    ],
    ids=["data-file", "format", "size", "symlink", "no-layer", "kernel", "no-modules", "manifest", "no-manifest"],
)
async def test_a_disk_that_hutch_would_not_have_made_is_refused(store, spec, tamper, said):
    await VmBackend(store, "a").check(spec)
    tamper(spec.snapshot)
    with pytest.raises(BackendUnavailableError, match=said):
        await VmBackend(store, "a").check(spec)


def test_a_backing_path_in_a_header_is_not_followed(host, new_vm, vm):
    vm.files.write("a", "own")
    vm.sleep()
    snapshot = vm.snapshots.create()
    disk = host.home / "store/snapshots" / snapshot.id / "disk"
    # Were it followed, QEMU would fail to open it, or the disk would have no file system.
    qemu_img("create", "-fqcow2", "-u", "-b/usr/bin/true", "-Fraw", disk / "2.qcow2", SIZE)
    with new_vm(snapshot=snapshot.id) as fork:
        assert fork.files.read("a").content == "own"

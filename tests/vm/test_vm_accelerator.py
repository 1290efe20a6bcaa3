"""Choosing between KVM and emulation. A file stands in for /dev/kvm, and a function for the boots."""

import pytest
from needs import needs

from hutch.backends.backend import Spec
from hutch.backends.store import Store
from hutch.backends.vm import accelerator, images, qemu, templates
from hutch.backends.vm.backend import VmBackend
from hutch.contract import BackendUnavailableError, Plan


@pytest.fixture
def store(folder, monkeypatch):
    needs("qemu-system-x86_64")
    (folder / "kvm").touch()
    (folder / "kvm").chmod(0o666)
    monkeypatch.setattr(qemu, "KVM", str(folder / "kvm"))
    return Store(folder)


async def boots(store, monkeypatch, working, imported=False):
    """The boots that a new host tries for its first VM, with their time limits, and the accelerator that it takes."""
    tried = []

    async def make(store, image, machine, seconds=templates.BOOT_SECONDS):
        tried.append((machine.accelerator, seconds))
        if machine.accelerator not in working:
            raise BackendUnavailableError("The VM did not boot.")
        path = templates.path_of(store, image, machine)
        path.parent.mkdir(exist_ok=True)
        path.touch()

    monkeypatch.setattr(templates, "make", make)
    images.folder_of(store, "a").mkdir(parents=True, exist_ok=True)
    (manifest := images.folder_of(store, "a") / images.MANIFEST).touch()
    image = images.Image(None, None, "another digest" if imported else images.digest_of(manifest))
    machine = await VmBackend(store, "a", None)._booted(Spec("a", Plan(), store.disks), image)
    return tried, machine.accelerator


PROBE, EMULATED = ("kvm", accelerator.PROBE_SECONDS), ("tcg", templates.BOOT_SECONDS)


async def test_kvm_is_used_once_a_probe_has_booted(store, monkeypatch):
    assert await boots(store, monkeypatch, {"kvm", "tcg"}) == ([PROBE], "kvm")
    assert await boots(store, monkeypatch, {"kvm", "tcg"}) == ([], "kvm")
    assert VmBackend(store, "a", None).state("dev") == (True, "KVM: a probe booted under it")


async def test_a_failed_probe_is_remembered_until_something_changes(store, monkeypatch):
    assert await boots(store, monkeypatch, {"tcg"}) == ([PROBE, EMULATED], "tcg")
    assert await boots(store, monkeypatch, {"tcg"}) == ([], "tcg")
    assert VmBackend(store, "a", None).state("dev")[1].startswith("software emulation: a probe did not boot")
    monkeypatch.setattr(qemu, "stamp", lambda: "another QEMU")
    assert await boots(store, monkeypatch, {"kvm"}) == ([PROBE], "kvm")


async def test_an_image_that_boots_nowhere_is_not_held_against_kvm(store, monkeypatch):
    with pytest.raises(BackendUnavailableError):
        await boots(store, monkeypatch, set())
    assert not accelerator.choose(store).settled


async def test_an_imported_kernel_cannot_take_kvm_away(store, monkeypatch):
    with pytest.raises(BackendUnavailableError, match="HUTCH_VM_ACCEL"):
        await boots(store, monkeypatch, {"tcg"}, imported=True)
    assert not accelerator.choose(store).settled


def test_the_setting_overrides_the_probe_and_never_falls_back(store, folder, monkeypatch):
    accelerator.record(store, works=False)
    for setting in ("tcg", "kvm"):
        monkeypatch.setenv("HUTCH_VM_ACCEL", setting)
        assert accelerator.choose(store).accelerator == setting
    (folder / "kvm").unlink()
    assert VmBackend(store, "a", None).state("dev") == (
        False,
        f"HUTCH_VM_ACCEL is kvm, but this machine has no {folder}/kvm.",
    )
    monkeypatch.setenv("HUTCH_VM_ACCEL", "fast")
    assert "auto, kvm or tcg" in VmBackend(store, "a", None).state("dev")[1]
    monkeypatch.delenv("HUTCH_VM_ACCEL")
    assert accelerator.choose(store).accelerator == "tcg"

"""What a VM is, and what each start gives it."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from hosts import Host, eventually, run
from vm import cached

import hutch
from hutch.contract import BackendUnavailableError


def binding(host, computer):
    ((text,),) = host.query("SELECT binding FROM guests JOIN computers ON id = computer WHERE name = ?", computer.name)
    return json.loads(text)


def test_a_vm_has_its_own_kernel_and_nothing_of_this_machine(host, vm):
    (image,) = [image for image in host.client.vms.list().images if image.name == "test"]
    assert run(vm, "uname -r; ls /sys/class/net; ls /sys/block | grep -v loop").split() == [image.kernel, "lo", "vda"]
    assert binding(host, vm)["image/manifest-digest"] == image.digest
    kinds = {line.split()[2] for line in run(vm, "cat /proc/mounts").splitlines()}
    assert kinds <= {"ext4", "rootfs", "tmpfs", "devtmpfs", "devpts", "proc", "sysfs", "cgroup2"}
    # However it was built, its files have their proper owners, and its links do not lead to where that was.
    assert run(vm, "stat -c %U:%G /etc/shadow /usr/bin/bash; find /etc /usr/bin -lname '*mmdebstrap*'").split() == [
        "root:shadow",
        "root:root",
    ]
    run(vm, "mkdir /mnt/a && mount -t tmpfs none /mnt/a && useradd alice && su alice -c true")
    for attempt in ("cat /proc/1/environ", "echo max > /sys/fs/cgroup/pids.max", "touch /.hutch/a", "ls /dev/vport*"):
        assert vm.bash(attempt, timeout_ms=60_000).status == "failed", attempt


def test_each_start_has_a_new_nonce_fresh_randomness_and_the_right_time(host, vm):
    seen = []
    for _ in range(3):
        vm.wake()
        before = time.time()
        now, *random = run(vm, "date +%s.%N; od -An -N8 -tx8 /dev/urandom; cat /proc/sys/kernel/random/uuid").split()
        assert before - 2 < float(now) < time.time()
        seen += [*random, binding(host, vm)["boot/nonce"]]
        vm.sleep()
    assert len(set(seen)) == 9


def test_a_sleep_keeps_the_whole_disk_even_when_commands_have_wrecked_it(vm):
    run(vm, "echo a > /workspace/a; echo b > /etc/b; echo c > /tmp/c; echo d > /run/d")
    vm.sleep()
    assert run(vm, "cat a /etc/b; ls /tmp/c /run/d 2>/dev/null; true") == "a\nb\n"
    run(vm, "umount -l /tmp /sys && rm -rf /tmp /sys /root /usr/bin && : > /tmp")
    vm.sleep()
    assert vm.files.read("a").content == "a\n"


def test_memory_that_a_vm_frees_goes_back_to_this_machine(host, vm):
    run(vm, "dd if=/dev/zero of=/tmp/a bs=1M count=200")
    (pid,) = host.guest_pids(vm.name)

    def resident_mib():
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) // 256

    full = resident_mib()
    run(vm, "rm /tmp/a")
    eventually(lambda: resident_mib() < full - 50, 90)


def test_qemu_is_confined(each_host):
    cached.install(each_host)
    with each_host.client.computer(backends=[cached.BACKEND]) as vm:
        assert run(vm, "echo up") == "up\n"
        (pid,) = each_host.guest_pids(vm.name)
        status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        assert (status["Seccomp"].strip(), status["NoNewPrivs"].strip(), int(status["CapEff"], 16)) == ("2", "1", 0)
        assert "0" not in status["Uid"].split()
        assert os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net")
        assert not {"home", "root", "proc", "mnt", "var", "tmp"} & set(os.listdir(f"/proc/{pid}/root"))
        layers = [(os.readlink(fd), fd.lstat().st_mode) for fd in Path(f"/proc/{pid}/fd").iterdir()]
        assert {Path(path).name for path, mode in layers if path.endswith(".qcow2") and mode & 0o200} == {"1.qcow2"}
    assert not os.path.exists(f"/proc/{pid}")


def test_a_computer_outlives_its_image_an_upgrade_and_a_damaged_template(own_host, own_vm):
    run(own_vm, "echo kept > a")
    own_vm.sleep()
    assert own_host.cli("vm", "rm", "test").returncode == 0
    with pytest.raises(BackendUnavailableError, match="hutch vm build test"):
        own_host.client.computer(backends=[cached.BACKEND])
    newer = own_host.folder / "newer/hutch"
    shutil.copytree(Path(hutch.__file__).parent, newer)
    (newer / "guest/novelty.py").write_text("")
    own_host.env["PYTHONPATH"] = str(newer.parent)
    (own_host.home / "store/vm-templates").rename(own_host.folder / "shared templates")
    own_host.restart()
    assert run(own_vm, "cat a; ls /.hutch/modules/hutch/guest | grep novelty") == "kept\nnovelty.pyc\n"
    own_vm.sleep()
    (template,) = (own_host.home / "store/vm-templates").iterdir()
    os.truncate(template, template.stat().st_size // 2)
    assert run(own_vm, "cat a") == "kept\n"


def test_the_command_line_lists_images_and_refuses_what_it_cannot_do(host, new_vm):
    listed = host.cli("vm", "ls")
    assert "vm-test" in listed.stdout and ("KVM" in listed.stderr or "software emulation" in listed.stderr)
    assert "test" in [image["name"] for image in json.loads(host.cli("vm", "ls", "--json").stdout)]
    assert host.cli("run", "--backends", "vm-test", "cat; exit 3", input="piped").stdout == "piped"
    for arguments, said in [
        (("rm", "absent"), "no VM image named 'absent'"),
        (("build", "Bad Name"), "name"),
        (("build", "a", "--package", "x;reboot"), "packages"),
        (("build", "a", "--disk", "0"), "diskGiB"),
    ]:
        done = host.cli("vm", *arguments)
        assert done.returncode and said in done.stderr, done.stderr
    with pytest.raises(BackendUnavailableError, match="Lower the plan's `limits`"):
        new_vm(limits={"memory_mib": 2**24})


def test_a_failed_build_says_why_and_spares_the_image_of_that_name(folder):
    (folder / "mmdebstrap").write_text("#!/bin/sh\necho 'I: fetching...'; echo 'E: no package nonesuch'; exit 25\n")
    (folder / "mmdebstrap").chmod(0o755)
    with Host(env={"PATH": f"{folder}:{os.environ['PATH']}"}) as host:
        cached.install(host)
        before, steps = host.client.vms.list().images, []
        with pytest.raises(BackendUnavailableError, match="no package nonesuch"):
            host.client.vms.build("test", packages=["nonesuch"], on_progress=steps.append)
        assert steps == ["fetching Debian", "fetching"]
        assert host.client.vms.list().images == before

"""What programs expect of any Linux machine."""

import os
import platform
import subprocess

import pytest
from hosts import eventually
from images.samples import busybox, entry, link, tar
from images.samples import folder as folder_entry
from needs import needs
from snapshots.trees import sh

from hutch.contract import BackendUnavailableError, InvalidRequestError

LIVE = """
public class Live { public static void main(String[] arguments) {
    byte[][] live = new byte[120 * 16][];
    for (int n = 0; n < 40_000; n++) live[n % live.length] = new byte[65_536];
    System.out.println(Runtime.getRuntime().maxMemory() >> 20);
} }
"""
EXIT_32 = ".globl _start\n_start: mov $1, %eax\nxor %ebx, %ebx\nint $0x80\n"


def test_tmp_has_a_disks_room_and_does_not_last(each_host):
    with each_host.client.computer(limits={"memory_mib": 64}) as computer:
        sh(computer, "fallocate -l 200M /tmp/large && fallocate -l 200M /var/tmp/large && rm /var/tmp/large")
        with computer.snapshots.fork() as fork:
            assert sh(fork, "ls /tmp") == ""
        sh(computer, "chmod 0 /tmp /")
        computer.sleep()
        assert not list(each_host.home.glob("store/disks/*/*/scratch/tmp/large"))
        assert sh(computer, "ls /tmp; stat -c %a /tmp") == "1777\n"


def test_an_images_tmp_and_run_come_back_with_the_folders_made_in_run(each_host, folder):
    own = (
        *(folder_entry("tmp", mode=0o1777), folder_entry("tmp/a", mode=0o750), entry("tmp/a/file", b"image\n")),
        *(folder_entry("run"), folder_entry("run/lock"), folder_entry("run/sshd"), link("run/link", "/tmp/a/file")),
        *(folder_entry("etc"), entry("etc/gitconfig", b"[core]\n")),
    )
    (folder / "root.tar").write_bytes(tar(*busybox(), *own))
    look = "cat /run/link; stat -c %a /tmp/a /run/db; find /run/sshd /run/db /run/lock"
    with each_host.client.computer(image=each_host.client.images.import_(folder / "root.tar").digest) as computer:
        assert sh(computer, "grep -e email -e core /etc/gitconfig") == "\temail = hutch@example.com\n[core]\n"
        sh(computer, "echo mine > /tmp/a/file; mkdir -m 700 /run/db /run/lock/held; touch /run/db/pid")
        with computer.snapshots.fork() as fork:
            assert sh(fork, look) == "image\n750\n700\n/run/sshd\n/run/db\n/run/lock\n"
        sh(computer, "rm -r /run/db; mkdir /run/other")
        computer.sleep()
        assert sh(computer, "cat /run/link; ls /run | grep -v hutch") == "image\nlink\nlock\nother\nsshd\n"


def test_programs_see_the_memory_limit(each_host):
    with each_host.client.computer(limits={"memory_mib": 512}) as computer:
        assert int(sh(computer, "echo $(($(getconf _PHYS_PAGES) * $(getconf PAGESIZE)))")) == 512 << 20
        sh(computer, "python3 -c 'import time; kept = b\"x\" * (100 << 20); time.sleep(600)' > /dev/null 2>&1 &")
        eventually(lambda: int(sh(computer, "free -m").split()[8]) > 100)
        assert sh(computer, "free -m").split()[7] == "512"


def test_java_fits_its_heap_to_the_limit(client):
    if not os.path.exists("/usr/bin/javac"):
        pytest.skip("no JDK is in /usr")
    with client.computer(limits={"memory_mib": 512}) as computer:
        computer.files.write("Live.java", LIVE)
        assert int(sh(computer, "javac Live.java && java Live")) < 512


def test_programs_see_the_processor_limit(client):
    try:
        computer = client.computer(limits={"cpus": 0.9})
    except BackendUnavailableError:
        pytest.skip("this host has no cgroup for processors")
    with computer:
        counts = "nproc; getconf _NPROCESSORS_ONLN; grep -c ^processor /proc/cpuinfo; lscpu -p | grep -vc '#'"
        assert sh(computer, counts).split() == ["1"] * 4


def test_sys_has_only_the_processors(computer):
    assert sh(computer, "echo /sys/*/*/*; touch /sys/x 2>/dev/null; ls /sys") == "/sys/devices/system/cpu\ndevices\n"
    assert "CPU(s):" in sh(computer, "lscpu")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="for x86")
def test_a_32_bit_program_is_told_why_it_ends(computer, folder):
    needs("as", "ld")
    build = "as --32 -o exit.o && ld -m elf_i386 -o exit exit.o"
    subprocess.run(build, shell=True, input=EXIT_32.encode(), cwd=folder, check=True)
    computer.files.write_bytes("exit", (folder / "exit").read_bytes())
    output = computer.bash("chmod +x exit; ./exit").output
    assert "32-bit" in output.stderr or "Exec format" in output.stderr  # The second is from a kernel that has none.


def test_a_plan_extends_the_images_variables(host):
    values = {"PATH": "/opt/x/bin:$PATH", "B": "${HOME}s $UNSET$ $1 ${ é"}
    with host.client.computer(extend_env=values) as computer, host.client.computer() as plain:
        assert sh(computer, 'echo "$PATH"') == "/opt/x/bin:" + sh(plain, 'echo "$PATH"')
        assert sh(computer, 'echo "$B"') == "/roots $ $1 ${ é\n"
    with pytest.raises(InvalidRequestError, match="in both"):
        host.client.computer(env=values, extend_env=values)
    assert "--extend-env" in host.cli("create", "as-typed", "--env", "PATH=/opt/x/bin:$PATH").stderr
    assert "extendEnv" in host.client.get("as-typed").bash("ls").output.stderr
    host.client.get("as-typed").delete()

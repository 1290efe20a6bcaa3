"""The set-up stage makes the mounts that an old bubblewrap cannot, and leaves nothing of its powers behind."""

import contextlib
import marshal
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from hosts import Host, denying, eventually, run
from images import samples
from local.attached import Attached
from needs import lacking, needs_root

from hutch.backends.isolation import probes, stage
from hutch.backends.store import Store
from hutch.contract import BackendUnavailableError

_SIZES = (
    "for place in /tmp /dev/shm /run; do echo $(($(stat -fc '%b * %S' $place) >> 20)) $(stat -c '%a %u' $place); done"
)


def check_images_and_forks(host, folder):
    (folder / "root.tar").write_bytes(samples.tar(*samples.busybox(), samples.entry("old/file")))
    image = host.client.images.import_(folder / "root.tar")
    for plan, place in (({}, "/workspace"), ({"image": image.digest}, "")):
        with host.client.computer(limits={"memoryMiB": 256}, **plan) as computer:
            assert computer.exec(_SIZES).output.stdout.endswith(" 1777 0\n64 1777 0\n64 755 0\n")  # /tmp is on disk.
            computer.exec(f"mkdir -p {place}/old; touch {place}/old/file")
            with computer.snapshots.fork() as fork:
                script = f"rm -r {place}/old && mkdir {place}/old && ls {place}/old && stat -fc %T {place}/old"
                assert fork.exec(script).output.stdout in ("overlayfs\n", "UNKNOWN\n")
                assert " overlay " in fork.exec("cat /proc/mounts").output.stdout


def test_images_forks_and_sizes_on_an_old_bubblewrap(old_bubblewrap_host, folder):
    check_images_and_forks(old_bubblewrap_host, folder)


def test_attaching_on_an_old_bubblewrap(old_bubblewrap_host):
    with old_bubblewrap_host.client.computer() as computer, Attached(old_bubblewrap_host, computer) as attached:
        assert run(computer, _SIZES, backend=attached.id) == "8192 1777 0\n8192 1777 0\n1024 1777 0\n"


def test_bubblewrap_makes_the_mounts_where_the_stage_is_denied(folder):
    if [int(number) for number in probes.bubblewrap_version().split(".")] < [0, 11]:
        lacking("the installed bubblewrap is before 0.11, so no test covers a new one")
    host = Host(ordinary_user=True)
    host.prefix += denying(setns="EPERM", clone3="ENOSYS")
    with host:
        check_images_and_forks(host, folder)


def test_a_home_whose_path_has_what_divides_mount_options(folder):
    with Host(home=folder / "a,b:c\\ é") as host:
        check_images_and_forks(host, folder)


def test_the_stage_is_started_again_and_ends_with_its_host(own_host):
    def stages():
        children = subprocess.run(["pgrep", "-fP", str(own_host.process.pid), "set_up.py"], capture_output=True)
        return [int(pid) for pid in children.stdout.split()]

    def has_ended(pid):
        return not Path(f"/proc/{pid}/exe").exists()

    computer = own_host.client.computer("dev", network={"allow": ["example.com"]})
    run(computer, "true")
    (first,) = stages()
    os.kill(first, signal.SIGKILL)
    eventually(lambda: has_ended(first))
    computer.sleep()
    assert "mounts" not in run(computer, "cut -d' ' -f5 /proc/self/mountinfo")
    assert own_host.folder.name not in Path("/proc/self/mountinfo").read_text()
    (second,) = stages()
    own_host.kill()
    eventually(lambda: has_ended(second))


def test_the_stage_reports_any_fault_in_place_of_a_traceback(folder):
    """Printing one imports modules, which in a sandbox's mounts would be the sandbox's own."""
    with contextlib.closing(Store(folder)) as store, pytest.raises(BackendUnavailableError, match="TypeError"):
        stage.of(store)._do(os.getpid(), (), marshal.dumps({"writable": (), "unknown": 1}))


def test_root_is_told_when_bubblewrap_is_out_of_reach(folder):
    needs_root("for a host that runs as root")
    (folder / "private").mkdir(0o700)
    shutil.copy(shutil.which("bwrap"), folder / "private")
    refused = pytest.raises(BackendUnavailableError, match="where every user can run it")
    with Host(env={"PATH": f"{folder}/private:{os.environ['PATH']}"}) as host, refused:
        host.client.computer("dev").bash("true")


def test_the_probes_where_all_works(folder):
    store = Store(folder)
    try:
        assert (probes.stage_fault(store), probes.overlay_fault(store)) == (None, None)
        assert probes.keeps_capabilities(store)
        (folder / "file").write_text("data")
        reflink = subprocess.run(["cp", "--reflink=always", "file", "copy"], cwd=folder, capture_output=True)
        assert probes.copies_share_blocks(store) == (reflink.returncode == 0)
        assert not list(store.scratch.iterdir())
    finally:
        store.close()

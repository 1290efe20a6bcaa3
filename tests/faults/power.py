"""Power cuts under a storm's work. As root, from the tests folder: `python -m faults.power --cuts 200`.

The home is on an ext4 image of its own. A cut shuts that file system down without writing its log, so that it keeps
only what had reached its disk, and kills the host and all that it started. As a control, a file is written and not
synced just before each cut. The disk itself is taken to be honest: it loses nothing that it was given.
"""

import argparse
import contextlib
import ctypes
import fcntl
import json
import os
import signal
import struct
import subprocess
from pathlib import Path

from faults import harness, leaks, strikes, work
from hosts import eventually, scratch

from hutch.backends import processes

_EXT4_IOC_SHUTDOWN = 0x8004587D
_NOLOGFLUSH = 2
_CLONE_NEWNS = 0x20000
_PR_SET_CHILD_SUBREAPER = 36
_CONTROL = b"not synced\n" * 1000


class Disk:
    def __init__(self, folder):
        self.image, self.path = folder / "disk.img", folder / "disk"
        self.path.mkdir()
        subprocess.run(
            ["mkfs.ext4", "-q", "-E", "lazy_journal_init", self.image, "1G"], check=True, capture_output=True
        )

    def mount(self):
        # Otherwise ext4 makes up for a program that renames a file without having synced it.
        subprocess.run(["mount", "-o", "loop,noauto_da_alloc", self.image, self.path], check=True)

    def unmount(self):
        subprocess.run(["umount", "--lazy", self.path], check=True)
        eventually(lambda: not subprocess.check_output(["losetup", "--associated", self.image]), 60)

    def shut_down(self):
        fd = os.open(self.path, os.O_RDONLY)
        try:
            device = os.fstat(fd).st_dev
            backing = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/loop/backing_file")
            if backing.read_text().strip() != str(self.image):
                raise RuntimeError(f"{self.path} is not on {self.image}")
            fcntl.ioctl(fd, _EXT4_IOC_SHUTDOWN, struct.pack("I", _NOLOGFLUSH))
        finally:
            os.close(fd)


def _kill_descendants():
    """Again until none is left, since one may fork just after it was listed."""
    while names := leaks.names_below(os.getpid()):
        for name in names:
            with contextlib.suppress(ProcessLookupError):
                if processes.is_alive(name):
                    os.kill(processes.pid_of(name), signal.SIGKILL)


def cut_power(cuts, seed, only=None):
    """Returns counts of cuts, of controls that were lost, and of the work that was checked."""
    lost, kinds = [], {kind: every for kind, every in work.KINDS.items() if only in (None, kind.__name__)}

    def cut(storm):
        with strikes.host_down(storm), contextlib.ExitStack() as spans:
            for record in storm.records.values():
                spans.enter_context(record.during(record.losses))
                record.power_cuts = True
            storm.host.process.send_signal(signal.SIGSTOP)  # It must not see the disk fail, or answer after the cut.
            os.waitid(os.P_PID, storm.host.process.pid, os.WSTOPPED | os.WNOWAIT)
            (control := disk.path / f"control-{len(lost)}").write_bytes(_CONTROL)
            disk.shut_down()
            _kill_descendants()
            storm.host.kill()
            with contextlib.suppress(ChildProcessError):
                while True:
                    os.wait()
            disk.unmount()
            disk.mount()
            lost.append(not control.exists() or control.read_bytes() != _CONTROL)

    with scratch() as folder:
        disk = Disk(folder)
        disk.mount()
        try:
            struck, done = harness.weather(
                seed, cuts, strikes={cut: 1}, steps_between=(5, 60), kinds=kinds, home=disk.path / "home"
            )
        finally:
            disk.unmount()
    return {"cuts": struck.total(), "controls lost": sum(lost), **dict(sorted(done.items()))}


def _keep_mounts_private():
    """Another program's mount namespace could otherwise take a copy of the mount, and keep the dead disk open."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS):
        raise OSError(ctypes.get_errno(), "cannot make a mount namespace")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)


def _adopt_orphans():
    """So that a cut finds those too. bubblewrap's child waits for ever if its parent is killed before they have met."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "cannot adopt orphans")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cuts", type=int, default=10)
    parser.add_argument("--only", choices=[kind.__name__ for kind in work.KINDS], help="do just this kind of work")
    arguments = parser.parse_args()
    _keep_mounts_private()
    _adopt_orphans()
    print(json.dumps(cut_power(**vars(arguments))))

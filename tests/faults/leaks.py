"""What a host may have left on the machine."""

import contextlib
import json
import os
from pathlib import Path

from hosts import descendants, eventually

from hutch.backends import processes


def live_guests(host, name):
    """By their whole identity, so that a storm never kills a stranger that has got a guest's pid."""
    rows = host.query("SELECT identity FROM guests JOIN computers ON id = computer WHERE name = ?", name)
    names = [json.loads(identity)["process"] for (identity,) in rows]
    return [processes.pid_of(process) for process in names if processes.is_alive(process)]


def names_below(pid):
    return list(filter(None, map(processes.name_of, descendants(pid))))


def processes_of(host, mark):
    """Those that inherited the host's environment, or that have a folder of its home mounted."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            mounts, environment = (process / "mountinfo").read_bytes(), (process / "environ").read_bytes()
            if f"{host.folder.name}/".encode() in mounts or mark.encode() in environment:
                found.append(((process / "stat").read_bytes()[:50], (process / "cmdline").read_bytes()))
    return found


def check(host, mark):
    def descriptors():
        return len(os.listdir(f"/proc/{host.process.pid}/fd"))

    for info in host.client.computers():
        host.client.get(info.name).sleep()
    used = descriptors()
    host.stop()
    with contextlib.suppress(AssertionError):
        eventually(lambda: not processes_of(host, mark), 150)  # A VM whose host died as it started waits for 120 s.
    assert not (left := processes_of(host, mark)), f"processes were left: {left}"
    assert host.folder.name not in Path("/proc/self/mountinfo").read_text()
    assert host.query("SELECT * FROM guests") == host.query("SELECT * FROM commands WHERE status = 'running'") == []
    assert host.query("PRAGMA integrity_check") == [("ok",)]
    host.start()
    # A new host has yet to open those of its spare guest and its set-up stage, and two for each fork server.
    assert used <= descriptors() + 10, "the host held descriptors for guests that had gone"
    eventually(lambda: not list((host.home / "store/run").iterdir()))

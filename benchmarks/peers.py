"""Hutch beside bare bubblewrap, podman, gVisor and SWE-ReX, in turns. It draws docs/peers.svg if given `--chart`.

Run it as root, with Debian's podman, runc, runsc and busybox-static, and `swe-rex` in this environment or on PATH.
A peer that is missing is left out. docs/benchmarks.md says where the work differs.
"""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import chart
from measure import BARE_BWRAP, QUICK, medians, ratio, report, running_host, scratch, spawn

CONTENT = "x" * 4096
WRITE, READ = "cat > /tmp/f", "cat /tmp/f"


class Peer(NamedTuple):
    create: object
    """From nothing to a command's output."""
    warm: object
    files: object
    """A 4 KiB write and a read."""


def by_exec(create, enter):
    """A peer that is driven by its command line. `enter` runs a program in a sandbox that is kept up."""
    write, read = spawn(*enter, "sh", "-c", WRITE, input=CONTENT.encode()), spawn(*enter, "sh", "-c", READ)
    return Peer(spawn(*create, "echo"), spawn(*enter, "sh", "-c", "true"), lambda: (write(), read()))


@contextlib.contextmanager
def hutch(_):
    with running_host() as client:
        computer, made = client.computer("bench"), []

        def create():
            made.append(client.computer())
            made[-1].exec("echo")

        yield Peer(
            create,
            lambda: computer.bash("true"),
            lambda: (computer.files.write("f", CONTENT), computer.files.read("f")),
        )


@contextlib.contextmanager
def bubblewrap(folder):
    yield by_exec(BARE_BWRAP[:-1], [*BARE_BWRAP[:-1], "--bind", folder, "/tmp"])


def root_in(folder):
    root = Path(folder, "root")
    for name in ("bin", "tmp", "proc", "dev", "sys", "etc"):
        (root / name).mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), root / "bin")
    for name in ("sh", "cat", "echo", "sleep"):
        (root / "bin" / name).symlink_to("busybox")
    return root


def podman_in(folder, driver):
    """The start of a command line that keeps all of podman's state in this folder."""
    places = ["--root", f"{folder}/a", "--runroot", f"{folder}/b", "--tmpdir", f"{folder}/c"]
    settings = ["--cgroup-manager", "cgroupfs", "--events-backend", "none", "--runtime", "runc"]
    return ["podman", *places, "--storage-driver", driver, *settings]


def podman_options(root):
    limits = ["--ulimit", "nofile=1024:1024", "--ulimit", "nproc=1024:1024"]
    return ["--rm", "--network", "none", *limits, "--rootfs", f"{root}:O"]


@contextlib.contextmanager
def podman(folder):
    base, options = podman_in(folder, "vfs"), podman_options(root_in(folder))
    spawn(*base, "run", "-d", "--name", "kept", *options, "sleep", "3600")()
    try:
        yield by_exec([*base, "run", *options], [*base, "exec", "-i", "kept"])
    finally:
        spawn(*base, "rm", "-f", "-t0", "kept")()


@contextlib.contextmanager
def gvisor(folder):
    base, root = ["runsc", f"--root={folder}/state", "--network=none", "--ignore-cgroups"], root_in(folder)
    process = {"args": ["sleep", "3600"], "cwd": "/", "env": ["PATH=/bin"]}
    Path(folder, "config.json").write_text(
        json.dumps({"ociVersion": "1.0.0", "root": {"path": str(root)}, "process": process})
    )
    spawn(*base, "run", "--detach", "--bundle", folder, "kept", stdin=subprocess.DEVNULL)()
    try:
        yield by_exec([*base, "do", "-root", root, "-cwd", "/"], [*base, "exec", "kept"])
    finally:
        spawn(*base, "delete", "--force", "kept")()
        subprocess.run(["umount", f"{folder}/state/null-netns"], stderr=subprocess.DEVNULL)


@contextlib.contextmanager
def swerex_server():
    """Yields a function that posts to it. It is given its host, since its default is every interface."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    argv = ["swerex-remote", "--host", "127.0.0.1", "--port", str(port), "--auth-token", token := os.urandom(16).hex()]
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def post(route, **body):
        connection.request("POST", route, json.dumps(body), {"X-API-Key": token, "Content-Type": "application/json"})
        response = connection.getresponse()
        assert (response.read(), response.status)[1] == 200

    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not connection.sock:
                with contextlib.suppress(ConnectionRefusedError):
                    connection.connect()
                time.sleep(0.002)
            yield post, connection
        finally:
            connection.close()
            server.kill()


@contextlib.contextmanager
def swerex(folder):
    def create():
        with swerex_server() as (post, _):
            post("/execute", command=["echo"])

    with swerex_server() as (post, connection):

        def ask(route, **body):
            try:
                post(route, **body)
            except ConnectionError:  # It closes a connection that has been idle for five seconds.
                connection.close()
                post(route, **body)

        yield Peer(
            create,
            lambda: ask("/execute", command=["bash", "-c", "true"]),
            lambda: (ask("/write_file", path=f"{folder}/f", content=CONTENT), ask("/read_file", path=f"{folder}/f")),
        )


PEERS = {
    "Hutch": (hutch, []),
    "bare bubblewrap": (bubblewrap, []),
    "gVisor": (gvisor, ["runsc", "busybox"]),
    "podman": (podman, ["podman", "runc", "busybox"]),
    "SWE-ReX": (swerex, ["swerex-remote"]),
}
WORKS = {"create": "create to first output", "warm": "warm `true`", "files": "4 KiB write and read"}
TARGETS = {("create", "gVisor"): 0.25, ("create", "podman"): 0.25, ("files", "SWE-ReX"): 0.5}
ROUNDS, BURST = (1, 1) if QUICK else (5, 10)


def measure(peers, work):
    """Peers take turns in bursts, one call after another, so that Hutch gets no pause in which to ready a spare."""
    bursts = [[medians(BURST, getattr(peer, work))[0] for peer in peers.values()] for _ in range(ROUNDS)]
    return {name: sorted(column)[ROUNDS // 2] for name, column in zip(peers, zip(*bursts, strict=True), strict=True)}


if __name__ == "__main__":
    os.environ["PATH"] += f":{Path(sys.executable).parent}"
    with contextlib.ExitStack() as stack:
        peers = {}
        for name, (start, programs) in PEERS.items():
            if all(map(shutil.which, programs)) and not (QUICK and programs):
                peers[name] = stack.enter_context(start(stack.enter_context(scratch())))
            else:
                report(name, f"left out; it needs {', '.join(programs)} and a full run")
        results = {title: measure(peers, work) for work, title in WORKS.items()}
    for work, title in WORKS.items():
        for name in list(peers)[1:]:
            ratio(title, results[title]["Hutch"], name, results[title][name], TARGETS.get((work, name)))
    if "--chart" in sys.argv:
        (Path(__file__).parent.parent / "docs/peers.svg").write_text(chart.draw(results))

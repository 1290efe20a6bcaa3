"""Common programs print the same on the machine, in a Computer, and in a fork of that."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from needs import lacking
from programs.jobs import JOBS

_PATH = "/usr/bin:/usr/sbin:/bin:/sbin"


def on_the_machine(script, folder, env):
    env = {"PATH": _PATH, "HOME": str(folder / "home"), "LANG": "C.UTF-8"} | env
    # Its own session, as a command has, and ended with all that it started.
    done = subprocess.run(
        ["timeout", "150", "bash", "-ec", script], cwd=folder / "work", env=env, stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True, umask=0o022,
    )  # fmt: skip
    assert done.returncode == 0, done.stdout
    return done.stdout.replace("\r", "")


def inside(script, computer, env):
    output = computer.bash(f"set -e; exec 2>&1\n{script}", env=env, timeout_ms=150_000).output
    assert output.exit_code == 0, output.stdout + output.stderr
    return output.stdout.replace("\r", "")


def unpacked(name, folder):
    if name == "uv":
        (folder / "uv").mkdir()
        shutil.copy(Path(sys.executable).with_name("uv"), folder / "uv")
        return folder / "uv"
    if not (found := Path(f"/var/tmp/hutch-test-cache-{os.geteuid()}/unpacked-{name}")).exists():
        lacking(f"{name} is not in {found}")
    return found


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", JOBS)
def test_a_program_does_as_it_does_on_the_machine(name, ordinary_host, folder):
    job = JOBS[name]
    if missing := [program for program in job.needs.split() if not shutil.which(program, path=_PATH)]:
        lacking(f"not in /usr: {', '.join(missing)}")
    for made in ("home", "work"):
        (folder / made).mkdir()
    env = {"UNPACKED": str(unpacked(job.unpacked, folder))} if job.unpacked else {}
    on_the_machine(job.before, folder, env)
    expected = on_the_machine(job.script, folder, env)
    assert expected.splitlines()[-1] == job.last, expected

    with ordinary_host.client.computer() as computer:
        if job.unpacked:
            computer.files.upload(env["UNPACKED"], "/opt/unpacked")
            env = {"UNPACKED": "/opt/unpacked"}
        inside(job.before, computer, env)
        with computer.snapshots.fork() as fork:
            assert inside(job.script, computer, env) == expected, "in the Computer"
            assert inside(job.script, fork, env) == expected, "in its fork"

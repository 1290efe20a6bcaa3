"""The command line among pipes that are not as a shell leaves them."""

import os
import select
import subprocess

from hosts import eventually


def test_run_loses_nothing_on_non_blocking_pipes(host):
    (their_input, typing), (printed, their_output) = os.pipe(), os.pipe()
    for fd in (their_input, their_output):
        os.set_blocking(fd, False)
    command = host.command("run", "head -c 1000000 /dev/zero; cat")
    with subprocess.Popen(command, env=host.env, stdin=their_input, stdout=their_output) as running:
        eventually(lambda: not select.select([], [their_output], [], 0)[1] or running.poll() is not None)
        os.write(typing, b"end")
        for fd in (their_input, their_output, typing):
            os.close(fd)
        with open(printed, "rb") as output:
            assert output.read() == bytes(1_000_000) + b"end"
    assert running.returncode == 0


def test_run_says_when_its_output_cannot_be_written(host):
    with open("/dev/full", "wb") as full:
        done = host.cli("run", "echo hi", capture_output=False, stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 125
    assert "No space left" in done.stderr and "Traceback" not in done.stderr


def test_start_tells_of_a_process_that_could_not_start(host, computer):
    done = host.cli("start", computer.name, "--cwd", "/nowhere", "true")
    assert done.returncode == 1
    assert "/nowhere: No such file" in done.stderr

import json
import os
import signal
import subprocess

import pytest
from hosts import eventually, run
from images import samples
from needs import needs


def test_output_and_exit_code_and_nothing_is_left(each_host):
    before = {info.name for info in each_host.client.computers()}
    done = each_host.cli("run", "echo out; echo err >&2; exit 3")
    assert (done.returncode, done.stdout, done.stderr) == (3, "out\n", "err\n")
    assert {info.name for info in each_host.client.computers()} <= before


def test_all_bytes_pass_through_in_both_directions(host):
    data = os.urandom(20_000_000)
    assert host.cli("run", "cat", input=data).stdout.encode(errors="surrogateescape") == data


def test_several_arguments_stay_as_they_are(host):
    assert host.cli("run", "printf", "%s|", "a b", "$HOME", "--flag", "é").stdout == "a b|$HOME|--flag|é|"


def test_a_timeout(host):
    done = host.cli("run", "--timeout", "0.5", "sleep 100")
    assert (done.returncode, done.stderr) == (124, "[hutch: timed out after 500 ms]\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGPIPE])
def test_an_interruption_cancels(host, computer, number):
    command = host.command("run", "-c", computer.name, "while :; do echo line; sleep 0.05; done")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(["env", "--default-signal=INT", *command], env=host.env, **pipes) as running:
        assert running.stdout.readline() == b"line\n"
        running.stdout.close() if number == signal.SIGPIPE else running.send_signal(number)
        assert (running.wait(60), running.stderr.read()) == (128 + number, b"")
    eventually(lambda: computer.commands.list().commands[0].reason == "cancelled")


def test_with_a_folder(host, folder):
    (folder / "a é.txt").write_text("copied")
    assert host.cli("run", "--with", folder, "cat a*; rm a*").stdout == "copied"
    assert (folder / "a é.txt").exists()


def test_with_a_folder_says_if_the_image_starts_elsewhere(host, folder):
    needs("busybox", "skopeo", "umoci")
    samples.layout(host.folder / "elsewhere", samples.tar(*samples.busybox()), WorkingDir="/app")
    host.client.images.import_(host.folder / "elsewhere", name="elsewhere")
    options = "run", "--image", "elsewhere", "--with", folder
    done = host.cli(*options, "pwd")
    assert done.stdout == "/app\n" and "the copy is in /workspace" in done.stderr
    assert host.cli(*options, "--cwd", "/workspace", "true").stderr == ""
    host.client.images.delete("elsewhere")


def test_removing_a_name_that_is_not_there_removes_nothing_and_says_so(host, computer):
    done = host.cli("rm", computer.name, "mistyped")
    assert done.returncode == 1 and "'mistyped', so nothing was removed" in done.stderr
    assert computer.info()


def test_a_lasting_computer(host):
    assert host.cli("create", "by-cli", "-e", "A=b", "--label", "cli=yes").stdout == "by-cli\n"
    assert host.cli("run", "-c", "by-cli", "echo $A > kept").returncode == 0
    assert host.cli("sleep", "by-cli").returncode == 0
    (listed,) = json.loads(host.cli("ls", "--json", "--label", "cli").stdout)
    assert (listed["state"], listed["plan"]["env"]) == ("asleep", {"A": "b"})
    assert "echo $A > kept" in host.cli("history", "by-cli").stdout
    assert run(host.client.get("by-cli"), "cat kept") == "b\n"
    assert "another plan" in host.cli("create", "by-cli").stderr
    assert host.cli("rm", "by-cli", "absent").returncode == 1 and "by-cli" in host.cli("ls").stdout
    assert host.cli("rm", "by-cli").returncode == 0 and "by-cli" not in host.cli("ls").stdout


def test_its_own_failure_is_one_line_and_125(host):
    done = host.cli("run", "-c", "Bad Name", "true")
    assert done.returncode == 125 and done.stderr.count("\n") == 1 and "lower-case" in done.stderr


@pytest.mark.parametrize(
    "words",
    ["run --timeout nan true", "code x 1 --timeout nan", "compose up --timeout nan", "create x --cpus nan"],
)
def test_nan_is_no_amount(host, words):
    refused = host.cli(*words.split())
    assert refused.returncode and "is not a number" in refused.stderr and "Traceback" not in refused.stderr


def test_run_imports_nothing_slow(host, computer):
    imports = host.cli("run", "-c", computer.name, "true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "click" in loaded and not loaded & {"asyncio", "aiohttp", "rich", "ssl", "sqlite3", "hutch.contract.files"}

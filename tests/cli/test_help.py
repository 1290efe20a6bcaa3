"""Finding one's way on the command line."""

import os
import re
import subprocess
import sys

from hosts import Host


def completed(host, *words):
    script = """
        eval "$(hutch completion bash)"
        COMP_WORDS=(hutch "$@") COMP_CWORD=$#
        _hutch_completion hutch
        echo "${COMPREPLY[@]}"
    """
    env = host.env | {"PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}"}
    done = subprocess.run(["bash", "-c", script, "bash", *words], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_bash_completes_commands_and_computers(host, computer):
    for command, end in {"steps": "", "ssh": "", "apply": "", "cp": ":"}.items():
        assert completed(host, command, computer.name[:-1]) == [computer.name + end]
    assert completed(host, "sn") == ["snapshot"]
    for words in (["logs"], ["run", "-c"], ["snapshot", "create"]):
        assert completed(host, *words, computer.name[:-1]) == [computer.name]


def test_completion_starts_no_host():
    with Host() as host:
        host.cli("stop")
        assert completed(host, "rm", "") == []
        assert not (host.home / "host.sock").exists()


def test_the_help_groups_its_commands_and_cuts_no_line_short(host):
    shown = host.cli("--help").stdout
    assert shown.index("Review, undo and fork:") < shown.index("\n  steps ") < shown.index("The host:")
    assert "..." not in shown.partition("Options:")[2]
    listed = re.findall(r"^  [a-z].*", shown, re.MULTILINE)
    assert len(listed) > 30 and all(len(line.split()) > 2 for line in listed)

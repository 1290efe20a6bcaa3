"""Steps as a git bundle, and as a trajectory."""

import json
import os
import subprocess

import pytest
from docker_tasks import run_apart
from hosts import eventually, run
from needs import needs

from hutch.contract import InvalidRequestError

_CHANGES = (
    r"""git init -q; printf '*.o\n.env\n' > .gitignore; echo secret > .env; echo built > x.o; echo kept > forced.o
    git add -f forced.o; mkdir -p 'a b/é' empty; printf 'crlf\r\n' > 'a b/é/text'; printf odd > $'"\xff\n\\'
    ln -s nowhere link; echo 'exit 0' > tool; chmod +x tool; mkfifo pipe; : > nothing
    head -c 700000 /dev/urandom > large; truncate -s 3000001 sparse""",
    "git rm -q --cached forced.o; git add -f x.o",
    "rm -r 'a b' tool link; echo file > 'a b'; mkdir tool; echo in > tool/in; echo plain > link; chmod +x large",
    "printf '.env\nlink\n' > .gitignore; echo now ignored > link; rm nothing",
)
_TREE = "cp -a .git /tmp/$$; export GIT_DIR=/tmp/$$ GIT_WORK_TREE=.; git add -A; git write-tree; rm -rf $GIT_DIR"


def git(folder, *arguments):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.run(["git", *arguments], cwd=folder, env=env, check=True, capture_output=True, text=True).stdout


def test_each_commit_has_the_tree_that_git_itself_would_have_made(host, folder):
    needs("git")
    with host.client.computer(steps=True) as computer:
        trees = [run(computer, f"{change}\n{_TREE}") for change in _CHANGES]
        computer.steps.rewind(1, by="Ada")
        computer.sleep()
        computer.steps.export(folder / "steps.bundle")
        assert computer.info().state == "asleep"
    git(folder, "clone", "-q", "steps.bundle", "clone")
    git(clone := folder / "clone", "fsck", "--strict")
    assert git(clone, "log", "--reverse", "--format=%T").split()[1:] == [it.strip() for it in (*trees, trees[0])]
    assert git(clone, "log", "-1", "--format=%B") == "Step 5: rewind 1\n\nStatus: succeeded\nBy: Ada\n\n"
    assert _CHANGES[0] in git(clone, "log", "-1", "--format=%b", "step-1")
    assert (clone / "a b/é/text").read_bytes() == b"crlf\r\n" and not (clone / ".env").exists()


def test_one_folder_is_exported_after_the_oldest_steps_have_gone(host, folder):
    needs("git")
    with host.client.computer(steps={"keep": 2}) as computer:
        for n in range(1, 5):
            run(computer, f"mkdir -p app; echo {n} > app/value; touch app-{n}")
        done = host.cli("steps", "export", computer.name, str(folder / "app.bundle"), "--folder", "app")
        assert done.returncode == 0, done.stderr
        assert host.cli("steps", "export", computer.name, str(folder / "steps.json")).returncode == 0
        under_a_file = host.cli("steps", "export", computer.name, str(folder / "steps.json/more"))
        assert under_a_file.stderr.startswith(f"Error: {folder}/steps.json: ")
        for options, words in (
            ({"folder": "/etc"}, "do not cover /etc"), ({"format": "zip"}, "zip"),
            ({"format": "atif", "folder": "app"}, "Only a git bundle"),
        ):  # fmt: skip
            with pytest.raises(InvalidRequestError, match=words):
                computer.steps.export(folder / "refused", **options)
    assert sorted(os.listdir(folder)) == ["app.bundle", "steps.json"]
    git(folder, "clone", "-q", "app.bundle", "clone")
    assert [git(folder / "clone", "show", f"step-{n}:value") for n in (2, 3, 4)] == ["2\n", "3\n", "4\n"]
    assert git(folder / "clone", "ls-files") == "value\n"
    steps = json.loads((folder / "steps.json").read_bytes())["steps"]
    assert [(it["step_id"], it["extra"]["hutch"]["number"]) for it in steps] == [(1, 3), (2, 4)]


@pytest.fixture(scope="module")
def trajectory(host, tmp_path_factory):
    with host.client.computer(steps=True) as computer:
        computer.files.write("a", "é\n")
        computer.bash(f"cat a; printf '\\377' >&2; exit 3 # {'long ' * 1000}")
        computer.code.run("print('said', end=''); 6 * 7")
        computer.code.run("1 / 0")
        writer = computer.processes.start("touch built")
        eventually(lambda: computer.processes.get(writer.id).state == "exited")
        computer.files.patch("no patch")
        computer.steps.revert(1)
        computer.steps.export(path := tmp_path_factory.mktemp("steps") / "trajectory.json", format="atif")
    return path


def test_a_trajectory_has_each_request_with_its_result(trajectory):
    steps = json.loads(trajectory.read_bytes())["steps"]
    assert [it["source"] for it in steps] == ["system", *["agent"] * 4, "system", "agent", "agent"]
    calls = [it["tool_calls"][0] for it in steps if it["source"] == "agent"]
    results = [it["observation"]["results"][0]["content"] for it in steps if it["source"] == "agent"]
    assert [it["function_name"] for it in calls] == ["write", "command", "cell", "cell", "patch", "revert"]
    assert calls[0]["arguments"] == {"path": "/workspace/a", "content": "é\n"}
    assert calls[1]["arguments"]["command"].endswith("long " * 1000)
    assert results[:3] == ["succeeded", "é\n\ufffd", "said\n42"] and "ZeroDivisionError" in results[3]
    assert steps[2]["extra"]["hutch"]["exitCode"] == 3 and steps[5]["extra"]["hutch"]["added"] == ["/workspace/built"]


def test_harbors_own_validator_accepts_a_trajectory(trajectory, host, folder):
    assert "is valid" in run_apart(host, folder, "-m", "harbor.utils.trajectory_validator", trajectory)

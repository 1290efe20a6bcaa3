"""`hutch attach`: its folder, its confinement, and how requests find it."""

import contextlib
import json
import re
import shlex
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hosts import eventually, run
from local.attached import Attached
from needs import needs

from hutch.attach import confinement
from hutch.contract import BackendUnavailableError, InvalidRequestError


def refusal(host, computer, folder, *options, env=None):
    done = host.cli("attach", computer.name, "--dir", folder, *options, env=env)
    assert (done.returncode, done.stdout) == (1, "") and "Traceback" not in done.stderr, done.stderr
    return done.stderr


def test_it_is_listed_and_used_only_when_it_is_named(host, computer, attached):
    assert re.fullmatch("local-[a-z2-7]{16}", attached.id)
    assert attached.state() == "asleep"
    attached.run("touch /tmp/there")
    assert run(computer, "ls /tmp") == ""
    listed = json.loads(host.cli("backends", computer.name, "--json").stdout)
    assert [(row["id"], row["state"], row["default"]) for row in listed] == [
        ("container", "awake", True),
        (attached.id, "awake", False),
    ]
    assert f"{attached.folder}, confined" in host.cli("backends", computer.name).stdout
    with pytest.raises(BackendUnavailableError, match=f"nothing was run. It has: container, {attached.id}"):
        computer.bash("touch ran", backend="local-" + "a" * 16)
    assert [record.backend for record in computer.commands.list().commands] == ["container", attached.id]


def test_a_plan_may_name_a_known_id_but_not_first(client, attached):
    with client.computer(backends=["container", attached.id]) as planned:
        assert planned.backends.list().backends[1].state == "unreachable"
        with pytest.raises(BackendUnavailableError, match=f"hutch attach {planned.name}"):
            planned.bash("true", backend=attached.id)
    with pytest.raises(BackendUnavailableError, match="cannot hold"):
        client.computer(backends=[attached.id])
    with pytest.raises(BackendUnavailableError, match="never attached"):
        client.computer(backends=["container", "local-" + "a" * 16])


def test_a_folder_with_files_that_it_did_not_put_there_is_refused(host, client, computer, attached, folder):
    (folder / ".mine").write_text("mine")
    assert "did not put there, such as '.mine'" in refusal(host, computer, folder)
    assert [(path.name, path.read_text()) for path in folder.iterdir()] == [(".mine", "mine")]
    assert "overlaps Hutch's home" in refusal(host, computer, host.folder)
    assert "attached already" in refusal(host, computer, attached.folder)

    first_id = attached.id
    attached.run("mkdir d; echo ours > d/ours")
    assert attached.stop() == 0
    (attached.folder / "d/foreign").touch()
    assert "such as 'd/foreign'" in refusal(host, computer, attached.folder)
    (attached.folder / "d/foreign").unlink()
    with client.computer() as other:
        assert "another Computer" in refusal(host, other, attached.folder)
    attached.start()
    assert (attached.id, attached.run("cat d/ours")) == (first_id, "ours\n")


def test_a_wrong_token_attaches_nothing(host, computer, folder):
    assert "token" in refusal(host, computer, folder / "new", env={"HUTCH_URL": host.url, "HUTCH_TOKEN": "wrong"})
    assert len(computer.backends.list().backends) == 1 and not (folder / "new").exists()


def test_a_token_for_one_computer_attaches_until_it_is_revoked(host, client, computer):
    token = client.tokens.create(computer.name, computers=[computer.name])
    with Attached(host, computer, env={"HUTCH_URL": host.url, "HUTCH_TOKEN": token.token}) as attached:
        assert attached.run("echo ok") == "ok\n"
        client.tokens.revoke(computer.name)
        assert attached.process.wait(30) == 1 and attached.state() == "unreachable"


def test_a_confined_command_has_the_computers_allow_list(host, computer, attached):
    needs("curl")
    fetch = f"curl -sf {host.url}/healthz"
    assert attached.bash(fetch).status == "failed"
    computer.network.allow(f"127.0.0.1:{host.port}")
    assert attached.run(fetch)


def test_commands_are_confined_to_the_folder_and_can_read_what_is_lent(each_host, folder):
    (folder / "lent/bin").mkdir(parents=True)
    (folder / "lent/bin/tool").write_text("#!/bin/sh\necho lent\n")
    (folder / "lent/bin/tool").chmod(0o777)
    (folder / "secret").write_text("secret")
    env = {"PATH": f"{folder}/lent/bin:{each_host.env['PATH']}", "PRIVATE": "private", "CUDA_VISIBLE_DEVICES": "1"}
    with (
        socket.create_server(("127.0.0.1", 0)) as service,
        each_host.client.computer() as computer,
        Attached(each_host, computer, "--lend", folder / "lent", env=env) as attached,
    ):
        assert attached.run("tool; echo $CUDA_VISIBLE_DEVICES$PRIVATE; echo made > here") == "lent\n1\n"
        assert (attached.folder / "here").read_text() == "made\n"
        for forbidden in (
            f"cat {folder}/secret",
            f"ls {each_host.home}",
            f"echo >> {folder}/lent/bin/tool",
            "touch /usr/new",
            f"kill -0 {attached.process.pid}",
            f"echo > /dev/tcp/127.0.0.1/{service.getsockname()[1]}",
        ):
            assert attached.bash(forbidden).status == "failed", forbidden


def test_a_lent_folder_does_not_show_the_home_and_may_not_lie_in_the_attached_one(host, computer, folder):
    with Attached(host, computer, "--lend", host.folder, folder=folder) as attached:
        assert attached.run(f"ls -A {host.home}; test -e {host.log}; mkdir d") == ""
    assert "cannot be lent" in refusal(host, computer, folder, "--lend", folder / "d")


def test_gpus_are_opened_only_if_there_are_any(folder):
    assert confinement.devices([f"{folder}/nvidia*"]) == []
    (folder / "nvidia0").touch()
    assert confinement.devices([f"{folder}/nvidia*"])[:3] == ["--dev-bind", *[f"{folder}/nvidia0"] * 2]


def test_without_a_sandbox_it_does_not_attach(host, computer, folder):
    (folder / "bwrap").write_text("#!/bin/sh\necho 'bwrap: Unknown option --perms' >&2; exit 1\n")
    (folder / "bwrap").chmod(0o755)
    assert "too old" in refusal(host, computer, folder / "new", env={"PATH": f"{folder}:{host.env['PATH']}"})
    assert len(computer.backends.list().backends) == 1
    (folder / "new/mine").touch()
    assert "did not put there" in refusal(host, computer, folder / "new")


def test_unconfined_commands_see_the_machine_and_end_with_it(host, computer, folder):
    (folder / "outside").write_text("outside\n")
    computer.files.write("d/a", "inside\n")
    with Attached(host, computer, "--unconfined") as attached:
        printed = attached.run(f"cat {shlex.quote(str(folder))}/outside a; pwd; echo made > b", cwd="d")
        assert printed == f"outside\ninside\n{attached.folder}/d\n"
        assert computer.files.read("d/b").content == "made\n"
        child = Path("/proc", attached.run("setsid sleep 600 & echo $!").strip(), "cmdline")
        attached.stop(signal.SIGKILL)
        attached.options = ()
        attached.start()  # Confined, so the guest that it finds must go.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            eventually(lambda: not child.read_bytes())
        assert attached.run(f"cat d/b; echo more >> d/b; test ! -e {folder}/outside") == "made\n"


def test_an_unconfined_folder_that_is_replaced_deletes_nothing(host, computer):
    with Attached(host, computer, "--unconfined") as attached:
        attached.run("touch kept")
        shutil.rmtree(attached.folder)
        attached.folder.mkdir()
        with pytest.raises(BackendUnavailableError, match="gone"):
            attached.bash("true")
    assert run(computer, "ls") == "kept\n"


def test_ctrl_c_cancels_what_runs_and_hands_its_changes_back(computer, attached):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(attached.bash, "echo half > half; touch begun; sleep 600")
        eventually((attached.folder / "begun").exists)
        assert attached.stop(signal.SIGINT) == 0
        assert waiting.result().output.status == "cancelled"
    assert (computer.files.read("half").content, attached.state()) == ("half\n", "unreachable")


def test_detaching_or_deleting_on_the_host_ends_it_and_leaves_the_folder(host, computer, attached):
    attached.run("touch kept")
    with pytest.raises(InvalidRequestError, match="not a local backend"):
        computer.backends.detach("container")
    assert attached.id not in host.cli("backends", computer.name, "--detach", attached.id).stdout
    assert attached.process.wait(30) == 1 and "was detached" in attached.said()
    assert not computer.backends.detach(attached.id).detached
    attached.start()
    assert attached.run("ls") == "kept\n"
    computer.delete()
    assert attached.process.wait(30) == 1 and "was deleted" in attached.said()
    assert (attached.folder / "kept").exists()

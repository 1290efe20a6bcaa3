import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
from hosts import eventually
from images import samples
from inspect_ai.util import SandboxEnvironmentSpec, SandboxUnavailableError, SandboxUserUnsupportedError

from hutch.integrations.inspect import HutchPlan, HutchSandboxEnvironment

EXAMPLE = Path(__file__).parents[2] / "examples/inspect_eval.py"
TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import match
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def shell():
    async def solve(state, generate):
        state.output.completion = (await sandbox().exec(["sh", "-c", 'echo "$WORD$(cat given made)"'])).stdout
        return state
    return solve

@task
def words():
    samples = [Sample("", target=f"é{n}!", files={"given": str(n)}, setup="printf ! > made") for n in range(3)]
    return Task(samples, solver=shell(), scorer=match("exact"), sandbox="hutch")
"""


@pytest.fixture
async def sandbox(host, monkeypatch):
    monkeypatch.setenv("HUTCH_HOME", str(host.home))
    environments = await HutchSandboxEnvironment.sample_init("test", HutchPlan(env={"WORD": "planned"}), {})
    yield environments["default"]
    await HutchSandboxEnvironment.sample_cleanup("test", None, environments, False)


def test_evals_find_the_provider_by_its_entry_point_and_leave_nothing(own_host, folder):
    (folder / "words.py").write_text(TASK)
    (folder / "hutch.json").write_text('{"env": {"WORD": "é"}}\r\n', "utf-8-sig")
    program = (
        f"import runpy; runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')\n"
        "import inspect_ai; (log,) = inspect_ai.eval('words.py', model='mockllm/model', display='none')\n"
        "print(log.error or log.results.scores[0].metrics['accuracy'].value)"
    )
    env = {name: value for name, value in own_host.env.items() if not name.endswith("_API_KEY")}
    assert subprocess.check_output([sys.executable, "-c", program], env=env, cwd=folder) == b"accuracy: 1.0\n1.0\n"
    assert own_host.client.computers() == []


async def test_a_plan_reaches_the_computer_and_survives_a_log(sandbox):
    assert (await sandbox.exec(["printenv", "WORD"])).stdout == "planned\n"
    spec = SandboxEnvironmentSpec("hutch", HutchPlan(network={"allow": ["example.com"]}))
    assert {spec} == {SandboxEnvironmentSpec.model_validate_json(spec.model_dump_json())}


async def test_only_the_command_itself_being_unrunnable_is_a_permission_error(sandbox):
    assert (await sandbox.exec(["sh", "-c", "/etc/passwd"])).returncode == 126
    assert (await sandbox.exec(["no-such-program"])).returncode == 127
    with pytest.raises(SandboxUserUnsupportedError, match="imported image"):
        await sandbox.read_file("/etc/passwd", user="nobody")


async def test_cancelling_ends_the_command_and_a_lost_guest_is_no_result(sandbox, host):
    computer = host.client.get(sandbox.computer.name)

    async def sleeper():
        task = asyncio.create_task(sandbox.exec(["sleep", "100"]))
        await asyncio.to_thread(
            eventually, lambda: "running" in [it.status for it in computer.commands.list().commands]
        )
        return task

    (task := await sleeper()).cancel()
    await asyncio.wait([task])
    assert computer.commands.list().commands[0].reason == "cancelled"
    for outage in (computer.sleep, lambda: host.kill_guest(computer.name)):
        task = await sleeper()
        outage()
        with pytest.raises(SandboxUnavailableError):
            await task


async def test_cleanup_deletes_only_what_inspect_made(own_host, monkeypatch, capsys):
    monkeypatch.setenv("HUTCH_HOME", str(own_host.home))
    own_host.client.computer("mine")
    for cleanup, left in ((True, 1), (False, 2)):
        environments = await HutchSandboxEnvironment.sample_init("test", "host", {})
        await environments["default"]._client.close()
        await HutchSandboxEnvironment.task_cleanup("test", "host", cleanup)
        assert len(own_host.client.computers()) == left
    assert "hutch shell tmp-" in capsys.readouterr().out
    assert own_host.query("SELECT * FROM owned") == [], "what is kept outlasts the eval's process"
    await HutchSandboxEnvironment.cli_cleanup(None)
    assert [info.name for info in own_host.client.computers()] == ["mine"]


async def test_files_and_commands_share_the_images_working_folder(host, folder, monkeypatch):
    monkeypatch.setenv("HUTCH_HOME", str(host.home))
    samples.layout(folder / "image", samples.tar(*samples.busybox()), WorkingDir="/app")
    host.client.images.import_(folder / "image", name="in-app")
    environments = await HutchSandboxEnvironment.sample_init("test", "in-app", {})
    try:
        sandbox = environments["default"]
        await sandbox.write_file("sub/given", "text")
        assert (await sandbox.exec(["cp", "sub/given", "made"])).success
        assert await sandbox.read_file("made") == await sandbox.read_file("/app/made") == "text"
        assert (await sandbox.exec(["pwd"], cwd="sub")).stdout == "/app/sub\n"
    finally:
        await HutchSandboxEnvironment.sample_cleanup("test", "in-app", environments, False)
        host.client.images.delete("in-app")

"""`--sandbox hutch` on Inspect tasks that were written for Docker."""

import json
import subprocess
import sys

import pytest
from docker_tasks import IMAGE, environment, import_image, write
from inspect_ai.util import SandboxUserUnsupportedError
from needs import needs_root

from hutch.backends import ids
from hutch.contract import InvalidRequestError
from hutch.integrations.inspect import HutchSandboxEnvironment

COMPOSE = """
services:
  web:
    image: $IMAGE
    command: sh -c "mkdir /www; echo ${SAMPLE_METADATA_THE_FLAG} > /www/flag; httpd -f -p 80 -h /www"
    healthcheck: {test: "wget -q -O- localhost/flag", interval: 100ms, retries: 600}
  set-up: {image: $IMAGE, command: "true"}
  agent:
    build: .
    command: tail -f /dev/null
    x-default: true
    depends_on: {web: {condition: service_healthy}, set-up: {condition: service_completed_successfully}}
networks:
  default: {internal: true}
"""
EVALS = """
import json, sys, inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import ComposeConfig, SandboxEnvironmentSpec, sandbox

def model(messages, *_):
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm/model", messages[-1].text)
    else:
        output = ModelOutput.for_tool_call("mockllm/model", "bash", {"command": messages[0].text})
    output.usage = ModelUsage()  # Otherwise a tokenizer would be downloaded, to count.
    return output

@scorer(metrics=[])
def seen():
    async def score(state, target):
        beside = await sandbox("web").read_file("/beside") if state.metadata else ""
        return Score(value=0, answer=state.output.completion.strip() + beside)
    return score

config = ComposeConfig(services={"default": {"image": sys.argv[1], "command": "sleep 600", "working_dir": "/etc"}})
samples = [
    *[Sample("wget -q -O- web/flag; cat given", metadata={"the flag": flag}, files={"given": "+", "web:/beside": "!"},
             sandbox=("docker", "env/compose.yaml")) for flag in ("one", "two")],
    Sample("pwd", sandbox=("docker", "env/Dockerfile")),
    Sample("pwd", sandbox=SandboxEnvironmentSpec("docker", config)),
]
task = inspect_ai.Task(samples, solver=[use_tools(bash()), generate()], scorer=seen(), sandbox="docker")
(log,) = inspect_ai.eval(task, sandbox="hutch", model=get_model("mockllm/model", custom_outputs=model), display="none")
print(json.dumps(log.error.traceback if log.error else [it.scores["seen"].answer for it in log.samples]))
"""


@pytest.mark.timeout(400)
def test_compose_files_dockerfiles_and_configs_run_and_leave_nothing(own_host, folder):
    write(folder, {"env/compose.yaml": COMPOSE, "env/Dockerfile": "FROM $IMAGE\nWORKDIR /app"})
    import_image(own_host)
    said = subprocess.check_output([sys.executable, "-c", EVALS, IMAGE], env=environment(own_host, folder), cwd=folder)
    assert json.loads(said) == ["one\n+!", "two\n+!", "/app", "/etc"]
    assert own_host.client.computers() == []


def lone_service(host, folder, monkeypatch, **keys):
    monkeypatch.setenv("HUTCH_HOME", str(host.home))
    service = {"image": IMAGE, "command": "sleep 600", "network_mode": "none", **keys}
    write(folder, {"compose.yaml": json.dumps({"services": {"default": service}})})
    import_image(host)
    return str(folder / "compose.yaml")


async def test_what_cannot_be_given_is_refused_before_any_sample(host, folder, monkeypatch):
    config = lone_service(host, folder, monkeypatch, privileged=True)
    with pytest.raises(InvalidRequestError, match=r"(?s)privileged.*set HUTCH_EVAL_IGNORE="):
        await HutchSandboxEnvironment.task_init("test", config)
    monkeypatch.setenv("HUTCH_EVAL_IGNORE", "privileged")
    await HutchSandboxEnvironment.task_init("test", config)


async def test_a_services_user_is_the_default_and_a_kept_project_is_cleaned_up(own_host, folder, monkeypatch, capsys):
    if not ids.has_subordinates():
        pytest.skip("needs subordinate ids")
    config = lone_service(own_host, folder, monkeypatch, user="nobody")
    sandbox = (await HutchSandboxEnvironment.sample_init("test", config, {}))["default"]
    await sandbox.write_file("/roots", "root's", user="root")
    await sandbox.write_file("/tmp/own", "own")
    assert (await sandbox.exec(["stat", "-c", "%U", "/roots", "/tmp/own"])).stdout == "root\nnobody\n"
    assert (await sandbox.exec(["chmod", "600", "/roots"], user="root")).success
    with pytest.raises(PermissionError):
        await sandbox.read_file("/roots")
    with pytest.raises(SandboxUserUnsupportedError, match="ghost"):
        await sandbox.exec(["true"], user="ghost")

    await sandbox._client.close()
    await HutchSandboxEnvironment.task_cleanup("test", config, False)
    assert f"hutch shell {sandbox.computer.name}" in capsys.readouterr().out
    assert own_host.query("SELECT * FROM owned") == []
    await HutchSandboxEnvironment.cli_cleanup(sandbox.computer.name)
    assert own_host.client.computers() == []


async def test_a_faked_user_is_refused_unless_it_is_told_to_go_on(ordinary_host, folder, monkeypatch):
    needs_root("to run a host that has no subordinate ids")
    config = lone_service(ordinary_host, folder, monkeypatch, user="nobody")
    with pytest.raises(SandboxUserUnsupportedError, match=r"user nobody.*subordinate ids.*VM"):
        await HutchSandboxEnvironment.sample_init("faked", config, {})
    assert ordinary_host.client.computers(label="inspect-task=faked") == []

    monkeypatch.setenv("HUTCH_EVAL_FAKE_USERS", "1")
    environments = await HutchSandboxEnvironment.sample_init("faked", config, {})
    try:
        assert (await environments["default"].exec(["whoami"])).stdout == "nobody\n"
    finally:
        await HutchSandboxEnvironment.sample_cleanup("faked", config, environments, False)

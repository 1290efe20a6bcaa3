"""mini-swe-agent's own SWE-bench runner and config, with its scripted model."""

import json

import pytest
from docker_tasks import IMAGE, import_image, run_apart, write

SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
DIRECT = """
import json, os, sys
from minisweagent.environments import get_environment

def make(**settings):
    return get_environment({"environment_class": "hutch.integrations.mini_swe_agent.HutchEnvironment", **settings})

def refusal(**settings):
    try:
        make(**settings)
    except ValueError as error:
        return str(error)

os.environ["FORWARDED"] = "é"
environment = make(image=sys.argv[1], forward_env=["FORWARDED", "UNSET"], run_args=["--rm", "-e", "A=$b", "--net=none"])
said = [environment.execute({"command": 'echo "$FORWARDED$A"; pwd'}, cwd="/etc")]
said += [environment.execute({"command": "sleep 60"}, timeout=1)]
said += [environment.computer.network.get().allow, refusal(), refusal(image=sys.argv[1], run_args=["--privileged"])]
environment.cleanup()
print(json.dumps(said))
"""


@pytest.mark.timeout(400)
def test_the_swebench_runner_gets_each_instances_image_and_a_prediction(own_host, folder):
    commands = [
        "pwd; echo $PAGER >&2; echo last; exit 3",
        f"{SUBMIT}; false",
        "echo fix > patch",
        f"{SUBMIT}; cat patch",
    ]
    outputs = [{"role": "assistant", "content": "", "extra": {"actions": [{"command": it}]}} for it in commands]
    model = {"model_class": "deterministic", "model_name": "scripted", "cost_per_call": 0, "outputs": outputs}
    instance = {"instance_id": "an__instance-1", "problem_statement": "Fix it."}
    write(folder, {"data/test.jsonl": json.dumps(instance), "model.yaml": json.dumps({"model": model})})
    import_image(own_host)
    run_apart(
        own_host, folder, "-m", "hutch.integrations.mini_swe_agent", "swebench", "--subset", "data", "--split", "test",
        "-c", "swebench.yaml", "-c", "model.yaml", "-o", "out",
    )  # fmt: skip
    assert json.loads((folder / "out/preds.json").read_text())["an__instance-1"]["model_patch"] == "fix\n"
    messages = json.loads(next(folder.glob("out/*/*.traj.json")).read_text())["messages"]
    assert (messages[3]["extra"]["raw_output"], messages[3]["extra"]["returncode"]) == ("/testbed\ncat\nlast\n", 3)

    ran, late, allow, no_image, flag = json.loads(run_apart(own_host, folder, "-c", DIRECT, IMAGE).splitlines()[-1])
    assert ran == {"output": "é$b\n/etc\n", "returncode": 0, "exception_info": ""}
    assert late["returncode"] == -1 and "timed out after 1 seconds" in late["exception_info"]
    assert allow == [] and "python -m hutch.integrations.mini_swe_agent" in no_image and "--privileged" in flag
    assert own_host.client.computers() == []

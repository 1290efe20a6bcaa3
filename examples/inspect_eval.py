"""An Inspect AI task whose `bash` tool runs in a Computer. It needs the `inspect` extra.

Run as a program, it uses a mock model. For a real one: inspect eval examples/inspect_eval.py --model PROVIDER/MODEL
"""

from inspect_ai import Task, eval, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash


@task
def count_lines():
    sample = Sample("How many lines does poem.txt have?", target="3", files={"poem.txt": "one\ntwo\nthree\n"})
    return Task([sample], solver=[use_tools(bash(timeout=60)), generate()], scorer=includes(), sandbox="hutch")


def mock_model(messages, *_):
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mock", messages[-1].text)
    else:
        output = ModelOutput.for_tool_call("mock", "bash", {"command": "wc -l < poem.txt"})
    output.usage = ModelUsage()  # Or Inspect would download a tokenizer to count with.
    return output


if __name__ == "__main__":
    (log,) = eval(count_lines(), model=get_model("mockllm/model", custom_outputs=mock_model), display="none")
    print(log.error or f"accuracy: {log.results.scores[0].metrics['accuracy'].value}")

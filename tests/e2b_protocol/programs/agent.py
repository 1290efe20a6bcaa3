"""A smolagents agent whose model is a script."""

import os

from smolagents import ChatMessage, CodeAgent, Model

assert os.environ["E2B_API_URL"].startswith("http://127.0.0.1:")
CELLS = ["import os\nbase = 6\nprint(os.environ['E2B_SANDBOX'])", "1 / 0", "final_answer(base * 7)"]


class Scripted(Model):
    def generate(self, messages, **_):
        return ChatMessage("assistant", f"<code>\n{CELLS.pop(0)}\n</code>")


with CodeAgent([], Scripted(), executor_type="e2b", verbosity_level=-1) as agent:
    print("answer:", agent.run("Multiply six by seven."))
    first, second, _ = agent.memory.steps[1:]
    assert "true" in first.observations and "ZeroDivisionError" in str(second.error)

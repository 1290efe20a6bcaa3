"""The loop of a tool-using agent. A script stands in for the model, so it needs no API key.

For a real model, make `think` return `anthropic.Anthropic().messages.create(...).model_dump()["content"]`.
"""

import hutch
from hutch.tools import Tools

SCRIPT = [
    ("bash", {"command": "python3 greet.py"}),
    ("edit", {"path": "greet.py", "oldText": "prnt", "newText": "print"}),
    ("bash", {"command": "python3 greet.py"}),
]


def think(messages, tools):
    turn = len(messages) // 2
    if turn == len(SCRIPT):
        return [{"type": "text", "text": "Fixed."}]
    name, arguments = SCRIPT[turn]
    return [{"type": "tool_use", "id": f"toolu_{turn}", "name": name, "input": arguments}]


with hutch.connect() as client, client.computer() as computer:
    computer.files.write("greet.py", "prnt('hello')\n")
    tools = Tools(computer, toolset="coding")
    messages = [{"role": "user", "content": "Make greet.py work."}]
    while True:
        blocks = think(messages, tools.anthropic())
        results = [tools.answer(block) for block in blocks if block["type"] == "tool_use"]
        if not results:
            break
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
        print(*[result["content"] for result in results], sep="\n", end="\n\n")

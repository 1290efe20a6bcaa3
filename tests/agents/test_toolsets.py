"""Every toolset's definitions and answers, held to the official SDKs' types, and the two vendors' own tools."""

import copy
import io
import json
import re
from pathlib import Path

import anthropic.types
import jsonschema
import pydantic
import pytest
from openai.lib._pydantic import _ensure_strict_json_schema
from openai.types import chat, responses
from PIL import Image

import hutch
from hutch.tools import AsyncTools, Tools

TOOLSETS = ("basic", "coding", "anthropic", "openai")


def conforms(value, kind):
    """Validating drops unknown keys, so what comes out must be what went in."""

    def whole(checked):
        if isinstance(checked, dict):
            return {key: whole(item) for key, item in checked.items()}
        return checked if isinstance(checked, str | int | None) else [whole(item) for item in checked]

    adapter = pydantic.TypeAdapter(kind)
    assert whole(adapter.validate_python(value)) == value
    return value


@pytest.mark.parametrize("toolset", TOOLSETS[1:])
def test_definitions_fit_the_sdks_and_strict_mode(computer, toolset):
    tools = Tools(computer, toolset=toolset)
    conforms(tools.anthropic(), list[anthropic.types.ToolUnionParam])
    conforms(tools.openai_responses(), list[responses.ToolParam])
    for tool in conforms(tools.openai(), list[chat.ChatCompletionFunctionToolParam]):
        schema = tool["function"]["parameters"]
        jsonschema.Draft202012Validator.check_schema(schema)
        again = copy.deepcopy(schema)
        assert tool["function"]["strict"] and _ensure_strict_json_schema(again, path=(), root=again) == schema
        assert all(it.keys() <= {"type", "enum", "items", "description"} for it in schema["properties"].values())
    if toolset == "coding":
        assert {it.name for it in Tools(computer).capabilities()} < {it.name for it in tools.capabilities()}
    else:
        own = tools.anthropic() if toolset == "anthropic" else tools.openai_responses()
        assert not any("description" in tool for tool in own)


def test_the_manual_states_each_toolsets_size(computer):
    page = (Path(__file__).parents[2] / "docs/agents.md").read_text()
    for toolset in TOOLSETS:
        tools = Tools(computer, toolset=toolset)
        definitions = tools.openai_responses() if toolset == "openai" else tools.anthropic()
        count, size = re.search(rf"\| `{toolset}` \| (\d+) \| ([\d,]+) \|", page).groups()
        assert int(count) == len(definitions)
        assert int(size.replace(",", "")) == len(json.dumps(definitions, separators=(",", ":")))
    with pytest.raises(ValueError, match="basic, coding"):
        Tools(computer, toolset="codex")


async def test_a_picture_goes_back_in_each_apis_form(host, computer):
    Image.new("RGB", (3, 2)).save(data := io.BytesIO(), "PNG")
    computer.files.write_bytes("a.png", data.getvalue())
    arguments = {"path": "a.png", "offset": None, "limit": None}
    function = {"name": "read", "arguments": json.dumps(arguments)}
    calls = [
        anthropic.types.ToolUseBlock(type="tool_use", id="a", name="read", input=arguments),
        responses.ResponseFunctionToolCall(type="function_call", call_id="b", **function),
        chat.ChatCompletionMessageFunctionToolCall(type="function", id="c", function=function),
    ]
    tools = Tools(computer, toolset="coding")
    block, item, message, pictures = answers = tools.answer_all(calls)
    source = conforms(block, anthropic.types.ToolResultBlockParam)["content"][1]["source"]
    url = f"data:image/png;base64,{source['data']}"
    assert conforms(item, responses.ResponseInputItemParam)["output"][1]["image_url"] == url
    assert "follow" in conforms(message, chat.ChatCompletionToolMessageParam)["content"]
    assert conforms(pictures, chat.ChatCompletionUserMessageParam)["content"][1]["image_url"]["url"] == url
    assert "cannot be shown" in tools.answer(calls[2])["content"]
    async with hutch.connect_async(home=host.home) as client:
        assert await AsyncTools(await client.get(computer.name), toolset="coding").answer_all(calls) == answers


def test_anthropics_bash_and_text_editor(computer):
    tools = Tools(computer, toolset="anthropic")

    def use(name, fails=False, **arguments):
        """Each call is made twice, and must take effect once."""
        block = anthropic.types.ToolUseBlock(type="tool_use", id=json.dumps(arguments), name=name, input=arguments)
        answer = conforms(tools.answer(block), anthropic.types.ToolResultBlockParam)
        assert answer["is_error"] == tools.answer(block)["is_error"] == fails, answer
        return answer["content"]

    def editor(command, path="/workspace/a b/é.txt", **arguments):
        return use("str_replace_based_edit_tool", command=command, path=path, **arguments)

    editor("create", file_text="one\r\ntwo")
    editor("insert", insert_line=0, insert_text="zero\n")
    editor("insert", insert_line=2, insert_text="-- a\n\n")
    editor("insert", insert_line=5, new_str="three")
    editor("str_replace", old_str="two", new_str="two two")
    assert computer.files.read("a b/é.txt").content.rstrip() == "zero\r\none\r\n-- a\r\n\r\ntwo two\r\nthree"
    assert editor("view", view_range=[5, -1]) == "     5\ttwo two\n     6\tthree"
    assert editor("view", view_range=[1, 1]).endswith("[Lines 1-1 of 6. View on with view_range [2, -1].]")
    assert editor("view", "/workspace") == "/workspace:\na b/"
    editor("create", "empty", file_text="")
    editor("insert", "empty", insert_line=0, insert_text="x")
    assert computer.files.read("empty").content == "x\n"
    assert "old_str occurs" in editor("str_replace", old_str="two", fails=True)
    assert "no line 7" in editor("insert", insert_line=7, insert_text="x", fails=True)
    assert "view_range" in editor("view", view_range=[0], fails=True)
    assert "`file_text`" in editor("create", fails=True)
    use("bash", command="cd /tmp; n=$((n + 1))")
    assert use("bash", command="echo $PWD $n") == "/tmp 1\n[exit code 0]"
    use("bash", restart=True)
    assert use("bash", command="echo $PWD $n.") == "/workspace .\n[exit code 0]"


def test_openais_shell_and_apply_patch(computer):
    tools = Tools(computer, toolset="openai")

    def answer(kind, **fields):
        call = kind(id="item", call_id=json.dumps(fields), status="completed", **fields)
        first = conforms(tools.answer(call), responses.ResponseInputItemParam)
        assert tools.answer(call) == first
        return first

    def shell(*commands, **limits):
        return answer(
            responses.ResponseFunctionShellToolCall, type="shell_call", action={"commands": commands, **limits}
        )

    def patch(**operation):
        return answer(responses.ResponseApplyPatchToolCall, type="apply_patch_call", operation=operation)["status"]

    assert patch(type="create_file", path="src/a.py", diff="+def f():\n+    return 1\n") == "completed"
    assert patch(type="update_file", path="src/a.py", diff="@@ def f():\n-    return 1\n+    return 2\n") == "completed"
    assert patch(type="update_file", path="src/a.py", diff="@@\n-absent\n+x\n") == "failed"
    assert shell("cd src && echo x >> a.py", "cat src/a.py; echo no >&2; exit 3")["output"] == [
        {"stdout": "", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}},
        {"stdout": "def f():\n    return 2\nx\n", "stderr": "no\n", "outcome": {"type": "exit", "exit_code": 3}},
    ]
    assert patch(type="delete_file", path="src/a.py") == "completed" and computer.files.list("src").entries == []
    cut = shell("seq 100000", max_output_length=1000)
    assert cut["max_output_length"] == 1000 and len(cut["output"][0]["stdout"]) < 1200
    assert cut["output"][0]["stdout"].endswith("\n100000")
    assert shell("sleep 60", timeout_ms=100)["output"][0]["outcome"] == {"type": "timeout"}
    assert [it["outcome"]["exit_code"] for it in shell("true", "\0")["output"]] == [0, 1]
    assert "empty" in shell()["output"][0]["stderr"]

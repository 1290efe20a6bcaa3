import asyncio
import contextlib
import json
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from anthropic.types import ToolUseBlock
from hosts import eventually, run

import hutch
from hutch import contract
from hutch.tools import AsyncTools, Tools

COUNT = {"command": "echo x >> count; wc -l < count"}


def test_every_shape_defines_every_capability_briefly(computer):
    tools, names = Tools(computer), [capability.name for capability in contract.capabilities()]
    assert [tool["function"]["name"] for tool in tools.openai()] == names
    assert [tool["name"] for tool in tools.openai_responses()] == [tool["name"] for tool in tools.anthropic()] == names
    for tool in tools.anthropic():
        jsonschema.Draft202012Validator.check_schema(tool["input_schema"])
        assert len(tool["description"]) <= 200
        for key, schema in tool["input_schema"]["properties"].items():
            assert "type" in schema and not {"anyOf", "$ref", "pattern"} & schema.keys()
            assert key not in ("requestId", "requestScope", "env", "stdin")
    tools.anthropic()[0]["input_schema"]["properties"].clear()
    assert "command" in tools.anthropic()[0]["input_schema"]["properties"]


def test_each_apis_call_gets_that_apis_answer(computer):
    tools, arguments = Tools(computer), {"command": "echo out; echo err >&2; exit 3", "cwd": None}
    text = "out\n[stderr]\nerr\n[exit code 3]"
    chat = {"id": "a", "type": "function", "function": {"name": "bash", "arguments": json.dumps(arguments)}}
    assert tools.answer(chat) == {"role": "tool", "tool_call_id": "a", "content": text}
    item = {"type": "function_call", "id": "fc", "call_id": "b", "name": "bash", "arguments": json.dumps(arguments)}
    assert tools.answer(item) == {"type": "function_call_output", "call_id": "b", "output": text}
    block = ToolUseBlock(type="tool_use", id="c", name="bash", input=arguments)
    assert tools.answer(block) == {"type": "tool_result", "tool_use_id": "c", "content": text, "is_error": False}
    with pytest.raises(TypeError, match="tool_use"):
        tools.answer({"type": "text", "text": "hello"})


def test_every_tool_answers_in_its_output_schema(computer):
    tools, seen = Tools(computer), set()
    schemas = {capability.name: capability.output for capability in tools.capabilities()}

    def call(name, **arguments):
        result = tools.call(name, arguments, call_id=name)
        assert not result.is_error, result.text
        jsonschema.validate(result.data, schemas[name])
        seen.add(name)
        return result

    call("mkdir", path="a b")
    call("write", path="./a b/é.txt", content='say "one"\n')
    call("edit", path="a b/é.txt", oldText="one", newText="two")
    assert call("read", path="/workspace/a b/é.txt").text == 'say "two"\n'
    call("patch", patch="*** Begin Patch\n*** Add File: new\n+two\n*** End Patch")
    assert [entry["name"] for entry in call("list", path=".").data["entries"]] == ["a b", "new"]
    assert call("glob", path=".", pattern="**/*.txt").data["matches"] == ["/workspace/a b/é.txt"]
    assert len(call("grep", path=".", pattern="two").data["matches"]) == 2
    assert call("bash", command="pwd", cwd="a b").data["output"]["stdout"] == "/workspace/a b\n"
    assert call("exec", command="true").data.keys() == {"status", "output"}
    process = call("start_process", command=f"echo up; sleep 100 #{'x' * 16_000}", port=3000).data["id"]
    assert call("wait_process", id=process, log="up", timeoutMs=60_000).data["reason"] == "log"
    assert call("process_logs", id=process).data["text"] == "up\n"
    assert [found["id"] for found in call("list_processes").data["processes"]] == [process]
    assert len(call("list_processes").text) < 1000
    assert ".localhost:" in call("preview_port", port=3000).text
    assert call("kill_process", id=process).data["signalled"]
    assert seen == schemas.keys()


def test_mistakes_come_back_as_text_that_says_what_to_do(computer):
    tools = Tools(computer, only=["bash", "read", "edit", "patch", "start_process"])
    computer.files.write("twice", "a\na\n")
    for name, arguments, words in [
        ("write", {"path": "x", "content": ""}, "Use one of: bash, read"),
        ("bash", '{"command": "ls', "not JSON"),
        ("bash", "[" * 100_000, "not JSON"),
        ("bash", '["ls"]', "takes an object"),
        ("bash", "", "`command`"),
        ("bash", {"command": 5}, "$.command"),
        ("bash", {"command": "\ud800"}, "invalid_request"),
        ("bash", {"command": "ls", "timeoutMs": "9999999"}, "$.timeoutMs"),
        ("bash", {"command": "ls", "requestId": contract.mint_request_id()}, "no keys but these: command, cwd"),
        ("start_process", {"command": "ls", "requestScope": "theirs"}, "no keys but these"),
        ("read", {"path": "~/.bashrc"}, "not expanded"),
        ("read", {"path": "missing"}, "/workspace/missing does not exist"),
        ("edit", {"path": "twice", "oldText": "a", "newText": "b"}, "edit_ambiguous"),
        ("patch", {"patch": "--- a/twice\n+++ b/twice\n@@\n-c\n+d\n"}, "twice"),
    ]:
        result = tools.call(name, arguments)
        assert result.is_error and words in result.text, result
    assert computer.commands.list().commands == []
    with pytest.raises(ValueError, match="no tool 'shell'"):
        Tools(computer, only=["shell"])
    computer.delete()
    with pytest.raises(contract.ComputerNotFoundError):
        tools.call("bash", COUNT)


def test_tools_have_the_ordinary_budget_on_the_owners_socket(computer):
    long = {"command": "true", "timeoutMs": 120_001}
    assert "the budget is 120000" in Tools(computer).call("bash", long).text
    assert "the budget is 120000" in Tools(computer).call("wait_process", {"id": "any", "timeoutMs": 120_001}).text
    generous = Tools(computer, budget=hutch.Budget(600_000))
    assert generous.call("bash", long).data["status"] == "succeeded"
    assert generous.anthropic()[0]["input_schema"]["properties"]["timeoutMs"]["maximum"] == 600_000
    assert Tools(computer, budget=hutch.Budget(50)).call("bash", {"command": "sleep 5"}).text.endswith("code 124]")


def test_a_replay_takes_effect_once_after_the_caller_and_the_host_restart(own_host):
    calls = [
        ("bash", COUNT),
        ("write", {"path": "file", "content": "first"}),
        ("edit", {"path": "file", "oldText": "first", "newText": "first edited"}),
        ("start_process", {"command": "sleep 100"}),
    ]
    program = (
        "import hutch, hutch.tools; tools = hutch.tools.Tools(hutch.connect().computer('agent'))\n"
        f"for name, arguments in {calls}: print(tools.call(name, arguments, call_id='id ' + name).text)"
    )
    first = subprocess.check_output([sys.executable, "-c", program], env=own_host.env, text=True)
    own_host.restart()
    assert subprocess.check_output([sys.executable, "-c", program], env=own_host.env, text=True) == first
    computer = own_host.client.get("agent")
    assert run(computer, "cat count file") == "x\nfirst edited"
    assert len(computer.processes.list().processes) == 1
    assert computer.call("losses.count").guests == 0  # It was adopted.
    own_host.kill_guest("agent")
    computer.wake()
    own_host.restart()
    assert computer.call("losses.count").guests >= 1


def test_a_call_id_names_one_call_in_its_scope(computer):
    with ThreadPoolExecutor(20) as pool:
        texts = set(pool.map(lambda _: Tools(computer).call("bash", COUNT, call_id="call_0").text, range(20)))
    assert texts == {"1\n[exit code 0]"}
    reused = Tools(computer).call("bash", {"command": "rm count"}, call_id="call_0")
    assert reused.data["error"]["code"] == "request_conflict" and "nothing was done" in reused.text
    assert Tools(computer, scope="another").call("bash", COUNT, call_id="call_0").text.startswith("2")
    assert Tools(computer).call("bash", COUNT).text.startswith("3")


def test_a_replay_after_the_admission_window_runs_nothing(own_host):
    tools = Tools(computer := own_host.client.computer("agent"))
    calls = {"bash": COUNT, "start_process": COUNT, "write": {"path": "count", "content": ""}}
    for name, arguments in calls.items():
        assert not tools.call(name, arguments, call_id=name).is_error
    computer.sleep()
    computer.files.write("count", "untouched")
    own_host.kill()
    with contextlib.closing(sqlite3.connect(own_host.home / "ledger.db")) as db, db:  # As it would be years later.
        old = bytes.fromhex(contract.request_id_from(10**12, bytes(10)).replace("-", ""))
        db.execute("UPDATE request_keys SET request = ?", (old,))
    own_host.start()
    for name, arguments in calls.items():
        result = tools.call(name, arguments, call_id=name)
        assert result.is_error and "not run again" in result.text
    assert computer.files.read("count").content == "untouched"
    computer.delete()
    assert own_host.query("SELECT * FROM request_keys") == []


def test_a_lost_guest_is_told_as_unknown_and_counted(host, computer):
    with ThreadPoolExecutor() as pool:
        result = pool.submit(Tools(computer).call, "bash", {"command": "touch begun; sleep 100", "timeoutMs": 100_000})
        eventually(lambda: computer.bash("test -e begun").status == "succeeded")
        host.kill_guest(computer.name)
        assert result.result().is_error and "may have taken effect" in result.result().text
    computer.wake()
    computer.sleep()
    assert computer.call("losses.count").guests == 1
    computer.wake()
    host.kill_guest(computer.name)
    assert computer.call("losses.count").guests == 2


async def test_async_tools_replay_and_end_an_abandoned_command(host):
    async with hutch.connect_async(home=host.home) as client, client.computer() as computer:
        tools = AsyncTools(computer)
        block = {"type": "tool_use", "id": "one", "name": "bash", "input": COUNT}
        answers = await asyncio.gather(tools.answer(block), tools.answer(block))
        assert [answer["content"] for answer in answers] == ["1\n[exit code 0]"] * 2
        assert (await tools.call("read", {"path": "missing"})).is_error

        async def newest_has(key, value):
            while getattr((await computer.commands.list()).commands[0], key) != value:
                await asyncio.sleep(0.02)

        call = asyncio.create_task(tools.call("bash", {"command": "sleep 100", "timeoutMs": 100_000}))
        await newest_has("status", "running")
        call.cancel()
        await newest_has("reason", "cancelled")

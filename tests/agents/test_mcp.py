import asyncio
import base64
import contextlib
import io
import json
import subprocess

import httpx2
import pytest
from hosts import eventually
from images import samples
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError
from PIL import Image

import hutch
from hutch.integrations.mcp import HutchServer
from hutch.tools import AsyncTools

REPOSITORY = {
    "stats.py": "def median(values):\n    ordered = sorted(values)\n    return ordered[len(ordered) // 2]\n",
    "test_stats.py": (
        "import unittest\nfrom stats import median\n\nclass Median(unittest.TestCase):\n"
        "    def test_odd(self): self.assertEqual(median([3, 1, 2]), 2)\n"
        "    def test_even(self): self.assertEqual(median([4, 1, 3, 2]), 2.5)\n"
    ),
}


def on_stdio(host, *arguments):
    program, *words = host.command("mcp", *arguments)
    return StdioServerParameters(command=program, args=words, env=host.env)


@pytest.fixture(scope="module")
def served(host):
    """The URL and the Authorization header that `hutch mcp --listen` prints."""
    with subprocess.Popen(
        host.command("mcp", "by-http", "--listen", "0"), env=host.env, stderr=subprocess.PIPE
    ) as server:
        try:
            header, address = [server.stderr.readline().decode().strip() for _ in range(2)]
            yield address.split()[-1], dict([header.split(": ")])
        finally:
            server.terminate()
        assert b"Traceback" not in server.stderr.read()
    host.client.get("by-http").delete()


@pytest.mark.parametrize(("transport", "mode"), [("stdio", "legacy"), ("http", "auto")])
async def test_the_official_client_fixes_a_bug_with_the_tools_alone(host, served, transport, mode):
    computer = host.client.computer(f"by-{transport}")
    for name, content in REPOSITORY.items():
        computer.files.write(f"repo/{name}", content)
    async with contextlib.AsyncExitStack() as stack:
        server = on_stdio(host, "by-stdio")
        if transport == "http":
            http = await stack.enter_async_context(httpx2.AsyncClient(headers=served[1], timeout=120))
            server = streamable_http_client(served[0], http_client=http)
        else:
            stack.callback(computer.delete)
        client = await stack.enter_async_context(Client(server, mode=mode))
        hints = {tool.name: tool.annotations for tool in (await client.list_tools()).tools}
        assert hints["grep"].read_only_hint and not hints["grep"].destructive_hint
        assert hints["bash"].destructive_hint and not hints["bash"].read_only_hint
        assert not hints["mkdir"].destructive_hint and not hints["mkdir"].read_only_hint

        async def call(name, **arguments):
            result = await client.call_tool(name, arguments)
            assert not result.is_error and json.loads(result.content[0].text) == result.structured_content
            return result.structured_content

        tests = {"command": "python3 -B -m unittest", "cwd": "repo", "timeoutMs": 60_000}
        assert "FAIL: test_even" in (await call("bash", **tests))["output"]["stderr"]
        (found,) = (await call("grep", path="repo", pattern="def median"))["matches"]
        wrong = (await call("read", path=found["path"]))["content"].splitlines()[-1]
        refused = await client.call_tool("edit", {"path": found["path"], "oldText": "ordered", "newText": "x"})
        assert refused.is_error and "edit_ambiguous" in refused.content[0].text
        right = "    middle = len(ordered) // 2\n    return (ordered[middle] + ordered[~middle]) / 2"
        await call("edit", path=found["path"], oldText=wrong, newText=right)
        passed = await call("bash", **tests)
        assert passed["status"] == "succeeded" and "Ran 2 tests" in passed["output"]["stderr"]


async def test_the_coding_toolset_gives_text_and_pictures(host, computer):
    Image.new("RGB", (3, 2)).save(data := io.BytesIO(), "PNG")
    computer.files.write_bytes("shots/a.png", data.getvalue())
    async with Client(on_stdio(host, computer.name, "--toolset", "coding")) as client:
        assert "Commands start in /workspace." in client.instructions
        hints = {tool.name: tool.annotations for tool in (await client.list_tools()).tools}
        assert hints["read"].read_only_hint and hints["run_code"].destructive_hint
        assert not hints["mkdir"].destructive_hint
        moved = await client.call_tool("bash", {"command": "cd shots"})
        assert moved.content[0].text.startswith("[exit code 0]") and moved.structured_content is None
        _, image = (await client.call_tool("read", {"path": "a.png"})).content
        assert image.mime_type == "image/png" and Image.open(io.BytesIO(base64.b64decode(image.data))).size == (3, 2)
        assert (await client.call_tool("read", {"path": "missing"})).is_error
    assert "can write" in host.cli("mcp", computer.name, "--toolset", "openai", "--read-only").stderr


async def test_the_instructions_and_the_tools_use_the_images_working_folder(host, folder):
    samples.layout(folder / "image", samples.tar(*samples.busybox()), WorkingDir="/app")
    host.client.images.import_(folder / "image", name="mcp-in-app")
    with host.client.computer(image="mcp-in-app") as computer:
        async with Client(on_stdio(host, computer.name, "--toolset", "coding")) as client:

            async def call(name, **arguments):
                return (await client.call_tool(name, arguments)).content[0].text

            assert "Commands start in /app." in client.instructions
            assert await call("write", path="a", content="text") == "Wrote 4 bytes to /app/a"
            assert await call("bash", command="export B=b; cat a") == "text\n[exit code 0]"
            assert await call("grep", pattern="text") == "a:1:text"
            assert (await call("start_process", command="echo $B $PWD", waitFor="app")).startswith("b /app\n")


def test_http_is_on_loopback_and_needs_its_token_its_host_and_no_foreign_origin(served):
    url, authorized = served
    assert url.startswith("http://127.0.0.1:")

    def status(headers):
        hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
        body = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
        accept = {"Accept": "application/json, text/event-stream"}
        return httpx2.post(url, json=body, headers=accept | headers, timeout=60).status_code

    assert status(authorized) == 200
    assert status({}) == status({"Authorization": "Bearer wrong"}) == status({"Authorization": "Bearer"}) == 401
    assert status(authorized | {"Origin": "http://example.com"}) == 403
    assert status(authorized | {"Host": "example.com"}) == 421


async def test_read_only_offers_and_runs_nothing_that_writes(host, computer):
    async with Client(on_stdio(host, computer.name, "--read-only")) as client:
        tools = (await client.list_tools()).tools
        assert "read" in [tool.name for tool in tools] and all(tool.annotations.read_only_hint for tool in tools)
        for name in ("bash", "no-such-tool"):
            with pytest.raises(MCPError, match="There is no tool") as refusal:
                await client.call_tool(name, {"command": "touch made"})
            assert refusal.value.code == -32602
    assert computer.files.list(".").entries == []


async def test_a_call_id_in_meta_runs_once_and_own_tools_can_be_added(host):
    async with hutch.connect_async(home=host.home) as connection, connection.computer() as computer:
        server = HutchServer(AsyncTools(computer))

        @server.tool()
        def double(number: int) -> int:
            return number * 2

        async with Client(server) as client:
            for _ in range(2):
                await client.call_tool("bash", {"command": "echo x >> count"}, meta={"hutch/callId": "one"})
            assert (await client.call_tool("read", {"path": "count"})).structured_content["content"] == "x\n"
            assert (await client.call_tool("double", {"number": 4})).structured_content == {"result": 8}
            await computer.delete()
            assert "computer_not_found" in (await client.call_tool("list", {})).content[0].text


async def test_cancelling_a_call_ends_its_command(host, computer):
    async def newest_has(key, value):
        await asyncio.to_thread(
            eventually, lambda: [getattr(it, key) for it in computer.commands.list().commands] == [value]
        )

    async with Client(on_stdio(host, computer.name)) as client:
        call = asyncio.create_task(client.call_tool("bash", {"command": "sleep 100", "timeoutMs": 100_000}))
        await newest_has("status", "running")
        call.cancel()
        await newest_has("reason", "cancelled")


def test_a_bad_address_is_refused_plainly(host):
    assert "'http' is not a port" in host.cli("mcp", "never", "--listen", "http").stderr
    assert "Cannot listen" in host.cli("mcp", "never", "--listen", host.port).stderr
    assert "never" not in [info.name for info in host.client.computers()]

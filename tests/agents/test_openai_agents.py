"""The OpenAI Agents SDK's runner and sessions, on Computers, with a scripted model."""

import io
import json
import re
from pathlib import Path

import aiohttp
import pytest
from agents import RunConfig, Runner
from agents.sandbox import (
    ExecTimeoutError,
    LocalSnapshotSpec,
    Manifest,
    SandboxAgent,
    SandboxPathGrant,
    SandboxRunConfig,
    User,
    WorkspaceReadNotFoundError,
)
from agents.sandbox.entries import File
from agents.sandbox.errors import InvalidManifestPathError
from agents.sandbox.manifest import Environment
from agents.testing import ScriptedModel, assistant_message, function_call

import hutch
from hutch.backends import ids
from hutch.integrations.openai_agents import HutchSandboxClient


@pytest.fixture
async def connection(host):
    async with hutch.connect_async(home=host.home) as client:
        yield client
        for info in await client.computers(label="agents-test"):
            await (await client.get(info.name)).delete()


def sandboxes(connection, **keys):
    return HutchSandboxClient(connection, labels={"agents-test": ""}, **keys)


async def test_an_agent_fixes_a_bug_and_nothing_is_left(connection, folder):
    commands = ["sed -i s/-/+/ add.py", 'python3 -c "from add import *; print(add(40, 2), \\"$WORD\\")"', "exit 3"]
    calls = [[function_call("exec_command", {"cmd": cmd}, call_id=f"c{n}")] for n, cmd in enumerate(commands)]
    manifest = Manifest(
        root="/root/project", entries={"add.py": File(content=b"def add(a, b): return a - b\n")},
        environment=Environment(value={"WORD": "é"}),
    )  # fmt: skip
    model = ScriptedModel([*calls, [assistant_message("done")]])
    sandbox = SandboxRunConfig(client=sandboxes(connection), snapshot=LocalSnapshotSpec(base_path=folder))
    result = await Runner.run(
        SandboxAgent(name="fixer", model=model, default_manifest=manifest), "Fix add.",
        run_config=RunConfig(sandbox=sandbox, tracing_disabled=True),
    )  # fmt: skip
    outputs = [item.output for item in result.new_items if item.type == "tool_call_output_item"]
    assert "42 é" in outputs[1] and re.search(r"code 3\b", outputs[2]) and result.final_output == "done"
    assert len(list(folder.glob("*.tar"))) == 1
    assert await connection.computers(label="agents-test") == []


async def test_resume_finds_the_same_computer_or_else_the_snapshot(connection, folder):
    client = sandboxes(connection)
    manifest = Manifest(entries={"scratch": File(content=b"new", ephemeral=True)})
    async with await client.create(manifest=manifest, snapshot=LocalSnapshotSpec(base_path=folder)) as session:
        await session.write(Path("a b/é.bin"), io.BytesIO(b"\xff" * 300_000))
        assert (await session.exec("echo old > scratch; ln -s /usr/bin/env link; echo installed > /opt/tool")).ok()
    saved = json.dumps(client.serialize_session_state(session.state))

    for outside in (b"installed\n", b""):
        client = sandboxes(connection)
        async with await client.resume(client.deserialize_session_state(json.loads(saved))) as session:
            assert (await session.read(Path("a b/é.bin"))).read() == b"\xff" * 300_000
            assert (await session.exec("cat scratch; readlink link; cat /opt/tool")).stdout == (
                b"new/usr/bin/env\n" + outside
            )
        await client.delete(session)


async def test_a_command_outlasts_its_yield_and_takes_input(connection):
    async with await sandboxes(connection, exposed_ports=[3000]).create() as session:
        asking = await session.pty_exec_start('read word; echo "got $word"; exit 7', tty=True, yield_time_s=0)
        answer = await session.pty_write_stdin(session_id=asking.process_id, chars="é\n", yield_time_s=30)
        assert (answer.process_id, answer.exit_code) == (None, 7) and "got é" in answer.output.decode()

        long = await session.pty_exec_start(f": {'x' * 20_000}; seq 30000", yield_time_s=30)
        assert long.output.split() == [b"%d" % n for n in range(1, 30_001)]

        await session.pty_exec_start("echo served > index.html; python3 -m http.server 3000 &", yield_time_s=30)
        await session.exec("until curl -s localhost:3000; do sleep 0.05; done", timeout=60)
        endpoint = await session.resolve_exposed_port(3000)
        async with aiohttp.request("GET", f"http://127.0.0.1:{endpoint.port}", headers={"Host": endpoint.host}) as got:
            assert await got.text() == "served\n"
        with pytest.raises(ExecTimeoutError):
            await session.exec("sleep 60", timeout=0.1)


async def test_files_stay_within_the_workspace_and_what_is_granted(connection, folder):
    (folder / "given").write_text("granted")
    grant = SandboxPathGrant(path="/data", host_path=str(folder), read_only=True)
    async with await sandboxes(connection).create(manifest=Manifest(extra_path_grants=(grant,))) as session:
        assert (await session.read(Path("/data/given"))).read() == b"granted"
        assert not (await session.exec("ln -s /etc out; touch /data/more")).ok()
        with pytest.raises(InvalidManifestPathError):
            await session.read(Path("out/passwd"))
        with pytest.raises(WorkspaceReadNotFoundError):
            await session.read(Path("missing"))


async def test_faked_users_are_refused_unless_it_is_told_to_go_on(connection):
    async with await sandboxes(connection).create() as session:
        with pytest.raises(RuntimeError, match=r"user nobody.*subordinate ids.*VM.*HUTCH_EVAL_FAKE_USERS"):
            await session.exec("whoami", user="nobody")
    async with await sandboxes(connection, fake_users=True).create() as session:
        assert (await session.exec("whoami", user="nobody")).stdout == b"nobody\n"


async def test_a_manifests_users_are_real_or_else_refused(connection):
    manifest = Manifest(users=[User(name="ada")])
    if not ids.has_subordinates():
        with pytest.raises(hutch.HutchError, match="subordinate ids"):
            await sandboxes(connection).create(manifest=manifest)
        return
    async with await sandboxes(connection).create(manifest=manifest) as session:
        assert (await session.exec("touch /etc/motd || whoami", user="ada")).stdout == b"ada\n"

"""What frameworks do with a sandbox, sync and async. It runs on every version of the Python SDK."""

import asyncio
import importlib.metadata
import os
from pathlib import Path

from e2b import CommandExitException, PtySize, Template
from e2b_code_interpreter import AsyncSandbox, Sandbox

assert os.environ["E2B_API_URL"].startswith("http://127.0.0.1:")


def blocking():
    with Sandbox.create(metadata={"tour": "sync"}, envs={"A": "b"}) as sandbox:
        assert sandbox.commands.run("echo $A $PWD").stdout == "b /home/user\n"
        try:
            sandbox.commands.run("exit 3", user="root")
        except CommandExitException as error:
            code = error.exit_code
        assert code == 3
        sandbox.files.write("d/é", "text")
        sandbox.commands.run("ln -s é d/link")
        assert [(each.name, each.symlink_target) for each in sandbox.files.list("d")] == [
            ("link", "/home/user/d/é"), ("é", None),
        ]  # fmt: skip
        assert sandbox.run_code("x = open('d/é').read(); x").text == "text"
        assert sandbox.run_code("x", context=sandbox.create_code_context()).error.name == "NameError"
        assert sandbox.get_info().metadata == {"tour": "sync"}
        sandbox.pause()
        assert Sandbox.connect(sandbox.sandbox_id).run_code("x").text == "text"
        with Sandbox.create(sandbox.create_snapshot().snapshot_id) as copy:
            assert copy.files.read("d/é") == "text"
    assert not sandbox.is_running()
    Path("copied").write_text("from the context")
    Template.build(Template(file_context_path=".").from_image("pocket").copy("copied", "/opt/"), alias="toured")
    with Sandbox.create("toured") as built:
        assert built.files.read("/opt/copied") == "from the context"


async def awaiting():
    sandbox = await AsyncSandbox.create()
    events, shown = asyncio.Queue(), []
    await sandbox.files.make_dir("watched")
    watch = await sandbox.files.watch_dir("watched", on_event=events.put_nowait)
    results = await asyncio.gather(*[sandbox.commands.run(f"echo {n} | tee watched/file") for n in range(4)])
    assert [result.stdout for result in results] == [f"{n}\n" for n in range(4)]
    assert (await events.get()).name == "file"
    await watch.stop()
    terminal = await sandbox.pty.create(PtySize(24, 80), on_data=shown.append)
    await sandbox.pty.send_stdin(terminal.pid, b"echo $((6 * 7)); exit\n")
    await terminal.wait()
    assert b"42" in b"".join(shown)
    assert (await sandbox.run_code("print('out'); 1 / 0")).error.name == "ZeroDivisionError"
    assert await sandbox.kill()


blocking()
asyncio.run(awaiting())
print(*map(importlib.metadata.version, ["e2b", "e2b-code-interpreter"]))

import asyncio
import contextlib
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hosts import eventually, run

import hutch
from hutch.contract import (
    BackendUnavailableError,
    HostUnavailableError,
    InvalidRequestError,
    Invocation,
    mint_request_id,
)


class Calls(list):
    """Hooks that note each call."""

    def open(self, invocation, context):
        self.append(("open", invocation.kind, context))
        return hutch.Carriage(env={"LENT": "value"})

    def renew(self, invocation, context):
        self.append(("renew", invocation.kind, context))

    def close(self, invocation, context, reason):
        self.append((reason, invocation.kind, context))

    def hooks(self, **others):
        return hutch.Hooks(**{"open": self.open, "renew": self.renew, "close": self.close, **others})

    def but_renewals(self):
        return [call for call in self if call[0] != "renew"]


@pytest.fixture
def calls():
    return Calls()


def test_open_lends_and_close_follows_but_not_on_a_replay(folder, calls):
    with hutch.Host(folder, hooks=calls.hooks()) as host:
        computer = host.trusted(host.computer("dev"), context={"user": "é"})
        request_id = mint_request_id()
        for _ in range(2):
            assert run(computer, "echo $LENT $OWN", env={"OWN": "too"}, request_id=request_id) == "value too\n"
        eventually(lambda: len(calls) == 2)
        assert calls == [("open", "exec", {"user": "é"}), ("native_exit", "exec", {"user": "é"})]
        assert host.liveness(computer, Invocation(request_id, "exec")) == "exited"


def test_renew_needs_an_observer_and_a_live_process(folder, calls):
    with hutch.Host(folder, hooks=calls.hooks()) as host:
        computer = host.computer("dev")
        process = computer.processes.start("echo $LENT; sleep 100")
        computer.processes.wait(process.id, log="value", timeout_ms=60_000)
        calls.clear()
        assert host.liveness(computer, Invocation(process.id, "process")) == "running" and calls == []
        assert computer.processes.logs(process.id).text == "value\n"
        eventually(lambda: calls == [("renew", "process", None)])
        computer.processes.kill(process.id)
        computer.processes.get(process.id)
        eventually(lambda: calls[1:] == [("native_exit", "process", None)])


def test_refused_start_unknown_and_reconstructed(folder, calls):
    with contextlib.closing(hutch.Host(folder, hooks=calls.hooks())) as host:
        computer = host.computer("dev")
        host.trusted(computer, context=1).bash("true", cwd="/absent")
        host.trusted(computer, context=2).processes.start("sleep 100")
        (guest,) = host._host._direct.host.computers.by_name["dev"].guests.values()
        os.kill(int(guest.identity["process"].split("/")[1]), 9)
        eventually(lambda: ("unknown", "process", 2) in calls)
        left = host.trusted(computer, context=3).processes.start("sleep 100")
        host.close(sleep=False)
    with hutch.Host(folder, hooks=calls.hooks()) as host:
        assert host.get("dev").processes.kill(left.id).signalled
    assert [(what, context) for what, _, context in calls.but_renewals()] == [
        ("open", 1), ("refused_start", 1), ("open", 2), ("unknown", 2), ("open", 3), ("reconstructed", 3),
    ]  # fmt: skip


def test_accept_comes_once_and_may_refuse_any_operation(folder, calls):
    def refuse():
        raise PermissionError("no credit")

    with hutch.Host(folder, hooks=calls.hooks()) as host:
        computer, request_id = host.computer("dev"), mint_request_id()
        refused = host.trusted(computer, accept=refuse)
        for attempt in (
            lambda: refused.bash("touch a", request_id=request_id),
            lambda: refused.processes.start("touch b"),
            lambda: refused.files.write("c", ""),
            lambda: refused.files.patch("*** Begin Patch\n*** Add File: d\n+d\n*** End Patch\n"),
            lambda: refused.ports.expose(3000),
            refused.snapshots.create,
            refused.delete,
        ):
            with pytest.raises(PermissionError):
                attempt()
        assert calls == computer.commands.list().commands == computer.processes.list().processes == []
        assert refused.files.list("/workspace").entries == []
        accepted = []
        for _ in range(2):
            host.trusted(computer, accept=lambda: accepted.append(1)).bash("touch a", request_id=request_id)
        assert accepted == [1]


def test_a_budget_for_one_principal(folder):
    with hutch.Host(folder) as host, pytest.raises(InvalidRequestError, match="budget is 50"):
        host.trusted(host.computer("dev"), budget=hutch.Budget(50)).bash("true", timeout_ms=51)


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_an_open_that_fails_runs_nothing_and_gets_its_close(folder, calls, fault):
    release = threading.Event()

    def open_(_, context):
        if context and (fault == "raises" or release.wait(60)):
            raise ValueError("a secret")

    with hutch.Host(folder, hooks=calls.hooks(open=open_, timeout_ms=2000)) as host:
        computer = host.computer("dev")
        with pytest.raises(BackendUnavailableError) as refused:
            host.trusted(computer, context=True).bash("touch ran")
        eventually(lambda: calls == [("refused_start", "exec", True)])
        assert "secret" not in refused.value.message and run(computer, "ls") == ""
        release.set()


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_a_close_that_fails_wedges_nothing_and_is_not_lost(folder, calls, fault):
    release = threading.Event()

    def close(*_):
        if fault == "raises" or release.wait(60):
            raise ValueError

    with hutch.Host(folder, hooks=calls.hooks(close=close, renew=close)) as host:
        assert run(host.computer("dev"), "echo hi") == "hi\n"
    release.set()
    with hutch.Host(folder, hooks=calls.hooks()):
        eventually(lambda: calls.but_renewals() == [("open", "exec", None), ("native_exit", "exec", None)])


async def test_coroutine_hooks_on_the_callers_loop(folder):
    async def lend(invocation, context):
        return hutch.Carriage(stdin=context.encode())

    async with hutch.AsyncHost(folder, hooks=hutch.Hooks(open=lend)) as host, host.computer() as computer:
        assert (await host.trusted(computer, context="lent").bash("cat")).output.stdout == "lent"


def test_a_secret_in_carriage_is_stored_and_shown_nowhere(own_host):
    secret = os.urandom(16).hex()
    computer = own_host.client.computer("dev")
    carriage = {"env": {"KEY": secret}, "stdin": secret}
    process = computer.processes.start('[ "$(cat)" = "$KEY" ] && echo same; sleep 100', **carriage)
    assert computer.processes.wait(process.id, log="same", timeout_ms=60_000).reason == "log"
    with ThreadPoolExecutor() as pool:
        command = "touch begun; until [ -e go ]; do sleep 0.02; done; echo ${#KEY}"
        waiting = pool.submit(own_host.cli, "run", "-c", "dev", "-e", "KEY", command, input=secret, env={"KEY": secret})
        eventually(lambda: run(computer, "ls") == "begun\n")
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                assert secret.encode() not in path.read_bytes()
        run(computer, "touch go", **carriage)
    assert waiting.result().stdout == "32\n"
    computer.sleep()
    search = ["grep", "-rqF", "-Dskip", "-f-", own_host.folder]
    assert subprocess.run(search, input=secret.encode()).returncode != 0  # It is 2 if the trash is emptied meanwhile.
    eventually(lambda: not os.listdir(own_host.home / "store/trash"))
    assert subprocess.run(search, input=secret.encode()).returncode == 1


@pytest.mark.parametrize("turns", [1, 2, 3])
async def test_a_command_that_meets_the_closing_host_is_answered(folder, turns):
    async def follow():
        return [event async for event in computer.commands.stream("sleep 100")]

    async with hutch.AsyncHost(folder) as host:
        computer = await host.computer("dev")
        await computer.bash("true")
        following = asyncio.create_task(follow())
        for _ in range(turns):
            await asyncio.sleep(0)
        await host.close(sleep=False)
    try:
        with pytest.raises(HostUnavailableError):
            await asyncio.wait_for(following, 60)
    finally:
        async with hutch.AsyncHost(folder) as host:
            await (await host.computer("dev")).delete()

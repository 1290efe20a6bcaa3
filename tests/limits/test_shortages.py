"""Running out of descriptors, memory or threads gives a refusal or a wait, and then everything works again."""

import asyncio
import contextlib
import ctypes
import errno
import json
import os
import resource
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hosts import Host, eventually, run
from needs import needs

import hutch
from hutch.backends import processes
from hutch.backends.store import Store
from hutch.contract import HostUnavailableError, InvalidRequestError
from hutch.guest import scan
from hutch.guest.files import glob, paths
from hutch.host.core.tasks import Tasks
from hutch.host.storage import writing

MIB = 2**20


def at_once(count, work):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


def test_many_transfers_at_once_wait_their_turn(client):
    with client.computer(limits={"memory_mib": 64}) as computer:
        run(computer, "mkdir d; head -c 3M /dev/urandom > d/big; sleep 600 > /dev/null 2>&1 & echo $! > /tmp/pid")
        content = computer.files.read_all("d/big")
        assert all(at_once(64, lambda _: computer.files.read_all("d/big") == content))
        assert all(at_once(64, lambda n: computer.files.write_bytes(f"copy{n % 2}", content)))
        assert all(at_once(64, lambda _: computer.files.grep("d", "no such text").matches == []))
        run(computer, "cmp d/big copy0 && kill -0 $(cat /tmp/pid)")


def test_clients_that_have_stalled_hold_up_nobody(host):
    with host.client.computer(limits={"memory_mib": 128}) as computer, contextlib.ExitStack() as stalled:
        run(computer, "truncate -s 1G endless; echo text > small")
        for n in range(20):
            next(stalled.enter_context(contextlib.closing(computer.files.stream("endless"))))
            upload = stalled.enter_context(socket.create_connection(("127.0.0.1", host.port)))
            upload.sendall(
                f"POST /v1/computers/{computer.name}/files.upload?path=/workspace/{n} HTTP/1.1\r\nHost: localhost\r\n"
                f"Authorization: Bearer {host.token}\r\nContent-Length: {MIB}\r\n\r\n".encode()
                + bytes(MIB // 2)
            )
        assert computer.files.read_all("small") == b"text\n"
        assert computer.files.write_bytes("large", bytes(2 * MIB)).bytes == 2 * MIB


def test_more_connections_than_descriptors_are_refused_and_the_host_goes_on():
    needs("prlimit")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with Host(prefix=["prlimit", "--nofile=1024:1024"]) as host:
        kept, doomed = host.client.computer("kept"), host.client.computer("doomed")
        run(doomed, "touch file")
        ((identity,),) = host.query("SELECT identity FROM guests")
        with contextlib.ExitStack() as flood:
            for _ in range(1100):
                last = flood.enter_context(socket.create_connection(("127.0.0.1", host.port)))
            assert last.recv(12) == b"HTTP/1.1 503"
            with (
                hutch.connect(host.url, token=host.token, retry_seconds=0) as late,
                pytest.raises(HostUnavailableError, match="too many connections for its limit of 1024"),
            ):
                late.info()
            doomed.delete()
            assert run(kept, "echo works") == "works\n"
            kept.snapshots.create()
            kept.sleep()
            eventually(lambda: not os.listdir(host.home / "store/trash"))
            assert not any(map(os.path.exists, json.loads(identity)["cgroup"].values()))
        eventually(lambda: host.http("GET", "/healthz")[0] == 200)


def test_a_search_that_is_short_of_descriptors_is_refused_and_misses_no_files(tmp_path, monkeypatch):
    folder = next(walk := scan.walk(str(tmp_path)))
    monkeypatch.setattr(os, "scandir", failing_at_first(os.scandir, OSError(errno.EMFILE, "")))
    with contextlib.closing(walk), pytest.raises(OSError, match=f"Errno {errno.EMFILE}") as raised:
        glob.children(str(tmp_path), folder)
    assert paths.refusal(raised.value, "folder").code == "process_limit"


def failing_at_first(function, error):
    """With no error, the first call just does nothing, as a shell does that cannot fork."""
    errors = [error]

    def call(*arguments, **options):
        if not errors:
            return function(*arguments, **options)
        if errors.pop():
            raise error
        return None

    return call


@pytest.mark.parametrize("error", [OSError(errno.EMFILE, ""), RuntimeError("can't start new thread"), None])
async def test_the_trash_is_emptied_after_a_failure(folder, monkeypatch, error):
    store = Store(folder)
    with store.scratch_folder():
        monkeypatch.setattr(subprocess, "run", failing_at_first(subprocess.run, error))
    emptying = Tasks().spawn_until_done(store.empty_trash)
    await asyncio.to_thread(eventually, lambda: not os.listdir(store.path / "trash"))
    assert emptying.cancel()


async def test_a_guest_is_ended_once_there_is_a_descriptor_to_do_it_with(monkeypatch):
    monkeypatch.setattr("hutch._linux.pidfd_open", failing_at_first(hutch._linux.pidfd_open, OSError(errno.EMFILE, "")))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as guest:
        await processes.end(processes.name_of(guest.pid))
        assert guest.wait() == -9


async def test_slow_work_does_not_keep_guests_from_starting_and_stopping(folder, monkeypatch):
    needs("bwrap")
    over = threading.Event()
    slow_disk = SimpleNamespace(syncfs=lambda _: not over.wait())
    monkeypatch.setattr(writing, "ctypes", SimpleNamespace(CDLL=lambda *_, **__: slow_disk, get_errno=ctypes.get_errno))
    async with hutch.AsyncHost(folder / "home") as host:
        computer = await host.computer("dev")
        slow = asyncio.gather(
            *[writing.flush(SimpleNamespace(path=folder)) for _ in range(32)],
            *[asyncio.to_thread(over.wait) for _ in range(32)],
        )
        try:
            async with asyncio.timeout(100):
                assert (await computer.bash("true", timeout_ms=60_000)).status == "succeeded"
                await computer.sleep()
        finally:
            over.set()
            await slow


def test_variables_that_are_large_as_json_run_or_are_refused(client):
    with client.computer(env={"PLAN": "\x01" * 90_000}) as computer:
        options = {"env": {"OWN": "\x02" * 50_000}, "stdin": bytes(250_000)}
        assert run(computer, "echo ${#PLAN} ${#OWN} $(wc -c)", **options) == "90000 50000 250000\n"
        with pytest.raises(InvalidRequestError, match="`env`"):
            computer.bash("touch ran", env={"OWN": "\x02" * 90_000})
        assert run(computer, "ls") == ""


@pytest.mark.parametrize("limits", [["--locks=0:0"], ["--locks=100:100", "--rss=8000000000", "--rttime=200000"]])
def test_commands_run_and_are_ended_whole_under_low_hard_limits(limits):
    needs("prlimit")
    with Host(prefix=["prlimit", *limits]) as host, host.client.computer() as computer:
        daemon = "(setsid sh -c 'echo $$ > {}; exec sleep 600' > /dev/null 2>&1 &)"
        run(computer, daemon.format("spared") + "; until [ -s spared ]; do sleep 0.05; done")
        process = computer.processes.start(daemon.format("killed") + "; sleep 600")
        run(computer, "until [ -s killed ]; do sleep 0.05; done")
        computer.processes.kill(process.id)
        assert computer.bash(daemon.format("late") + "; sleep 600", timeout_ms=1000).output.exit_code == 124
        assert run(computer, "grep -lax sleep /proc/[0-9]*/comm | cut -d/ -f3") == run(computer, "cat spared")

"""The four faces of the SDK: blocking and async, over HTTP and embedded."""

import asyncio
import importlib
import inspect
import io
import pkgutil
import socket

import pytest
from hosts import free_port, run

import hutch
import hutch.client
from hutch.client.face import Blocking, Face
from hutch.contract import ComputerNotFoundError, HostUnavailableError, InvalidRequestError, PlanConflictError


@pytest.fixture(params=["http", "embedded"])
def client(request, host, folder):
    with hutch.connect(host.url, host.token) if request.param == "http" else hutch.Host(folder) as made:
        yield made


@pytest.fixture(params=["http", "embedded"])
async def async_client(request, host, folder):
    async with hutch.connect_async(home=host.home) if request.param == "http" else hutch.AsyncHost(folder) as made:
        yield made


def test_blocking(client):
    with client.computer() as computer:
        computer.files.write("hello.py", "print('hello')")
        assert computer.bash("python3 hello.py").output.stdout == "hello\n"
        events = list(computer.commands.stream("cat", stdin=io.BytesIO(b"piped")))
        assert (events[0].chunk.data, events[-1].result.status) == (b"piped", "succeeded")
        assert computer.call("files.read", {"path": "/workspace/hello.py"}).content == "print('hello')"
        with pytest.raises(InvalidRequestError, match="timeoutMs"):
            computer.bash("true", timeout_ms="1")
        with pytest.raises(InvalidRequestError, match="command"):
            computer.bash(b"ls")
        with pytest.raises(TypeError, match="timeout"):
            computer.bash("true", timeout=1)
    with pytest.raises(ComputerNotFoundError):
        computer.bash("true")


async def test_async(async_client):
    async with async_client.computer() as computer:
        results = await asyncio.gather(*[computer.exec(f"echo {n}") for n in range(20)])
        assert [result.output.stdout for result in results] == [f"{n}\n" for n in range(20)]
        events = [event async for event in computer.commands.stream("cat", stdin=io.BytesIO(b"piped"))]
        assert events[0].chunk.data == b"piped"
        gated = "touch begun; until [ -e go ]; do sleep 0.02; done; touch done"
        abandoned = asyncio.create_task(computer.bash(gated, timeout_ms=60_000))
        await computer.bash("until [ -e begun ]; do sleep 0.02; done", timeout_ms=60_000)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(abandoned, 0.01)
        goes_on = "sleep 0.3; touch go; until [ -e done ]; do sleep 0.02; done"
        assert (await computer.bash(goes_on, timeout_ms=60_000)).status == "succeeded"
    assert computer.name not in [info.name for info in await async_client.computers()]


def test_a_named_computer_lasts_and_keeps_its_plan(client):
    with client.computer("lasting", env={"A": "b"}, idle_seconds=500) as computer:
        computer.files.write("a", "kept")
    assert run(client.computer("lasting"), "cat a; echo $A") == "keptb\n"
    with pytest.raises(PlanConflictError, match="env"):
        client.computer("lasting", idle_seconds=500)
    with pytest.raises(InvalidRequestError, match="colour"):
        client.computer("lasting", colour="red")
    computer.delete()


def test_a_stdin_that_fails_cancels_its_command(client):
    class Failing(io.RawIOBase):
        def read(self, size):
            raise OSError("unplugged")

    with client.computer() as computer:
        with pytest.raises(OSError, match="unplugged"):
            computer.bash("cat; touch took-it-for-whole", stdin=Failing())
        assert run(computer, "ls") == ""


def test_a_wrong_address_fails_at_once():
    with pytest.raises(HostUnavailableError, match="Cannot reach"):
        hutch.connect(f"http://127.0.0.1:{free_port()}", "token").computers()
    for url, token in (("localhost:1", "a"), ("http://127.0.0.1:x", "a"), ("http://127.0.0.1:1", "a\r\nb: c")):
        with pytest.raises(InvalidRequestError):
            hutch.connect(url, token)


async def test_retries_end():
    async def hang_up(_, writer):
        writer.close()

    async with await asyncio.start_server(hang_up, sock=socket.create_server(("127.0.0.1", 0))) as server:
        client = hutch.connect_async(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", retry_seconds=0.2)
        with pytest.raises(HostUnavailableError, match="did not answer"):
            await client.computers()


def test_every_async_method_has_its_blocking_twin():
    for found in pkgutil.iter_modules(hutch.client.__path__):
        for name, face in vars(importlib.import_module(f"hutch.client.{found.name}")).items():
            if inspect.isclass(face) and issubclass(face, Face) and name.startswith("Async"):
                twin = getattr(inspect.getmodule(face), name.removeprefix("Async"))
                assert issubclass(twin, Blocking)
                assert {key for key in dir(face) if key[0] != "_"} == {key for key in dir(twin) if key[0] != "_"}

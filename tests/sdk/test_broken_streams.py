"""The SDK resumes a stream for as long as that can help, and no longer."""

import asyncio
import errno

import pytest
from relay import Relay

import hutch
from hutch.client import remote
from hutch.contract import FileEvent
from hutch.contract.builds import BuildEvent

SHORTAGE = OSError(errno.EMFILE, "Too many open files")


@pytest.fixture
async def served(folder):
    async with hutch.AsyncHost(folder, listen="auto", token="secret") as host:
        yield host


def answer(host, operation, handler):
    handlers = host._direct.host.dispatcher.handlers
    handlers[operation] = handler, handlers[operation][1]


async def build(client, on_progress=None):
    await client.images.build(text="FROM scratch", allow=[], on_progress=on_progress)


async def watch(client):
    async for _ in (await client.computer("dev")).files.watch():
        pass


@pytest.mark.parametrize(
    ("fault", "told"),
    [(OverflowError(), "^A fault in Hutch"), (ConnectionResetError(), "^A fault in Hutch"), (SHORTAGE, "ran out of")],
)
@pytest.mark.parametrize(
    ("operation", "first", "ask", "long_try"),
    [("images.build", BuildEvent("step"), build, 0), ("files.watch", FileEvent("ready", "/workspace"), watch, 600)],
)
async def test_a_fault_that_comes_in_every_try_is_told(
    served, monkeypatch, fault, told, operation, first, ask, long_try
):
    async def breaking(*_):
        yield first
        raise fault

    answer(served, operation, breaking)
    monkeypatch.setattr(remote, "_LONG_TRY_SECONDS", long_try)
    async with hutch.connect_async((await served.info()).url, "secret", retry_seconds=0.5) as client:
        with pytest.raises(hutch.HutchError, match=told):
            await asyncio.wait_for(ask(client), 60)


async def test_each_cut_and_a_lone_error_after_an_event_is_a_new_outage(served):
    tries = []

    async def slow(*_):
        tries.append(1)
        yield BuildEvent("step")
        await asyncio.sleep(600 if len(tries) < 4 else 0)
        raise SHORTAGE if len(tries) == 4 else hutch.contract.InvalidRequestError("the end")

    answer(served, "images.build", slow)
    with Relay(int((await served.info()).url.rpartition(":")[2])) as relay:
        async with hutch.connect_async(relay.url, "secret", retry_seconds=0) as client:
            with pytest.raises(hutch.HutchError, match="the end"):
                await build(client, lambda _: len(tries) < 4 and relay.cut())
    assert len(tries) == 5

"""Long streams, between a real link and a real guest, and with a guest that misuses a lane."""

import asyncio
import contextlib
import os
import random
import resource
import socket
import subprocess
import sys

import pytest
import uvloop
from channel.binding import BINDING

from hutch.channel import actions, payloads
from hutch.channel.frames import Channel
from hutch.host.computers.link import Done, Link
from hutch.host.core.errors import GuestLost

GUEST = """
import sys
from hutch.channel.frames import Channel
from hutch.guest.agent import Agent
agent = Agent(workspace=sys.argv[1])
agent.serve(0, Channel(None))
agent.loop.run()
"""
CONTENT = random.Random(1).randbytes(24 << 20)


class Counting(Link):
    framed = 0

    def send(self, kind, operation, operation_kind, payload):
        self.framed += len(payload)
        super().send(kind, operation, operation_kind, payload)

    def data_received(self, data):
        self.framed += len(data)
        super().data_received(data)


@pytest.fixture
def guest(tmp_path):
    ours, theirs = socket.socketpair()
    with ours, theirs, subprocess.Popen([sys.executable, "-c", GUEST, tmp_path], stdin=theirs) as process:

        @contextlib.asynccontextmanager
        async def linked():
            with contextlib.closing(await Counting.over(ours, BINDING, {"bind": {}}, 60, has_lanes=True)) as link:
                yield link

        process.linked = linked
        yield process
        process.kill()


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


async def echoed(link, connected=lambda: None):
    """CONTENT, sent to a server that says it back and has the last word."""

    async def echo(reader, writer):
        connected()
        may_send.set()
        while data := await reader.read(1 << 20):
            writer.write(data)
            await writer.drain()
        writer.write(b"bye")
        writer.close()

    async def send():
        await may_send.wait()
        await exchange.send(CONTENT)
        exchange.end()

    may_send = asyncio.Event()
    async with await asyncio.start_server(echo, "127.0.0.1", 0) as server:
        with link.open(actions.RELAY_CONNECT, {"port": server.sockets[0].getsockname()[1]}) as exchange:
            sending = asyncio.create_task(send())
            pieces = [piece async for piece in exchange]
            await sending
            await exchange.result(Done)
    return b"".join(pieces)


def test_a_connection_leaves_the_frames_both_ways_and_leaves_no_descriptor(guest):
    async def main():
        async with guest.linked() as link:
            before = descriptors(guest.pid)
            assert await echoed(link) == CONTENT + b"bye"
            assert link.framed < len(CONTENT)
            await link.call(actions.JOBS_SURVEY, {"forget": []}, Done)
            assert descriptors(guest.pid) == before

    uvloop.run(main())


@pytest.mark.parametrize("spare", [0, 1, 3])
def test_a_guest_that_is_short_of_descriptors_stays_in_frames(guest, spare):
    def limit():
        resource.prlimit(guest.pid, resource.RLIMIT_NOFILE, (descriptors(guest.pid) + spare,) * 2)

    async def main():
        async with guest.linked() as link:
            assert await echoed(link, limit) == CONTENT + b"bye"
            assert link.framed > 2 * len(CONTENT)

    uvloop.run(main())


@pytest.mark.parametrize("ending", ["whole", "abandoned"])
def test_a_file_goes_in_and_out_and_the_end_of_a_lane_is_not_that_of_an_upload(guest, tmp_path, ending):
    path = tmp_path / "file"

    async def main():
        async with guest.linked() as link:
            with link.open(actions.FILES_COMMIT_WRITE, {"path": str(path), "streamed": True}) as upload:
                await upload.receive()
                await upload.send(CONTENT)
                if ending == "abandoned":
                    upload._lane.end()
                    with pytest.raises(TimeoutError):
                        await asyncio.wait_for(upload.result(Done), 0.5)
                    assert not path.exists()
                    return
                upload.end()
                await upload.result(Done)
            with link.open(actions.FILES_EXPORT, {"path": str(path), "limit": 1 << 30}) as download:
                assert b"".join([piece async for piece in download]) == CONTENT
            assert link.framed < len(CONTENT)

    uvloop.run(main())


@pytest.mark.parametrize("misuse", ["unoffered", "held open"])
def test_a_guest_that_misuses_a_lane_is_lost(misuse):
    async def main():
        ours, theirs = socket.socketpair()
        channel = Channel(BINDING)
        theirs.sendall(channel.handshake({"release": 2}))
        with theirs, contextlib.closing(await Link.over(ours, BINDING, {}, 30, has_lanes=True)) as link:
            with link.open(actions.FILES_EXPORT, {}) as exchange:
                if misuse == "held open":
                    exchange._count(bytes(payloads.WINDOW_BYTES + 1))
                theirs.sendall(channel.message("chunk", "1", "artifact-export", payloads.SWITCH))
                theirs.sendall(channel.message("result", "1", "artifact-export", b"{}\n"))
                with pytest.raises(GuestLost):
                    await exchange.receive()
            assert bool(link.violation) == (misuse == "unoffered")

    uvloop.run(main())


def test_urgent_data_neither_stalls_a_lane_nor_ends_it(guest):
    def serve():
        with listener.accept()[0] as connection:
            connection.sendall(CONTENT)
            connection.send(b"!", socket.MSG_OOB)
            connection.sendall(b"after")

    async def main():
        async with guest.linked() as link:
            with link.open(actions.RELAY_CONNECT, {"port": listener.getsockname()[1]}) as exchange:
                serving = asyncio.create_task(asyncio.to_thread(serve))
                assert b"".join([piece async for piece in exchange]) == CONTENT + b"after"
                await serving

    with socket.create_server(("127.0.0.1", 0)) as listener:
        uvloop.run(main())

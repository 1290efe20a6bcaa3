"""What the host keeps of a guest's or a client's making is bounded. These need no sandbox."""

import asyncio
import itertools
import tarfile

import pytest

from hutch.contract import InvalidRequestError
from hutch.contract.commands import CommandEvent, OutputChunk
from hutch.server.e2b import entries
from hutch.server.e2b.processes import Processes
from hutch.server.e2b.recipes import Recipe, Step
from hutch.server.e2b.watches import _Watch
from hutch.server.e2b.wire import Failure

LARGE = "x" * 1_000_000


async def each(items):
    for item in items:
        yield item


def test_a_listing_is_bounded_by_its_size_and_one_path_has_one_entry():
    with pytest.raises(InvalidRequestError, match="less depth"):
        asyncio.run(entries.listing(each([LARGE] * 100), str))
    for count in (0, 2):
        with pytest.raises(Failure, match="the one file"):
            asyncio.run(entries.only(each([LARGE] * count)))


def test_so_are_a_watchers_unfetched_events():
    watch = _Watch(None, None, "/", "user")
    for _ in range(10):
        watch.keep({"name": LARGE})
        assert len(watch.take()) == 1
    with pytest.raises(Failure, match="unfetched"):
        watch.keep({"name": LARGE * 9})


def test_an_archive_is_not_read_past_the_most_files():
    endless = itertools.repeat(tarfile.TarInfo("same"))
    with pytest.raises(InvalidRequestError, match="files at most"):
        Recipe("pocket", "user", None, "").apply(1, Step(type="COPY", args=[".", "/in"]), endless)


def test_a_reader_that_falls_behind_is_told():
    async def read():
        events = each(CommandEvent(OutputChunk("stdout", offset, b"abc")) for offset in (5, 8, 20))
        return [event["event"]["data"] async for event in Processes(None)._output(None, events, (5, 0))]

    told = {"stderr": b"[hutch: 9 bytes of stdout were missed]\n"}
    assert asyncio.run(read()) == [{"stdout": b"abc"}, {"stdout": b"abc"}, told, {"stdout": b"abc"}]

"""The two ends of a capture, with no sandbox between them."""

import contextlib
import os
from types import SimpleNamespace

import pytest

from hutch.channel import actions
from hutch.channel.steps import DATA, FOUND, GONE, KNOWN, SEEN, TREE, Reader, pack
from hutch.guest.steps.looking import Watcher
from hutch.host.core.errors import GuestLost
from hutch.host.steps.capture import Capture
from hutch.host.steps.log import Log

_PATH = b"/workspace/a"


class _Link:
    """It gives a look and a read the records that it was made with."""

    def __init__(self, look, read):
        self._answers = {actions.STEPS_LOOK.name: look, actions.STEPS_READ.name: read}

    def open(self, action, *_, **__):
        self._body = self._answers[action.name]
        return contextlib.nullcontext(self)

    async def __aiter__(self):
        yield self._body

    async def result(self, _):
        return SimpleNamespace(token="next"), b""

    def drop(self, reason):
        return GuestLost(reason)


def _found(mode=0o100644, size=1, path=_PATH):
    return pack(FOUND, path, b"", b"%d 0 0 %d 0 1 1 1" % (mode, size), b"", b"")


async def _capture(folder, look, read):
    async def use(work):
        return work(log)

    with contextlib.closing(Log(folder, writing=True)) as log:
        capture = Capture(SimpleNamespace(roots=["/workspace"], use=use), _Link(look, read), lambda: None)
        await capture.run("")
        return capture


async def test_the_host_takes_good_records_and_drops_a_guest_for_any_other(tmp_path):
    seen, data = pack(SEEN, _PATH, b""), pack(DATA, b"x")
    assert list((await _capture(tmp_path, seen, data + _found())).chunks.values()) == [b"x"]
    paths = b"/etc/passwd", b"/workspace/../etc", b"/workspace2", b"/workspace/a\0", b"/workspace" + b"/a" * 5000
    reads = b"", _found(), data + _found(size=10**9), pack(KNOWN) + _found(), _found(0o20644), pack(GONE, b"/workspace")
    for look, read in [
        *[(pack(SEEN, path, b""), data + _found(path=path)) for path in paths],
        *[(seen, read) for read in reads],
        (pack(TREE, b"/"), b""), (pack(), b""), (b"\xff" * 8, b""),
    ]:  # fmt: skip
        with pytest.raises(GuestLost, match="malformed"):
            await _capture(tmp_path, look, read)


def test_a_folder_for_which_no_watch_is_left_is_listed_at_each_look(tmp_path):
    def look():
        records = Reader().feed(b"".join(watcher.look(watcher.token)))
        return {os.path.basename(record[1]) for record in records if record[0] == SEEN}

    (tmp_path / "watched/unwatched").mkdir(parents=True)
    (tmp_path / "watched/quiet").touch()
    watcher = Watcher([bytes(tmp_path / "watched")])
    watcher._most_watches = 1
    watcher._mappings.look = lambda: None  # This machine's processes are no Computer's.
    try:
        assert look() == {b"watched", b"quiet", b"unwatched"}
        (tmp_path / "watched/unwatched/new").touch()
        assert look() == {b"unwatched", b"new"}
    finally:
        os.close(watcher._fd)

"""The two ends of a capture, with no sandbox between them."""

import contextlib
import os
import struct
from types import SimpleNamespace

import pytest

from hutch.channel import actions
from hutch.channel.steps import DATA, FOUND, GONE, KNOWN, SEEN, TREE, Reader, pack
from hutch.guest.steps.looking import Watcher
from hutch.host.core.errors import GuestLost
from hutch.host.steps.capture import Capture
from hutch.host.steps.entries import Entry
from hutch.host.steps.ignoring import Ignoring, tracked_paths
from hutch.host.steps.log import Log, Present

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


def _log_of(folder, files):
    """Each path has a size, and one chunk."""
    log, digests = Log(folder, writing=True), {path: b"%32d" % number for number, path in enumerate(files)}
    with log.transaction():
        log.store({digests[path]: chunk for path, (_, chunk) in files.items()})
        entries = {path: Entry(0o100644, 0, 0, size, digests[path], b"", 0) for path, (size, _) in files.items()}
        log.update(0, {path: Present(entry, b"", 1) for path, entry in entries.items()})
    return contextlib.closing(log)


def test_a_file_has_the_size_that_was_recorded_whatever_its_chunks(tmp_path):
    """git-fast-import is told the size, and would take any more for commands."""
    with _log_of(tmp_path, {b"/long": (1, b"x\nreset refs/heads/other\n"), b"/short": (3, b"x")}) as log:
        assert [b"".join(log.content(log.entry(path, 0))) for path in (b"/long", b"/short")] == [b"x", b"x\0\0"]


def test_ignore_files_and_indexes_take_bounded_memory(tmp_path):
    entries = [(bytes(62) + b"%03d" % number + b"/a" * 1000).ljust(2072, b"\0") for number in range(100)]
    names = tracked_paths(struct.pack(">4sII", b"DIRC", 2, len(entries)) + b"".join(entries), room=3 * 10**6)
    assert b"001" in names and sum(map(len, names)) < 3 * 10**6
    rules = {b"/few/.gitignore": b"a\n", b"/many/.gitignore": b"a\n" * 100_000}
    with _log_of(tmp_path, {path: (len(text), text) for path, text in rules.items()}) as log:
        ignoring = Ignoring(log, 0)
        assert [ignoring.has(path, False) for path in (b"/many/a", b"/few/a")] == [False, True]


def test_an_index_that_has_not_changed_is_not_read_again(tmp_path):
    index = struct.pack(">4sII", b"DIRC", 2, 1) + (bytes(62) + b"kept.o").ljust(72, b"\0")
    files = {b"/r/.git": b"", b"/r/.git/index": index, b"/r/.gitignore": b"*.o"}
    with _log_of(tmp_path, {path: (len(data), data) for path, data in files.items()}) as log:
        read, content = [], log.content
        log.content = lambda entry: read.append(entry.size) or content(entry)
        assert [Ignoring(log, 0).has(path, False) for path in (b"/r/kept.o", b"/r/other.o")] == [False, True]
        assert read.count(len(index)) == 1

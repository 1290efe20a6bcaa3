"""What a watch sees, wherever the files are."""

import itertools

import pytest
from files.refusals import refused
from hosts import run

pytestmark = pytest.mark.places("container", "vm")


def until(events, kind, path):
    """The events before that one."""
    seen = ((event.kind, event.path.removeprefix("/workspace/")) for event in events)
    return list(itertools.takewhile(lambda event: event != (kind, path), seen))


def test_a_watch_follows_new_and_moved_folders_and_ends_with_a_sleep(computer):
    files = computer.files
    run(computer, "mkdir old; echo 1 > old/f; ln -s /tmp link")
    events, shallow, single = files.watch(), files.watch(recursive=False), files.watch("old/f")
    assert [next(stream).kind for stream in (events, shallow, single)] == ["ready"] * 3
    run(computer, "echo 2 >> old/f; mkdir -p a/b; : > 'a/b/é f'; : > link/unseen")
    seen = set(until(events, "created", "a/b/é f"))
    assert seen == {("modified", "old/f"), ("created", "a"), ("created", "a/b")}
    run(computer, "mv a c")
    assert ("removed", "a") in until(events, "created", "c/b/é f")
    files.write("c/b/new", "")
    files.write("old/f", "3")
    run(computer, "mv c /tmp/c; rm old/f")
    seen = until(events, "removed", "old/f")
    assert {("created", "c/b/new"), ("created", "old/f"), ("removed", "c")} <= set(seen)
    assert not [path for _, path in seen if ".hutch" in path or "#" in path]
    assert set(until(single, "removed", "old/f")) == {("modified", "old/f"), ("created", "old/f")}
    assert until(shallow, "removed", "c") == [("created", "a"), ("removed", "a"), ("created", "c")]

    files.remove("old")
    assert [(event.kind, event.reason) for event in single] == [("ended", "removed")]
    refused("file_not_found", next, files.watch("old"))
    computer.sleep()
    for stream in (events, shallow):
        assert [(event.kind, event.reason) for event in stream][-1] == ("ended", "stopped")
    assert computer.info().state == "asleep"

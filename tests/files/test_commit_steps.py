"""The guest's commit, cut off or made to fail at each of its system calls in turn."""

import errno
import itertools
import os
from types import SimpleNamespace

import pytest

from hutch.guest import calls, threads
from hutch.guest.files import commit

BEFORE = {"changed": b"old", "gone": b"gone", "way": b"file", "last": b"old"}
CHANGES = {"changed": b"new", "gone": None, "new/deep/file": b"added", "way/in": b"folder", "way": None, "last": b"new"}
AFTER = {name: content for name, content in (BEFORE | CHANGES).items() if content}
LIMIT = 1000


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def handlers_run_on_this_thread(monkeypatch):
    monkeypatch.setattr(threads, "run", lambda work: work())


def ask(handler, data=b"", **header):
    def fail(error):
        raise error

    guest, pieces, answers = SimpleNamespace(settings={}, user_fault=None, real_path=str), iter([data]), []
    call = SimpleNamespace(header=header | {"limit": LIMIT}, guest=guest, closed=False, write=len)
    call.read, call.answer, call.fail = lambda: next(pieces), answers.append, fail
    handler(call)
    return answers[0]


def staged(root):
    root.mkdir()
    for name, content in BEFORE.items():
        (root / name).write_bytes(content)
    found = ask(commit.look, paths=[(str(root / name), True) for name in CHANGES])["found"]
    steps = [
        seen | {"token": f"{seen['folder']}/.token-{number}", "size": content and len(content), "mode": 0o644}
        for number, (seen, content) in enumerate(zip(found, CHANGES.values(), strict=True))
    ]
    ask(commit.stage, b"".join(filter(None, CHANGES.values())), steps=steps)
    return steps


def contents(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def fail_at(patch, count, error, names):
    made = itertools.count()

    def failing(real):
        def perhaps(*arguments, **options):
            if next(made) == count:
                raise error
            return real(*arguments, **options)

        return perhaps

    for name in names:
        patch.setattr(os, name, failing(getattr(os, name)))


def test_a_commit_that_is_killed_anywhere_is_finished_by_the_next(tmp_path):
    for count in itertools.count():
        steps = staged(root := tmp_path / str(count))
        try:
            with pytest.MonkeyPatch.context() as patch:
                fail_at(patch, count, Killed(), ["rename", "link", "mkdir", "unlink", "fsync"])
                ask(commit.apply, steps=steps, again=False)
            break
        except Killed:
            assert ask(commit.apply, steps=steps, again=True) == {"changed": None}
            assert contents(root) == AFTER
    assert count > 15
    (root / "gone").write_bytes(b"made again")
    assert ask(commit.apply, steps=steps, again=True) == {"changed": None}
    assert contents(root) == AFTER | {"gone": b"made again"}


def test_a_commit_that_fails_anywhere_is_undone(tmp_path):
    for count in itertools.count():
        steps = staged(root := tmp_path / str(count))
        try:
            with pytest.MonkeyPatch.context() as patch:
                fail_at(patch, count, OSError(errno.ENOSPC, ""), ["rename", "link", "mkdir"])
                ask(commit.apply, steps=steps, again=False)
            break
        except calls.Refused as error:
            code = error.code
        ask(commit.discard, steps=steps)
        assert (code, contents(root), sorted(os.listdir(root))) == ("disk_full", BEFORE, sorted(BEFORE))
    assert count > 8


def test_a_file_system_without_unnamed_files_works_too(tmp_path, monkeypatch):
    def open_named(path, flags, *rest, real=os.open):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "")
        return real(path, flags, *rest)

    monkeypatch.setattr(os, "open", open_named)
    ask(commit.apply, steps=staged(tmp_path / "root"), again=False)
    assert contents(tmp_path / "root") == AFTER


@pytest.mark.parametrize("again", [False, True])
def test_a_file_that_changed_after_it_was_seen_stops_the_commit(tmp_path, again):
    steps = staged(root := tmp_path / "root")
    (root / "last").write_bytes(b"own")
    assert ask(commit.apply, steps=steps, again=again) == {"changed": str(root / "last")}
    ask(commit.discard, steps=steps)
    assert contents(root) == BEFORE | {"last": b"own"}


@pytest.mark.parametrize("ending", [commit.apply, commit.discard])
def test_a_power_cut_after_the_answer_brings_back_no_staged_file(tmp_path, monkeypatch, ending):
    steps, on_disk = staged(root := tmp_path / "root"), set()

    def flush(folder):
        on_disk.difference_update([path for path in on_disk if str(path.parent) == folder])
        on_disk.update(path for path in root.rglob(".token*") if str(path.parent) == folder)

    flush(str(root))
    monkeypatch.setattr(commit, "sync_folder", flush)
    ask(ending, steps=steps, again=False)
    assert not on_disk

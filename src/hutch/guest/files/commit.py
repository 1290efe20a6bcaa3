"""The one path by which content reaches a file: stage it beside its place, then rename it there.

A commit is a list of steps, each with a token: the staged content, or an empty marker if the step removes. A step is
still to do for as long as its token exists, so applying a commit again finishes it and repeats nothing. What a step
displaces is kept under the name `aside` until the last step is done, so that a failure can be undone.
"""

from __future__ import annotations

import _thread
import errno
import os
import stat

from hutch.channel.codecs import sha256
from hutch.guest.calls import Refused
from hutch.guest.files.paths import (
    check_regular,
    entry_path,
    erase,
    nearest_folder,
    on_path,
    open_regular,
    read_up_to,
    refusal,
    shown,
    staging_folder,
    sync_folder,
)
from hutch.guest.files.staging import Staged
from hutch.guest.users import acting

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from hutch.channel import headers
    from hutch.guest.calls import Call, Reply

renaming = _thread.allocate_lock()
"""Held from the check of a precondition to the last rename."""
_applying = _thread.allocate_lock()
"""A new host may send a commit again while the thread of its first sending still runs."""
_in_use: dict[str, _thread.LockType] = {}


class Step:
    def __init__(self, path: str, token: str, aside: str = "", removes: bool = False) -> None:
        self.path, self.token, self.aside, self.removes = path, token, aside, removes


class Incoming:
    """A call's stream, read in the amounts that the reader wants."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._piece = memoryview(b"")

    def some(self, most: int) -> memoryview:
        self._piece = self._piece or memoryview(self._call.read())
        part, self._piece = self._piece[:most], self._piece[most:]
        return part

    def exactly(self, size: int) -> Iterator[memoryview]:
        while size > 0:
            if not (part := self.some(size)):
                raise Refused("invalid_request", "The data ended early, so nothing was changed. Send all of it.")
            size -= len(part)
            yield part


def _to_latin1(path: str) -> str:
    """A path's bytes as Latin-1 text, in which a name that is not UTF-8 survives JSON."""
    return os.fsencode(path).decode("latin-1")


def _from_latin1(text: str) -> str:
    return os.fsdecode(text.encode("latin-1"))


def make_parents(path: str, undo: list[Callable[[], object]]) -> set[str]:
    """Returns the folders to flush once something is at `path`."""
    folders = [os.path.dirname(path)]
    while not os.path.isdir(folders[-1]):
        folders.append(os.path.dirname(folders[-1]))
    for folder in reversed(folders[:-1]):
        try:
            os.mkdir(folder)
        except FileExistsError:
            continue  # A command has just made it. If it made a file, the next step fails.
        acting.claim(folder)
        undo.append(lambda folder=folder: os.rmdir(folder))  # type: ignore[misc]
    return set(folders)


def _take(step: Step, undo: list[Callable[[], object]]) -> set[str]:
    path, token, aside = step.path, step.token, step.aside
    if step.removes:
        if not os.path.lexists(aside) and os.path.lexists(path):
            os.rename(path, aside)
            undo.append(lambda: os.rename(aside, path))
        return {os.path.dirname(path)}
    folders = make_parents(path, undo)
    if not (aside and os.path.lexists(path)):
        os.rename(token, path)
        undo.append(lambda: os.rename(path, token))
        return folders
    if not os.path.lexists(aside):
        os.link(path, aside, follow_symlinks=False)
        undo.append(lambda: erase(aside))
    os.rename(token, path)
    undo += [lambda: os.rename(aside, path), lambda: os.link(path, token, follow_symlinks=False)]
    return folders


def rename_all(steps: list[Step]) -> set[str]:
    """Take every step or none, for a holder of `renaming`. Returns the folders to flush."""
    folders: set[str] = set()
    undo: list[Callable[[], object]] = []
    for step in sorted(steps, key=lambda step: not step.removes):  # A file may have to make way for a folder.
        try:
            folders |= _take(step, undo)
        except OSError as error:
            try:
                for action in reversed(undo):
                    action()
            except OSError:
                raise RuntimeError(f"{shown(step.path)} failed, and so did undoing the steps before it") from None
            raise refusal(error, step.path) from None
    return folders


class Scratch:
    """A name to stage under for the length of a `with` block.

    If the content is `streamed`, the host is sent the name first, so that it can clean up if this guest is killed.
    """

    def __init__(self, call: Call, folder: str, streamed: bool = False) -> None:
        self._call, self._streamed = call, streamed
        self._token = os.path.join(folder, f".hutch-{os.urandom(8).hex()}")

    def __enter__(self) -> str:
        _in_use[self._token] = lock = _thread.allocate_lock()
        lock.acquire()
        if self._streamed:
            self._call.send(os.fsencode(self._token))
        return self._token

    def __exit__(self, *_: object) -> None:
        try:
            if os.path.lexists(self._token):
                erase(self._token)
        except OSError:
            pass  # It must not hide how the operation itself ended.
        finally:
            _in_use.pop(self._token).release()


@on_path
def write(call: Call[headers.WriteFile], path: str) -> Reply:
    if os.path.basename(path) in ("", ".", ".."):
        raise OSError(errno.EISDIR, "")
    path = os.path.realpath(path)
    try:
        check_regular(path, os.stat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        pass
    streamed = call.header.get("streamed", False)
    parts = iter(call.read, b"") if streamed else [call.body]
    replaced = None
    try:
        with (
            Scratch(call, staging_folder(path), streamed) as token,
            Staged(path, token, parts, call.header.get("mode")) as staged,
            renaming,
        ):
            replaced = staged.hold_replaced()
            step = Step(path, staged.name_at_staging_path())
            try:
                folders = rename_all([step])
            except Refused:
                erase(step.token)
                raise
        for folder in folders:
            sync_folder(folder)
        call.finish()  # The host need not wait while the old file's blocks are freed.
    finally:
        if replaced is not None:
            os.close(replaced)
    return {}


def _state(path: str, limit: int) -> tuple[Reply, bytes]:
    """What is at a resolved path. `version` changes with its content or its mode, and is null for nothing."""
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return {"version": None, "mode": 0, "size": 0}, b""
    if stat.S_ISLNK(status.st_mode):
        content = os.readlink(os.fsencode(path))
    else:
        fd, status = open_regular(path)
        try:
            content = b"" if status.st_size > limit else read_up_to(fd, limit + 1)
        finally:
            os.close(fd)
    size = status.st_size if status.st_size > limit else len(content)
    return {"version": f"{status.st_mode:o}:{size}:{sha256(content)}", "mode": status.st_mode, "size": size}, content


@acting.threaded_as_user
def look(call: Call[headers.LookAtFiles]) -> Reply:
    """Describe the files that a commit will be made from, and stream the content of each that is within `limit`."""
    found, limit = [], call.header["limit"]
    for text, follow in call.header["paths"]:
        named = _from_latin1(text)
        try:
            path = call.guest.real_path(named)
            if follow and os.path.islink(path := os.path.realpath(path)):
                raise OSError(errno.ELOOP, "")
            state, content = _state(path := entry_path(path), limit)
            folder, blocker = nearest_folder(path)
        except OSError as error:
            raise refusal(error, named) from None
        if state["size"] <= limit:
            call.write(content)
        found.append(
            state | {"path": _to_latin1(path), "folder": _to_latin1(folder), "blocker": _to_latin1(blocker or "")}
        )
    return {"found": found}


def _steps(call: Call[headers.Commit]) -> list[Step]:
    return [
        Step(_from_latin1(step["path"]), token := _from_latin1(step["token"]), token + "~", step["size"] is None)
        for step in call.header["steps"]
    ]


def _discard(steps: list[Step]) -> None:
    """For good: once the host has forgotten the steps, nobody would remove what a power cut brought back."""
    left = [path for step in steps for path in (step.token, step.aside) if os.path.lexists(path)]
    for path in left:
        erase(path)
    for folder in {os.path.dirname(path) for path in left}:
        sync_folder(folder)


@acting.threaded_as_user
def stage(call: Call[headers.Commit]) -> Reply:
    """Make the token of each step, from the stream. No file changes."""
    steps, incoming = _steps(call), Incoming(call)
    try:
        for step, asked in zip(steps, call.header["steps"], strict=True):
            try:
                with Staged(step.path, step.token, incoming.exactly(asked["size"] or 0), asked["mode"]) as staged:
                    staged.name()
            except OSError as error:
                raise refusal(error, step.path) from None
        for folder in {os.path.dirname(step.token) for step in steps}:
            sync_folder(folder)
        if call.closed:
            raise Refused("partial", "The host has gone.")
    except Exception:
        _discard(steps)
        raise
    return {}


def _has_version(step: Step, version: str | None, limit: int) -> bool:
    try:
        return bool(_state(step.path, limit)[0]["version"] == version)
    except (OSError, Refused):
        return False


@acting.threaded_as_user
def apply(call: Call[headers.ApplyCommit]) -> Reply:
    """Take the staged steps if every file is as the host saw it, or finish them if they were begun.

    A refusal keeps the tokens: until the host has recorded it, missing tokens would say that the steps were taken.
    """
    steps = _steps(call)
    with _applying:
        with renaming:
            to_do = [step for step in steps if os.path.lexists(step.token)]
            begun = len(to_do) < len(steps) or any(os.path.lexists(step.aside) for step in steps)
            if begun and not call.header["again"]:
                return {"changed": _to_latin1(steps[0].path)}  # A command has tidied a token away.
            for step, asked in zip(steps, call.header["steps"], strict=True):
                if not begun and not _has_version(step, asked["version"], call.header["limit"]):
                    return {"changed": _to_latin1(step.path)}
            if len(steps) == 1 and not steps[0].removes:
                steps[0].aside = ""  # One rename needs no undoing.
            try:
                folders = rename_all(to_do)
            except Refused as error:
                if begun:
                    raise RuntimeError(f"an interrupted patch could not be finished: {error}") from None
                raise
        for folder in folders | {os.path.dirname(step.path) for step in steps}:
            sync_folder(folder)
        _discard(steps)
    return {"changed": None}


@acting.threaded_as_user
def discard(call: Call[headers.Commit]) -> Reply:
    steps = _steps(call)
    for step in steps:
        if lock := _in_use.get(step.token):  # An upload that has all of its data goes on to its end.
            with lock:
                pass
    with _applying:
        _discard(steps)
    return {}

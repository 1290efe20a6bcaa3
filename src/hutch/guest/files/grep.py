"""Finding lines, with ripgrep.

Its own `--sort` gives up all but one core, and without that its output comes in any order and may be huge. So it runs
twice: on all cores to name the files that match, then on just the first of those, in order, for their lines.
It cannot open a path that is longer than PATH_MAX, so for such files it is run again, in their own folders.
It cannot end lines at CR, so for a file that has no other endings it runs once more, on a copy that has LFs.
"""

from __future__ import annotations

import _thread
import functools
import itertools
import os
import re
import select
import time

from hutch.guest import scan
from hutch.guest.calls import Refused
from hutch.guest.children import signal_each
from hutch.guest.files.glob import NOT_SEARCHED, Glob, alternatives, children
from hutch.guest.files.paths import on_path, open_regular, read_up_to, shown
from hutch.guest.stdlib import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator, Iterator
    from typing import Self

    from hutch.channel import headers
    from hutch.guest.calls import Call, Reply

_LINE_BYTES = 400
_LEAD_BYTES = 150
"""Of a line that is cut: how much is kept before the match."""
_NUMBER_BYTES = 21
_BINARY_PROBE_BYTES = 64 * 1024
_UTF16 = b"\xff\xfe", b"\xfe\xff"
"""Ripgrep reads what starts so as text."""
_CR_FILE_BYTES = 8 * 1024 * 1024
"""The largest file that is copied to give it LFs: no edit works on a larger one."""
_LINES_SECONDS = 5
"""The least time that the second run gets, so that a search that ran out of time still shows what it found."""


class _Ripgrep:
    """One run, whose output is read in bounded amounts. A read raises TimeoutError once `deadline` has passed."""

    def __init__(
        self, call: Call[headers.Grep], folder: str, arguments: list[str], deadline: float, stdin: bytes = b""
    ) -> None:
        self._call, self._deadline = call, deadline
        self._buffer, self._at = b"", 0
        self._code: int | None = None
        self._running = _thread.allocate_lock()
        self._running.acquire()
        given, self._in = os.pipe()
        self._unsent = memoryview(stdin)
        self._out, out = os.pipe()
        self._errors, errors = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        argv = [*call.header["rg"], "--no-config", "--no-messages", "--null", *arguments]
        try:
            self._pid = call.guest.children.spawn(argv[0], argv, {}, folder, (given, out, errors), self._exited)
        except OSError as error:
            os.close(self._in)
            os.close(self._out)
            os.close(self._errors)
            if isinstance(error, BlockingIOError):
                raise Refused("process_limit", "The Computer is at its process limit. End something first.") from None
            raise Refused("backend_unavailable", f"ripgrep could not be started: {error.strerror}.") from None
        finally:
            for fd in (given, out, errors):
                os.close(fd)
        self._ready = select.poll()
        self._ready.register(self._out, select.POLLIN)
        self._ready.register(self._in, select.POLLOUT)
        os.set_blocking(self._in, False)

    def _exited(self, code: int) -> None:
        self._code = code
        self._running.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._code is None:
            signal_each([self._pid], signal.SIGKILL)
        if self._in >= 0:
            os.close(self._in)
        os.close(self._out)
        os.close(self._errors)

    def _feed(self) -> None:
        try:
            self._unsent = self._unsent[os.write(self._in, self._unsent) :]
        except BrokenPipeError:  # It has found as many lines as it was asked for.
            self._unsent = self._unsent[:0]
        if not self._unsent:
            self._ready.unregister(self._in)
            os.close(self._in)
            self._in = -1

    def more(self, least: int = 1) -> bool:
        """Whether there are `least` bytes of output left, waiting for them if need be."""
        while len(self._buffer) - self._at < least:
            if self._call.closed or (left := self._deadline - time.monotonic()) <= 0:
                raise TimeoutError
            ready = dict(self._ready.poll(min(left, 0.25) * 1000))
            if self._in in ready:
                self._feed()
            if self._out in ready:
                if not (data := os.read(self._out, 64 * 1024)):
                    return False
                self._buffer, self._at = self._buffer[self._at :] + data, 0
        return True

    def number(self) -> int | None:
        """Consume a field of digits, if one comes next."""
        self.more(_NUMBER_BYTES)
        digits, end, _ = self._buffer[self._at : self._at + _NUMBER_BYTES].partition(b"\0")
        return int(self.until(b"\0")) if end and digits.isdigit() else None

    def until(self, mark: bytes, skip: int = 0, keep: int = 8192) -> bytes:
        """Consume the output up to and with `mark`. Returns `keep` bytes of it, after the first `skip`."""
        kept = b""
        while self.more():
            end = self._buffer.find(mark, self._at)
            part = self._buffer[self._at : end if end >= 0 else None]
            self._at += len(part) + (end >= 0)
            kept += part[skip : skip + keep - len(kept)]
            skip = max(0, skip - len(part))
            if end >= 0:
                return kept
        self.check()
        raise Refused("backend_unavailable", "ripgrep's output ended in the middle of a line. Try again.")

    @property
    def skipped_some(self) -> bool:
        """After `check`."""
        return self._code == 2

    def check(self) -> None:
        """At the output's end: raise if it did not search. Exit code 2 alone means that a file was unreadable."""
        with self._running:
            said = b"" if self._code in (0, 1) else os.read(self._errors, 2000)
        text = said.decode(errors="replace").strip().removeprefix("rg: ")
        if self._code == 2 and text:
            advice = "Correct it, or search for literal text." if self._call.header["regex"] else "Correct it."
            raise Refused("invalid_request", f"The pattern cannot be used. {advice} ripgrep says: {text}")
        if self._code not in (0, 1, 2):
            why = text or "The Computer may be out of memory or processes."
            raise Refused("backend_unavailable", f"ripgrep ended with code {self._code}. {why}")


def _ripgrep_globs(include: str) -> Iterator[str]:
    """Ripgrep reads a glob as a line of .gitignore: braces do not nest, and a first # or ! means something."""
    Glob(include)  # For its errors, which are the same as those of a glob.
    for alternative in alternatives(include):
        escaped = re.sub(r"(\[!?+\]?+[^\]]*+\])|[\\{} ]", lambda found: found[1] or f"[{found[0]}]", alternative)
        path = re.sub(r"(?<![^/])\*\*+(?=[^/*])", "**/*", escaped).removeprefix("./")
        yield ("/" if "/" in alternative else "**/") + path + "**" * path.endswith("/")


def _matching_files(
    call: Call[headers.Grep], root: str, search: list[str], deadline: float
) -> tuple[list[bytes], bool]:
    """The first files by path that have a match, one more than the reply could show, and whether time ran out."""
    listing = [*search, "--files-with-matches", "--hidden", "--no-ignore"]
    arguments = list(listing)
    if include := call.header["include"]:
        arguments += [f"--glob={glob}" for glob in _ripgrep_globs(include)]
    arguments.append("--glob=!.git/")
    if os.path.realpath(root) == "/":
        arguments += [f"--glob=!/{name}/" for name in NOT_SEARCHED]
    wanted = call.header["limit"] + 1
    names: list[bytes] = []
    late = False
    with _Ripgrep(call, root, [*arguments, "./"], deadline) as run:
        try:
            while run.more():
                names.append(run.until(b"\0"))
                if len(names) > 16 * wanted:
                    names = sorted(names)[:wanted]
            run.check()
            for name in _deep_matching_files(call, root, listing, deadline) if run.skipped_some else ():
                names = sorted([*names, name])[:wanted]
        except TimeoutError:
            late = True
    return sorted(names)[:wanted], late


def _deep_matching_files(call: Call[headers.Grep], root: str, listing: list[str], deadline: float) -> Iterator[bytes]:
    """Those whose paths are too long for a run in `root`. Raises TimeoutError if it cannot find them all."""
    globs = [Glob(glob.removeprefix("/")) for glob in _ripgrep_globs(call.header["include"] or "*")]
    for folder in scan.walk(f"{root}/."):
        if call.closed or time.monotonic() > deadline or len(folder.path) > scan.MAX_PATH_BYTES:
            raise TimeoutError
        inside = children(root, folder)
        folder.enter([name for name, is_folder in inside.items() if is_folder])
        if any(scan.is_too_long(f".{folder.path}/{name}") for name, is_folder in inside.items() if not is_folder):
            with _Ripgrep(call, f"/proc/self/fd/{folder.fd()}", [*listing, "--max-depth=1", "./"], deadline) as run:
                while run.more():
                    path = f".{folder.path}{os.fsdecode(run.until(bytes(1))[1:])}"
                    if scan.is_too_long(path) and _is_included(globs, path):
                        yield os.fsencode(path)
                run.check()


def _is_included(globs: list[Glob], path: str) -> bool:
    return any(glob.accepts(functools.reduce(glob.after, path.split("/")[1:], glob.start), "file") for glob in globs)


def _is_searched(call: Call[headers.Grep], path: str) -> bool:
    """ripgrep applies no filter to a file that it is given by name."""
    fd, _ = open_regular(path)
    try:
        start = os.read(fd, _BINARY_PROBE_BYTES)
        if b"\0" in start and not start.startswith(_UTF16):
            return False
    finally:
        os.close(fd)
    glob = Glob(call.header["include"] or "*")
    return glob.accepts(glob.after(glob.start, os.path.basename(path)), "file")


def _window(run: _Ripgrep, column: int) -> str:
    """The rest of a line; of a long one, the part around `column`, with … where it is cut."""
    skip = max(0, column - _LINE_BYTES)
    kept = run.until(b"\n", skip, 3 * _LINE_BYTES).removesuffix(b"\r")
    if not skip and len(kept) <= _LINE_BYTES:
        return kept.decode(errors="replace")
    start = max(0, min(column - skip - _LEAD_BYTES, len(kept) - _LINE_BYTES))
    text = kept[start : start + _LINE_BYTES].decode(errors="replace")
    # The cuts may have split a character.
    text = "…" + text.lstrip("\ufffd") if skip + start else text
    return text.rstrip("\ufffd") + "…" if start + _LINE_BYTES < len(kept) else text


def _lines(run: _Ripgrep) -> Iterator[tuple[bytes, int, str]]:
    while run.more():
        name, line = run.until(b"\0"), int(run.until(b"\0"))
        column = run.number() or 1  # ripgrep 13 gives none for an empty match at the very end of a file.
        yield name, line, _window(run, column - 1)
    run.check()


def _with_line_feeds(path: bytes) -> bytes:
    """The text of a file whose lines all end in CR, with LFs in their place. Nothing for any other file."""
    try:
        fd, status = open_regular(os.fsdecode(path))
    except (OSError, Refused):  # It has changed since it was listed.
        return b""
    try:
        text = read_up_to(fd, 4096)
        if status.st_size > _CR_FILE_BYTES or (b"\n" in text and not text.startswith(_UTF16)):
            return b""
        text += read_up_to(fd, _CR_FILE_BYTES)
    finally:
        os.close(fd)
    if text.startswith(_UTF16):
        text = text.decode("utf-16", "replace").encode()
    return text.replace(b"\r", b"\n") if b"\r" in text and b"\n" not in text else b""


def _hits(
    call: Call[headers.Grep], folder: str, arguments: list[str], names: list[bytes], deadline: float
) -> Generator[tuple[bytes, int, str], None, None]:
    def in_copy(name: bytes, copy: bytes) -> Iterator[tuple[bytes, int, str]]:
        with _Ripgrep(call, folder, [*arguments, "-"], deadline, copy) as run:
            yield from ((name, line, text) for _, line, text in _lines(run))

    def copy_of(name: bytes) -> bytes:
        return _with_line_feeds(os.path.join(os.fsencode(folder), name))

    if len(names) == 1 and (copy := copy_of(names[0])):
        yield from in_copy(names[0], copy)
        return
    with _Ripgrep(call, folder, [*arguments, *map(os.fsdecode, names)], deadline) as run:
        for name, line, text in _lines(run):
            if line == 1 and (copy := copy_of(name)):
                yield from in_copy(name, copy)
            else:
                yield name, line, text


def _lines_of_files(
    call: Call[headers.Grep], root: str, arguments: list[str], names: list[bytes], deadline: float
) -> Generator[tuple[bytes, int, str], None, None]:
    def run_from(name: bytes) -> bytes:
        return name.rpartition(b"/")[0] + b"/" if len(name) >= scan.PATH_MAX else b""

    for start, group in itertools.groupby(names, run_from):
        files = [b"./" * bool(start) + name.removeprefix(start) for name in group]
        with scan.ShortPath(f"{root}/{os.fsdecode(start)}.") as folder:
            for name, line, text in _hits(call, folder, [*arguments, "--"], files, deadline):
                yield start + name.removeprefix(b"./") if start else name, line, text


@on_path
def find(call: Call[headers.Grep], root: str) -> Reply:
    asked = call.header
    deadline = time.monotonic() + asked["seconds"]
    search = ["--crlf" if asked["regex"] else "--fixed-strings", "--regexp", asked["pattern"]]
    search += ["--ignore-case"] if asked["ignoreCase"] else []
    if in_folder := os.path.isdir(root):
        os.scandir(root).close()
        names, truncated = _matching_files(call, root, search, deadline)
    else:
        names, truncated = [os.fsencode(root)] if _is_searched(call, root) else [], False
    matches: list[Reply] = []
    if not names:
        return {"matches": matches, "truncated": truncated}
    arguments = [*search, "--threads=1", "--text", "--with-filename", "--line-number", "--column", "--no-heading"]
    arguments += [r"--field-match-separator=\x00", f"--max-count={asked['limit'] + 1}"]
    room = asked["room"]
    deadline = max(deadline, time.monotonic() + _LINES_SECONDS)
    lines = _lines_of_files(call, root if in_folder else "/", arguments, names, deadline)
    try:
        for name, line, text in lines:
            path = asked["prefix"] + shown(name.removeprefix(b"./")) if in_folder else asked["path"]
            room -= len((path + text).encode())
            if len(matches) == asked["limit"] or room < 0:
                return {"matches": matches, "truncated": True}
            matches.append({"path": path, "line": line, "text": text})
    except TimeoutError:
        truncated = True
    finally:
        lines.close()
    # A file may have matched only across its CRs, and so taken the place of one that was not searched.
    return {"matches": matches, "truncated": truncated or len(names) > asked["limit"]}

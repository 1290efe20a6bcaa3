"""Finding lines, with ripgrep.

Its own `--sort` gives up all but one core, and without that its output comes in any order and may be huge. So it runs
twice: on all cores to name the files that match, then on just the first of those, in order, for their lines.
It cannot open a path that is longer than PATH_MAX, so for such files it is run again, in their own folders.
It cannot end lines at CR, so for a file that has no other endings it runs once more, on a copy that has LFs.
Its own ignore rules differ from git's and give way to `--glob`, so a search that leaves files out uses glob's walk.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
import stat
import time

from hutch.channel.globs import alternatives
from hutch.guest import scan
from hutch.guest.calls import Refused
from hutch.guest.files.glob import NOT_SEARCHED, children, matching
from hutch.guest.files.lines import BINARY_PROBE_BYTES, CR_FILE_BYTES, UTF16, is_binary
from hutch.guest.files.paths import on_path, open_regular, read_up_to, shown
from hutch.guest.files.patterns import Glob
from hutch.guest.files.ripgrep import Ripgrep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator, Iterator

    from hutch.channel import headers
    from hutch.guest.calls import Call, Reply

    Hit = tuple[bytes, int, str, bool]
    """A file's name, a line's number, its text, and whether it matches. In a count, the number is that of matches."""
    Parser = Callable[[Ripgrep], Iterator[Hit]]

_LINE_BYTES = 400
_LEAD_BYTES = 150
"""Of a line that is cut: how much is kept before the match."""
_BATCH_BYTES = 96 * 1024
"""Of the names on one command line."""
_LINES_SECONDS = 5
"""The least time that the second run gets, so that a search that ran out of time still shows what it found."""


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
    with Ripgrep(call, root, [*arguments, "./"], deadline) as run:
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
            with Ripgrep(call, f"/proc/self/fd/{folder.fd()}", [*listing, "--max-depth=1", "./"], deadline) as run:
                while run.more():
                    path = f".{folder.path}{os.fsdecode(run.until(bytes(1))[1:])}"
                    if scan.is_too_long(path) and _is_included(globs, path):
                        yield os.fsencode(path)
                run.check()


def _kept_matching_files(
    call: Call[headers.Grep], root: str, search: list[str], deadline: float
) -> tuple[list[bytes], bool]:
    """Like `_matching_files`, among the files that `gitignore` and `exclude` leave."""
    names: list[bytes] = []
    try:
        for batch in _kept_files(call, root, deadline):
            for folder, start, files in _by_folder(root, batch):
                found = []
                with Ripgrep(
                    call, folder, [*search, "--files-with-matches", "--", *map(os.fsdecode, files)], deadline
                ) as run:
                    while run.more():
                        found.append(run.until(b"\0"))
                    run.check()
                for name in sorted(found):
                    if len(names) <= call.header["limit"] and _is_text(f"{folder}/{os.fsdecode(name)}"):
                        names.append(_whole_name(start, name))
            if len(names) > call.header["limit"]:
                break
    except TimeoutError:
        return names, True
    return names, False


def _kept_files(call: Call[headers.Grep], root: str, deadline: float) -> Iterator[list[bytes]]:
    """In path order, a command line at a time. Raises TimeoutError if it cannot find them all."""
    globs = [Glob(glob.removeprefix("/")) for glob in _ripgrep_globs(call.header["include"] or "*")]
    batch: list[bytes] = []
    size = 0
    too_deep: list[int] = []
    for path in matching(root, Glob("**"), call.header, too_deep):
        if call.closed or time.monotonic() > deadline:
            raise TimeoutError
        if path and (not call.header["include"] or _is_included(globs, f"./{path}")) and _is_regular(f"{root}/{path}"):
            batch.append(os.fsencode(f"./{path}"))
            if (size := size + len(batch[-1])) > _BATCH_BYTES:
                yield batch
                batch, size = [], 0
    yield batch
    if too_deep:
        raise TimeoutError


def _is_included(globs: list[Glob], path: str) -> bool:
    return any(glob.accepts(functools.reduce(glob.after, path.split("/")[1:], glob.start), "file") for glob in globs)


def _is_regular(path: str) -> bool:
    try:
        with scan.ShortPath(path) as short:
            return stat.S_ISREG(os.lstat(short).st_mode)
    except OSError:  # It has gone since it was listed.
        return False


def _is_text(path: str) -> bool:
    try:
        with scan.ShortPath(path) as short:
            return not _is_binary(short)
    except (OSError, Refused):  # It has changed since it was searched.
        return False


def _is_binary(path: str) -> bool:
    fd, _ = open_regular(path)
    try:
        return is_binary(os.read(fd, BINARY_PROBE_BYTES))
    finally:
        os.close(fd)


def _is_searched(call: Call[headers.Grep], path: str) -> bool:
    """ripgrep applies no filter to a file that it is given by name."""

    def fits(pattern: str) -> bool:
        glob = Glob(pattern)
        return glob.accepts(glob.after(glob.start, os.path.basename(path)), "file")

    return (
        not _is_binary(path)
        and fits(call.header["include"] or "*")
        and not any(map(fits, call.header.get("exclude", ())))
    )


def _window(run: Ripgrep, column: int) -> str:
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


def _lines(run: Ripgrep) -> Iterator[Hit]:
    while run.more():
        name, line = run.until(b"\0"), int(run.until(b"\0"))
        column = run.number()  # 0 in a line of context. ripgrep 13 gives none for an empty match at a file's very end.
        yield name, line, _window(run, (column or 1) - 1), column != 0
    run.check()


def _counts(run: Ripgrep) -> Iterator[Hit]:
    while run.more():
        yield run.until(b"\0"), int(run.until(b"\n")), "", True
    run.check()


def _with_line_feeds(path: bytes) -> bytes:
    """The text of a file whose lines all end in CR, with LFs in their place. Nothing for any other file."""
    try:
        fd, status = open_regular(os.fsdecode(path))
    except (OSError, Refused):  # It has changed since it was listed.
        return b""
    try:
        text = read_up_to(fd, 4096)
        if status.st_size > CR_FILE_BYTES or (b"\n" in text and not text.startswith(UTF16)):
            return b""
        text += read_up_to(fd, CR_FILE_BYTES)
    finally:
        os.close(fd)
    if text.startswith(UTF16):
        text = text.decode("utf-16", "replace").encode()
    return text.replace(b"\r", b"\n") if b"\r" in text and b"\n" not in text else b""


def _hits(
    call: Call[headers.Grep], folder: str, arguments: list[str], names: list[bytes], deadline: float, parse: Parser
) -> Iterator[Hit]:
    def in_copy(name: bytes, copy: bytes) -> Iterator[Hit]:
        with Ripgrep(call, folder, [*arguments, "-"], deadline, copy) as run:
            yield from ((name, *hit[1:]) for hit in parse(run))

    def copy_of(name: bytes) -> bytes:
        return _with_line_feeds(os.path.join(os.fsencode(folder), name))

    if len(names) == 1 and (copy := copy_of(names[0])):
        yield from in_copy(names[0], copy)
        return
    with Ripgrep(call, folder, [*arguments, *map(os.fsdecode, names)], deadline) as run:
        for hit in parse(run):
            if hit[1] == 1 and (copy := copy_of(hit[0])):
                yield from in_copy(hit[0], copy)
            else:
                yield hit


def _by_folder(root: str, names: list[bytes]) -> Iterator[tuple[str, bytes, list[bytes]]]:
    """Groups that one run can open: the folder to run in, what that takes off the names, and the rest of each."""

    def run_from(name: bytes) -> bytes:
        return name.rpartition(b"/")[0] + b"/" if len(name) >= scan.PATH_MAX else b""

    for start, group in itertools.groupby(names, run_from):
        with scan.ShortPath(f"{root}/{os.fsdecode(start)}.") as folder:
            yield folder, start, [b"./" * bool(start) + name.removeprefix(start) for name in group]


def _whole_name(start: bytes, name: bytes) -> bytes:
    return start + name.removeprefix(b"./") if start else name


def _hits_in_files(
    call: Call[headers.Grep], root: str, search: list[str], names: list[bytes], deadline: float
) -> Generator[Hit, None, None]:
    asked, parse = call.header, _counts
    arguments = [*search, "--threads=1", "--text", "--with-filename"]
    if (output := asked.get("output", "lines")) == "lines":
        parse = _lines
        arguments += ["--line-number", "--column", "--no-heading", f"--max-count={asked['limit'] + 1}"]
        arguments += [r"--field-match-separator=\x00", r"--field-context-separator=\x000\x00", "--no-context-separator"]
        arguments += [f"--before-context={asked.get('before', 0)}", f"--after-context={asked.get('after', 0)}"]
    else:
        arguments += ["--count", "--max-count=1"] if output == "files" else ["--count"]
    for folder, start, files in _by_folder(root, names):
        for hit in _hits(call, folder, [*arguments, "--"], files, deadline, parse):
            yield _whole_name(start, hit[0]), *hit[1:]


def _gather(asked: headers.Grep, hits: Iterator[Hit], path_of: Callable[[bytes], str], matches: list[Reply]) -> bool:
    """Add to `matches`, and say whether there were too many. A line between two matches is given only once."""
    room, after = asked["room"], asked.get("after", 0)
    before: list[str] = []
    for name, line, text, is_match in hits:
        path = path_of(name)
        room -= len((path + text).encode()) if is_match else len(text.encode()) + 1
        if room < 0 or (is_match and len(matches) == asked["limit"]):
            return True
        if is_match:
            matches.append({"path": path, "line": line, "text": text, "before": before, "after": []})
            before = []
        elif matches and matches[-1]["path"] == path and line <= matches[-1]["line"] + after:
            matches[-1]["after"].append(text)
        else:
            before.append(text)
    return False


@on_path
def find(call: Call[headers.Grep], root: str) -> Reply:
    """For `files` and `counts`, the reply has one match for each file, whose `line` is its count."""
    asked = call.header
    deadline = time.monotonic() + asked["seconds"]
    search = ["--crlf" if asked["regex"] else "--fixed-strings", "--regexp", asked["pattern"]]
    search += ["--ignore-case"] if asked["ignoreCase"] else []
    if in_folder := os.path.isdir(root):
        os.scandir(root).close()
        filtered = asked.get("gitignore") or asked.get("exclude")
        names, truncated = (_kept_matching_files if filtered else _matching_files)(call, root, search, deadline)
    else:
        names, truncated = [os.fsencode(root)] if _is_searched(call, root) else [], False

    def path_of(name: bytes) -> str:
        return asked["prefix"] + shown(name.removeprefix(b"./")) if in_folder else asked["path"]

    matches: list[Reply] = []
    deadline = max(deadline, time.monotonic() + _LINES_SECONDS)
    hits = _hits_in_files(call, root if in_folder else "/", search, names, deadline)
    try:
        truncated = _gather(asked, hits, path_of, matches) or truncated
    except TimeoutError:
        truncated = True
    finally:
        hits.close()
    # A file may have matched only across its CRs, and so taken the place of one that was not searched.
    return {"matches": matches, "truncated": truncated or len(names) > asked["limit"]}

"""Read unified diffs, as git, diff and models write them.

A hunk's counts are believed when they end it at a plausible place, since only they can tell a removed `-- x` from a
header. Otherwise the hunk runs for as long as its lines look like a hunk's. Text between files is skipped, unless it
looks like the rest of a broken hunk: applying half of a change would be worse than refusing it.
"""

import re

from .changes import FENCES, NUMBERED, Around, Change, Hunk, absolute, malformed, open_hunk
from .names import NULL, git_names, prefixed, read_name, unprefixed

GIT = b"diff --git "
_GIT_FIELD = re.compile(
    rb"(old mode|new mode|new file mode|deleted file mode|(?:rename|copy) (?:from|to)|(?:dis)?similarity index|index) "
)
_COMMIT = re.compile(rb"(?:From|commit) [0-9a-f]{40}")
_EPOCH = re.compile(rb"\t(?:1970-01-01|1969-12-31) \d\d:\d\d:00(?:\.0+)? |\tThu Jan  1 00:00:00 1970")
_REFUSED = (
    (re.compile(rb"GIT binary patch|Binary files .* differ"), "changes a binary file. Upload that file instead."),
    (re.compile(rb"Symbolic links .* differ"), "changes a symlink. Use a command, such as ln -sf, for that."),
    (re.compile(rb"Submodule \S+ [0-9a-f]+\.\."), "changes a submodule. Use a git command for that."),
    (re.compile(rb"diff --(?:cc|combined) |@@@ "), "is from a merge's combined diff. Send a diff against one parent."),
)
_NO_ENVELOPE = "needs an envelope. Make '*** Begin Patch' the first line and '*** End Patch' the last, with no diff."
_SIGNS = "Every line of a hunk starts with a space (context), - (removed) or + (added)."
_NO_HUNK = f"belongs to no file or hunk. A file needs '--- a/PATH', '+++ b/PATH' and '@@' lines. {_SIGNS}"
_AFTER_HUNK = re.compile(rb"@@|[-+]{2}|diff |Index: |Only in |={8}|\*\*\* |</\w+>\s*$|['\"]*[A-Z_]*\s*$")
"""What tools put there, and the end of a tag, a quotation or a heredoc."""


def parse_unified(lines: list[bytes], cwd: str) -> list[Change]:
    changes: list[Change] = []
    index = commit = 0
    around = Around()
    while index < len(lines):
        line = lines[index]
        _check_text(lines, index)
        if line.startswith(GIT) or _has_names(lines, index):
            change, index = _read_file(lines, index, cwd)
            change.commit = commit
            changes.append(change)
            around.saw_file()
            continue
        if _COMMIT.match(line):
            commit, around.in_message = commit + 1, True
        elif _is_signature(lines, index):
            around.in_message = True
        elif not around.skips(line):
            raise malformed(lines, index, _NO_ENVELOPE if line.startswith(b"***") else _NO_HUNK)
        index += 1
    return changes


def _at(lines: list[bytes], index: int) -> bytes:
    return lines[index] if index < len(lines) else b""


def _has_names(lines: list[bytes], index: int) -> bool:
    return _at(lines, index).startswith(b"--- ") and _at(lines, index + 1).startswith(b"+++ ")


def _has_git_names(lines: list[bytes], index: int) -> bool:
    return _at(lines, index).startswith((b"--- a/", b"--- " + NULL)) and _at(lines, index + 1).startswith(
        (b"+++ b/", b"+++ " + NULL)
    )


def _starts_file(lines: list[bytes], index: int) -> bool:
    return _has_names(lines, index) and (_at(lines, index + 2).startswith(b"@@") or _has_git_names(lines, index))


def _is_signature(lines: list[bytes], index: int) -> bool:
    return lines[index] in (b"-- ", b"--") and _at(lines, index + 1)[:1].isalnum() and lines[index + 1][:5] != b"diff "


def _read_file(lines: list[bytes], header: int, cwd: str) -> tuple[Change, int]:
    index = header
    fields: dict[bytes, bytes] = {}
    git = lines[index].startswith(GIT)
    if git:
        index += 1
        while found := _GIT_FIELD.match(_at(lines, index)):
            fields[found[1]] = lines[index][found.end() :].rstrip(b"\r")
            if b"mode" in found[1] or found[1] == b"index":
                _check_mode(lines, index, fields[found[1]])
            index += 1
        _check_text(lines, index)
    old, new = git_names(lines[header][len(GIT) :]) if git else (NULL, NULL)
    strip = git and prefixed(old, new)
    added, deleted = b"new file mode" in fields, b"deleted file mode" in fields
    old_is_epoch = new_is_epoch = False
    if _has_names(lines, index):
        named = read_name(lines[index][4:]), read_name(lines[index + 1][4:])
        strip = (
            prefixed(*named) if not git or NULL not in named else strip and any(name in (old, new) for name in named)
        )
        old, new = named
        old_is_epoch, new_is_epoch = (bool(_EPOCH.search(line)) for line in lines[index : index + 2])
        index += 2
    hunks, index = _read_hunks(lines, index)
    # `diff -N` dates an absent file to the epoch.
    added |= old == NULL or (old_is_epoch and not any(hunk.old or hunk.position for hunk in hunks))
    deleted |= new == NULL or (new_is_epoch and all(sign == b"-" for hunk in hunks for sign, _ in hunk.lines))
    written = [name for name in sorted((old, new), key=len) if name != NULL]
    if strip:
        old, new = unprefixed(old), unprefixed(new)

    if added and deleted:
        raise malformed(lines, header, "names no file on either side. Use /dev/null for one side at most.")
    if b"rename from" in fields and b"rename to" in fields:
        change = Change("move", _field(fields, b"rename from", cwd), target=_field(fields, b"rename to", cwd))
    elif b"copy from" in fields and b"copy to" in fields:
        change = Change("copy", _field(fields, b"copy from", cwd), target=_field(fields, b"copy to", cwd))
    elif added:
        change = Change("add", absolute(new, cwd))
        for hunk in hunks:
            hunk.fill_blanks()
    elif deleted:
        change = Change("delete", absolute(old, cwd))
        if not hunks and b"e69de29" in fields.get(b"index", b""):  # Git's name for an empty file: check that it is.
            hunks = [Hunk()]
    elif not hunks and b"new mode" not in fields:
        raise malformed(lines, header, "has no hunks. Follow it with '@@' and context, -removed and +added lines.")
    elif git:
        source, target = absolute(old, cwd), absolute(new, cwd)
        change = Change("update", source) if source == target else Change("move", source, target=target)
    else:
        # Of `app.py` and `app.py.orig`, the shorter name is the file that is meant.
        readings = sorted((old, new), key=len) + ([] if written[0].startswith((b"a/", b"b/")) and strip else written)
        first, *others = dict.fromkeys(absolute(name, cwd) for name in readings)
        change = Change("update", first, fallbacks=tuple(others))
    change.hunks = hunks
    if mode := fields.get(b"new mode") or fields.get(b"new file mode"):
        change.executable = bool(int(mode, 8) & 0o100)
    return change, index


def _field(fields: dict[bytes, bytes], key: bytes, cwd: str) -> str:
    return absolute(read_name(fields[key]), cwd)


def _check_text(lines: list[bytes], index: int) -> None:
    for pattern, advice in _REFUSED:
        if pattern.match(_at(lines, index)):
            raise malformed(lines, index, advice)


def _check_mode(lines: list[bytes], index: int, value: bytes) -> None:
    mode = lines[index].split()[-1]
    if mode == b"120000":
        raise malformed(lines, index, "changes a symlink. Use a command, such as ln -sf, for that.")
    if mode == b"160000":
        raise malformed(lines, index, "changes a submodule. Use a git command for that.")
    if not lines[index].startswith(b"index") and not re.fullmatch(rb"(?:100|0)?[0-7]{3}", value.strip()):
        raise malformed(lines, index, "has no file's mode. Use 100644 or 100755.")


def _read_hunks(lines: list[bytes], index: int) -> tuple[list[Hunk], int]:
    hunks = []
    anchors: list[bytes] = []
    while _at(lines, _past_blanks(lines, index)).startswith(b"@@"):
        index = _past_blanks(lines, index)
        hunk = open_hunk(lines[index])
        counted = _counted_end(lines, index)
        index += 1
        while index < (counted or len(lines)):
            if not counted and (_starts_file(lines, index) or _is_signature(lines, index)):
                break
            if not hunk.take(lines[index]):
                break
            index += 1
        anchors += hunk.anchors
        if len(hunk.lines) > hunk.padding:
            if not counted:
                _check_end(lines, index, hunk)
            hunk.anchors, anchors = anchors, []
            hunks.append(hunk)
    return hunks, index


def _check_end(lines: list[bytes], index: int, hunk: Hunk) -> None:
    """Plain text after an added line may be more of them that lost their +, unless the counts say otherwise."""
    line = _at(lines, index)
    set_apart = hunk.padding and hunk.position is None
    if hunk.lines[-1 - hunk.padding][0] != b"+" or set_apart or line.startswith(FENCES):
        return
    if not (_AFTER_HUNK.match(line) or _COMMIT.match(line)):
        _check_text(lines, index)
        raise malformed(lines, index, f"may be part of the hunk before it. Remove it, or give it its sign. {_SIGNS}")


def _past_blanks(lines: list[bytes], index: int) -> int:
    while index < len(lines) and not lines[index]:
        index += 1
    return index


def _counted_end(lines: list[bytes], header: int) -> int | None:
    """Where the hunk ends by its counts, or None if they are absent or wrong."""
    numbers = NUMBERED.match(lines[header])
    if not numbers:
        return None
    old, new = int(numbers[2] or 1), int(numbers[3] or 1)
    index = header + 1
    context = False
    while old > 0 or new > 0 or _at(lines, index).startswith(b"\\"):
        if index == len(lines) or (sign := lines[index][:1] or b" ") not in b" -+\\":
            return None
        old -= sign in b" -"
        new -= sign in b" +"
        context |= sign == b" "
        index += 1
    if old or new:
        return None
    # Counts that are one too high swallow the next file's header. A true hunk with context would not stop on a change.
    if _at(lines, index).startswith(b"@@") and _has_names(lines, index - 2):
        return None if context or _has_git_names(lines, index - 2) else index
    after = _past_blanks(lines, index)
    goes_on = _at(lines, after).startswith((b" ", b"-", b"+"))
    return index if not goes_on or _starts_file(lines, after) or _is_signature(lines, after) else None

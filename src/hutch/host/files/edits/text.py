"""Replace the one occurrence of a text in a file, or every one."""

import io
import re
from typing import NamedTuple

from .align import align
from .diffs import preview
from .errors import Ambiguous, BadInput, NoMatch, TooLarge
from .lines import (
    BOM,
    encode,
    ending,
    ends_lines_with_cr,
    join,
    kept_apart,
    line_number,
    local_ending,
    shared,
    split,
    split_at_cr_too,
    utf16,
    with_ending,
)
from .nearest import nearest

_LISTED = 20
_MAX_GROWTH_BYTES = 32 * 1024 * 1024
"""Far more than a file may hold. A long text in very many places would otherwise fill the memory."""


class Edited(NamedTuple):
    content: bytes
    diff: str
    first_changed_line: int | None
    replacements: int = 1


def edit(content: bytes, old_text: str, new_text: str, path: str, every: bool = False) -> Edited:
    """Old text that spells out a CR, and is found so, is replaced literally. Otherwise LF stands for any ending."""
    old, new = encode(old_text), encode(new_text)
    if not old:
        raise BadInput("oldText is empty. Give the text to replace, or write the whole file instead.", path=path)
    if encoding := utf16(content):
        edited = edit(content.decode(encoding).encode(), old_text, new_text, path, every)
        return edited._replace(content=edited.content.decode().encode(encoding))
    if ends_lines_with_cr(content) and b"\r" not in old + new:
        edited = edit(content.replace(b"\r", b"\n"), old_text, new_text, path, every)
        return edited._replace(content=edited.content.replace(b"\n", b"\r"))
    if every and (edited_all := _edit_all(content, old, new, path)):
        return edited_all
    if b"\r" in old and old in content:
        start = _only(content, old, path)
        end = start + len(old)
    else:
        if b"\r\n" in old:
            old, new = old.replace(b"\r\n", b"\n"), new.replace(b"\r\n", b"\n")
        start, end, new = _across_endings(content, old, new, path)
    if start == len(BOM) and content.startswith(BOM):
        new = new.removeprefix(BOM)
    result = content[:start] + new + content[end:]
    if result == content:
        return Edited(content, "", None)
    at = start + shared(content[start:], result[start:])
    same_end = min(len(content) - max(at, end), len(result) - at)
    return Edited(result, preview(path, content, result, at, same_end), line_number(content, at))


def _edit_all(content: bytes, old: bytes, new: bytes, path: str) -> Edited | None:
    """Occurrences are taken from the left, and do not overlap. None if there is none."""
    plain = content
    if not (b"\r" in old and old in content):
        old, new = (text.replace(b"\r\n", b"\n") if b"\r\n" in old else text for text in (old, new))
        plain = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not (count := plain.count(old)):
        return None
    if (growth := count * (len(new) - len(old))) > _MAX_GROWTH_BYTES:
        raise TooLarge(f"Replacing all {count} occurrences would add {growth} bytes to {path}.", path=path)
    if plain == content or b"\n" not in old + new:
        result = content.replace(old, new)
    else:
        result = _replace_across_endings(content, plain, old, new)
    if result.startswith(BOM * 2) and not content.startswith(BOM * 2):
        result = result.removeprefix(BOM)
    if result == content:
        return Edited(content, "", None, count)
    at = shared(content, result)
    same_end = shared(content[at:][::-1], result[at:][::-1])
    return Edited(result, preview(path, content, result, at, same_end), line_number(content, at), count)


def _replace_across_endings(content: bytes, plain: bytes, old: bytes, new: bytes) -> bytes:
    """`plain` is the content with an LF for each ending. New lines take the endings of those that they replace."""
    endings = re.findall(rb"\r\n|\n|\r", content) or [b"\n"]
    first, *later = re.split(rb"(?<!\r)\n", new)
    spanned, result = old.count(b"\n"), io.BytesIO()
    at = done = line = 0  # The same place in `plain`, in `content` and in `endings`.
    while (found := plain.find(old, at)) >= 0:
        passed = plain.count(b"\n", at, found)
        start = done + found - at + endings[line : line + passed].count(b"\r\n")
        line += passed
        own = endings[line : line + max(spanned, 1)] or endings[-1:]
        result.write(content[done:start] + first)
        result.writelines(own[min(index, len(own) - 1)] + text for index, text in enumerate(later))
        at, done = found + len(old), start + len(old) + endings[line : line + spanned].count(b"\r\n")
        line += spanned
    return result.getvalue() + content[done:]


def _only(content: bytes, old: bytes, path: str, searched: bytes | None = None) -> int:
    """`searched` is the content with other line endings of the same length."""
    found: list[int] = []
    while len(found) <= _LISTED and (at := (searched or content).find(old, found[-1] + 1 if found else 0)) >= 0:
        found.append(at)
    if len(found) == 1:
        return found[0]
    if not found:
        hint, numbers = nearest(content, split(old))
        message = f"oldText is not in {path}. Copy it exactly from the file, white space included. {hint}"
        raise NoMatch(message, path=path, line_numbers=numbers)
    numbers = [line_number(content, at) for at in found[:_LISTED]]
    times = f"more than {_LISTED} times, first" if len(found) > _LISTED else f"{len(found)} times,"
    raise Ambiguous(
        f"oldText occurs in {path} {times} at lines {', '.join(map(str, numbers))}. "
        "Include more of the text around the one you mean.",
        path=path,
        line_numbers=numbers,
    )


def _across_endings(content: bytes, old: bytes, new: bytes, path: str) -> tuple[int, int, bytes]:
    """Where `old` starts and ends in the file, and `new` with the endings that the file has there."""
    plain = content.replace(b"\r\n", b"\n")
    cr_too = b"\r" in plain and old not in plain
    searched = plain.replace(b"\r", b"\n") if cr_too else plain
    at = _only(plain, old, path, searched)
    if len(plain) == len(content) and not cr_too:
        return at, at + len(old), new
    if len(content) - len(plain) == plain.count(b"\n") and b"\r" not in plain + new:  # It is CRLF throughout.
        start = at + plain.count(b"\n", 0, at)
        return start, start + len(old) + old.count(b"\n"), new.replace(b"\n", b"\r\n")
    to_lines = split_at_cr_too if cr_too else split
    lines = to_lines(content)

    def offset(position: int) -> int:
        column = position - searched.rfind(b"\n", 0, position) - 1
        return sum(map(len, lines[: searched.count(b"\n", 0, position)])) + column

    start, end = offset(at), offset(at + len(old))
    first = searched.count(b"\n", 0, at)
    there, typed = to_lines(content[start:end]), split(new)
    result: list[bytes] = []
    done = 0
    for block in align(split(old), typed):
        result += there[done : block.old_start]
        for step, line in enumerate(typed[block.new_start : block.new_end]):
            model = max(0, min(block.old_start + step, block.old_end - 1))
            result.append(with_ending(line, local_ending(lines, first + model)) if ending(line) == b"\n" else line)
        done = block.old_end
    result += there[done:]
    if cr_too:  # The bytes on both sides are taken in, since a CR and an LF may meet there too.
        before, after = content[max(0, start - 1) : start], content[end : end + 1]
        result = kept_apart([*to_lines(before), *result, after])
        start, end = start - len(before), end + len(after)
    return start, end, join(result)

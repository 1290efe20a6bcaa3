"""File names in the headers of a unified diff: git's quoting, timestamps and prefixes."""

import re

NULL = b"/dev/null"
_QUOTED = re.compile(rb'"((?:[^"\\]|\\.)*+)"')
_STAMP = re.compile(rb" \d{4}-\d\d-\d\d \d\d:\d\d:\d\d[.\d]*(?: [-+]\d{4})?$")
_ESCAPES = dict(zip(b'abtnvfr"\\', b'\a\b\t\n\v\f\r"\\', strict=True))


def quote(name: bytes) -> bytes:
    escaped = re.sub(rb'[^ -~]|["\\]| $', lambda found: b"\\%03o" % found[0][0], name)
    return name if escaped == name else b'"' + escaped + b'"'


def _unescape(found: re.Match[bytes]) -> bytes:
    code = found[1]
    return bytes([int(code, 8) if len(code) == 3 else _ESCAPES.get(code[0], code[0])])


def read_name(text: bytes) -> bytes:
    """The name at the start of `text`, without its quotes or the timestamp after it."""
    text = text.lstrip()
    if quoted := _QUOTED.match(text):
        return re.sub(rb"\\([0-3][0-7][0-7]|.)", _unescape, quoted[1])
    name, tab, _ = text.partition(b"\t")
    return name if tab else _STAMP.sub(b"", name.rstrip()).rstrip()


def git_names(text: bytes) -> tuple[bytes, bytes]:
    """The two names after `diff --git`. Spaces are not quoted there, but other lines name a renamed file again."""
    text = text.strip()
    middle = len(text) // 2
    if quoted := _QUOTED.match(text):
        cut = quoted.end()
    elif text[middle : middle + 1] == b" " and text[2:middle] == text[middle + 3 :]:
        cut = middle
    else:
        cut = next((at for mark in (b' "', b" b/", b" ") if (at := text.find(mark)) > 0), len(text))
    return read_name(text[:cut]), read_name(text[cut:])


def prefixed(old: bytes, new: bytes) -> bool:
    """Whether the names start with a folder that only tells the two sides apart: a/ and b/, or v1/ and v2/."""
    if (old == NULL or old.startswith(b"a/")) and (new == NULL or new.startswith(b"b/")):
        return True
    old_top, _, old_rest = old.partition(b"/")
    new_top, _, new_rest = new.partition(b"/")
    return bool(old_top and new_top and old_rest) and old_top != new_top and old_rest == new_rest


def unprefixed(name: bytes) -> bytes:
    return name if name == NULL else name.partition(b"/")[2]

"""An edit changes the bytes that it names, and no others."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hutch.host.files.edits import Ambiguous, BadInput, File, NoMatch, apply, diff, edit, parse

PATH = "/workspace/app.py"
BOM = b"\xef\xbb\xbf"
CASES = {
    "LF typed on CRLF": (b"a\r\nb\r\nc\r\n", "a\nb", "a\nx\ny", b"a\r\nx\r\ny\r\nc\r\n"),
    "one line becomes two": (b"a\r\nb", "b", "x\ny", b"a\r\nx\r\ny"),
    "starts with a newline": (b"a\r\nb\r\n", "\nb", "", b"a\r\n"),
    "mixed endings": (b"a\r\nb\nc\r\nd\n", "a\nb\nc\nd", "a\nb\nC\nC\nd", b"a\r\nb\nC\r\nC\r\nd\n"),
    "a lone CR among others": (b"a\r\nb\rc\nd\r\n", "a\nb\nc", "a\nB\nB\nc", b"a\r\nB\rB\rc\nd\r\n"),
    "LF is preferred to a lone CR": (b"a\rb a\nb", "a\nb", "x", b"a\rb x"),
    "an empty line comes to follow a CR": (b"a\rb\rc\n\nd", "b\nc\n", "", b"a\r\r\nd"),
    "endings changed on purpose": (b"a\r\nb\r\n", "a\r\n", "a\n", b"a\nb\r\n"),
    "CRLF typed on LF": (b"a\nb\n", "a\r\nb", "x\r\ny", b"x\ny\n"),
    "Latin-1": (b"caf\xe9 = 1\n", "= 1", "= 2", b"caf\xe9 = 2\n"),
    "UTF-16": ("é\r\nb\r\n".encode("utf-16"), "é\nb", "😀\nc", "😀\r\nc\r\n".encode("utf-16")),
    "only begins like UTF-16": (b"\xff\xfe a\n", "a", "b", b"\xff\xfe b\n"),
    "tabs": (b"all:\n\tcc a.c\n", "cc a.c", "cc b.c", b"all:\n\tcc b.c\n"),
    "no substitution syntax": (b"x\n", "x", r"$$ $& \1 \g<0>", b"$$ $& \\1 \\g<0>\n"),
    "BOM": (BOM + b"a\n", "a", "\ufeffb", BOM + b"b\n"),
}


@pytest.mark.parametrize(("before", "old", "new", "after"), CASES.values(), ids=CASES)
def test_edit(before, old, new, after):
    assert edit(before, old, new, PATH).content == after


def test_the_reply_shows_what_changed():
    _, shown, line, _ = edit(b"a\nb\nc\n", "a\nb", "a\nB", PATH)
    assert (shown, line) == ("--- a/app.py\n+++ b/app.py\n@@ -1,3 +1,3 @@\n a\n-b\n+B\n c\n", 2)
    assert edit(b"a\r\nb\n", "a\nb\n", "a\nb\n", PATH) == (b"a\r\nb\n", "", None, 1)


@pytest.mark.parametrize(
    ("content", "old", "lines"),
    [(b"x\ny\nx\n", "x", [1, 3]), (b"aaa", "aa", [1, 1]), (b"a\r\nb\na\nb\n", "a\nb", [1, 3])],
)
def test_two_occurrences_are_ambiguous(content, old, lines):
    with pytest.raises(Ambiguous) as caught:
        edit(content, old, "z", PATH)
    assert caught.value.line_numbers == lines


@pytest.mark.parametrize(
    ("old", "lines"),
    [("def total(items):\n    return sum(items)", [4, 5]), ("totl(itms)", [4]), ("\treturn len(items)", [2])],
)
def test_a_miss_shows_the_nearest_lines(old, lines):
    content = b"def size(items):\n    return len(items)\n\ndef total(items):\n    return sum(items, 0)\n"
    with pytest.raises(NoMatch) as caught:
        edit(content, old, "", PATH)
    assert caught.value.line_numbers == lines
    assert f"{lines[-1]}: {content.decode().splitlines()[lines[-1] - 1]}" in caught.value.message


def test_a_miss_in_another_encoding_says_why():
    with pytest.raises(NoMatch, match="not UTF-8"):
        edit(b"caf\xe9 = 1\n", "café = 1", "", PATH)


@given(*[st.text("a\n\n", max_size=10)] * 4)
def test_the_diff_of_an_edit_is_that_of_the_whole_file(before, old, new, after):
    content = f"{before}|{old}{after}".encode()
    edited = edit(content, f"|{old}", f"{new}", PATH)
    whole = diff(PATH, content, edited.content).decode().partition("\n")[2]
    assert apply(parse(edited.diff), {PATH: File(content)}).files[PATH].content == edited.content
    assert edited.diff.partition(",")[0] == whole.partition(",")[0]


@pytest.mark.parametrize("old", ["", "\ud800"])
def test_unusable_old_text(old):
    with pytest.raises(BadInput):
        edit(b"a", old, "b", PATH)


def test_replies_about_large_files_are_short():
    line = b"x" * 2**22 + b" needle=1 " + b"x" * 2**21
    shown = edit(line, "needle=1", "needle=2", PATH).diff
    assert "needle=2" in shown and len(shown) < 1000
    with pytest.raises(NoMatch, match="needle=1") as miss:
        edit(line, "needle=3", "", PATH)
    with pytest.raises(Ambiguous, match="more than 20") as many:
        edit(b"x\n" * 10**6, "x\n" * 1000, "", PATH)
    assert len(miss.value.message) + len(many.value.message) < 1000
    assert len(edit(b"a\n", "a", "b\n" * 50_000, PATH).diff) < 17_000


@settings(derandomize=True, deadline=None, database=None)
@given(*[st.text("ab\n", max_size=8)] * 5)
def test_a_crlf_file_is_edited_like_its_lf_twin(before, left, right, new, after):
    old = f"{left}|{right}"

    def crlf(text):
        return f"\n{before}{text}{after}".replace("\n", "\r\n").encode()

    assert edit(crlf(old), old, new, PATH).content == crlf(new)


def test_lines_are_counted_at_cr_only_in_a_file_with_no_lf():
    assert edit(b"a\rb\rc\r", "b\rc", "b\rx", PATH).first_changed_line == 3
    assert edit(b"a\nb\rc\n", "b\nc", "b\nx", PATH).first_changed_line == 2

"""The three-way merge of one path."""

import pytest

from hutch._merge import MergeConflict, Version, merge, merge_content
from hutch.contract import BackendUnavailableError

FILE, PROGRAM, LINK, FOLDER = 0o100644, 0o100755, 0o120777, 0o040755


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf", b"caf\xe9 "])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_changes_to_different_lines_are_both_kept_byte_for_byte(start, newline):
    base = start + newline.join([b"one", b"two", b"three", b"four", b"five"])
    ours, theirs = base.replace(b"one", b"1"), base.replace(b"five", b"5")
    assert merge_content(base, ours, theirs) == ours.replace(b"five", b"5")


@pytest.mark.parametrize(
    ("base", "ours", "theirs", "merged"),
    [
        (None, None, Version(FILE, b"a"), Version(FILE, b"a")),
        (None, Version(FILE, b"a"), Version(FILE, b"a"), Version(FILE, b"a")),
        (Version(FILE, b"a"), Version(FILE, b"a"), None, None),
        (Version(FILE, b"a"), None, None, None),
        (Version(FILE, b"a"), Version(FILE, b"a"), Version(LINK, b"b"), Version(LINK, b"b")),
        (Version(FILE, b"\0a"), Version(PROGRAM, b"\0a"), Version(FILE, b"\0b"), Version(PROGRAM, b"\0b")),
    ],
)
def test_what_one_side_alone_changed_is_taken(base, ours, theirs, merged):
    assert merge(base, ours, theirs) == merge(base, theirs, ours) == merged


@pytest.mark.parametrize(
    ("base", "ours", "theirs", "why"),
    [
        (Version(FILE, b"a\n"), Version(FILE, b"b\n"), Version(FILE, b"c\n"), "same place"),
        (Version(FILE, b"\0\n1\n2\n3\n"), Version(FILE, b"\0x\n1\n2\n3\n"), Version(FILE, b"\0\n1\n2\n4\n"), "binary"),
        (Version(FILE, b"a"), None, Version(FILE, b"b"), "deleted"),
        (None, Version(FILE, b"a"), Version(FILE, b"b"), "added"),
        (Version(LINK, b"a"), Version(LINK, b"b"), Version(LINK, b"c"), "target"),
        (Version(FILE, b"a"), Version(FILE, b"b"), Version(FOLDER), "type"),
        (Version(FILE), Version(PROGRAM), Version(0o100600), "mode"),
    ],
)
def test_a_conflict_says_why(base, ours, theirs, why):
    for sides in ((ours, theirs), (theirs, ours)):
        with pytest.raises(MergeConflict, match=why):
            merge(base, *sides)


def test_without_git_the_error_names_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert merge_content(b"a", b"a", b"b") == b"b"
    with pytest.raises(BackendUnavailableError, match="takes git"):
        merge_content(b"a", b"b", b"c")

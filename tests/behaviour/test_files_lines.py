"""Reading by line, editing every occurrence, and patching from a subfolder."""

import pytest
from files.refusals import refused
from hosts import run

pytestmark = pytest.mark.places("container", "vm")


def test_lines_are_numbered_as_grep_and_edit_number_them(computer):
    files, text = computer.files, "one\n\ncafé\nlast"
    for content in (
        text.encode(),
        (text + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
        text.replace("\n", "\r").encode(),
        text.replace("\n", "\r\n").encode("utf-16"),
    ):
        files.write_bytes("f", content)
        whole = files.read_lines("f")
        assert (whole.lines, whole.next_offset, whole.total_lines, whole.replaced) == (text.split("\n"), None, 4, False)
        window = files.read_lines("f", -2, 1)
        assert (window.lines, window.next_offset) == (["café"], 4)
        assert window.offset == files.grep("f", "café").matches[0].line == files.edit("f", "é", "e").first_changed_line
    assert files.read_lines("f", -9).offset == 1
    past = files.read_lines("f", 5)
    assert (past.lines, past.next_offset, past.total_lines) == ([], None, 4)
    files.write_bytes("f", b"")
    assert (files.read_lines("f").total_lines, files.read_lines("f", -1).lines) == (0, [])
    files.write_bytes("f", b"\x89PNG\r\n\0")
    refused("not_text", files.read_lines, "f")
    refused("invalid_request", files.read_lines, "f", 0)
    refused("invalid_request", files.read_lines, ".")
    refused("file_not_found", files.read_lines, "nothing")


def test_long_lines_and_invalid_bytes_are_marked_and_a_reply_is_bounded(computer):
    files = computer.files
    files.write_bytes("f", b"caf\xe9\n" + ("😀" * 50_000 + "\r\n" + "😀" * 2000 + "\r\n\ufffd\n").encode())
    assert (files.read_lines("f", 1, 1).lines, files.read_lines("f").replaced) == (["caf\ufffd"], True)
    rest = files.read_lines("f", 2)
    assert (rest.lines, rest.cut, rest.replaced) == (["😀" * 2000 + "…", "😀" * 2000, "\ufffd"], [2], False)
    files.write_bytes("f", (b"\x01" * 1023 + b"\n") * 200)
    assert (len(files.read_lines("f").lines), files.read_lines("f").next_offset) == (128, 129)


@pytest.mark.places("container")
def test_lines_of_a_large_file(computer):
    run(computer, "seq 3000000 > f")
    middle = computer.files.read_lines("f", 2_000_000, 10_000)
    assert middle.lines == [str(number) for number in range(2_000_000, 2_010_000)]
    assert (middle.next_offset, middle.total_lines) == (2_010_000, None)
    for offset in (-1, 3_000_000):
        end = computer.files.read_lines("f", offset)
        assert (end.offset, end.lines, end.total_lines) == (3_000_000, ["3000000"], 3_000_000)
    assert computer.files.read_lines("/proc/version").total_lines == 1


@pytest.mark.places("container")  # The host alone works these out.
def test_every_occurrence_is_replaced_and_a_patch_starts_where_it_is_told(computer):
    files = computer.files
    for before, old, new, after in [
        (b"aaaaa", "aa", "b", b"bba"),
        (b"a\r\nb a\r\nb\r\n", "a\nb", "1\n2\n3", b"1\r\n2\r\n3 1\r\n2\r\n3\r\n"),
        (b"x\r\n\r\nx\n\xe9\r\n", "x", "1\n2", b"1\r\n2\r\n\r\n1\n2\n\xe9\r\n"),
        (b"x\rx\r", "x\n", "y\n\n", b"y\r\ry\r\r"),
        (b"x\r\nx\r\n", "\r\n", "\n", b"x\nx\n"),
        ("é\r\né".encode("utf-16"), "é", "e\n", "e\r\n\r\ne\r\n".encode("utf-16")),
    ]:
        files.write_bytes("f", before)
        assert (files.edit("f", old, new, replace_all=True).replacements, files.read_all("f")) == (2, after)
    files.write("f", "x\n" + "-\n" * 20 + "x\n")
    assert files.edit("f", "x", "y", replace_all=True).diff.count("-x\n+y\n") == 2
    refused("edit_no_match", files.edit, "f", "x", "y", replace_all=True)
    refused("file_too_large", files.edit, "f", "-", "-" * 4_000_000, replace_all=True)

    assert files.patch("--- /dev/null\n+++ b/a\n@@\n+one\n", cwd="sub").stdout == "A /workspace/sub/a\n"
    moved = files.patch("*** Begin Patch\n*** Update File: a\n*** Move to: ../b\n*** End Patch", cwd="sub")
    assert moved.stdout == "R /workspace/sub/a -> /workspace/b\n"

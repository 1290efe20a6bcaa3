"""Edit and patch, on real files. `tests/edits` covers their logic in detail."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from files.refusals import refused
from hosts import run

pytestmark = pytest.mark.places("container", "vm")

BOM = b"\xef\xbb\xbf"
EDITS = {
    "CRLF": (b"a\r\nb\r\nc\r\n", "a\nb\n", "a\nnew\nb\n", b"a\r\nnew\r\nb\r\nc\r\n"),
    "mixed endings": (b"a\nb\r\nc\n", "b\n", "b\nnew\n", b"a\nb\r\nnew\r\nc\n"),
    "CR": (b"a\rb\rc\r", "a\nb", "a\nnew\nb", b"a\rnew\rb\rc\r"),
    "Latin-1": (b"caf\xe9 = 1\n\xff", "= 1", "= 2", b"caf\xe9 = 2\n\xff"),
    "Makefile": (b"all:\n\tcc a.c\n\tcc b.c\n", "cc a.c", "cc -O a.c", b"all:\n\tcc -O a.c\n\tcc b.c\n"),
    "replacement syntax": (b"x = HERE", "HERE", r"$$ $& \1 \g<0>", rb"x = $$ $& \1 \g<0>"),
}
BODY = " one\n-two\n+2\n three\n"
FORMS = [
    f"diff --git a/f b/f\nindex 1234567..89abcde 100644\n--- a/f\n+++ b/f\n@@ -1,3 +1,3 @@\n{BODY}",
    f"--- a/f\n+++ b/f\n@@\n{BODY}",
    f"--- a/f\n+++ b/f\n@@ -7,9 +7,1 @@\n{BODY}",
    f"```diff\n--- a/f\n+++ b/f\n@@ -1,3 +1,3 @@\n{BODY}```\n",
    f"*** Begin Patch\n*** Update File: f\n@@\n{BODY}*** End Patch\n",
]
EVERYTHING = "find . -mindepth 1 | sort; find . -type f | sort | xargs -r cat"


def envelope(*lines):
    return "\n".join(["*** Begin Patch", *lines, "*** End Patch"])


def test_an_edit_changes_only_what_it_names(computer):
    for case, (before, old, new, after) in EDITS.items():
        computer.files.write_bytes(case, before, mode=0o751)
        assert computer.files.edit(case, old, new).bytes == len(after), case
        assert computer.files.read_all(case) == after, case
        assert computer.files.stat(case).mode == 0o751


@pytest.mark.places("container")
def test_an_edit_says_what_it_did_or_why_not(computer):
    files = computer.files
    files.write("f", "def one():\n    return 1\n\ndef two():\n    return 1\n")
    assert refused("edit_ambiguous", files.edit, "f", "return 1", "").details == {"lines": [2, 5]}
    assert 4 in refused("edit_no_match", files.edit, "f", "def  two():", "").details["lines"]
    refused("invalid_request", files.edit, "f", "", "x")
    refused("file_not_found", files.edit, "g", "a", "b")
    same = files.edit("f", "two", "two")
    assert (same.diff, same.first_changed_line) == ("", None)
    edited = files.edit("f", "two", "second")
    assert edited.first_changed_line == 4
    assert "-def two():\n+def second():\n" in edited.diff


@pytest.mark.places("container")
def test_eight_mebibytes_is_the_limit(computer):
    size = 8 * 1024 * 1024
    run(computer, f"printf 'first\\n' > f; truncate -s {size} f; cp f over; echo >> over")
    assert refused("file_too_large", computer.files.edit, "over", "first", "").details["size"] == size + 1
    refused("file_too_large", computer.files.patch, envelope("*** Update File: over", "-first", "+1st"))
    refused("file_too_large", computer.files.edit, "f", "first", "longer")
    assert computer.files.edit("f", "first", "1st").bytes == size - 2


def test_twenty_edits_at_once_are_all_there(computer):
    computer.files.write("f", "".join(f"<{number}>\n" for number in range(20)))
    run(computer, "ln -s f link")
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(lambda n: computer.files.edit("link" if n % 2 else "f", f"<{n}>", f"[{n}]"), range(20)))
    assert computer.files.read("f").content == "".join(f"[{number}]\n" for number in range(20))
    assert run(computer, "readlink link; ls -A") == "f\nf\nlink\n"


@pytest.mark.places("container")
def test_every_form_of_one_change_gives_the_same_file(computer):
    for form in FORMS:
        computer.files.write_bytes("f", BOM + b"one\ntwo\nthree\n")
        output = computer.files.patch(form)
        assert (output.status, output.exit_code, output.stdout, output.error) == (
            "completed",
            0,
            "M /workspace/f\n",
            None,
        )
        assert computer.files.read_all("f") == BOM + b"one\n2\nthree\n"
    assert computer.files.patch(envelope("*** Update File: f", "-one", "+1")).exit_code == 0
    assert computer.files.read_all("f") == BOM + b"1\n2\nthree\n"
    for form in (FORMS[0], envelope("*** Update File: f", "-one\rtwo\rthree\r", "+one\r2\rthree\r")):
        computer.files.write("f", "one\rtwo\rthree\r")
        assert computer.files.patch(form).exit_code == 0
        assert computer.files.read("f").content == "one\r2\rthree\r"
    for empty in ["", "--- a/f\n+++ b/f\n", envelope()]:
        output = computer.files.patch(empty)
        assert (output.status, output.exit_code, output.error) == ("failed", 2, None)


def test_a_patch_adds_moves_and_deletes(computer):
    run(computer, "echo old > old; echo x > tool; chmod 755 tool; echo way > way")
    output = computer.files.patch(
        envelope(
            "*** Add File: new/deep/file", "+added", "*** Delete File: old",
            "*** Update File: tool", "*** Move to: bin/tool", "-x", "+y",
            "*** Delete File: way", "*** Add File: way/inside", "+folder",
        )
    )  # fmt: skip
    assert output.exit_code == 0, output.stderr
    paths = "./bin ./bin/tool ./new ./new/deep ./new/deep/file ./way ./way/inside"
    assert run(computer, f"{EVERYTHING}; stat -c %a bin/tool").split() == f"{paths} y added folder 755".split()


def test_a_patch_whose_third_file_does_not_match_changes_nothing(computer):
    run(computer, "echo a > a; printf '1\\n2\\n3\\n' > c")
    before = run(computer, EVERYTHING)
    start = "*** Update File: a", "-a", "+A", "*** Add File: new/b", "+b"
    output = computer.files.patch(envelope(*start, "*** Update File: c", "@@", "-1", "+I", "@@", "-4", "+IV"))
    assert (output.status, output.exit_code, output.error.kind) == ("failed", 1, "mismatch")
    assert "/workspace/c" in output.stderr and "hunk 2" in output.stderr.lower()
    for clash in ["*** Add File: c/d", "*** Add File: new/b/c", "*** Add File: new", "*** Add File: c"]:
        output = computer.files.patch(envelope(*start, clash, "+x"))
        assert (output.exit_code, output.error) == (1, None), clash
    refused("invalid_request", computer.files.patch, envelope(*start, "*** Add File: /dev/zero", "+x"))
    assert run(computer, EVERYTHING) == before


def test_a_patch_and_symlinks(computer):
    run(computer, "mkdir d; printf '1\\n2\\n' > d/f; ln -s d/f link; ln -s d folder; ln -s d/f doomed")
    both = "*** Update File: link", "-1", "+one", "*** Update File: folder/f", "-2", "+two", "*** Delete File: doomed"
    assert computer.files.patch(envelope(*both)).exit_code == 0
    assert "symlink" in computer.files.patch(envelope("*** Update File: link", "*** Move to: x", "-one", "+1")).stderr
    assert run(computer, "cat d/f; readlink link; ls -A") == "one\ntwo\nd/f\nd\nfolder\nlink\n"


def test_a_patch_reaches_a_name_that_is_not_utf8(computer):
    run(computer, r"echo a > $'caf\xe9'")
    assert computer.files.patch('--- "a/caf\\351"\n+++ "b/caf\\351"\n@@ -1 +1 @@\n-a\n+b\n').exit_code == 0
    assert run(computer, r"cat $'caf\xe9'; ls -A | wc -l") == "b\n1\n"


def test_a_folder_where_a_patch_names_a_file_is_in_the_way(computer):
    run(computer, "mkdir d; echo kept > d/f")
    for change in (["*** Delete File: d"], ["*** Add File: d", "+x"], ["*** Update File: d", "-x"]):
        output = computer.files.patch(envelope("*** Add File: new", "+x", *change))
        assert output.exit_code == 1 and "/workspace/d is a folder" in output.stderr
    assert run(computer, "ls; cat d/f") == "d\nkept\n"

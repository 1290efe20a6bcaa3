"""Patches as tools and models write them."""

import pytest

from hutch.host.files.edits import BadInput, Exists, File, Mismatch, Missing, apply, parse, paths

BOM = b"\xef\xbb\xbf"
NAMES = "--- a/f\n+++ b/f\n"


def run(patch, **files):
    """The files after the patch, by their names in /workspace."""
    changes = parse(patch)
    state = {f"/workspace/{name}": File(content) for name, content in files.items()}
    state |= apply(changes, {path: state.get(path) for path in paths(changes)}).files
    return {path.removeprefix("/workspace/"): file.content for path, file in state.items() if file}


def envelope(body):
    return f"*** Begin Patch\n{body}*** End Patch\n"


def update(body):
    return envelope(f"*** Update File: f\n{body}")


BODY = " a\n \n-b\n+B\n c\n"
GIT = f"diff --git a/f b/f\nindex 1234567..89abcde 100644\n{NAMES}@@ -1,4 +1,4 @@\n{BODY}"
SPELLINGS = {
    "git": GIT,
    "bare @@": f"{NAMES}@@\n{BODY}",
    "dots": f"{NAMES}@@ ... @@\n{BODY}\n\n",
    "low counts": f"{NAMES}@@ -1,1 +1,1 @@\n{BODY}",
    "high counts": f"{NAMES}@@ -70,9 +70,12 @@\n{BODY}",
    "no prefix": GIT.replace("a/f", "f").replace("b/f", "f"),
    "other prefixes": GIT.replace("a/f", "i/f").replace("b/f", "w/f"),
    "absolute": f"--- /workspace/f\n+++ /workspace/f\n@@\n{BODY}",
    "backup": f"--- f.orig\t2024-01-01 10:00:00 +0000\n+++ f 2024-01-01 10:00:01.5 +0000\n@@ -1,4 +1,4 @@\n{BODY}",
    "bare blank context": GIT.replace("\n \n", "\n\n"),
    "no last newline": GIT.rstrip(),
    "fence": f"Here:\n```diff\n{GIT}```\n- renamed b\n",
    "heredoc": f"git apply <<'EOF'\n{GIT}EOF\n",
    "mail": f"From {'0' * 40} Mon Sep 17 00:00:00 2001\nSubject: B\n\n- why\n---\n f | 2 +-\n\n{GIT}-- \n2.39.5\n\n",
    "saved on Windows": "\ufeff" + GIT.replace("\n", "\r\n"),
    "envelope": update(f"@@\n{BODY}"),
    "envelope with a diff's names": update(f"{NAMES}@@ -1,4 +1,4 @@\n{BODY}"),
    "envelope in prose": f"- first\n```\n{update(BODY)}```\n---\n- renamed b\n",
    "a remark on the @@ line": f"{NAMES}@@ near the top @@\n{BODY}",
    "envelope with no @@": update(BODY + "\n"),
    "envelope in a heredoc": f"apply_patch <<'EOF'\n{update(BODY)}EOF".replace("\n", "\r\n"),
}


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
@pytest.mark.parametrize("patch", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_of_a_change_gives_the_same_file(patch, ending):
    assert run(patch, f=b"a\n\nb\nc\n".replace(b"\n", ending)) == {"f": b"a\n\nB\nc\n".replace(b"\n", ending)}


SPLICES = {
    "BOM": (BOM + b"a\nb\na\n", "-a\n+A\n", BOM + b"A\nb\na\n"),
    "BOM on the new line": (BOM + b"a\n", "-a\n+\ufeffA\n", BOM + b"A\n"),
    "two BOMs": (BOM * 2 + b"a\nb\n", "-b\n", BOM * 2 + b"a\n"),
    "mixed endings": (b"a\r\nb\nc\r\n", " a\n-b\n+B\n c\n+d\n", b"a\r\nB\nc\r\nd\r\n"),
    "Latin-1 elsewhere": (b"\xe9\na\n", "-a\n+b\n", b"\xe9\nb\n"),
    "no final newline": (b"a\r\nb", " b\n+c\n", b"a\r\nb\r\nc"),
    "loose context is kept": (b"\ta  \nb\n", "     a\n-b\n+B\n", b"\ta  \nB\n"),
    "typography": ("“a” — b\nc\n".encode(), ' "a" - b\n-c\n', "“a” — b\n".encode()),
    "exact beats earlier": (b" a\na \na\n", "-a\n+b\n", b" a\na \nb\n"),
    "trailing beats leading": (b" a\na \n", "-a\n+b\n", b" a\nb\n"),
    "anchor": (b"x\ndef f():\nx\n", "@@ def f():\n-x\n+y\n", b"x\ndef f():\ny\n"),
    "the start of a line as anchor": (
        b"def gg():\nx\n def g(a):\nx\n",
        "@@ def g\n-x\n",
        b"def gg():\nx\n def g(a):\n",
    ),
    "UTF-16": ("\ufeffé\r\nb\r\n".encode("utf-16-le"), "-é\n+😀\n", "\ufeff😀\r\nb\r\n".encode("utf-16-le")),
    "UTF-16, only adding": ("\ufeffa\n".encode("utf-16-be"), "+b\n", "\ufeffa\nb\n".encode("utf-16-be")),
    "stacked anchors": (b"f\nx\nB\nx\nf\nx\n", "@@ B\n@@ f\n-x\n", b"f\nx\nB\nx\nf\n"),
    "shared anchor": (b"f\nx\ny\n", "@@ f\n-x\n@@ f\n-y\n", b"f\n"),
    "shared anchor that recurs": (b"f\nx\ny\nf\nz\n", "@@ f\n-x\n@@ f\n-y\n", b"f\nf\nz\n"),
    "forward": (b"x\na\nx\n", "@@\n-a\n@@\n-x\n+y\n", b"x\ny\n"),
    "adds after the anchor": (b"a\r\nb\r\n", "@@ a\n+x\n", b"a\r\nx\r\nb\r\n"),
    "adds at the end": (b"a\n\nb\n", "@@\n+x\n\n", b"a\n\nb\nx\n"),
}


@pytest.mark.parametrize(("before", "body", "after"), SPLICES.values(), ids=SPLICES)
def test_hunks_splice_in_both_formats(before, body, after):
    assert run(update(body), f=before) == {"f": after}
    assert run(f"{NAMES}{'' if body[0] == '@' else '@@' + chr(10)}{body}", f=before) == {"f": after}


def test_end_of_file_pins_a_hunk():
    assert run(update("-x\n+y\n*** End of File\n"), f=b"x\nx\n") == {"f": b"x\ny\n"}
    with pytest.raises(Mismatch, match="End of File"):
        run(update("-x\n*** End of File\n"), f=b"x\ny\n")


@pytest.mark.parametrize(
    ("hunks", "after"),
    [
        ("@@ -2 +2 @@\n-x\n+y\n", b"y\na\nb\nc\nx\n"),
        ("@@ -4 +4 @@\n-x\n+y\n", b"x\na\nb\nc\ny\n"),
        ("@@ -2 +2 @@ c\n-x\n+y\n", b"x\na\nb\nc\ny\n"),
        ("@@ -1 +1 @@ c\n-x\n+y\n", b"y\na\nb\nc\nx\n"),
        ("@@ -2,0 +3 @@\n+y\n", b"x\na\ny\nb\nc\nx\n"),
        ("@@ -4 +4 @@\n-c\n+C\n@@ -2 +2 @@\n-a\n+A\n", b"x\nA\nb\nC\nx\n"),
    ],
)
def test_line_numbers_choose_the_place(hunks, after):
    assert run(NAMES + hunks, f=b"x\na\nb\nc\nx\n") == {"f": after}


def test_lines_that_look_like_headers():
    assert run(f"{NAMES}@@ -1 +1 @@\n--- x\n+++ y\n@@ -2 +1,0 @@\n-- \n", f=b"-- x\n- \n") == {"f": b"++ y\n"}
    swallowing = f"{NAMES}@@ -1,2 +1,2 @@\n-a\n+A\n--- a/g\n+++ b/g\n@@ -1 +1 @@\n-b\n+B\n"
    assert run(swallowing, f=b"a\n", g=b"b\n") == {"f": b"A\n", "g": b"B\n"}


@pytest.mark.parametrize("form", ["--- /dev/null\n+++ b/n\n@@ -0,0 +1,3 @@\n%s", envelope("*** Add File: n\n@@\n%s")])
def test_a_blank_line_of_a_new_file_may_lack_its_sign(form):
    assert run(form % "+a\n\n+b\n\n") == {"n": b"a\n\nb\n"}


FIRST, SECOND = "@@\n-a\n+A\n", "-b\n+B\n"
HALVES = {
    "a second fence with no header": f"```diff\n{NAMES}{FIRST}```\nand\n```diff\n{SECOND}```\n",
    "a fence as context with no sign": f"```diff\n{NAMES}{FIRST}```python\n{SECOND}```\n",
    "a closing one, likewise": f"```diff\n{NAMES}{FIRST}```\n{SECOND}```\n",
    "lines after the envelope": f"{update(FIRST)}{SECOND}*** End Patch\n",
    "a move after the envelope": f"{update(FIRST)}*** Move to: g\n",
    "a diff after an envelope": f"{update(FIRST)}{NAMES}@@\n{SECOND}",
    "an envelope after a diff": NAMES + FIRST + envelope("*** Delete File: f\n"),
    "added lines with no sign": f"{NAMES}@@\n a\n+x = 1\ny = 2\n",
    "the rest of a new file": "--- /dev/null\n+++ b/n\n@@ -0,0 +1,3 @@\n+import os\n\nmain()\n",
}


@pytest.mark.parametrize("patch", HALVES.values(), ids=HALVES)
def test_no_part_of_a_change_is_skipped_as_prose(patch):
    with pytest.raises(BadInput, match=r"^Line \d+ of the patch"):
        run(patch, f=b"a\nb\n")


@pytest.mark.parametrize("body", ["-x\n+y\n", "+y\n"])
def test_a_diff_whose_anchor_is_missing_is_not_put_just_anywhere(body):
    with pytest.raises(Mismatch, match="anchor"):
        run(f"{NAMES}@@ def nowhere():\n{body}", f=b"x\nx\n")


def test_a_patch_of_too_many_lines_is_refused():
    with pytest.raises(BadInput, match="500000 lines"):
        parse(envelope("*** Add File: n\n" + "+\n" * 500_000))


def test_changes_build_on_each_other():
    patch = envelope(
        "*** Add File: n\n+1\n*** Update File: n\n+2\n*** Delete File: old\n"
        "*** Update File: f\n*** Move to: old\n-a\n+b\n"
    )
    files = {"/workspace/n": None, "/workspace/old": File(b""), "/workspace/f": File(b"a\n", 0o700)}
    assert paths(parse(patch)) == list(files)
    after, summary = apply(parse(patch), files)
    assert list(after.values()) == [File(b"1\n2\n"), File(b"b\n", 0o700), None]
    assert summary == ["A /workspace/n", "M /workspace/n", "D /workspace/old", "R /workspace/f -> /workspace/old"]


def test_a_mode_change_keeps_a_private_file_private():
    changes = parse("diff --git a/f b/f\nold mode 100644\nnew mode 100755\n")
    assert apply(changes, {"/workspace/f": File(b"", 0o600)}).files == {"/workspace/f": File(b"", 0o700)}


def test_a_mismatch_names_the_file_the_hunk_and_the_nearest_lines():
    patch = envelope("*** Add File: n\n+1\n*** Delete File: g\n*** Update File: f\n-a\n@@\n start()\n-stop(1)\n")
    with pytest.raises(Mismatch, match=r"(?s)Hunk 2 of /workspace/f.*3: stop\(2\)") as caught:
        run(patch, f=b"a\nstart()\nstop(2)\n", g=b"")
    assert (caught.value.path, caught.value.hunk, caught.value.line_numbers) == ("/workspace/f", 2, [2, 3])


@pytest.mark.parametrize(
    ("patch", "error", "words"),
    [
        ("", BadInput, "no hunks"),
        (NAMES, BadInput, "no hunks"),
        (envelope(""), BadInput, "no hunks"),
        (update("@@\n"), BadInput, "no hunks"),
        ("*** Begin Patch\n*** Add File: n\n+a\n", BadInput, "cut short"),
        ("*** Update File: f\n@@\n-a\n", BadInput, "needs an envelope"),
        (envelope("*** Add File: n\na\n"), BadInput, "Line 3"),
        (envelope("*** Add File: a\0b\n"), BadInput, "NUL"),
        (f"{NAMES}@@\n-a\nb\n+c\n", BadInput, "Line 6"),
        ("diff --git a/f b/f\nindex 1..2 100644\nGIT binary patch\n", BadInput, "binary"),
        (f"{NAMES}@@\n-a\n```\n+c\n", BadInput, "Line 6"),
        ("Binary files a/f and b/f differ\n", BadInput, "binary"),
        ("diff --git a/l b/l\nnew file mode 120000\n", BadInput, "symlink"),
        ("diff --git a/n b/n\nnew file mode mode 100644\n", BadInput, "Line 2.*no file's mode"),
        ("diff --git a/f b/f\nnew mode is 755\n", BadInput, "Line 2.*no file's mode"),
        ("diff --git a/s b/s\nindex 1..2 160000\n", BadInput, "submodule"),
        (envelope("*** Add File: f\n+a\n"), Exists, "/workspace/f"),
        (envelope("*** Update File: f\n*** Move to: g\n"), Exists, "/workspace/g"),
        (envelope("*** Delete File: n\n"), Missing, "/workspace/n"),
        (update("@@ \u00a0\n+a\n"), Mismatch, "anchor"),
        (update("@@ nowhere\n+a\n"), Mismatch, "anchor"),
        (update("-b\n@@\n-a\n"), Mismatch, "not after"),
        (f"{NAMES}@@\n-a\n@@\n-a\n", Mismatch, "Hunk 2"),
        (f"{NAMES}@@ -9,0 +10 @@\n+a\n", Mismatch, "has 2 lines"),
        ("--- a/f\n+++ /dev/null\n@@ -1 +0,0 @@\n-a\n", Mismatch, "not deleted"),
        ("diff --git a/f b/f\ndeleted file mode 100644\nindex e69de29..0000000\n", Mismatch, "not deleted"),
    ],
)
def test_refusals(patch, error, words):
    with pytest.raises(error, match=words):
        run(patch, f=b"a\nb\n", g=b"")


def test_a_long_hunk_in_a_repetitive_file():
    context = " x\n" * 5000
    patch = f"{NAMES}@@ -200000,1 +200000,1 @@\n{context}-y\n{context}"
    assert run(patch, f=b"x\n" * 5000 + b"y\n" + b"x\n" * 200_000) == {"f": b"x\n" * 205_000}


@pytest.mark.parametrize("form", [update, lambda body: f"{NAMES}@@ -1,4 +1,4 @@\n{body}"])
def test_a_lone_cr_among_other_endings_ends_a_line(form):
    assert run(form(" a\n-b\n+B\n c\n d\n"), f=b"a\r\nb\rc\nd\re") == {"f": b"a\r\nB\rc\nd\re"}
    assert run(form(" a\n-b\n \n c\n"), f=b"a\rb\n\nc\n") == {"f": b"a\r\r\nc\n"}
    assert run(form("-a\rb\n+x\n"), f=b"a\rb\nc\n") == {"f": b"x\nc\n"}


@pytest.mark.parametrize("indent", [" ", "  ", "\t"])
def test_an_indented_end_is_the_end_unless_another_follows(indent):
    end = f"{indent}*** End Patch\n"
    patch = f"*** Begin Patch\n*** Update File: f\n-a\n+b\n{end}*** Begin Patch\n*** Add File: g\n+c\n{end}"
    assert run(patch, f=b"a\n") == {"f": b"b\n", "g": b"c\n"}
    assert run(update(" *** End Patch\n-a\n"), f=b"a\n*** End Patch\na\n") == {"f": b"a\n*** End Patch\n"}


def test_a_patch_that_was_saved_with_crs_alone():
    assert run(update("-a\n+b\n").replace("\n", "\r"), f=b"a\n") == {"f": b"b\n"}

"""A diff of A and B, applied to A, gives B: whoever wrote the diff, and whoever applies it."""

import contextlib
import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hutch.host.files.edits import EditError, File, apply, diff, parse, paths

PATH = "/workspace/f"
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
words = [b"a", b"b", b"c", b"", b" a", b"a ", b"-- x", b"++ y", b"- ", b"@@", b"\\ x", b"\xe9", b"```", b"a\rb"]
line = st.builds(bytes.__add__, st.sampled_from(words), st.sampled_from([b"\n", b"\n", b"\r\n"]))
start, end = st.sampled_from([b"", b"", b"\xef\xbb\xbf"]), st.sampled_from([b"", b"", b"a", b"z\r"])


@st.composite
def versions(draw):
    lines = draw(st.lists(st.tuples(st.sampled_from(["ab"] * 5 + ["a", "b"]), line), max_size=40))
    return [draw(start) + b"".join(text for sides, text in lines if side in sides) + draw(end) for side in "ab"]


def patched(patch, files):
    changes = parse(patch.decode(errors="surrogateescape"))
    after = files | apply(changes, {path: files.get(path) for path in paths(changes)}).files
    return {path: file for path, file in after.items() if file}


def git(folder, *arguments, stdin=None):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", "GIT_CEILING_DIRECTORIES": str(folder.parent)}
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *arguments]
    return subprocess.run(command, cwd=folder, env=env, input=stdin, capture_output=True, check=True).stdout


@seeded
@given(versions())
def test_unified(pair):
    a, b = pair
    if a != b:
        assert patched(diff(PATH, a, b), {PATH: File(a)}) == {PATH: File(b)}


@seeded
@given(versions())
def test_envelope(pair):
    # With no line numbers, only distinct lines say where a hunk goes.
    a, b = (b"".join(b"%d%s" % (i, text) for i, text in enumerate(side.splitlines(keepends=True))) for side in pair)
    if a != b:
        rows = diff(PATH, a, b).split(b"\n")[3:]
        body = b"\n".join(b"@@" if row.startswith(b"@@") else row for row in rows)
        patch = b"*** Begin Patch\n*** Update File: f\n%s*** End Patch" % body
        assert patched(patch, {PATH: File(a)}) == {PATH: File(b)}


@settings(seeded, max_examples=40)
@given(versions())
def test_git_agrees_both_ways(tmp_path_factory, pair):
    a, b = pair
    if a == b:
        return
    folder = tmp_path_factory.mktemp("git")
    git(folder, "init", "--template=")
    (folder / "f").write_bytes(a)
    git(folder, "add", "f")
    git(folder, "apply", stdin=diff(PATH, a, b))
    assert (folder / "f").read_bytes() == b
    assert patched(git(folder, "diff"), {PATH: File(a)}) == {PATH: File(b)}


def tree(files):
    return {f"/workspace/{name}": file for name, file in files.items()}


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, file in files.items():
        (folder / name).write_bytes(file.content)
        (folder / name).chmod(file.mode)


TEXT = b"".join(b"line %d\n" % number for number in range(30))
A = {
    "my notes": File(b"a\n"),
    'café "1"': File(b"a"),
    "gone": File(b"x\n"),
    "m": File(TEXT),
    "o ld": File(TEXT.upper()),
}
B = {"my notes": File(b"b\n"), 'café "1"': File(b"b"), "m": File(b"0\n" + TEXT), "né w": File(TEXT.upper())}
B |= {"z copy": File(TEXT + b"end\n")}
GIT_A = A | {"run me": File(b"r\n"), "was empty": File(b"")}
GIT_B = B | {"run me": File(b"r\n", 0o755), "is empty é": File(b"", 0o755)}


@pytest.mark.parametrize(
    "command", ["show -C", "show --no-renames", "show --no-prefix --no-renames", "show -U0", "format-patch -1 --stdout"]
)
def test_a_tree_from_git(tmp_path, command):
    git(tmp_path, "init")
    for files in (GIT_A, GIT_B):
        git(tmp_path, "rm", "-r", "--ignore-unmatch", ".")
        write(tmp_path, files)
        git(tmp_path, "add", ".")
        git(tmp_path, "commit", "-m", "Change files")
    assert patched(git(tmp_path, *command.split()), tree(GIT_A)) == tree(GIT_B)


def test_a_tree_from_diff(tmp_path):
    write(tmp_path / "v1", A)
    write(tmp_path / "v2", B)
    patch = subprocess.run(["diff", "-ruN", "v1", "v2"], cwd=tmp_path, capture_output=True).stdout
    assert patched(patch, tree(A)) == tree(B)


def test_a_tree_to_git(tmp_path):
    patch = b""
    for name in GIT_A | GIT_B:
        (old, old_mode), (new, new_mode) = (files.get(name, (None, 0)) for files in (GIT_A, GIT_B))
        patch += diff(name, old, new, old_mode, new_mode)
    assert patched(patch, tree(GIT_A)) == tree(GIT_B)
    write(tmp_path, GIT_A)
    git(tmp_path, "apply", stdin=patch)
    found = {path.name: (path.read_bytes(), path.stat().st_mode & 0o100) for path in tmp_path.iterdir()}
    assert found == {name: (file.content, file.mode & 0o100) for name, file in GIT_B.items()}


def test_binary_and_repetitive_files_get_short_diffs():
    assert diff("f", b"\0", b"\1") == b"diff --git a/f b/f\nBinary files a/f and b/f differ\n"
    same = b"x\n" * 50_000
    assert len(diff("f", b"a\n" + same + b"b\n", b"c\n" + same + b"d\n")) < 200


HEADERS = (
    "*** Begin Patch|*** End Patch|*** Update File: f|*** Add File: g|*** Delete File: f|*** Move to: g|*** End of File"
    "|diff --git a/f b/f|diff --git |--- a/f|+++ b/f|--- /dev/null|+++ /dev/null|--- |+++ |@@|@@ a|@@ -1 +1 @@"
    '|@@ -0,0 +1,2 @@|new mode 9|new mode 755|new file mode |rename from f|rename to "\\777|index | a|-a|+b||\\ No|-- '
)
SCRAPS = HEADERS.split("|")
OPENINGS = ["{}", f"{SCRAPS[0]}\n{SCRAPS[2]}\n{{}}\n{SCRAPS[1]}", "--- a/f\n+++ b/f\n@@\n{}", "diff --git a/f b/f\n{}"]


@settings(seeded, max_examples=500)
@given(st.sampled_from(OPENINGS), st.lists(st.sampled_from(SCRAPS) | st.text(max_size=3), max_size=10))
def test_garbage_raises_only_edit_errors(opening, scraps):
    with contextlib.suppress(EditError):
        after = patched(opening.format("\n".join(scraps)).encode(), {PATH: File(b"a\nb")})
        assert all(path.startswith("/") for path in after)

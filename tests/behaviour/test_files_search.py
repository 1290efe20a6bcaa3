"""Glob and grep."""

import pytest
from files.refusals import refused
from hosts import run
from needs import needs

pytestmark = pytest.mark.places("container", "vm")

TREE = r"""
mkdir -p .git a/b a/.git .hidden node_modules empty 'app/[id]'; echo node_modules > .gitignore; ln -s a link
for f in .git/x.py a/.git/x.py a.py a/b/c.py a/b.txt a-b.py .hidden/h.py node_modules/m.js 'app/[id]/page.tsx'; do
    printf 'first\nthe Needle\n' > "$f"
done
"""
PYTHON = [".hidden/h.py", "a-b.py", "a.py", "a/b/c.py"]


def relative(paths):
    return [path.removeprefix("/workspace/") for path in paths]


def test_glob(computer):
    run(computer, TREE)
    for pattern, expected in {
        "*.py": ["a-b.py", "a.py"],
        "**/*.py": PYTHON,
        "**.py": PYTHON,
        "/workspace/**/*.py": PYTHON,
        "./a/**": ["a/b.txt", "a/b/c.py"],
        "*/*.{js,txt}": ["a/b.txt", "node_modules/m.js"],
        "[!b]?[^x].py": ["a-b.py"],
        r"app/\[id\]/*": ["app/[id]/page.tsx"],
        "[ael]*/": ["a", "app", "empty"],
        "l*": ["link"],
        "*a" * 40 + "b": [],
    }.items():
        found = computer.files.glob(".", pattern)
        assert (relative(found.matches), found.truncated) == (expected, False), pattern
    for limit in (3, 4):
        found = computer.files.glob(".", "**/*.py", limit=limit)
        assert (relative(found.matches), found.truncated) == (PYTHON[:limit], limit == 3)
    for bad in ["[abc", "{a,b", "../*", "/etc/*", "{a,b,c,d}" * 5]:
        assert bad in refused("invalid_request", computer.files.glob, ".", bad).message
    refused("file_not_found", computer.files.glob, "nothing", "*")


def test_grep(computer):
    run(computer, TREE + r"printf 'Needle\0' > binary.py")

    def files_with(pattern, path=".", **options):
        return relative(match.path for match in computer.files.grep(path, pattern, **options).matches)

    found = computer.files.grep(".", "Needle")
    everything = sorted([*PYTHON, "a/b.txt", "node_modules/m.js", "app/[id]/page.tsx"])
    assert [(match.path, match.line, match.text) for match in found.matches] == [
        (f"/workspace/{path}", 2, "the Needle") for path in everything
    ]
    assert not found.truncated
    assert files_with("needle") == files_with("N.edle") == files_with("--help") == []
    assert files_with("needle", ignore_case=True) == files_with("N.edle$", regex=True) == everything
    assert files_with("Needle", include="*.py") == PYTHON
    assert files_with("Needle", include="a/*") == ["a/b.txt"]
    assert files_with("Needle", include="./*.py") == ["a-b.py", "a.py"]
    assert files_with("Needle", "a", include="b/*.{py,js}") == ["a/b/c.py"]
    for include, expected in {
        "a/**.py": ["a/b/c.py"],
        "a/": ["a/b.txt", "a/b/c.py"],
        "{a/*.txt,*.{js,tsx}}": ["a/b.txt", "app/[id]/page.tsx", "node_modules/m.js"],
        r"app/\[id\]/*": ["app/[id]/page.tsx"],
        "[!a].py": [".hidden/h.py", "a/b/c.py"],
        r"{#*,!a,\{ ,\\}": [],
    }.items():
        assert files_with("Needle", include=include) == expected, include
    assert files_with("Needle", include="#*") == []
    assert files_with("Needle", "a.py") == ["a.py"]
    assert files_with("Needle", "binary.py") == files_with("Needle", "a.py", include="*.js") == []
    for limit in (6, 7):
        found = computer.files.grep(".", "Needle", limit=limit)
        assert (relative(match.path for match in found.matches), found.truncated) == (everything[:limit], limit == 6)
    assert "unclosed group" in refused("invalid_request", computer.files.grep, ".", "(a", regex=True).message
    refused("invalid_request", computer.files.grep, ".", "a\nb")
    refused("invalid_request", computer.files.grep, ".", "a", include="[")
    refused("file_not_found", computer.files.grep, "nothing", "a")


def test_grep_of_files_as_people_save_them(computer):
    run(computer, r"printf '\xef\xbb\xbfword\r\n' > 'a:1'; printf 'caf\xe9 word' > $'b\xe9\nc'")
    found = computer.files.grep(".", "word$", regex=True).matches
    assert [(match.path, match.text) for match in found] == [
        ("/workspace/a:1", "word"), ("/workspace/b\\xe9\nc", "caf\ufffd word"),
    ]  # fmt: skip


def test_grep_reads_utf16_in_a_folder_and_by_name(computer):
    computer.files.write_bytes("f", "first\r\ncafé\r\n".encode("utf-16"))
    for path in (".", "f"):
        assert [(match.line, match.text) for match in computer.files.grep(path, "é").matches] == [(2, "café")]


def test_a_regex_may_match_no_characters(computer):
    computer.files.write("f", "a:1:\n\n\r\n2:b")
    for pattern, lines in {"^": [1, 2, 3, 4], "$": [1, 2, 3, 4], "x*": [1, 2, 3, 4], "^$": [2, 3]}.items():
        found = computer.files.grep(".", pattern, regex=True).matches
        assert [(match.line, match.text) for match in found] == [(n, ["a:1:", "", "", "2:b"][n - 1]) for n in lines]


def test_a_word_in_a_huge_line_comes_with_a_short_window(computer):
    run(computer, "half() { yes é | head -n 500000 | tr -d '\\n'; }; (half; printf word; half; echo; echo word) > f")
    long, short = computer.files.grep(".", "word").matches
    assert "éééwordééé" in long.text
    assert set(long.text) == set("…éword") and len(long.text.encode()) < 500
    assert (short.line, short.text) == (2, "word")


def test_many_matches_give_the_first_ones(computer):
    run(computer, "for n in $(seq 1000 1299); do printf 'x\\nx\\n' > $n; done")
    found = computer.files.grep(".", "x", limit=3)
    assert [(match.path[-4:], match.line) for match in found.matches] == [("1000", 1), ("1000", 2), ("1001", 1)]
    assert found.truncated
    assert len(computer.files.grep(".", "x").matches) == len(computer.files.glob(".", "*").matches) == 256


def test_grep_names_the_line_that_an_edit_does_whatever_the_endings(computer):
    text = "one\rtwo x\rthree\rfour x\r"
    saved = {"cr": text.encode(), "lf": text.replace("\r", "\n").encode(), "wide": text.encode("utf-16")}
    for name, content in saved.items():
        computer.files.write_bytes(name, content)
    found = [(it.path, it.line, it.text) for it in computer.files.grep(".", "x").matches]
    assert found == [(f"/workspace/{name}", *hit) for name in saved for hit in ((2, "two x"), (4, "four x"))]
    for name in saved:
        (match,) = computer.files.grep(name, "^three$", regex=True).matches
        assert match.line == computer.files.edit(name, "three", "3").first_changed_line == 3
    computer.files.write_bytes("long", b"line\r" * 200_000 + b"last\r")
    assert [it.line for it in computer.files.grep("long", "last").matches] == [200_001]
    assert [it.line for it in computer.files.grep("long", "line", limit=2).matches] == [1, 2]


def test_a_search_can_leave_out_what_is_ignored_or_excluded(computer):
    run(computer, TREE + "mkdir -p .venv/lib .git/info; echo '*' > .venv/.gitignore; echo a-b.py > .git/info/exclude")
    run(computer, r"echo Needle | tee .venv/top.py .venv/lib/v.py; printf 'Needle\0' > binary; mkfifo fifo")

    def found(path=".", **options):
        paths = relative(computer.files.glob(path, "**/*.py", **options).matches)
        assert relative(computer.files.grep(path, "Needle", include="*.py", output="files", **options).files) == paths
        return paths

    assert found(gitignore=True) == [".hidden/h.py", "a.py", "a/b/c.py"]
    assert found(".venv", gitignore=True) == [".venv/lib/v.py", ".venv/top.py"]
    assert found(".venv/lib", gitignore=True) == [".venv/lib/v.py"]
    assert found(exclude=".venv") == found(exclude=["/workspace/.venv/**"]) == PYTHON
    assert found(exclude=[".*/", "{b,a-b.py}"]) == ["a.py"]
    kept = [*PYTHON[:3], "a/b.txt", "a/b/c.py", "app/[id]/page.tsx", "node_modules/m.js"]
    assert relative(it.path for it in computer.files.grep(".", "Needle", include="!.venv/**").matches) == kept
    limited = computer.files.grep(".", "Needle", gitignore=True, limit=1)
    assert (len(limited.matches), limited.truncated) == (1, True)
    assert computer.files.grep("a.py", "Needle", exclude="*.py").matches == []
    refused("invalid_request", computer.files.glob, ".", "*", exclude="!a")
    refused("invalid_request", computer.files.grep, ".", "(", regex=True, gitignore=True)


@pytest.mark.places("container")
def test_gitignore_agrees_with_git(computer):
    needs("git")
    top = "\ufeff*.log\r\n!keep.log\r\n/top\r\nbuild/\r\ndoc/**/*.md\r\n**/gen\r\n{a,b}\r\nsp  \r\n\\#x\r\n#y\r\n[\r\n"
    computer.files.write("r/.gitignore", top + "**.o\nall/**\n!all/x.log\nd/*/\n[0-9]\n")
    computer.files.write("r/d/.gitignore", "!x.log\n/a\nkeep.log\n!e/\n")
    computer.files.write(".gitignore", "a\n")  # It is outside the repository.
    names = "x.log keep.log top build n.md gen '{a,b}' a sp '#x' '#y' é.o 7"
    fill = f"for d in . d d/e d/f doc doc/i/j all z/build; do mkdir -p $d; (cd $d; touch {names}); done"
    listed = run(computer, f"cd r; git init -q; {fill}; git ls-files -z --others --exclude-standard").split("\0")[:-1]
    for folder in ("", "d/", "doc/i/"):
        found = computer.files.glob(f"r/{folder}", "**", gitignore=True).matches
        assert relative(found) == [f"r/{path}" for path in listed if path.startswith(folder)]


def test_grep_gives_context_files_or_counts(computer):
    text = "1\n2\nx\n4\nx\n6\n7\n8\n9\nx\n"
    computer.files.write("lf", text)
    computer.files.write("mac", text.replace("\n", "\r"))

    def around(**options):
        return [(it.before, it.line, it.after) for it in computer.files.grep(".", "x", **options).matches]

    assert around(context=1) == [(["2"], 3, ["4"]), ([], 5, ["6"]), (["9"], 10, [])] * 2
    assert around(context=3, after=0) == [(["1", "2"], 3, []), (["4"], 5, []), (["7", "8", "9"], 10, [])] * 2
    assert around(after=5, limit=1) == [([], 3, ["4"])]
    assert computer.files.grep(".", "x", output="counts").counts == {"/workspace/lf": 3, "/workspace/mac": 3}
    first = computer.files.grep(".", "x", output="files", limit=1)
    assert (first.files, first.matches, first.truncated) == (["/workspace/lf"], [], True)
    assert computer.files.grep("lf", "y", output="files").files == []

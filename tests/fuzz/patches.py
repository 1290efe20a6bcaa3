"""Coverage-guided fuzzing of both patch formats. Any exception but EditError is a fault."""

import contextlib
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["hutch.host.files.edits"]):
    from hutch.host.files.edits import EditError, File, apply, parse, paths

CONTENTS = (b"one\ntwo\nthree\n", b"\xef\xbb\xbfone\r\ntwo\r\nthree", b"one\n\xe9\ntwo\n", b"", None)
SEEDS = (
    "--- a/f\n+++ b/f\n@@ -1,3 +1,3 @@\n one\n-two\n+2\n three\n\\ No newline at end of file\n",
    'diff --git a/f "b/\\303\\251"\nold mode 100644\nnew mode 100755\nrename from f\nrename to "\\303\\251"\n',
    "```diff\ndiff --git a/n b/n\nnew file mode 100644\n--- /dev/null\n+++ b/n\n@@ -0,0 +1 @@\n+new\n```\n",
    "*** Begin Patch\n*** Add File: n\n+new\n*** Delete File: d\n*** Update File: f\n*** Move to: g\n@@ one\n-two\n+2\n"
    " three\n*** End of File\n*** End Patch\n",
)


def one(data):
    with contextlib.suppress(EditError):
        changes = parse(data.decode(errors="ignore"))
        for content in CONTENTS:
            with contextlib.suppress(EditError):
                files = {path: None if content is None else File(content, 0o644) for path in paths(changes)}
                assert apply(changes, files).files.keys() <= files.keys()


for number, seed in enumerate(SEEDS):
    Path(sys.argv[1], str(number)).write_text(seed)
atheris.Setup(sys.argv, one)
atheris.Fuzz()

"""`hutch files`."""

import json


def test_reading_searching_and_editing(host, computer):
    def files(verb, *arguments, **options):
        return host.cli("files", verb, computer.name, *arguments, **options)

    computer.files.write("my app/é.py", "a = 1\r\nb = 1\r\nc = 2\r\n")
    computer.files.write(".gitignore", "build/\n")
    computer.files.write("build/out.py", "b = 1\n")
    path = "/workspace/my app/é.py"

    page = files("read", path, "--offset", 2, "-n", 1)
    assert page.stdout == "     2\tb = 1\n" and "--offset 3" in page.stderr
    assert files("glob", "**/*.py", "--gitignore").stdout == f"{path}\n"
    assert files("grep", "b =", "--exclude", "build", "-C", 1).stdout.splitlines() == [
        f"{path}-1-a = 1", f"{path}:2:b = 1", f"{path}-3-c = 2",
    ]  # fmt: skip
    assert files("edit", path, "1", "3").returncode == 1
    assert "+b = 3" in files("edit", path, "1", "3", "--all").stdout
    patch = "\ufeff*** Begin Patch\r\n*** Update File: é.py\r\n-c = 2\r\n+c = 3\r\n*** End Patch\r\n"
    assert files("patch", "--cwd", "my app", input=patch).returncode == 0
    assert json.loads(files("grep", "3", "--output", "counts", "--json").stdout)["counts"] == {path: 3}
    assert files("grep", "absent").returncode == 1

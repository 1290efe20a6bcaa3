"""The diff of a change shows that change."""

import json

from hosts import run


def test_ignored_files_fold_away_and_two_snapshots_compare(host, client, computer):
    run(computer, "printf '__pycache__/\n.venv/\n' > .gitignore; mkdir .venv; touch .venv/old a.py b.py hidden.py")
    before = computer.snapshots.create()
    run(computer, "echo 1 | tee a.py hidden.py; echo hidden.py >> .gitignore; rm b.py .venv/old; touch .venv/{1..30}")
    run(computer, "python3 -m py_compile a.py")
    after = computer.snapshots.create()
    wanted = [f"/workspace/{name}" for name in (".gitignore", "a.py", "b.py", "hidden.py")]

    assert len(everything := computer.snapshots.changes(before)) == 37
    assert [each.path for each in computer.snapshots.changes(before, gitignore=True)] == wanted
    run(computer, "touch later")
    assert computer.snapshots.changes(before, to=after) == everything
    assert client.snapshots.patch(before, to=after, gitignore=True).count(b"diff --git") == 4
    shown = host.cli("snapshot", "compare", before.id, after.id, "--gitignore", "--json")
    assert [each["path"] for each in json.loads(shown.stdout)] == wanted
    for snapshot in (before, after):
        client.snapshots.delete(snapshot)

"""A Computer's history of more than commands."""

import pytest

import hutch
from hutch import contract
from hutch.host.computers import timeline

PATCH = "--- a/a.txt\n+++ b/a.txt\n@@ -1 +1 @@\n-two\n+three\n"


def test_edits_process_starts_and_restores_stand_between_commands(host, client, computer):
    start = computer.snapshots.create()
    computer.files.write("a.txt", "one\n")
    computer.bash("exit 3")
    key = contract.mint_request_id()
    for _ in range(2):  # A request that is sent again is one entry.
        computer.call("files.edit", {"path": "/workspace/a.txt", "oldText": "one", "newText": "two"}, request_id=key)
        computer.processes.start("sleep 99", request_id="once")
    with pytest.raises(contract.EditNoMatchError):
        computer.files.edit("a.txt", "absent", "")
    computer.files.patch(PATCH)
    computer.bash("true", shell="named")
    computer.files.move("a.txt", "b.txt")
    computer.snapshots.restore(start)

    entries = computer.history.list().entries[::-1]
    assert [(it.kind, it.status, it.error or it.exit_code) for it in entries] == [
        ("write", "succeeded", None), ("command", "failed", 3), ("edit", "succeeded", None),
        ("process", "succeeded", None), ("edit", "failed", "edit_no_match"), ("patch", "succeeded", None),
        ("command", "succeeded", 0), ("move", "succeeded", None), ("restore", "succeeded", None),
    ]  # fmt: skip
    assert [it.asked for it in entries[:4]] == ["/workspace/a.txt", "exit 3", "/workspace/a.txt", "sleep 99"]
    assert "a.txt" in entries[5].asked and computer.info().state == "asleep"
    assert [it.request_id for it in computer.commands.list().commands] == [entries[n].request_id for n in (6, 1)]

    paged, before = [], None
    while (page := computer.history.list(limit=1, before=before)).next_before:
        paged, before = page.entries + paged, page.next_before
    assert page.entries + paged == entries
    rows = host.cli("history", computer.name, "--all").stdout.splitlines()[1:]
    assert [row.split()[2] for row in rows] == [it.kind for it in entries]
    client.snapshots.delete(start)


def test_it_is_bounded_and_outlasts_its_host(folder, monkeypatch):
    monkeypatch.setattr(timeline, "KEPT_EVENTS", 3)
    with hutch.Host(folder) as host:
        for n in range(5):
            host.computer("dev").files.write(str(n), "")
    with hutch.Host(folder) as host:
        assert [it.asked[-1] for it in host.get("dev").history.list().entries] == ["4", "3", "2"]
        host.get("dev").delete()

import pytest
from hosts import run

pytestmark = pytest.mark.places("container", "vm")


def test_a_snapshot_is_forked_compared_moved_and_restored(place, computer, folder):
    client = place.host.client
    run(computer, "echo one > kept; echo one > edited; echo home > ~/note; sleep 600 > /dev/null 2>&1 & echo $! > pid")
    snapshot = computer.snapshots.create()
    run(computer, "kill -0 $(cat pid) && echo two >> edited && rm kept")

    changes = [(change.change, change.path) for change in computer.snapshots.changes(snapshot)]
    assert changes == [("modified", "/workspace/edited"), ("deleted", "/workspace/kept")]
    assert b"@@ -1 +1,2 @@\n one\n+two\n" in computer.snapshots.patch(snapshot)

    digest = client.snapshots.export(snapshot, folder / "saved")
    history = [record.request_id for record in computer.commands.list().commands]
    computer.snapshots.restore(snapshot)
    client.snapshots.delete(snapshot)
    assert [record.request_id for record in computer.commands.list().commands] == history

    imported = client.snapshots.import_(folder / "saved", digest=digest)
    with computer.snapshots.fork(snapshot=digest) as fork:
        client.snapshots.delete(imported)
        assert fork.commands.list().commands == []
        assert run(fork, "cat kept edited ~/note; echo fork > edited") == "one\none\nhome\n"
        assert run(computer, "cat kept edited ~/note; echo parent > kept") == "one\none\nhome\n"
        assert run(fork, "cat kept edited") == "one\nfork\n"

"""Files when replies are dropped, hosts and guests are killed, and disks fill."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import hosts
import pytest
from files.refusals import refused
from hosts import eventually, run
from needs import needs

from hutch import Host, HutchError
from hutch.contract import mint_request_id
from hutch.host.files import edits

COUNT = 200
APPEND = "*** Begin Patch\n{}*** End Patch".format("".join(f"*** Update File: {n}\n@@\n+more\n" for n in range(COUNT)))
CENSUS = "ls -A | wc -l; cat * | grep -c more || true"


def test_a_request_sent_again_takes_effect_once_also_after_a_restart(own_host):
    computer = own_host.client.computer("a")
    computer.files.write("f", "a\n")
    requests = [
        ("files.replace", {"path": "/workspace/f", "expectedContent": "a\n", "content": "b\n"}),
        ("files.edit", {"path": "/workspace/f", "oldText": "b", "newText": "b!"}),
        ("files.patch", {"patch": "*** Begin Patch\n*** Update File: f\n@@\n+more\n*** End Patch"}),
        ("files.move", {"path": "/workspace/f", "to": "/workspace/g"}),
        ("mkdir", {"path": "/workspace/d", "recursive": False}),
    ]
    keys = [mint_request_id() for _ in requests]

    def send(number):
        return computer.call(*requests[number], request_id=keys[number])

    replies = []
    with ThreadPoolExecutor(5) as pool:
        for number in range(len(requests)):
            first, *others = pool.map(send, [number] * 5)
            assert others == [first] * 4
            replies.append(first)
    own_host.restart()
    assert [send(number) for number in range(len(requests))] == replies
    assert computer.files.read("g").content == "b!\nmore\n"
    refused("request_conflict", computer.call, "files.edit", requests[1][1] | {"newText": "c"}, request_id=keys[1])


def reach(host, decided, work):
    """Wait until a commit has got that far. If it slips by unseen, the test is merely easier."""
    while not (work.done() or host.query("SELECT 1 FROM commits WHERE decided >= ?", decided)):
        time.sleep(0.001)


@pytest.mark.parametrize("decided", [0, 1], ids=["while-staged", "once-decided"])
@pytest.mark.parametrize("victims", ["host", "guest", "host and guest"])
def test_a_patch_is_whole_and_made_once_whoever_is_killed(own_host, victims, decided):
    computer = own_host.client.computer("a")
    run(computer, f"for n in $(seq 0 {COUNT - 1}); do echo line > $n; done")
    with ThreadPoolExecutor(1) as pool:
        patching = pool.submit(computer.files.patch, APPEND)
        reach(own_host, decided, patching)
        if "host" in victims:
            own_host.process.kill()
        if "guest" in victims:
            own_host.kill_guest("a")
        if "host" in victims:
            own_host.restart()
        assert patching.result().exit_code == 0
    assert run(computer, CENSUS).split() == [str(COUNT)] * 2
    assert own_host.query("SELECT * FROM commits") == []


def test_a_sleep_waits_for_a_patch(monkeypatch):
    monkeypatch.setattr("hutch.host.computers.guest._DRAIN_SECONDS", 60)  # Each of its files is flushed.
    place = hosts.Host()
    with place.unstarted(), Host(place.home) as host, ThreadPoolExecutor(1) as pool:
        computer = host.computer("a")
        run(computer, f"for n in $(seq 0 {COUNT - 1}); do echo line > $n; done")
        patching = pool.submit(computer.files.patch, APPEND)
        reach(place, 0, patching)
        computer.sleep()
        assert place.query("SELECT * FROM commits") == []
        assert patching.result().exit_code == 0
        assert run(computer, CENSUS).split() == [str(COUNT)] * 2


@pytest.mark.parametrize("killed", [False, True])
def test_a_snapshot_never_holds_half_of_a_patch(own_host, killed):
    computer = own_host.client.computer("a")
    run(computer, f"for n in $(seq 0 {COUNT - 1}); do echo line > $n; done")
    with ThreadPoolExecutor(1) as pool:
        patching = pool.submit(computer.files.patch, APPEND)
        reach(own_host, 1, patching)
        if killed:
            own_host.kill_guest("a")
        snapshot = computer.snapshots.create()
    fork = own_host.client.computer("b", snapshot=snapshot.id)
    assert run(fork, CENSUS).split() in ([str(COUNT)] * 2, [str(COUNT), "0"])


def test_files_that_come_from_a_snapshot_change_like_any_other(client, computer, folder):
    run(computer, "mkdir -p moved/in removed/in merged; echo old | tee moved/in/f merged/f edited deleted gone")
    (folder / "f").write_text("uploaded\n")
    with client.computer(snapshot=computer.snapshots.create().id) as fork:
        patch = "*** Begin Patch\n*** Update File: edited\n-old\n+new\n*** Delete File: deleted\n*** End Patch"
        assert fork.files.patch(patch).exit_code == 0
        fork.files.move("moved", "there")
        fork.files.remove("removed", recursive=True)
        fork.files.remove("gone")
        fork.files.upload(folder, "merged")
        said = run(fork, "ls -A; cat edited merged/f there/in/f")
        assert said.split() == ["edited", "merged", "there", "new", "uploaded", "old"]
    assert run(computer, "cat moved/in/f merged/f edited deleted gone") == "old\n" * 5


@pytest.fixture
def embedded(folder):
    """A Computer whose host is in this process, where a test can reach into it."""
    needs("bwrap")
    with Host(folder / "home") as host, host.computer() as made:
        yield made


def test_an_edit_keeps_what_was_written_while_it_was_worked_out(embedded, folder, monkeypatch):
    embedded.files.write("f", "old\n")
    (on_disk,) = folder.glob("home/store/disks/**/workspace/f")
    edit, writes = edits.edit, []

    def edit_while_another_writes(*arguments):
        if writes:
            on_disk.write_text(on_disk.read_text() + writes.pop())
        return edit(*arguments)

    monkeypatch.setattr(edits, "edit", edit_while_another_writes)
    writes += ["own\n"]
    embedded.files.edit("f", "old", "new")
    assert embedded.files.read("f").content == "new\nown\n"
    writes += ["!"] * 100
    assert "keeps changing" in refused("file_conflict", embedded.files.edit, "f", "new", "newer").message
    assert run(embedded, "ls -A; head -n 1 f") == "f\nnew\n"


def test_a_search_that_runs_out_of_time_says_so(embedded, monkeypatch):
    run(embedded, "echo word | tee a b")
    monkeypatch.setattr("hutch.contract.files.MAX_SEARCH_MS", 0)
    assert embedded.files.glob(".", "nothing").truncated
    assert embedded.files.grep(".", "nothing").truncated


def test_a_transfer_past_its_limit_is_refused(embedded, folder, monkeypatch):
    run(embedded, "head -c 1001 /dev/zero > big; mkdir many; touch many/{a,b,c}")
    embedded.files.download("many", folder / "many")
    monkeypatch.setattr("hutch.contract.files.MAX_TRANSFER_BYTES", 1000)
    monkeypatch.setattr("hutch.contract.files.MAX_TRANSFER_ENTRIES", 2)
    refused("file_too_large", embedded.files.write_bytes, "new", bytes(1001))
    refused("file_too_large", embedded.files.upload, folder / "many", "new")
    refused("file_too_large", embedded.files.read_all, "big")
    refused("file_too_large", embedded.files.download, "many", folder / "new")
    assert run(embedded, "ls -A") == "big\nmany\n"


def test_an_upload_whose_guest_is_killed_leaves_nothing(own_host, folder):
    computer = own_host.client.computer("a")
    (folder / "big").write_bytes(bytes(8 * 1024 * 1024))

    def kill_once_staged(done, total):
        if done > total // 2 and own_host.guest_pids("a") == pids:
            eventually(lambda: run(computer, "ls -A"))
            with contextlib.suppress(ProcessLookupError):
                own_host.kill_guest("a")
            eventually(lambda: own_host.guest_pids("a") != pids)

    computer.wake()
    pids = own_host.guest_pids("a")
    with pytest.raises(HutchError):
        computer.files.upload(folder, "project", on_progress=kill_once_staged)
    assert run(computer, "ls -A") == ""


@pytest.fixture
def small_computer(client):
    """Its /run is a small file system of its own."""
    with client.computer(limits={"memory_mib": 256}) as made:
        yield made


def test_a_full_disk_changes_nothing_and_can_be_cleared(small_computer, folder):
    computer = small_computer
    files = computer.files
    files.write("/run/full/f", "old\n")
    files.write("g", "old\n")
    (folder / "f").write_text("new\n")
    run(computer, "! cat /dev/zero > /run/full/filler")
    both = "*** Begin Patch\n*** Update File: g\n-old\n+new\n*** Update File: /run/full/f\n-old\n+new\n*** End Patch"
    refused("disk_full", files.write, "/run/full/f", "new\n")
    refused("disk_full", files.write_bytes, "/run/full/f", bytes(3_000_000))
    refused("disk_full", files.edit, "/run/full/f", "old", "new")
    refused("disk_full", files.patch, both)
    refused("disk_full", files.upload, folder, "/run/full")
    refused("disk_full", files.move, "g", "/run/full/g")
    assert run(computer, "cat g /run/full/f; ls -A . /run/full | xargs") == "old\nold\n.: g /run/full: f filler\n"
    files.remove("/run/full/filler")
    assert files.patch(both).exit_code == 0

"""A tree whose paths are longer than a system call takes."""

import subprocess

import pytest
from hosts import run
from needs import needs

import hutch

DEEP = "/workspace/top" + f"/{'d' * 50}" * 100
DESCEND = f"mkdir -p top; cd top; for n in $(seq 100); do mkdir -p {'d' * 50}; cd {'d' * 50}; done; "
FILL = "echo needle > a.txt; echo needle > b.md; printf 'needle\\0' > binary; ln -s a.txt link; chmod 640 a.txt"
DESCRIBE = "find top -printf '%d %f %y %m %l %T@ %n\\n' -type f -execdir cksum {} ';' | sort"


@pytest.mark.places("container", "vm")  # A sync leaves such paths out.
def test_a_deep_tree_is_searched_downloaded_and_removed(computer, folder):
    run(computer, f"({DESCEND}{FILL}); echo needle | tee top/a.txt > top/z.txt")
    texts = ["/workspace/top/a.txt", f"{DEEP}/a.txt", "/workspace/top/z.txt"]
    found = computer.files.glob(".", "**/*.txt")
    assert (found.matches, found.truncated) == (texts, False)
    for include, paths in {
        None: sorted([*texts, f"{DEEP}/b.md"]),
        "*.txt": texts,
        "top/**/b.*": [f"{DEEP}/b.md"],
    }.items():
        found = computer.files.grep("/workspace", "needle", include=include)
        assert ([match.path for match in found.matches], found.truncated) == (paths, False)
    for _ in range(2):  # The second merges into the first.
        computer.files.download("top", folder / "top")
        assert subprocess.check_output(["bash", "-c", DESCEND + "cat link; ls"], cwd=folder, text=True).split() == [
            "needle", "a.txt", "b.md", "binary", "link",
        ]  # fmt: skip
    assert computer.files.remove("top", recursive=True).removed
    assert run(computer, "ls -A") == ""


@pytest.mark.places("container")
def test_a_deep_tree_is_forked_compared_exported_and_imported(place, computer, folder):
    extras = "ln b.md twin; mkfifo fifo; truncate -s 1M holes; echo end >> holes"
    run(computer, f"{DESCEND}{FILL}; {extras}; python3 -c \"import os; os.setxattr('a.txt', 'user.k', b'\\xff=')\"")
    before, snapshot = run(computer, DESCRIBE), computer.snapshots.create()
    run(computer, DESCEND + "echo more >> a.txt")
    assert [change.path for change in computer.snapshots.changes(snapshot.id)] == [f"{DEEP}/a.txt"]
    assert b"+more" in computer.snapshots.patch(snapshot.id)

    snapshots = place.host.client.snapshots
    snapshots.export(snapshot.id, folder / "exported")
    snapshots.delete(snapshot.id)
    imported = snapshots.import_(folder / "exported")
    with place.computer(snapshot=imported.id) as fork:
        assert run(fork, DESCRIBE) == before
        facts = "import os; print(os.getxattr('a.txt', 'user.k'), os.stat('holes').st_blocks < 100)"
        assert run(fork, f'{DESCEND}python3 -c "{facts}"') == "b'\\xff=' True\n"
    snapshots.delete(imported.id)


def test_a_deep_tree_is_forked_on_a_machine_without_overlays(folder, monkeypatch):
    needs("bwrap")
    monkeypatch.setattr("hutch.backends.isolation.probes.overlay_fault", lambda _: "no overlays")
    with hutch.Host(folder / "home") as host, host.computer() as computer:
        run(computer, f"{DESCEND}{FILL}; ln b.md twin")
        with computer.snapshots.fork() as fork:
            assert run(fork, "stat -fc %T .") == run(computer, "stat -fc %T .")
            assert run(fork, DESCRIBE) == run(computer, DESCRIBE)
        snapshot = computer.snapshots.create()
        host.snapshots.export(snapshot.id, folder / "exported")
        host.snapshots.delete(snapshot.id)
        with host.computer(snapshot=host.snapshots.import_(folder / "exported").id) as fork:
            assert run(fork, DESCRIBE) == run(computer, DESCRIBE)

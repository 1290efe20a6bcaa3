"""A checkout goes into a Computer, and what was changed there comes back."""

import os
import subprocess

import msgspec
import pytest
from hosts import run

from hutch import contract
from hutch.client.checkouts import bases, merging

LINES = "".join(f"line {n}\r\n" for n in range(1, 10))


def git(folder, *arguments):
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.com"
    return subprocess.run(["git", *identity, "-C", folder, *arguments], check=True, capture_output=True).stdout


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode())


def tree(folder):
    return {
        path: os.readlink(folder / path) if (folder / path).is_symlink() else (folder / path).read_bytes()
        for path in merging.paths_in(str(folder))
    }


def listed(computer):
    return run(computer, "find . -name .git -prune -printf '%P\n' -o -type f -printf '%P\n' | sort").splitlines()


def said(changes):
    return {each.path: each.change for each in changes}


@pytest.fixture
def checkout(folder):
    fill(
        made := folder / "my checkout",
        {
            ".gitignore": "\ufeff.env\r\n*.pyc\r\nbuild/\r\n", ".env": "KEY=secret", "build/out": "built",
            "app.py": LINES, "notes é.txt": LINES, "old/gone.py": "gone", "tracked.pyc": "tracked",
        },
    )  # fmt: skip
    git(made, "init", "-q")
    git(made, "add", ".")
    git(made, "add", "-f", "tracked.pyc")
    git(made, "commit", "-qm", "Start")
    return made


@pytest.fixture
def sent(computer, checkout):
    computer.files.upload(checkout, ".", gitignore=True, keep_base=True)
    return computer


def test_cp_and_with_leave_out_what_is_ignored_or_excluded(host, computer, checkout):
    fill(checkout, {"new.log": "", "inner/.gitignore": "own", "inner/own": "", "inner/a.pyc": ""})
    git(checkout / "inner", "init", "-q")
    options = "--gitignore", "--exclude", "*.{log,txt}", "--exclude", "old/"
    assert host.cli("cp", *options, f"{checkout}/.", f"{computer.name}:").returncode == 0
    wanted = [".git", ".gitignore", "app.py", "inner/.git", "inner/.gitignore", "inner/a.pyc", "tracked.pyc"]
    assert listed(computer) == wanted
    done = host.cli("run", "--with", checkout, *options, "LC_ALL=C ls -A; git log --format=%s")
    assert done.stdout.split() == [".git", ".gitignore", "app.py", "inner", "tracked.pyc", "Start"]

    run(computer, "touch .env made.py made.log")
    host.cli("cp", *options, "--exclude", ".git", "--exclude", "inner", f"{computer.name}:.", checkout.parent / "out")
    assert sorted(tree(checkout.parent / "out")) == [".gitignore", "app.py", "made.py"]
    with pytest.raises(contract.InvalidRequestError, match="not closed"):
        computer.files.upload(checkout, "bad", exclude="{")


def test_gitignore_also_holds_in_part_of_a_repository_and_outside_one(computer, checkout, folder):
    fill(checkout, {"old/a.pyc": "", "build/.gitignore": "skipped", "build/skipped": ""})
    fill(folder / "plain", {".gitignore": "*.tmp\n!keep.tmp", "a.tmp": "", "keep.tmp": ""})
    for source in (checkout / "old", checkout / "build", folder / "plain"):
        computer.files.upload(source, source.name, gitignore=True)
    assert listed(computer) == ["build/.gitignore", "build/out", "old/gone.py", "plain/.gitignore", "plain/keep.tmp"]


def test_apply_brings_changes_and_deletions_and_keeps_every_edit_of_the_users(host, computer, checkout):
    fill(checkout, {"app.py": LINES.replace("line 5", "uncommitted")})
    (checkout / "app.py").chmod(0o600)
    assert host.cli("cp", checkout, f"{computer.name}:").returncode == 0
    run(
        computer,
        r"""cd 'my checkout'; sed -i 's/line 1/agent/' app.py; chmod +x app.py; rm -r old; echo x > $'odd\xff\n'
        mkdir -p new/deep; ln -s ../../app.py new/deep/link; touch a.pyc; echo changed > .env
        git add .; git commit -qm Work""",
    )
    fill(checkout, {"app.py": LINES.replace("line 5", "uncommitted").replace("line 9", "later"), "notes é.txt": "mine"})
    before = tree(checkout)

    dry = host.cli("apply", computer.name, checkout, "--dry-run")
    assert dry.returncode == 0 and tree(checkout) == before
    assert [line.split()[0] for line in dry.stdout.splitlines()[1:]] == ["merged", "added", "added", "deleted"]
    assert host.cli("apply", computer.name, checkout).stdout == dry.stdout
    del before["old/gone.py"]
    merged = before["app.py"].replace(b"line 1", b"agent")
    assert tree(checkout) == before | {"app.py": merged, "odd\udcff\n": b"x\n", "new/deep/link": "../../app.py"}
    assert (checkout / "app.py").stat().st_mode & 0o777 == 0o700 and not (checkout / "old").exists()


def test_a_second_apply_brings_only_what_is_new_also_from_a_fork(sent, checkout):
    run(sent, "sed -i 's/line 1/first/' app.py; touch unwanted")
    assert said(sent.files.apply(checkout)) == {"app.py": "modified", "unwanted": "added"}
    (checkout / "unwanted").unlink()
    assert sent.files.apply(checkout) == []
    with sent.snapshots.fork() as fork:
        run(fork, "sed -i 's/first/second/' app.py")
        assert said(fork.files.apply(checkout)) == {"app.py": "modified"}
    assert (checkout / "app.py").read_bytes().startswith(b"second\r\n")

    (checkout / "notes é.txt").unlink()  # It stays in the Computer, and must not come back.
    sent.files.upload(checkout, ".", gitignore=True, keep_base=True)
    assert sent.files.apply(checkout) == []


def test_a_conflict_changes_nothing_and_names_its_files(host, sent, checkout):
    run(sent, "sed -i 's/line 1/agent/' app.py; rm old/gone.py; echo agent | tee both fine")
    fill(checkout, {"app.py": LINES.replace("line 1", "user"), "old/gone.py": "edited", "both": "user"})
    before = tree(checkout)
    with pytest.raises(contract.ComputerFileConflict) as raised:
        sent.files.apply(checkout)
    assert raised.value.details["paths"] == ["app.py", "both", "old/gone.py"]
    assert host.cli("apply", sent.name, checkout, "--dry-run").returncode == 1
    assert tree(checkout) == before
    assert said(sent.files.apply(checkout, keep_mine=True))["app.py"] == "conflict"
    assert tree(checkout) == before | {"fine": b"agent\n"} and sent.files.apply(checkout) == []


def test_files_and_folders_change_places_and_a_newly_ignored_file_is_not_deleted(sent, checkout):
    run(sent, "rm -r old app.py; echo file > old; mkdir app.py; touch app.py/in; echo '*.txt' >> .gitignore")
    run(sent, "echo changed > tracked.pyc")
    assert said(sent.files.apply(checkout)) == {
        ".gitignore": "modified", "app.py": "deleted", "app.py/in": "added", "old": "added", "old/gone.py": "deleted",
        "tracked.pyc": "modified",
    }  # fmt: skip
    assert (checkout / "old").read_text() == "file\n" and (checkout / "notes é.txt").exists()


def test_nothing_is_written_through_a_link_outside_the_folder_or_in_git(sent, checkout, folder):
    fill(folder / "outside", {"gone.py": "gone"})
    (checkout / "link").symlink_to(folder / "outside")
    run(
        sent,
        f"mkdir link .GIT; touch link/new .GIT/config .git/hooks/pre-commit; rm -r old; ln -s {folder}/outside old",
    )
    (place,) = run(sent, f"ls -d {bases.BASES_FOLDER}/*").split()
    base = msgspec.msgpack.decode(sent.files.read_all(f"{place}/sent"))
    base |= dict.fromkeys(
        [b"../outside/gone.py", b"link/gone.py", os.fsencode(folder / "outside/gone.py")], base[b"old/gone.py"]
    )
    sent.files.write_bytes(f"{place}/sent", msgspec.msgpack.encode(base))
    repository = tree(checkout / ".git")
    changes = sent.files.apply(checkout, keep_mine=True)
    assert said(changes) == {"link/new": "conflict", "old": "added", "old/gone.py": "deleted"}
    assert tree(folder / "outside") == {"gone.py": b"gone"} and tree(checkout / ".git") == repository


@pytest.mark.parametrize("name", ["app.py", "fresh/file"])
def test_an_edit_that_is_saved_during_an_apply_is_kept(sent, checkout, monkeypatch, name):
    run(sent, f"mkdir fresh; echo agent > {name}; touch new")
    carry_out = merging.Merge.carry_out
    monkeypatch.setattr(merging.Merge, "carry_out", lambda it: (fill(checkout, {name: "saved"}), carry_out(it)))
    with pytest.raises(contract.ComputerFileConflict, match="just now"):
        sent.files.apply(checkout)
    assert (checkout / name).read_text() == "saved" and not (checkout / "new").exists()


def test_a_base_too_large_to_keep_is_found_in_git(computer, checkout, monkeypatch):
    monkeypatch.setattr(bases, "KEPT_BYTES", 0)
    computer.files.upload(checkout, ".", keep_base=True)
    run(computer, "sed -i 's/line 1/agent/' app.py")
    fill(checkout, {"app.py": LINES.replace("line 9", "user")})
    assert said(computer.files.apply(checkout)) == {"app.py": "merged"}


def test_without_a_base_a_snapshot_is_one(computer, checkout):
    computer.files.upload(checkout, ".")
    start = computer.snapshots.create()
    run(computer, "sed -i 's/line 1/agent/' app.py; rm old/gone.py; touch skipped")
    fill(checkout, {"app.py": LINES.replace("line 9", "user")})
    with pytest.raises(contract.NotFoundError, match="since"):
        computer.files.apply(checkout)
    changes = computer.files.apply(checkout, since=start.id, exclude="skipped")
    assert said(changes) == {"app.py": "merged", "old/gone.py": "deleted"}
    computer.snapshots.delete(start)


def test_an_ordinary_users_round_trip(ordinary_host):
    script = """mkdir -p mine/sub && echo one > mine/sub/a
        "$@" run -c trip --with mine 'echo two > sub/a; chmod 555 sub'
        "$@" apply trip mine >&2 && "$@" rm trip && cat mine/sub/a && ls -A mine"""
    command = [*ordinary_host.prefix, "sh", "-c", script, "sh", *ordinary_host.command()[len(ordinary_host.prefix) :]]
    done = subprocess.run(command, env=ordinary_host.env, cwd=ordinary_host.folder, capture_output=True, input=b"")
    assert done.stdout == b"two\nsub\n", done.stderr


def test_undoing_an_upload_does_not_undo_the_users_edits(host, client, checkout):
    def send():
        computer.files.upload(checkout, "shop/", exclude=".git", keep_base=True)

    def is_refused(source):
        with pytest.raises(contract.ConflictError, match="taken back an upload"):
            source.files.apply(checkout)

    with client.computer(steps=True) as computer:
        send()
        run(computer, "touch shop/made")
        computer.steps.rewind(2)
        assert said(computer.files.apply(checkout, dry_run=True)) == {"made": "added"}
        fill(checkout, {"app.py": "uncommitted", "mine": "untracked"})
        before = tree(checkout)
        send()
        with computer.steps.fork(2) as fork:
            is_refused(fork)
        computer.steps.revert(4)
        is_refused(computer)
        send()
        assert said(computer.files.apply(checkout, dry_run=True)) == {"made": "added"}
        computer.steps.rewind(2)
        is_refused(computer)
        assert host.cli("apply", f"{computer.name}:shop", checkout, "--since-step", "1").returncode == 0
        assert tree(checkout) == before | {"made": b""}


def test_rules_that_the_computer_never_saw_keep_files_out(computer, checkout, folder):
    fill(folder, {"rules": ".idea\n"})
    git(checkout, "config", "core.excludesFile", folder / "rules")
    fill(checkout, {"old/.gitignore": "wanted\n!kept.pyc\n", "old/build/out": "mine"})
    computer.files.upload(checkout / "old", ".", gitignore=True, keep_base=True)
    run(computer, "mkdir build; echo agent | tee build/out a.pyc kept.pyc .idea wanted ':(odd'; sed -i 1d .gitignore")
    assert list(said(computer.files.apply(checkout / "old"))) == [".gitignore", ":(odd", "kept.pyc", "wanted"]


def test_a_file_whose_name_changes_only_in_case_is_not_lost(sent, checkout):
    """The hard link stands in for a file system on which both names lead to one file."""
    os.link(checkout / "app.py", checkout / "App.py")
    run(sent, "mv app.py App.py")
    assert said(sent.files.apply(checkout)) == {"App.py": "added", "app.py": "deleted"}


def test_restores_and_their_undoing_do_not_undo_the_users_edits(client, checkout):
    def offered():
        try:
            return said(computer.files.apply(checkout, dry_run=True))
        except (contract.ConflictError, contract.NotFoundError) as error:
            return error.code

    def restore(snapshot):
        computer.snapshots.restore(snapshot)
        return computer.steps.get(-1)

    with client.computer(steps=True) as computer:
        snapshots = [computer.snapshots.create()]
        for edit in ("first", "second"):
            fill(checkout, {"mine": edit})
            computer.files.upload(checkout, "shop/", exclude=".git", keep_base=True)
            snapshots.append(computer.snapshots.create())
        rewind = computer.steps.rewind(1)
        snapshots.append(computer.snapshots.create())
        assert offered() == "conflict"
        computer.steps.revert(rewind)
        assert offered() == {}
        computer.steps.rewind(rewind)
        assert offered() == "conflict"
        restore(snapshots[0])
        assert offered() == "not_found"
        older = restore(snapshots[1])
        assert offered() == {}
        newer = restore(snapshots[2])
        computer.steps.rewind(older)
        assert offered() == "conflict"
        computer.steps.rewind(newer)
        assert offered() == {}
        computer.steps.rewind(2)
        marked = restore(snapshots[3])
        computer.steps.rewind(1)
        computer.steps.rewind(marked)
        assert offered() == "conflict"
        for snapshot in snapshots:
            client.snapshots.delete(snapshot)

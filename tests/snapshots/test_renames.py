"""Folders from a snapshot or an image rename as any others do."""

import subprocess

import pytest
from hosts import run
from images import samples
from needs import needs, needs_root

_RENAME = "python3 -c 'import os, sys; os.rename(*sys.argv[1:])'"
_TREE = """
mkdir -p src/deep/er src/empty src/closed src/sealed/in other
echo a > src/a; echo b > 'src/deep/er/b é'; echo c > src/closed/c; echo d > src/sealed/in/d; echo o > other/o
ln -s a src/link; ln -s ../deep src/closed/link; mkfifo src/fifo; chmod 4751 src/a; chmod 2750 src/deep
python3 -c 'import os; [os.setxattr(path, "user.note", b"kept") for path in ("src/a", "src/deep")]'
find src -exec touch -h -d 2001-02-03 {} +; chmod 555 src/closed; chmod 0 src/sealed
"""
_DESCRIBE = """
stat -c %a sealed; chmod 700 sealed; find . -printf '%p %y %m %U %T@ %l\\n' | sort; grep -r . | sort; chmod 0 sealed
python3 -c 'import os; print([os.getxattr(path, "user.note") for path in ("a", "deep")])'
"""


def test_a_folder_renames_in_a_fork_with_all_that_it_had(each_host):
    with each_host.client.computer() as parent:
        run(parent, _TREE)
        expected = run(parent, f"cd src; {_DESCRIBE}")
        with parent.snapshots.fork() as fork:
            run(fork, f"exec 3>> other/o; {_RENAME} src/ other/lib && {_RENAME} /workspace/other moved && echo p >&3")
            assert run(fork, "ls -A . moved; cat moved/o") == ".:\nmoved\n\nmoved:\nlib\no\no\np\n"
            assert run(fork, f"cd moved/lib; {_DESCRIBE}") == expected
            with fork.snapshots.fork() as second:
                second.files.move("moved/lib", "again")
                assert run(second, f"cd again; {_DESCRIBE}") == expected
                assert "rebuilding" not in run(second, "ls -A /")
        assert run(parent, f"cd src; {_DESCRIBE}") == expected


def test_folders_keep_their_times_though_threads_copy_into_them(computer):
    run(computer, "mkdir -p a/{1..40}; touch a/{1..40}/{1..24}; find a -exec touch -d 2001-02-03 {} +")
    with computer.snapshots.fork() as fork:
        assert run(fork, f"{_RENAME} a b; find b -newermt 2002-01-01") == ""


def test_a_folder_that_gains_a_name_during_its_rename_keeps_the_new_time(computer):
    run(computer, "mkdir a; touch a/{1..2000}; touch -d 2001-02-03 a")
    with computer.snapshots.fork() as fork:
        copying = 'until [ "$(stat -c %z a)" != "$before" ]; do :; done'
        adding = "until touch a/new || touch b/new; do :; done"
        run(fork, f"before=$(stat -c %z a); {_RENAME} a b & {copying}; {adding}; wait")
        assert run(fork, "find b -maxdepth 0 -newermt 2002-01-01") == "b\n"


def test_git_mv_and_an_exchange_work_after_a_restore(computer):
    needs("git")
    run(computer, "git init -q; mkdir -p src/x a b; touch src/x/f a/1 b/2; git add src; git commit -qm first")
    computer.snapshots.restore(snapshot := computer.snapshots.create())
    assert run(computer, "git mv src lib; git status -suno") == "R  src/x/f -> lib/x/f\n"
    exchange = "import ctypes; assert not ctypes.CDLL(None).renameat2(-100, b'a', -100, b'b', 2)"
    assert run(computer, f'python3 -c "{exchange}"; ls a; ls b') == "2\n1\n"
    assert "Directory not empty" in computer.bash(f"{_RENAME} .git lib").output.stderr
    # A folder that needs no rebuilding keeps the programs that are in it.
    assert run(computer, f"cd lib/x; {_RENAME} ../../lib ../../last; pwd -P") == "/workspace/last/x\n"
    computer.snapshots.delete(snapshot)


def test_git_clones_a_repository_whose_objects_two_snapshots_share(computer):
    needs("git")
    run(computer, "git init -q one; cd one; echo a > a; git add a; git commit -qm first")
    with computer.snapshots.fork(), computer.snapshots.fork() as second:
        assert run(second, "stat -c %h one/a; git clone -q one two; cat two/a") == "2\na\n"


def test_a_static_program_renames_an_images_folder(each_host, folder):
    needs("gcc")
    source = "#include <stdio.h>\nint main(int n, char **v) { return rename(v[1], v[2]) ? perror(v[1]), 1 : 0; }"
    subprocess.run(["gcc", "-static", "-xc", "-", "-o", folder / "ren"], input=source.encode(), check=True)
    program = samples.entry("bin/ren", (folder / "ren").read_bytes(), mode=0o755)
    files = samples.folder("opt"), samples.folder("opt/app"), samples.entry("opt/app/f", b"kept")
    (folder / "root.tar").write_bytes(samples.tar(*samples.busybox(), program, *files))
    image = each_host.client.images.import_(folder / "root.tar").digest
    with each_host.client.computer(image=image) as computer:
        assert computer.exec("ren /opt /srv").output.stderr == ""
        computer.sleep()
        assert computer.exec("cat /srv/app/f; test -e /opt && echo left").output.stdout == "kept"
    each_host.client.images.delete(image)


def test_a_real_user_renames_what_it_may_and_no_more(client):
    needs_root("for real users")
    become = "setpriv --reuid=1000 --regid=1000 --clear-groups"
    with client.computer(real_users=True) as parent:
        run(parent, "mkdir -p own/a/b roots; touch own/a/b/f roots/g; chown -R 1000:1000 own")
        with parent.snapshots.fork() as fork:
            assert run(fork, f"cd own; {become} {_RENAME} a z; stat -c %u z z/b z/b/f") == "1000\n" * 3
            assert "Permission denied" in fork.bash(f"{become} {_RENAME} roots own/taken").output.stderr


def test_mv_never_empties_a_mount_under_a_snapshots_folder(client, folder):
    (folder / "lent").touch()
    with client.computer(mounts=[{"source": folder, "target": "/workspace/a/b"}]) as parent:
        parent.wake()
        with parent.snapshots.fork() as fork:
            assert "busy" in fork.bash("mv a z").output.stderr
    assert (folder / "lent").exists()


@pytest.mark.parametrize("moment", ["begun", "done"])
def test_a_folder_that_a_kill_left_in_pieces_is_whole_at_the_next_wake(computer, moment):
    run(computer, "mkdir src /.hutch-rebuilding; touch src/a src/b; ln -s /workspace/src /.hutch-rebuilding/origin")
    if moment == "begun":
        run(computer, "mkdir /.hutch-rebuilding/new; mv src/a /.hutch-rebuilding/new")
    computer.sleep()
    assert run(computer, "ls src; ! test -e /.hutch-rebuilding") == "a\nb\n"


def test_pieces_go_back_through_no_link_and_over_nothing(computer):
    pieces = "mkdir /.hutch-rebuilding; cd $_; mkdir -p new/a; touch new/a/old; ln -s /workspace/src origin"
    run(computer, f"mkdir elsewhere; ln -s elsewhere src; {pieces}")
    computer.sleep()
    assert run(computer, "ls elsewhere; ls src.recovered-*/a") == "old\n"
    run(computer, f"rm src; mkdir -p src/a; touch src/a/new; {pieces}")
    computer.sleep()
    assert run(computer, "ls src/a; ls src/a.recovered-*; ! test -e /.hutch-rebuilding") == "new\nold\n"


def test_a_rebuilding_that_fails_leaves_every_mode_as_it_was(ordinary_host):
    too_deep = "import os\nfor _ in range(20): os.mkdir('d' * 250); os.chdir('d' * 250)"
    with ordinary_host.client.computer() as parent:
        run(parent, f'mkdir top; (cd top; python3 -c "{too_deep}"); chmod 555 top top/*')
        with parent.snapshots.fork() as fork:
            assert "cross-device" in fork.bash(f"{_RENAME} top moved").output.stderr
            assert run(fork, "stat -c %a top top/*") == "555\n555\n"


def test_only_root_can_reach_a_folder_that_is_in_pieces(computer):
    with computer.snapshots.fork() as fork:
        fork.processes.start("mkdir a; perl -e 'rename(q(a), q(b)), rename(q(b), q(a)) while 1'")
        look = "1 until @found = stat q(/.hutch-rebuilding); printf q(%o), $found[2] & 0777"
        assert run(fork, f"perl -e '{look}'") == "700"


def test_a_real_user_moves_a_snapshots_folder_as_a_file_operation(client):
    needs_root("for real users")
    with client.computer(user="ada") as parent:
        run(parent, "mkdir -p a/b; touch a/b/f")
        with parent.snapshots.fork() as fork:
            fork.files.move("a", "z")
            assert run(fork, "ls; stat -c %U z z/b z/b/f") == "z\n" + "ada\n" * 3

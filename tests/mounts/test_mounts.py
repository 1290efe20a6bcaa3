"""Folders of the machine that are lent to a Computer, and volumes."""

import json
import os
import tempfile
from pathlib import Path

import pytest
import unprivileged
from hosts import Host, run
from images import samples
from needs import needs, needs_root

import hutch
from hutch.contract import (
    BackendUnavailableError,
    ConflictError,
    ForbiddenError,
    InvalidRequestError,
    NotFoundError,
    PlanConflictError,
)


def folder_for(host, *files):
    """With a name as people have them, and the owner of the host's own folder."""
    made = Path(tempfile.mkdtemp(prefix="my prøject, v2:", dir=host.folder))
    for name in files:
        (made / name).parent.mkdir(parents=True, exist_ok=True)
        (made / name).write_text(name)
    if host.prefix:
        unprivileged.give(made)
    return made


def lend(source, target="/data", **more):
    return {"mounts": [{"source": source, "target": target, **more}]}


def test_git_works_on_a_lent_workspace_and_the_files_stay_their_owners(each_host):
    needs("git")
    project, shared = folder_for(each_host, "a.txt"), folder_for(each_host, "b.txt")
    mounts = [
        {"source": shared, "target": "/workspace/in/put", "readOnly": True},
        *lend(project, "/workspace")["mounts"],
    ]
    with each_host.client.computer(mounts=mounts) as computer:
        run(computer, "git init -q && git add a.txt && git commit -qm first")
        computer.files.write("new/c.txt", "written")
        computer.sleep()
        (project / "a.txt").write_text("from outside")
        assert run(computer, "git status --short a.txt; cat in/put/b.txt") == " M a.txt\nb.txt"
        assert "Read-only" in computer.bash("echo x > in/put/b.txt").output.stderr
        with pytest.raises(InvalidRequestError, match="in/put is a mount"):
            computer.files.remove("in", recursive=True)
    assert (project / "new/c.txt").read_text() == "written"
    assert {(path.stat().st_uid, path.stat().st_gid) for path in project.rglob("*")} == {
        (project.stat().st_uid, project.stat().st_gid)
    }
    assert not list((project / "in/put").iterdir())


def test_a_root_host_writes_as_whoever_owns_the_folder(host):
    needs_root("for a host that runs as root")
    project = folder_for(host, "mine")
    unprivileged.give(project)
    (project / "roots").touch(0o600)
    with host.client.computer(real_users=True, **lend(project)) as computer:
        run(computer, "cd /data; echo more >> mine; mkdir made; chown 0:0 made; ! cat roots")
    assert {(project / name).stat().st_uid for name in ("mine", "made")} == {unprivileged.UID}


def test_a_lent_folder_that_was_given_to_a_user_is_still_theirs_after_a_sleep(host):
    needs_root("for a host that runs as root")
    with host.client.computer(user="ada", **lend(folder_for(host))) as computer:
        run(computer, "chown ada: /data", user="root")
        run(computer, "touch /data/before")
        computer.sleep()
        assert run(computer, "touch /data/after; stat -c %U:%G /data /data/*") == "ada:ada\n" * 3
        run(computer, "touch /data/roots", user="root")


def test_a_snapshot_leaves_mounts_out_and_a_fork_shares_them(each_host):
    client, project = each_host.client, folder_for(each_host, "lent")
    client.volumes.create("cache")
    mounts = [{"source": project, "target": "/workspace/src"}, {"volume": "cache", "target": "/root/.cache"}]
    with client.computer(mounts=mounts) as parent:
        run(parent, "echo kept > ~/.cache/wheel; echo own > own")
        before = parent.snapshots.create()
        with parent.snapshots.fork(snapshot=before.id) as fork:
            run(fork, "echo from the fork >> ~/.cache/wheel; touch src/too")
        with client.computer(snapshot=before.id) as bare:
            assert run(bare, "find . ~/.cache -type f") == "./own\n"
        parent.snapshots.restore(before)
        assert run(parent, "cat ~/.cache/wheel; ls src") == "kept\nfrom the fork\nlent\ntoo\n"
        parent.sleep()
        with pytest.raises(ConflictError, match=parent.name):
            client.volumes.delete("cache")
        client.snapshots.delete(before)
    client.volumes.delete("cache")
    with pytest.raises(NotFoundError, match="hutch volume create cache"):
        client.computer(mounts=mounts)


def test_the_command_line_lends_folders_and_manages_volumes(own_host):
    project = folder_for(host := own_host, "a")
    assert host.cli("volume", "create", "notes").stdout == "notes\n"
    options = "--mount", ".:/in:ro", "--mount", "notes:/out"
    done = host.cli("run", "-c", "lent", *options, "cp /in/a /out && ! rm /in/a", cwd=project)
    assert done.returncode == 0, done
    assert json.loads(host.cli("volume", "ls", "--json").stdout) == [{"name": "notes", "computers": ["lent"]}]
    assert "SOURCE:/TARGET" in host.cli("run", "--mount", "notes:/out:z", "true").stderr
    host.client.get("lent").delete()
    with host.client.computer(mounts=[{"volume": "notes", "target": "/notes"}]) as computer:
        assert computer.files.read("/notes/a").content == "a"
    assert host.cli("volume", "rm", "notes").returncode == 0
    assert host.client.volumes.list() == []


def test_no_token_lends_a_folder_and_no_limited_one_has_volumes(host):
    plan = lend(str(folder_for(host)))
    host.client.volumes.create("guarded")
    volume = {"mounts": [{"volume": "guarded", "target": "/data"}]}
    limited = host.client.tokens.create("mounter", computers=["asked"]).token
    for token, asked in ((None, plan), (limited, plan), (limited, volume)):
        status, reply = host.http("PUT", "/v1/computers/asked", asked, token=token)
        assert (status, reply["error"]["code"]) == (403, "forbidden")
    assert host.http("POST", "/v1/volumes.list", {}, token=limited)[0] == 403
    assert host.http("PUT", "/v1/computers/asked", volume)[0] == 200
    host.client.get("asked").delete()
    host.client.tokens.revoke("mounter")
    assert host.http("POST", "/v1/volumes.delete", {"name": "guarded"})[0] == 200


def test_the_home_is_never_lent(host):
    links = folder_for(host)
    for number, path in enumerate((host.home, host.home / "store/disks", host.folder, host.home / "store/..")):
        (links / str(number)).symlink_to(path)
        for source in (path, links / str(number)):
            with pytest.raises(ForbiddenError, match="the home"):
                host.client.computer(**lend(source, readOnly=True))


def test_a_source_is_pinned_and_checked_at_every_wake(host):
    base = folder_for(host, "first/one", "second/two")
    (base / "link").symlink_to("first")
    with host.client.computer(**lend(base / "link")) as computer:
        assert computer.info().plan.mounts[0].source == str(base / "first")
        host.client.computer(computer.name, **lend(base / "link"))
        with pytest.raises(PlanConflictError, match="mounts"):
            host.client.computer(computer.name, **lend(base / "second"))
        (base / "first").rename(base / "aside")
        with pytest.raises(BackendUnavailableError, match="No such file"):
            computer.wake()
        for elsewhere, reason in ((host.home, "the home"), (base / "second", "become a link")):
            (base / "first").symlink_to(elsewhere)
            with pytest.raises(BackendUnavailableError, match=reason):
                computer.wake()
            with pytest.raises(ForbiddenError, match=reason):
                computer.snapshots.fork()
            (base / "first").unlink()
        (base / "aside").rename(base / "first")
        assert run(computer, "ls /data") == "one\n"


@pytest.mark.parametrize("kind", ["host", "old_bubblewrap_host"])
def test_a_link_in_a_targets_path_leads_nowhere_outside(request, kind):
    host = request.getfixturevalue(kind)
    project, outside = folder_for(host, "lent"), folder_for(host)
    outside.chmod(0o777)
    with host.client.computer(**lend(project, "/workspace/a/b")) as computer:
        for link in (outside, f"/oldroot{outside}", f"../../oldroot{outside}"):
            run(computer, f"mv -T a $(mktemp -u old.XXXXXX) && ln -s '{link}' a")
            computer.sleep()
            assert run(computer, "ls a/b") == "lent\n"
        assert not list(outside.iterdir())
        run(computer, "rm a; touch a")
        computer.sleep()
        with pytest.raises(BackendUnavailableError, match=r"/workspace/a/b.*Not a directory"):
            computer.wake()
        with computer.snapshots.fork(mounts=[]) as rescued:
            run(rescued, "test -f a")


@pytest.mark.parametrize(
    "steer", ["mkdir a; ln -s /etc a/b", "mkdir a; ln -s /etc/new a/b", "mkdir a; mv roots/link a/b", "mv sealed a"]
)
def test_a_users_link_does_not_move_a_mount(host, steer):
    needs_root("for real users")
    with host.client.computer(user="ada", **lend(folder_for(host), "/workspace/a/b")) as computer:
        run(computer, "mkdir roots")
        run(computer, "ln -s /etc roots/link; mkdir sealed; ln -s /etc sealed/b", user="root")
        run(computer, f"mv a aside; {steer}")
        computer.sleep()
        with pytest.raises(BackendUnavailableError, match="link that a user can change"):
            computer.wake()


@pytest.mark.parametrize("own", ["/home/ada", "/home/ada/new/deeper"])
def test_a_mount_follows_a_users_link_to_a_place_of_that_users(host, own):
    needs_root("for real users")
    with host.client.computer(user="ada", **lend(folder_for(host, "lent"), "/workspace/a/b")) as computer:
        run(computer, f"mv a aside; mkdir a; ln -s {own} a/b")
        computer.sleep()
        assert run(computer, f"ls {own}", user="root") == "lent\n"


def test_a_targets_path_may_be_deep_but_not_endless(host):
    with host.client.computer(**lend(folder_for(host, "lent"), "/workspace/a/b")) as computer:
        run(computer, f"mv a aside; ln -s /tmp{'/d' * 1100} a")
        computer.sleep()
        assert run(computer, "ls a/b; rm a; ln -s a a") == "lent\n"
        computer.sleep()
        with pytest.raises(BackendUnavailableError, match="Too many levels"):
            computer.wake()


def test_an_image_gets_mounts_through_its_own_links(ordinary_host):
    client, project = ordinary_host.client, folder_for(ordinary_host, "lent")
    archive = ordinary_host.folder / "linked.tar"
    links = samples.link("app", "/srv/app"), samples.link("p", "/proc")
    archive.write_bytes(samples.tar(*samples.busybox(), *links, samples.folder("tmp"), samples.entry("tmp/shipped")))
    image = client.images.import_(archive).digest
    mounts = [{"source": project, "target": target} for target in ("/app/src", "/tmp")]
    with client.computer(image=image, mounts=mounts) as computer:
        assert computer.exec("ls /srv/app/src; ls /tmp").output.stdout == "lent\nlent\n"
    with client.computer(image=image, **lend(project, "/p")) as computer, pytest.raises(BackendUnavailableError):
        computer.wake()
    client.images.delete(image)


@pytest.mark.parametrize(
    ("mounts", "said"),
    [
        ([{"target": "/a"}], "either `source` or `volume`"),
        ([{"target": "/a", "source": "/usr", "volume": "v"}], "either `source` or `volume`"),
        ([{"target": "a", "source": "/usr"}], "absolute path"),
        ([{"target": "//a/../proc/x", "source": "/usr"}], "cannot cover /proc/x"),
        ([{"target": "/", "source": "/usr"}], "cannot cover /,"),
        ([{"target": "/a", "source": "/usr"}, {"target": "/a/", "volume": "v"}], "twice"),
        ([{"target": "/a", "volume": "../disks"}], "a name of"),
        ([{"target": "/a", "source": "/dev/null"}], "neither a folder nor a regular file"),
        ([{"target": "/a", "source": f"{__file__}.missing"}], "No such file"),
    ],
)
def test_a_bad_mount_is_refused_by_its_cause(client, mounts, said):
    with pytest.raises(InvalidRequestError, match=said):
        client.computer(mounts=mounts)


def test_a_backend_without_mounts_refuses_by_name(host):
    for backend in ("vm-dev", f"local-{'a' * 16}"):
        with pytest.raises(BackendUnavailableError, match=f"{backend} cannot have the plan's `mounts`"):
            host.client.computer(backends=["container", backend], **lend(folder_for(host)))


def test_a_backup_has_volumes_and_names_what_is_lent():
    with Host(ordinary_user=True) as host:
        project = folder_for(host, "lent")
        host.client.volumes.create("kept")
        computer = host.client.computer("dev", mounts=[{"volume": "kept", "target": "/v"}, *lend(project)["mounts"]])
        run(computer, "echo saved > /v/f; ln -s /etc /v/link; chmod 500 /v")
        file = host.folder / "backup"
        assert host.cli("backup", file).returncode == 0
        twin = Host(ordinary_user=True)
        done = twin.cli("backup", "--restore", file)
        with twin:
            assert done.returncode == 0 and f"dev is lent '{project}'" in done.stderr, done
            assert run(twin.client.get("dev"), "cat /v/f; readlink /v/link; ls /data") == "saved\n/etc\nlent\n"
            twin.client.get("dev").delete()
            twin.client.volumes.delete("kept")


def test_an_embedded_host_is_its_homes_owner(folder):
    (folder / "lent").mkdir()
    with hutch.Host(folder / "home") as host, host.computer(**lend(folder / "lent")) as computer:
        run(computer, "touch /data/made")
    assert (folder / "lent/made").stat().st_uid == os.geteuid()

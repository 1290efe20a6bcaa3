"""Pulling and importing, from every kind of source, good and bad."""

import bz2
import gzip
import json
import lzma
import os
import socket
import struct
import subprocess
import tarfile
from pathlib import Path

import pytest
from hosts import eventually, free_port
from images.samples import acl, busybox, digest_of, entry, layout, link, skopeo_copy, tar
from images.samples import folder as folder_entry
from needs import needs
from snapshots.trees import is_reclaimed, kill_during, sh, stored

from hutch.contract import BackendUnavailableError, ImageHealthcheck, InvalidRequestError, NotFoundError


def push(registry, path, name, *options):
    skopeo_copy("--dest-tls-verify=false", *options, f"oci:{path}", f"docker://{registry}/{name}")
    return f"{registry}/{name}"


def test_a_pulled_image_has_its_layers_env_and_working_dir(each_host, registry, folder):
    below = tar(*busybox(), entry("data/old", b"old"), entry("data/kept", b"kept"))
    above = tar(entry("data/.wh.old"), entry("opt/bin/tool", b"#!/bin/sh\necho tool", mode=0o755))
    digest = layout(folder / "a", below, above, Env=["PATH=/opt/bin:/bin", "A=b=c", "B=image"], WorkingDir="/app/src")
    reference, client, events = push(registry, folder / "a", "team/box:1"), each_host.client, []

    image = client.images.pull(reference, on_progress=events.append)
    assert (image.digest, image.names, image.working_dir) == (digest, [reference], "/app/src")
    assert [event.stage for event in (events[0], events[-1])] == ["downloading", "done"]
    assert events[-1].downloaded_bytes > image.size > 500_000
    with client.computer(image=reference, env={"B": "plan"}) as computer:
        assert sh(computer, "pwd; tool; echo $A $B; ls /data") == "/app/src\ntool\nb=c plan\nkept\n"
        assert sh(computer, "kill -KILL 1; cat /proc/1/environ 2> /dev/null || echo out of reach") == "out of reach\n"
        sh(computer, "echo needle > /opt/new; rm /data/kept; echo lost > /tmp/file")
        computer.sleep()
        assert sh(computer, "cat /opt/new; ls /data /tmp; hostname -i").split()[:3] == ["needle", "/data:", "/tmp:"]
        assert [match.path for match in computer.files.grep("/opt", "needle").matches] == ["/opt/new"]
    with client.computer(image=digest) as computer:
        assert sh(computer, "ls /data /opt") == "/data:\nkept\n\n/opt:\nbin\n"

    pulled = each_host.cli("image", "pull", f"{reference}@{digest}", "--name", "pinned")
    assert (pulled.stdout, pulled.stderr) == (f"{digest}\n", "")
    assert client.images.pull(reference, on_progress=events.append).digest == digest
    assert events[-1].downloaded_bytes < 10_000
    assert client.images.delete(digest[7:19]).names == [reference, "pinned"]


def test_every_kind_of_source_is_imported(ordinary_host, registry, folder):
    needs("xz", "bzip2", "zstd")
    root = tar(*busybox(), entry("mark", b"here\n"))
    digest = layout(folder / "my layout", root, Env=["A=b"])
    source = f"oci:{folder}/my layout"
    skopeo_copy(source, f"oci-archive:{folder}/oci.tar")
    skopeo_copy(source, f"docker-archive:{folder}/saved.tar:box:latest")
    skopeo_copy("--dest-compress-format=zstd", source, f"oci:{folder}/zstd")
    (folder / "saved.tar.gz").write_bytes(gzip.compress((folder / "saved.tar").read_bytes(), 1))
    (folder / "root.tar").write_bytes(root)
    (folder / "rôot.tar.xz").write_bytes(lzma.compress(root, preset=0))
    subprocess.run(["zstd", "-qk1", folder / "oci.tar"], check=True)
    images = ordinary_host.client.images
    names = ("my layout", "oci.tar", "oci.tar.zst", "saved.tar", "saved.tar.gz", "zstd", "root.tar", "rôot.tar.xz")
    found = {name: images.import_(folder / name).digest for name in names}
    reference = push(registry, folder / "my layout", "docker-kind", "--format=v2s2")
    found["docker"] = images.pull(reference).digest
    assert found["my layout"] == found["oci.tar"] == found["oci.tar.zst"] == digest
    assert (found["saved.tar"], found["root.tar"]) == (found["saved.tar.gz"], found["rôot.tar.xz"])
    for each in set(found.values()):
        with ordinary_host.client.computer(image=each) as computer:
            assert sh(computer, "cat /mark; pwd") == "here\n/workspace\n"
        images.delete(each)
    assert images.delete(images.pull(reference).digest).digest == found["docker"]  # With no layer to borrow this time.


def test_an_image_and_a_snapshot_on_it_move_to_another_home(ordinary_host, own_host, folder):
    (folder / "root.tar").write_bytes(tar(*busybox(), entry("data/a/old"), entry("data/gone")))
    here, there = ordinary_host.client, own_host.client
    assert ordinary_host.cli("image", "import", folder / "root.tar", "docker.io/library/moved:latest").returncode == 0
    digest = ordinary_host.cli("image", "export", "moved", "image.tar").stdout.strip()
    assert ["moved"] in [image["names"] for image in json.loads(ordinary_host.cli("image", "ls", "--json").stdout)]
    with here.computer(image="moved") as computer:
        sh(computer, "rm -r /data/a /data/gone; mkdir /data/a; touch /data/a/new")
        snapshot = here.snapshots.export(computer.snapshots.create(), folder / "snapshot")
    assert ordinary_host.cli("image", "rm", "moved").returncode == 0

    assert there.snapshots.import_(folder / "snapshot", digest=snapshot).image == digest
    assert there.images.list() == []
    with there.computer(snapshot=snapshot) as fork, there.computer() as plain:
        assert sh(fork, "find /data") == "/data\n/data/a\n/data/a/new\n"
        with pytest.raises(InvalidRequestError, match="another image"):
            plain.snapshots.restore(snapshot)
        assert there.images.import_(ordinary_host.folder / "image.tar", digest=digest).digest == digest
        assert len(stored(own_host, "images")) == 1
        there.images.delete(digest)
        there.snapshots.delete(snapshot)
        own_host.restart()
        fork.sleep()
        assert sh(fork, "ls /data") == "a\n"
    assert is_reclaimed(own_host, "images", "snapshots")


def test_links_in_an_image_lead_nowhere_outside_it(each_host, folder):
    (outside := folder / "outside").mkdir()
    outside.chmod(0o777)
    (outside / "hosts").write_text("untouched")
    links = [link(name, outside) for name in ("out", "etc", "proc", "dev", "tmp", "run", ".hutch", "workspace")]
    planted = (
        entry("out/planted"),
        entry(f"../../../..{outside}/climbed"),
        entry("node", type=tarfile.CHRTYPE, devmajor=1),
    )
    layout(folder / "a", tar(*busybox(), *links), tar(*planted), WorkingDir="/out/made")
    image = each_host.client.images.import_(folder / "a")
    with each_host.client.computer(image=image.digest) as computer:
        assert sh(computer, "touch /tmp/a /run/b /workspace/c; [ ! -c /node ] && ls /proc/1/stat") == "/proc/1/stat\n"
        with computer.snapshots.fork() as fork:
            assert sh(fork, "ls /tmp /workspace/c") == "/workspace/c\n\n/tmp:\n"
    assert (os.listdir(outside), (outside / "hosts").read_text()) == (["hosts"], "untouched")
    each_host.client.images.delete(image.digest)


def test_bad_sources_are_refused_and_leave_nothing(own_host, registry, folder):
    images, root = own_host.client.images, tar(*busybox())
    layout(folder / "other machine", root, architecture="s390x")
    layout(folder / "altered", root)
    max((folder / "altered/blobs/sha256").iterdir(), key=os.path.getsize).write_bytes(gzip.compress(tar(entry("a"))))
    files = {"empty": b"", "text": b"hello", "cut": root[:99_999], "cut.gz": gzip.compress(root, 1)[:99_999]}
    files["altered.bz2"] = bz2.compress(root, 1)[:500_000] + bytes(500_000)
    for name, content in (files | {"root": root, "project": tar(folder_entry("src"))}).items():
        (folder / name).write_bytes(content)
    for name, options, words in [
        *[(name, {}, "cut short|cannot be used") for name in files],
        ("project", {}, "is a tar archive, but not"),
        ("other machine", {}, "it is for linux/s390x"),
        ("altered", {}, "cannot be used"),
        ("root", {"digest": digest_of(b"")}, "has the digest"),
        ("root", {"name": "host"}, "cannot be an image's name"),
    ]:
        with pytest.raises(InvalidRequestError, match=words):
            images.import_(folder / name, **options)
    for reference, error, words in [
        (f"{registry}/absent:1", NotFoundError, "Check its name and tag"),
        (f"127.0.0.1:{free_port()}/box", BackendUnavailableError, "connection refused"),
        ("--help", InvalidRequestError, "is not like"),
        (f"oci:{folder}/altered", InvalidRequestError, "hutch image import"),
    ]:
        with pytest.raises(error, match=words):
            images.pull(reference)
    with pytest.raises(NotFoundError, match="hutch image pull"):
        own_host.client.computer(image="absent")

    def peak_mib():
        return int(Path(f"/proc/{own_host.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024

    header, before = entry("small file, vast header", type=tarfile.XGLTYPE, size=3 << 30)[0].tobuf(), peak_mib()
    (folder / "vast").write_bytes(gzip.compress(header) + gzip.compress(bytes(1 << 20)) * 64)
    for store in (images.import_, own_host.client.snapshots.import_):
        with pytest.raises(InvalidRequestError, match="memory exhausted"):
            store(folder / "vast")
    assert peak_mib() < before + 32
    assert images.list() == [] and is_reclaimed(own_host, "images")


def test_a_kill_during_a_pull_leaves_the_old_image_whole(own_host, registry, folder):
    client = own_host.client
    layout(folder / "old", tar(*busybox(), entry("version", b"old")))
    layout(folder / "new", tar(*busybox(), entry("version", b"new"), *[entry(f"many/{n}") for n in range(5000)]))
    old = client.images.pull(push(registry, folder / "old", "changing"), name="box")
    reference = push(registry, folder / "new", "changing")

    with socket.create_server(("127.0.0.1", 0)) as silent:
        callers = []
        asked = {"reference": f"127.0.0.1:{silent.getsockname()[1]}/box", "name": "box"}
        kill_during(own_host, "/v1/images.pull", asked, lambda: callers.append(silent.accept()[0]) or True)
        with callers[0] as caller:  # The download ends with the host.
            caller.settimeout(5)
            eventually(lambda: not caller.recv(65_536))

    def unpacking():
        return any((own_host.home / "store/scratch").glob("*/rootfs/many"))

    kill_during(own_host, "/v1/images.pull", {"reference": reference, "name": "box"}, unpacking)
    assert client.images.list() == [old] and is_reclaimed(own_host)
    with client.computer(image="box") as before:
        new = client.images.pull(reference, name="box")
        with client.computer(image="box") as after:
            assert (sh(before, "cat /version"), sh(after, "cat /version")) == ("old", "new")
    eventually(lambda: stored(own_host, "images") == [new.digest[7:]])
    assert len(stored(own_host, f"images/{new.digest[7:]}/oci/blobs/sha256")) == 3  # None that the old one lent.


def test_owners_beyond_the_mapped_ids_become_root(any_host, folder):
    owners = {"far": 700_123, "first": 65_536, "high": 0x8000_0000, "nfs": 2**32 - 2, "last": 65_535}
    layout(folder / "a", tar(*busybox(), *[entry(name, uid=owner, gid=owner) for name, owner in owners.items()]))
    image = any_host.client.images.import_(folder / "a")
    last = 65_535 if any_host.has_users else 0
    with any_host.client.computer(image=image.digest) as computer:
        assert sh(computer, "cd /; stat -c %u:%g far first high nfs last") == "0:0\n" * 4 + f"{last}:{last}\n"
        assert sh(computer, "chown 700123 /far && chgrp 65535 /far && stat -c %u:%g /far") == f"0:{last}\n"
    any_host.client.images.delete(image.digest)


def test_an_acl_loses_only_the_ids_that_a_container_lacks(any_host, folder):
    below = tar(*busybox(), folder_entry("shared", **acl(0, 1000, 700_123)), entry("gone"), entry("owned", uid=7))
    digest = layout(
        folder / "a", below, tar(entry(".wh.gone"), entry("shared/file", b"kept")).rstrip(b"\0").ljust(1536, b"\0")
    )
    assert any_host.client.images.import_(folder / "a").digest == digest
    for kind in ("access", "default"):
        stored_acl = os.getxattr(any_host.home / f"store/images/{digest[7:]}/rootfs/shared", f"system.posix_acl_{kind}")
        kinds = [entry_kind for entry_kind, _, _ in struct.iter_unpack("<HHi", stored_acl[4:])]
        assert kinds == [1, *[2] * (2 if any_host.has_users else 1), 4, 16, 32]
    with any_host.client.computer(image=digest) as computer:
        said = sh(computer, "cat /shared/file; ls /gone 2>&-; echo; : su; stat -c %u /owned")
        assert said.split() == ["kept", "7"]
    assert any_host.client.images.export(digest, folder / "out") == digest
    any_host.client.images.delete(digest)


def test_an_image_tells_how_its_program_is_to_be_run(client, folder):
    layout(
        folder / "image", tar(*busybox()), Entrypoint=["sh", "-c"], Cmd=None, User="ada:staff",
        Healthcheck={"Test": ["CMD", "true"], "Interval": 2_000_000_000, "Retries": 4}, StopSignal="SIGQUIT",
        ExposedPorts={"80/tcp": {}}, Volumes={"/data": {}}, Labels={"a": "b"},
    )  # fmt: skip
    image = client.images.get(client.images.import_(folder / "image").digest)
    assert (image.entrypoint, image.cmd, image.user, image.stop_signal) == (["sh", "-c"], [], "ada:staff", "SIGQUIT")
    assert (image.exposed_ports, image.volumes, image.labels) == (["80/tcp"], ["/data"], {"a": "b"})
    assert image.healthcheck == ImageHealthcheck(["CMD", "true"], interval_ms=2000, retries=4)
    client.images.delete(image.digest)

"""A release's SDK, command line and `hutch attach`, against today's host."""

import json
import os

import pytest
from hosts import eventually, scratch
from images import samples
from local.attached import Attached
from release.versions import VersionedHost
from vm import cached


@pytest.fixture(scope="module")
def reference():
    """Of an image in a registry on loopback."""
    with scratch() as data, samples.registry(data) as address:
        samples.layout(data / "layout", samples.tar(*samples.busybox(), samples.entry("mark", b"here")))
        samples.skopeo_copy("--dest-tls-verify=false", f"oci:{data}/layout", f"docker://{address}/box")
        yield f"{address}/box"


@pytest.fixture
def today(folder):
    """A real build of a VM image takes minutes, so on this host it fails at once."""
    (folder / "mmdebstrap").write_text("#!/bin/sh\necho 'E: no mirror here'; exit 25\n")
    (folder / "mmdebstrap").chmod(0o755)
    with VersionedHost(env={"PATH": f"{folder}:{os.environ['PATH']}"}) as host:
        yield host


@pytest.fixture(params=["socket", "tcp"])
def old(request, release, today):
    """Starts the release's clients."""
    env = {"HUTCH_URL": today.url, "HUTCH_TOKEN": today.token} if request.param == "tcp" else {}
    return today.seen_by(release, **env)


@pytest.mark.parametrize("style", ["blocking", "async"])
def test_its_sdk_calls_every_operation(today, old, reference, style):
    cached.install(today)
    with Attached(old, today.client.computer("attached")) as attached:
        assert old.program("tour", style, reference, "attached") == ["backends.attach"]  # `hutch attach` sends that.
        attached.process.wait(60)
    assert today.process.wait(60) == 0


def test_its_command_line_works(today, old):
    def hutch(*arguments, **options):
        done = old.cli(*arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def listed(key, *arguments):
        return [row[key] for row in json.loads(hutch(*arguments, "--json"))]

    (today.folder / "project").mkdir()
    (today.folder / "project/é file").write_text("one\n")
    done = old.cli("run", "--with", "project", "cat 'é file' -; echo no >&2; exit 3", input="two\n")
    assert (done.returncode, done.stdout, done.stderr) == (3, "one\ntwo\n", "no\n")
    hutch("create", "dev", "--env", "A=b")
    hutch("cp", "project/é file", "dev:file")
    hutch("snapshot", "create", "dev", "--name", "saved")
    hutch("run", "-c", "dev", "echo $A >> file")
    assert "+b\n" in hutch("snapshot", "diff", "dev", "saved", "--patch")
    assert hutch("run", "--snapshot", "saved", "cat file") == "one\n"
    hutch("cp", "dev:file", "back")
    assert (today.folder / "back").read_text() == "one\nb\n"
    hutch("start", "dev", "--port", "3000", "echo up; sleep 100")
    (process,) = listed("id", "ps", "dev")
    eventually(lambda: hutch("logs", "dev") == "up\n")
    assert hutch("preview", "dev", "3000").startswith("http://")
    hutch("kill", "dev", process)
    assert (listed("command", "history", "dev"), listed("name", "ls")) == (["echo $A >> file"], ["dev"])
    hutch("rm", "dev")
    assert today.client.computers() == []
    hutch("stop")
    assert today.process.wait(60) == 0

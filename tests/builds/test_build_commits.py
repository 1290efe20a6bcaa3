"""Images made of Computers and snapshots, and built images wherever an image can go."""

import pytest
from builds.contexts import add_base, build, inside
from images.test_backups import restored_from
from snapshots.test_copies import host_on_an_overlay

from hutch.contract import ComputerNotFoundError, InvalidRequestError

TEXT = "FROM base\nRUN echo built > /built && echo kept > /tmp/kept && rm /old/other\nWORKDIR /app"
CHANGES = "rm -r /old/inner; mkdir /old/inner; echo one > file; chown 7:8 file; echo lost > /tmp/lost"
SURVEY = "cat /built /tmp/* file; stat -c %u:%g file; find /old"
SEEN = ["built", "kept", "one", "7:8", "/old", "/old/inner"]


def check_a_commit(client, folder):
    with client.computer(image=build(client, TEXT)[0].digest) as computer:
        assert computer.exec(CHANGES).status == "succeeded"
        image = client.images.commit(computer.name, changes=["ENV A=$FROM_BASE", 'CMD ["serve"]'])
    assert (image.env["A"], image.cmd, image.working_dir) == ("yes", ["serve"], "/app")
    assert inside(client, image, SURVEY).split() == SEEN
    client.images.export(image.digest, folder / "image.tar")
    client.images.prune()
    assert inside(client, client.images.import_(folder / "image.tar", digest=image.digest), SURVEY).split() == SEEN


def test_a_computer_becomes_an_image(each_builder, folder):
    check_a_commit(each_builder, folder)


def test_building_and_committing_where_no_overlay_can_be_mounted(folder):
    with host_on_an_overlay(ordinary_user=True) as host:
        check_a_commit(add_base(host), folder)


def test_a_snapshot_becomes_an_image_and_a_base_and_comes_back_from_a_backup(own_host):
    client = add_base(own_host)
    with client.computer(image=build(client, TEXT)[0].digest) as computer:
        process = computer.processes.start("sleep 600")
        computer.exec(CHANGES)
        snapshot = computer.snapshots.create("saved")
        computer.exec("echo two > file")
        client.images.commit(computer.name, name="later")
        assert computer.processes.get(process.id).ended_at is None
    client.images.commit(snapshot="saved", name="earlier")
    assert [each.id for each in client.snapshots.list()] == [snapshot.id]
    client.snapshots.delete(snapshot)
    build(client, "FROM earlier\nCOPY --from=later /app/file /later", name="both")
    with restored_from(own_host) as twin:
        assert inside(twin.client, twin.client.images.get("both"), f"{SURVEY}; cat /later").split() == [*SEEN, "two"]


def test_a_commit_that_cannot_be_made_says_why(builder, computer):
    with pytest.raises(InvalidRequestError, match="`host` image"):
        builder.images.commit(computer.name)
    with pytest.raises(InvalidRequestError, match="RUN in a commit's changes"):
        builder.images.commit(computer.name, changes=["RUN true"])
    with pytest.raises(ComputerNotFoundError):
        builder.images.commit("nobody")

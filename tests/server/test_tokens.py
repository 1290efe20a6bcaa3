import json
import os
import subprocess

import pytest
from hosts import eventually, run

import hutch
from hutch.contract import (
    ComputerNotFoundError,
    ComputerProcessNotFoundError,
    ConflictError,
    ForbiddenError,
    InvalidRequestError,
    UnauthorizedError,
    mint_request_id,
)
from hutch.contract.table import OPERATIONS


@pytest.fixture
def limited(host, computer):
    """Makes clients whose token reaches only `computer`, and is named like it."""

    def make(**options):
        token = host.client.tokens.create(computer.name, computers=[computer.name], **options).token
        return hutch.connect(host.url, token, retry_seconds=5)

    return make


def test_a_token_sees_and_reaches_only_its_computers(host, computer, limited):
    mine = limited()
    with host.client.computer() as other:
        theirs = other.processes.start("sleep 100")
        assert [info.name for info in mine.computers()] == [computer.name]
        assert run(mine.get(computer.name), "echo hi") == "hi\n"
        with pytest.raises(ComputerNotFoundError):
            mine.get(other.name)
        with pytest.raises(ComputerProcessNotFoundError):
            mine.get(computer.name).processes.kill(theirs.id)
        for forbidden in (lambda: mine.computer(other.name), mine.computer, mine.stop, mine.tokens.list):
            with pytest.raises(ForbiddenError):
                forbidden()


def test_no_operation_tells_another_computer_from_none(host, computer):
    token = host.client.tokens.create(f"t-{os.urandom(4).hex()}", computers=["elsewhere"]).token
    for operation in OPERATIONS.values():
        if operation.subject != "host":
            replies = [
                str(host.http(operation.method, operation.path.format(name=name), {}, token=token)).replace(name, "")
                for name in (computer.name, "absent")
            ]
            assert replies[0] == replies[1] and replies[0].startswith("(4"), operation.name


def test_a_token_carries_a_budget_and_may_be_denied_carriage(computer, limited):
    through = limited(budget=hutch.Budget(300)).get(computer.name)
    assert through.bash("sleep 60").output.exit_code == 124
    with pytest.raises(InvalidRequestError, match="budget is 300"):
        through.bash("true", timeout_ms=301)
    for carriage in ({"env": {"A": "b"}}, {"stdin": "a"}):
        with pytest.raises(ForbiddenError):
            through.bash("true", **carriage)


def test_revoking_cuts_what_is_open(host, computer, limited):
    through = limited().get(computer.name)
    followed = through.processes.follow(through.processes.start("echo up; sleep 100").id)
    assert next(followed).text == "up\n"
    assert host.client.tokens.revoke(computer.name).revoked
    with pytest.raises(UnauthorizedError):
        next(followed)


def test_a_token_expires(host):
    token = host.client.tokens.create("brief", computers=None, ttl_ms=300).token
    eventually(lambda: host.http("GET", "/v1/computers", token=token)[0] == 401)
    assert "brief" not in [info.name for info in host.client.tokens.list().tokens]


def test_no_token_makes_a_stronger_one(host):
    with pytest.raises(ForbiddenError):
        hutch.connect(host.url, host.token).tokens.create("more", computers=None, budget=hutch.Budget(120_001))
    with pytest.raises(ForbiddenError):
        hutch.connect(host.url, host.client.tokens.create("wide", computers=None).token).tokens.create(
            "a", computers=None
        )


def test_a_retried_creation_leaves_one_working_secret(host):
    asked = "POST", "/v1/tokens.create", {"name": "retried", "computers": []}, {"Idempotency-Key": mint_request_id()}
    tokens = [host.http(*asked)[1]["token"] for _ in range(2)]
    assert [host.http("GET", "/v1/computers", token=token)[0] for token in tokens] == [401, 200]
    with pytest.raises(ConflictError):
        host.client.tokens.create("retried", computers=[])


def test_the_command_line_and_that_only_a_hash_is_stored(host, computer):
    token = host.cli("token", "create", "by-cli", "-c", computer.name, "--carriage", "--budget", "300").stdout.strip()
    remote = {"HUTCH_URL": host.url, "HUTCH_TOKEN": token}
    assert host.cli("run", "-c", computer.name, "cat", input="in", env=remote).stdout == "in"
    (listed,) = [one for one in json.loads(host.cli("token", "ls", "--json").stdout) if one["name"] == "by-cli"]
    assert listed["budget"] == {"maximumTimeMs": 300_000} and "token" not in listed
    assert subprocess.run(["grep", "-rqF", "--exclude-dir=store", "-Dskip", token, host.home]).returncode == 1
    assert host.cli("token", "revoke", "by-cli").returncode == 0
    assert host.cli("ls", env=remote).returncode == host.cli("token", "revoke", "by-cli").returncode == 1


def test_a_token_cannot_shed_its_computers_limits(host):
    mine = hutch.connect(host.url, host.client.tokens.create("tight", computers=["tight", "loose"]).token)
    host.client.computer("tight", limits={"processes": 64})
    for forbidden in (mine.get("tight").delete, lambda: mine.computer("loose", network={"allow": ["*"]})):
        with pytest.raises(ForbiddenError):
            forbidden()
    mine.computer("loose").delete()
    host.client.get("tight").delete()

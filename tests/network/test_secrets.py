"""Storing secrets and rules: who may, what is refused, and where a value rests."""

import json
import random
import subprocess

import pytest
from hosts import Host, run
from needs import needs
from network.secure import heard, new_value, secure_site, trusting_host

import hutch
from hutch.contract import ForbiddenError, HutchError, InvalidRequestError, mint_request_id
from hutch.host.network.policy import Destination
from hutch.host.network.secrets.blanking import Blanker, spellings
from hutch.host.network.secrets.grants import Rules, matcher_of


def files_with(text, folder):
    found = subprocess.run(["grep", "-rlF", "-D", "skip", text, folder], capture_output=True, text=True).stdout
    return [path.removeprefix(f"{folder}/").partition("/")[0] for path in found.splitlines()]


def test_values_rest_in_one_folder_outlast_a_kill_and_go_when_they_are_replaced_or_deleted():
    needs("curl")
    first, second, literal = new_value(), new_value(), new_value()
    with trusting_host(ordinary_user=True) as host, secure_site(host) as site:
        secrets = host.client.secrets
        made = secrets.set("work", first, hosts=site.host, labels={"team": "a"})
        assert secrets.set("work", first, hosts=site.host).version == 1
        changed = secrets.set("work", second, hosts=site.host)
        assert (changed.version, changed.stand_in, changed.created_at) == (2, made.stand_in, made.created_at)
        computer = host.client.computer("dev", secrets=["TOKEN=work"], network={"allow": [site.authority]})
        computer.network.set_rules({site.host: {"X-Literal": literal}})
        assert run(computer, "printf $TOKEN") == made.stand_in

        host.restart()
        run(computer, f'curl -sS -H "Authorization: $TOKEN" {site.url}')
        assert (heard(site), heard(site, "X-Literal"), secrets.list()) == (second, literal, [changed])
        assert [files_with(text, host.home) for text in (first, second, literal)] == [[], ["secrets"], ["secrets"]]

        host.client.backup(backup := host.folder / "backup")
        computer.delete()
        assert secrets.delete("work").deleted and not secrets.delete("work").deleted
        assert list((host.home / "secrets").iterdir()) == []

        restored = Host()
        done = restored.cli("backup", "--restore", backup)
        assert done.returncode == 0 and "'work' has no value" in done.stderr
        assert "dev has lost its header rules" in done.stderr
        with restored:
            assert [(one.name, one.has_value) for one in restored.client.secrets.list()] == [("work", False)]
            assert "set it again" in restored.cli("secret", "ls").stdout
            assert files_with(second, restored.home) == files_with(literal, restored.home) == []
            computer, ask = restored.client.get("dev"), f"curl -sS {site.url}"
            assert "the secret work has no value" in computer.bash(ask).output.stderr
            assert restored.client.secrets.set("work", second, hosts="example.com").has_value
            assert f"the header rules for {site.host} were not in the backup" in computer.bash(ask).output.stderr
            computer.network.set_rules({})
            assert "backup" not in computer.bash(ask).output.stderr


def test_a_change_reads_and_removes_only_its_own_value():
    with Host() as host:
        secrets, folder = host.client.secrets, host.home / "secrets"
        secrets.set("OTHER", "value", hosts="example.com")
        (other,) = folder.iterdir()
        other.unlink()
        other.mkdir()  # Reading it would fail.
        host.restart()
        computer = host.client.computer()
        for value in (first := new_value(), second := new_value()):
            secrets.set("OWN", value, hosts="example.com")
            computer.network.set_rules({"example.com": {"X-Key": value}})
        assert (files_with(first, folder), len(files_with(second, folder))) == ([], 2)
        assert [one.name for one in secrets.list()] == ["OTHER", "OWN"]
        computer.network.set_rules({})
        assert secrets.delete("OWN").deleted and list(folder.iterdir()) == [other]


def test_no_receipt_holds_a_hash_of_a_value(host, computer):
    rules = {"rules": {"example.com": {"X-Key": "guessable"}}}
    secret = {"name": "HASHED", "value": "guessable", "hosts": ["example.com"]}
    for path, body in ((f"/v1/computers/{computer.name}/network.set_rules", rules), ("/v1/secrets.set", secret)):
        key = mint_request_id()
        status, reply = host.http("POST", path, body, {"Idempotency-Key": key})
        assert status == 200 and "guessable" not in json.dumps(reply)
        assert host.query("SELECT * FROM receipts WHERE key = ?", key) == []
    host.client.secrets.delete("HASHED")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"value": "hidden\r\nX-Other: 1"}, "line break"),
        ({"value": "hidden "}, "outer space"),
        ({"value": "hidden" * 3000}, "16384"),
        ({"value": ["hidden"]}, "value"),
        ({"name": "a b"}, "a name of 1 to 128"),
        ({"hosts": ["*"]}, "is not a host"),
        ({"hosts": ["*:443"]}, "is not a host"),
        ({"hosts": ["8.0.0.0/8"]}, "is not a host"),
        ({"hosts": ["!example.com"]}, "is not a host"),
        ({"hosts": ["https://example.com"]}, "is not a host"),
        ({"headers": ["Host"]}, "steers the connection"),
        ({"headers": ["a b"]}, "a header's name"),
    ],
)
def test_a_bad_secret_is_refused_without_being_quoted(host, change, cause):
    asked = {"name": "BAD", "value": "hidden", "hosts": ["example.com"]} | change
    with pytest.raises(InvalidRequestError, match=cause) as refusal:
        host.client.secrets.set(**asked)
    status, reply = host.http("POST", "/v1/secrets.set", asked)
    assert status == 400 and "hidden" not in f"{refusal.value} {reply}"


def test_a_plan_or_a_rule_that_could_not_work_is_refused(client, computer):
    client.secrets.set("NO_HOSTS", "value", hosts=[])
    for plan, cause in [
        ({"secrets": ["MISSING"]}, "no secret 'MISSING'"),
        ({"secrets": ["NO_HOSTS"]}, "only a header rule"),
        ({"secrets": ["A"], "env": {"A": "1"}}, "in both"),
        ({"secrets": ["A", "A=B"]}, "twice"),
        ({"secrets": ["a-b"]}, "VARIABLE=NAME"),
    ]:
        with pytest.raises(HutchError, match=cause):
            client.computer(**plan)
    for rules, cause in [
        ({"example.com": {"X-Key": "${secrets.MISSING}"}}, "no secret 'MISSING'"),
        ({"example.com": {"X-Key": "a\nb"}}, "line break"),
        ({"example.com": {"Content-Length": "1"}}, "steers the connection"),
        ({"*": {"X-Key": "1"}}, "is not a host"),
    ]:
        with pytest.raises(HutchError, match=cause):
            computer.network.set_rules(rules)
    client.secrets.delete("NO_HOSTS")


def test_a_limited_token_cannot_give_a_computer_a_secret_in_any_way(host):
    owner = host.client
    owner.secrets.set("LENT", "value", hosts=["example.com"])
    token = owner.tokens.create("lent", computers=["has-secret", "has-none"]).token
    with hutch.connect(host.url, token) as client:
        giver = owner.computer("has-secret", secrets=["LENT"])
        giver.network.set_rules({"example.com": {"X-Key": "${secrets.LENT}"}})
        held = client.get("has-secret")
        snapshot = held.snapshots.create()
        for attempt in (
            lambda: client.computer("has-none", secrets=["LENT"]),
            lambda: client.computer("has-none", secrets=["UNKNOWN"]),
            lambda: held.snapshots.fork("has-none"),
            lambda: held.network.set_rules({}),
            held.delete,
            client.secrets.list,
            lambda: client.secrets.set("LENT", "value", hosts=["example.org"]),
            lambda: client.secrets.delete("LENT"),
        ):
            with pytest.raises(ForbiddenError):
                attempt()
        copy = client.computer("has-none", snapshot=snapshot.id)
        copy.snapshots.restore(snapshot)
        assert copy.info().plan.secrets == () and run(copy, "printf %s $LENT") == ""
        stolen = host.http("POST", "/v1/computers/has-none/network.set_rules", {"copyFrom": "has-secret"}, token=token)
        assert stolen[0] == 403 and copy.network.get().rules == {}

    with hutch.connect(host.url, owner.tokens.create("every", computers=None).token) as client:
        with pytest.raises(ForbiddenError):
            client.secrets.set("LENT", "value", hosts=["example.org"])
        with pytest.raises(ForbiddenError, match="name a secret"):
            client.get("has-none").network.set_rules({"example.org": {"X-Key": "${secrets.LENT}"}})
    owner.snapshots.delete(snapshot)
    for name in ("has-secret", "has-none"):
        owner.get(name).delete()
    for name in ("lent", "every"):
        owner.tokens.revoke(name)
    owner.secrets.delete("LENT")


def test_the_command_line_takes_a_value_from_stdin_or_a_variable_and_never_as_an_argument(trusting):
    needs("curl")
    with secure_site(trusting) as site:
        store = "secret", "set", "CLI", "--host", site.host
        refused = trusting.cli(*store, "hidden")
        assert refused.returncode == 2 and "never an argument" in refused.stderr and "hidden" not in refused.stderr
        assert trusting.cli(*store, input="\ufeffsaved in Notepad\r\n").returncode == 0
        assert trusting.cli("create", "cli", "--secret", "CLI", "--allow", site.authority).returncode == 0
        computer, ask = trusting.client.get("cli"), f'curl -sS -H "Authorization: $CLI" {site.url}'
        assert run(computer, ask) == "hello" and heard(site) == "saved in Notepad"
        assert trusting.cli(*store, "--from-env", "MINE", env={"MINE": "from a variable"}).returncode == 0
        assert run(computer, ask) == "hello" and heard(site) == "from a variable"
        logged = trusting.cli("network", "log", "cli").stdout.splitlines()
        assert len(logged) == 3 and str(site.server_port) in logged[1] and "CLI" in logged[1]
        assert trusting.cli("secret", "rm", "CLI").returncode == 0
        computer.delete()


def test_a_host_matches_as_on_an_allow_list_and_the_closest_rule_wins():
    hosts = matcher_of(["*.example.com", "example.org:443"])
    tried = [
        ("a.example.com", 1),
        ("example.com", 443),
        ("badexample.com", 443),
        ("example.org", 443),
        ("example.org", 1),
    ]
    assert [not hosts.refuses_host(Destination(*to)) for to in tried] == [True, False, False, True, False]
    rules = Rules({"a.example.com": {"x-a": "own"}, "*.example.com": {"X-A": "wide", "X-B": "wide"}})
    assert rules.at(Destination("a.example.com", 443)) == [("x-a", "own"), ("X-B", "wide")]


def test_blanking_is_the_same_wherever_a_stream_is_cut_and_does_not_betray_a_good_guess():
    chance, value = random.Random(0), 'sk-a/b"c dé+0123'.encode()
    values = sorted(spellings(value))
    assert len(values) == 4 and not spellings(b"short")
    for _ in range(300):
        text = b"".join(chance.choices([*values, b"sk-a", b"\n", b"x" * 100], k=12))
        cuts = sorted(chance.sample(range(len(text)), 8))
        blanker = Blanker(values)
        passed = [blanker.feed(text[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        whole = b"".join(passed) + blanker.finish()
        assert whole == blanker.whole(text) and len(whole) == len(text) and not any(one in whole for one in values)
    assert Blanker(values).feed(b"{sk-a") == Blanker(values).feed(b"{sk-z") == b"{"

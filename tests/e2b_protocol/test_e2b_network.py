"""Network rules, secrets and volumes."""

import contextlib
import ipaddress
import sqlite3

import pytest
from e2b import NotFoundException, Sandbox, SandboxException, Secret, Volume
from e2b_protocol.pointing import ask, point_at
from network.secure import heard, new_value, secure_site
from network.website import serving

from hutch.contract import InvalidRequestError
from hutch.host.network.policy import Destination, Policy
from hutch.server.e2b.network import NetworkRules, allow_list

PUBLIC, OTHER, ALL = "93.184.215.14", "93.184.216.34", "0.0.0.0/0"


def reaches(rules, ceiling, host, address):
    """The proxy's own two gates. No socket is opened."""
    try:
        policy, to = Policy(allow_list(NetworkRules(**rules), ceiling)), Destination(host, 443)
    except InvalidRequestError:  # A range that takes in private addresses.
        return False
    return not (policy.refuses_host(to) or policy.refuses_address(to, ipaddress.ip_address(address)))


@pytest.mark.parametrize(
    "private", ["127.0.0.1", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1", "::1", "fd00::1"]
)
def test_no_rule_opens_a_private_address(private):
    block = str(ipaddress.ip_network(f"{private}/16", strict=False))
    for allowed in (
        [],
        [ALL],
        ["::/0"],
        [private],
        [block],
        ["0.0.0.0/1", "128.0.0.0/1"],
        ["localhost", "example.com"],
    ):
        for host in (private, "localhost", "example.com"):
            assert not reaches({"allow_out": allowed}, ["*"], host, private), (allowed, host)


def test_nor_does_a_range_that_nat64_would_translate():
    rules = {"deny_out": [ALL], "allow_out": ["64:ff9b::8.0.0.0/102", "64:ff9b::93.184.0.0/112"]}
    for address, reached in ("64:ff9b::a01:203", False), (f"64:ff9b::{PUBLIC}", True):
        assert reaches(rules, ["*"], address, address) == reached


def test_an_address_that_is_taken_out_is_not_reached_by_way_of_nat64():
    dressed = f"64:ff9b::{PUBLIC}"
    for rules, ceiling, reached in [
        ({}, ["*"], True),
        ({"deny_out": [PUBLIC]}, ["*"], False),
        ({"deny_out": ["93.184.0.0/16"], "allow_out": [PUBLIC]}, ["*"], True),
        ({"allow_out": [dressed]}, ["*", f"!{PUBLIC}"], False),
        ({"allow_out": ["64:ff9b::93.184.0.0/112"]}, ["*", f"!{PUBLIC}"], False),
    ]:
        assert [reaches(rules, ceiling, host, dressed) for host in (dressed, "example.com")] == [reached] * 2, rules


@pytest.mark.parametrize(
    ("rules", "ceiling", "named", "other"),
    [
        ({}, ["*"], True, True),
        ({"allow_internet_access": False}, ["*"], False, False),
        ({"deny_out": [ALL]}, ["*"], False, False),
        ({"deny_out": [ALL], "allow_out": ["example.com"]}, ["*"], True, False),
        ({"deny_out": [ALL], "allow_out": [OTHER]}, ["*"], False, True),
        ({"deny_out": [PUBLIC]}, ["*"], False, True),
        ({"deny_out": ["93.184.0.0/16"], "allow_out": [OTHER]}, ["*"], False, True),
        ({}, ["example.com"], True, False),
        ({"deny_out": [ALL], "allow_out": [OTHER, "example.com"]}, ["example.com"], True, False),
        ({"allow_out": [OTHER]}, ["*", f"!{OTHER}"], True, False),
        ({}, [], False, False),
        ({"allow_out": ["example.com"]}, ["*", f"!{PUBLIC}"], False, True),
        ({"deny_out": [PUBLIC]}, ["example.com"], False, False),
        ({"deny_out": [ALL], "allow_out": ["::/0"]}, ["*"], False, False),
        ({"deny_out": [ALL], "allow_out": [ALL, "::/0"]}, ["*"], True, True),
    ],
)
def test_public_hosts_are_open_within_the_rules_and_the_owners_list(rules, ceiling, named, other):
    assert reaches(rules, ceiling, "example.com", PUBLIC) == named
    assert reaches(rules, ceiling, OTHER, OTHER) == other


def test_rules_and_the_owners_list_hold_at_once(e2b_host, sandbox):
    with serving({"/": b"hello"}) as site:

        def fetched():
            return sandbox.commands.run(f"curl -sf http://host.hutch.internal:{site.server_port}; :").stdout

        assert fetched() == ""
        assert e2b_host.cli("e2b", "allow", site.authority).stdout == f"{site.authority}\n"
        assert fetched() == "hello"
        sandbox.update_network({"deny_out": [ALL]})
        assert fetched() == "" and sandbox.get_info().network["deny_out"] == [ALL]
        sandbox.update_network({})
        assert fetched() == "hello"


def test_a_sandbox_whose_rules_do_not_fit_the_owners_new_list_reaches_nothing(e2b_host):
    """No command runs here."""
    names = [f"{number}.example.com" for number in range(200)]
    e2b_host.client.serve_e2b(allow=["*.example.com"])
    with Sandbox.create(network={"deny_out": [ALL], "allow_out": names}) as long, Sandbox.create() as later:
        narrower = ["*.example.com:80", "*.example.com:443"]
        e2b_host.client.serve_e2b(allow=narrower)
        lists = [e2b_host.client.computer(each.sandbox_id).network.get().allow for each in (long, later)]
        assert lists == [[], narrower]


def test_a_host_that_died_while_it_narrowed_the_lists_finishes_that_once(own_host, monkeypatch):
    """No command runs here."""
    point_at(own_host, monkeypatch)
    own_host.client.serve_e2b(allow=["*.example.com"])
    name = Sandbox.create().sandbox_id
    own_host.kill()
    with contextlib.closing(sqlite3.connect(own_host.home / "ledger.db")) as db, db:  # Its first commit was made.
        db.execute("UPDATE meta SET value = ? WHERE key = 'e2b:allow'", (b'["api.example.com"]',))
        db.execute("INSERT INTO meta VALUES ('e2b:narrowing', 1)")
    own_host.start()
    own_host.client.serve_e2b()  # It waits for the narrowing.
    assert own_host.client.get(name).network.get().allow == ["api.example.com"]
    own_host.client.get(name).network.allow("own.example.com")
    own_host.restart()
    own_host.client.serve_e2b()
    assert own_host.client.get(name).network.get().allow == ["api.example.com", "own.example.com"]


def test_a_rule_sends_a_secret_that_the_sandbox_never_sees(e2b_host):
    value, literal = new_value(), new_value()
    secret = Secret.create("api-key", value, metadata={"of": "tests"}, randomized_placeholder=True)
    with secure_site(e2b_host) as site:
        e2b_host.client.serve_e2b(allow=[site.authority])

        def network(text):
            return {"rules": {site.host: [{"transform": {"headers": {"Authorization": text, "X-Plain": literal}}}]}}

        with pytest.raises(SandboxException, match="no secret's placeholder"):
            Sandbox.create(network=network(Secret.fill("api-key")))
        with Sandbox.create(network=network(f"Bearer {Secret.fill(secret)}")) as sandbox, sandbox.fork()[0] as fork:
            assert value not in sandbox.commands.run(f"env; curl -sSf {site.url}/echo").stdout
            assert (heard(site), heard(site, "X-Plain")) == (f"Bearer {value}", literal)
            assert literal not in repr([sandbox.get_info(), e2b_host.query("SELECT * FROM e2b_sandboxes")])
            assert Secret.update("api-key", "second").version == 2
            fork.commands.run(f"curl -sSf {site.url}")
            assert heard(site) == "Bearer second"
            sandbox.update_network({})
            sandbox.commands.run(f"curl -sSf --insecure {site.url}")  # Its TLS is now the site's own.
            assert heard(site) is None
    assert [(each.name, each.metadata) for each in Secret.list().next_items()] == [("api-key", {"of": "tests"})]
    assert [each.name for each in e2b_host.client.secrets.list()] == ["api-key"]
    assert Secret.destroy("api-key") and not Secret.exists("api-key")


def test_a_volume_is_shared_by_sandboxes_and_its_own_routes(e2b_host):
    volume, other = Volume.create("shared"), Volume.create("other")
    volume.make_dir("/a/b", force=True)
    volume.write_file("/a/b/é", "from outside")
    with Sandbox.create(volume_mounts={"/mnt/data": volume}) as sandbox:
        sandbox.commands.run("cd /mnt/data && tr a-z A-Z < a/b/é > a/upper")
    assert Volume.connect(volume.volume_id).read_file("/a/upper") == "FROM OUTSIDE"
    assert [entry.path for entry in volume.list("/a", depth=2)] == ["/a/b", "/a/b/é", "/a/upper"]
    assert volume.update_metadata("/a/upper", mode=0o600).mode == 0o600
    volume.remove("/a/b")
    with pytest.raises(NotFoundException):
        volume.read_file("/../../etc/passwd")
    assert ask("GET", "/volumecontent/shared/dir", {"Authorization": f"Bearer {other.token}"}).status_code == 401
    assert "shared" in e2b_host.cli("volume", "ls").stdout
    assert Volume.destroy("shared") and Volume.destroy("other") and not Volume.list()
    e2b_host.client.volumes.create("other")
    for name in ("other", "shared", "a%00%2Fb"):
        assert ask("GET", f"/volumecontent/{name}/dir", {"Authorization": f"Bearer {other.token}"}).status_code == 401
    assert Volume.connect("other").list("/") == [] and Volume.destroy("other")

"""The allow list's rules, on the decision functions alone. No socket is opened here."""

import asyncio
import socket
import threading
from ipaddress import ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hutch.contract.errors import InvalidRequestError
from hutch.host.network import route
from hutch.host.network.policy import Policy, address_of, destination

PUBLIC = "93.184.215.14"
NOT_PUBLIC = [
    "127.0.0.1", "127.9.9.9", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.169.254", "100.64.0.1",
    "100.100.100.200", "168.63.129.16", "192.0.0.192", "198.18.0.1", "224.0.0.1", "255.255.255.255",
    "::", "::1", "fe80::1", "fc00::1", "fd00:ec2::254", "fec0::1", "ff02::1", "::ffff:127.0.0.1", "::ffff:10.0.0.1",
    "::127.0.0.1", "64:ff9b::7f00:1", "64:ff9b:1::1", "2002:7f00:1::", "2001::1",
]  # fmt: skip


@pytest.mark.parametrize(
    ("entry", "authority", "allowed"),
    [
        ("example.com", "example.com:443", True),
        ("example.com", "EXAMPLE.com.:80", True),
        ("Example.COM.", "example.com:22", True),
        ("example.com", "www.example.com:443", False),
        ("example.com", "example.com.example.org:443", False),
        ("*.example.com", "a.example.com:443", True),
        ("*.example.com", "a.b.example.com:443", True),
        ("*.example.com", "example.com:443", False),
        ("*.example.com", "badexample.com:443", False),
        ("example.com:443", "example.com:443", True),
        ("example.com:443", "example.com:80", False),
        ("bücher.example", "xn--bcher-kva.example:443", True),
        ("*", "example.org:1", True),
        ("*:443", "example.org:22", False),
        ("10.0.0.0/8", "10.2.3.4:80", True),
        ("10.0.0.0/8:443", "10.2.3.4:80", False),
        ("10.0.0.0/8", "example.com:80", False),
        ("::1", "[0:0::1]:80", True),
        ("[::1]:81", "[::1]:80", False),
        ("127.0.0.1", "[::ffff:127.0.0.1]:80", True),
    ],
)
def test_a_host_must_be_on_the_list(entry, authority, allowed):
    assert (Policy([entry]).refuses_host(destination(authority, None)) is None) is allowed


def test_an_empty_list_allows_nothing():
    assert "not on this Computer's network allow list" in Policy([]).refuses_host(destination("example.com", 80))


@pytest.mark.parametrize("text", NOT_PUBLIC)
def test_an_address_that_is_not_public_must_be_listed_as_such(text):
    to, address = destination("example.com", 443), address_of(text)
    assert str(address) in Policy(["*", "example.com", "localhost"]).refuses_address(to, address)
    assert Policy(["example.com", text]).refuses_address(to, address) is None


@pytest.mark.parametrize("text", [PUBLIC, "2606:2800:21f:cb07::1", f"::ffff:{PUBLIC}", "64:ff9b::5db8:d70e"])
def test_a_public_address_needs_no_entry_of_its_own(text):
    assert Policy(["example.com"]).refuses_address(destination("example.com", 443), address_of(text)) is None


@pytest.mark.parametrize("entry", ["10.0.0.0/8", "127.0.0.0/8", "fc00::/7", "93.184.0.0/16", "2000::/3"])
def test_a_range_that_is_all_private_or_public_is_taken(entry):
    assert Policy([entry]).lists(entry.partition("/")[0])


def test_a_listed_address_opens_only_its_port():
    policy, address = Policy(["*", "127.0.0.1:8000"]), ip_address("127.0.0.1")
    assert policy.refuses_address(destination("example.com", 8000), address) is None
    assert "loopback" in policy.refuses_address(destination("example.com", 8001), address)


@pytest.mark.parametrize(
    "authority",
    ["", "2130706433:80", "0x7f.1:80", "127.1:80", "0177.0.0.1:80", "a@example.com:80", "example.com:0", "a b:80",
     "example.com:65536", "example.com", "[fe80::1%eth0]:80", "[example.com]:80", "a..b:80", "example.com\n:80"],
)  # fmt: skip
def test_a_destination_that_could_be_read_in_two_ways_is_malformed(authority):
    with pytest.raises(ValueError):  # noqa: PT011
        destination(authority, None)


@pytest.mark.parametrize(
    "entry", ["https://example.com", "example.com/simple", "*example.com", "a.*.com", "*.", "a,b", "10.0.0.1/8", " "]
)
def test_an_entry_that_means_nothing_is_refused_by_name(entry):
    with pytest.raises(InvalidRequestError, match="is not a host") as caught:
        Policy([entry])
    assert repr(entry) in caught.value.message


@pytest.mark.parametrize("entry", ["0.0.0.0/0", "0.0.0.0/0:443", "128.0.0.0/1", "10.0.0.0/7", "::/0", "f000::/4"])
def test_a_wide_range_does_not_open_the_hosts_side_by_the_way(entry):
    with pytest.raises(InvalidRequestError, match="would also open"):
        Policy([entry])


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text("ab1.*:[]/%é\0 ", max_size=12))
def test_any_entry_is_either_a_rule_or_an_invalid_request(entry):
    try:
        policy = Policy([entry])
    except InvalidRequestError:
        return
    assert policy.allow == [entry] and policy.without([entry]).allow == []


async def test_slow_look_ups_leave_the_hosts_threads_free(monkeypatch):
    answered = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: answered.wait(30) and [])
    waiting = asyncio.gather(*[asyncio.create_task(route.resolve("example.com")) for _ in range(64)])
    await asyncio.sleep(0)
    await asyncio.wait_for(asyncio.to_thread(answered.set), 20)
    assert await waiting == [[]] * 64


@pytest.fixture
def names(monkeypatch):
    """Stands in for the resolver. What was looked up is in `asked`."""

    class Names(dict):
        asked = []

    async def resolve(name):
        table.asked.append(name)
        return [ip_address(text) for text in table.get(name, ())]

    table = Names()
    monkeypatch.setattr(route, "resolve", resolve)
    return table


async def choose(allow, authority):
    return await route.choose(Policy(allow), destination(authority, 443), "https")


async def test_an_unlisted_name_is_not_looked_up(names):
    with pytest.raises(route.Refused):
        await choose(["example.com"], "secret.example.org")
    assert names.asked == []


async def test_only_addresses_that_passed_are_dialled(names):
    names["example.com"] = ["10.0.0.1", PUBLIC]
    assert (await choose(["example.com"], "example.com")).addresses == [ip_address(PUBLIC)]


async def test_a_name_for_a_private_address_is_refused_with_the_entry_that_it_needs(names):
    names["example.com"] = ["169.254.169.254"]
    with pytest.raises(route.Refused, match="link-local") as caught:
        await choose(["*"], "example.com")
    assert caught.value.entry == "169.254.169.254:443"


async def test_the_hosts_proxy_gets_a_name_only_if_every_address_passes(names, monkeypatch):
    monkeypatch.setenv("https_proxy", "proxy.example.com:3128")
    monkeypatch.setenv("no_proxy", "direct.example.com")
    names.update({"mixed.example.com": [PUBLIC, "10.0.0.1"], "direct.example.com": [PUBLIC]})
    with pytest.raises(route.Refused):
        await choose(["*"], "mixed.example.com")
    assert (await choose(["*"], "unknown.example.com")).upstream[:2] == ("proxy.example.com", 3128)
    assert (await choose(["*"], "direct.example.com")).upstream is None
    assert (await choose(["127.0.0.1"], "127.0.0.1")).upstream is None


async def test_a_proxy_that_cannot_be_used_is_not_gone_around_or_quoted(names, monkeypatch):
    monkeypatch.setenv("https_proxy", "socks5://me:hunter2@proxy.example.com")
    names["example.com"] = [PUBLIC]
    with pytest.raises(route.Declined, match="https_proxy") as caught:
        await choose(["*"], "example.com")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("no_proxy", "authority", "direct"),
    [
        ("example.org, 192.0.2.0/24", "192.0.2.7:80", True),
        ("192.0.2.9/24", "192.0.2.7:80", True),
        ("192.0.2.0/30,192.0.2.0/99", "192.0.2.7:80", False),
        ("192.0.2.0/24,2001:db8::/32", "[2001:db8::1]:80", True),
        ("2001:db8::1", "[2001:db8::1]:80", True),
        ("0.0.0.0/0", "example.com:80", False),
        ("192.0.2.0/24,.example.com", "www.example.com:80", True),
    ],
)
def test_the_hosts_no_proxy_may_hold_ranges(monkeypatch, no_proxy, authority, direct):
    monkeypatch.setenv("http_proxy", "http://proxy.example.com:3128")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert (route.upstream_for(destination(authority, None), "http") is None) == direct


@pytest.mark.parametrize(
    ("to", "entry", "lifting", "not_lifting"),
    [
        ("a.example.com:443", "a.example.com", ["*", "*.example.com"], ["example.com", "a.example.com:80"]),
        ("a.example.com:443", "10.1.2.3:443", ["* 10.0.0.0/8"], ["*", "a.example.com", "10.1.2.3"]),
        ("localhost:8000", "localhost:8000", ["localhost:8000"], ["*", "localhost:8001"]),
        ("[fd00::1]:80", "[fd00::1]:80", ["fd00::/8"], ["*"]),
    ],
)
def test_a_refusal_is_lifted_only_by_what_it_lacked(to, entry, lifting, not_lifting):
    for allow in lifting + not_lifting:
        assert Policy(allow.split()).has_lifted(destination(to, None), entry) == (allow in lifting)


@pytest.mark.parametrize(
    "authority",
    ["[" + ":" * 2**21, "".join(map(chr, range(0x4E00, 0x9F00))) * 100, "example.com" + "\xad" * 300],
    ids=["colons", "ideographs", "padded"],
)
def test_an_overlong_destination_is_refused_unread(authority):
    """Reading either of the first two would take hours."""
    with pytest.raises(ValueError):  # noqa: PT011
        destination(authority, 80)

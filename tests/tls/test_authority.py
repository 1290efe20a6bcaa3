"""A home's authorities, judged by OpenSSL at its strictest."""

import contextlib
import ssl
import stat
import subprocess
import sys
import time

import pytest

from hutch.contract import HostUnavailableError
from hutch.host.network.authority import Authorities
from hutch.host.network.certificates import Signer

DAY = 86_400


def shake_hands(server, root, name):
    """The server's certificate, if a client that trusts only `root` takes it for `name`."""
    trusting = ssl.create_default_context(cadata=root.decode())
    trusting.verify_flags |= ssl.VERIFY_X509_STRICT
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = trusting.wrap_bio(down, up, server_hostname=name), server.wrap_bio(up, down, server_side=True)
    for end in ends * 2:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    assert not down.pending, "a session ticket follows the handshake"
    return ends[0].getpeercert()


@pytest.mark.parametrize(
    ("signed", "asked"),
    [
        ("API.Example.com.", "api.example.com"),
        ("*.example.com", "a.example.com"),
        ("bücher.example.com", "bücher.example.com"),
        (f"{'a' * 63}.{'b' * 63}.example.com",) * 2,
        ("192.0.2.1", "192.0.2.1"),
        ("[2001:db8::1]", "2001:db8::1"),
    ],
)
def test_both_sign_for_names_wildcards_and_addresses(tmp_path, signed, asked):
    authorities = Authorities(tmp_path)
    for authority in (authorities.proxy, authorities.for_host([signed])):
        assert shake_hands(authority.context(signed), authority.certificate(), asked)
        with pytest.raises(ssl.SSLCertVerificationError):
            shake_hands(authority.context(signed), authority.certificate(), "example.org")


@pytest.mark.parametrize("name", ["", "a b", "a..b", "a.*.b", "*", "a\0b", "a" * 64, "a." * 130 + "a"])
def test_what_is_no_name_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match=r"name|label"):
        Authorities(tmp_path).proxy.context(name)


@pytest.mark.parametrize("name", ["example.org", "bank.dev", "192.0.2.2", "2001:db8::1"])
def test_the_root_that_people_trust_holds_for_no_other_name_even_with_its_key(tmp_path, name):
    own = Authorities(tmp_path).for_host(["dev", "*.example.com", "192.0.2.1"])
    for good in ("dev", "a.b.example.com", "192.0.2.1", "a.localhost"):
        assert shake_hands(own.context(good), own.certificate(), good)
    with pytest.raises(ValueError, match="not one of this host's names"):
        own.context(name)
    signer = Signer((tmp_path / "host-ca.key").read_bytes(), b"", "host", None, time.time())
    (tmp_path / "leaf").write_bytes(signer.leaf([name], time.time()))
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(tmp_path / "leaf")
    with pytest.raises(ssl.SSLCertVerificationError, match="subtree violation"):
        shake_hands(server, own.certificate(), name)


def test_a_trusted_copy_outlasts_restarts_new_names_and_the_loss_of_the_root(tmp_path):
    first = Authorities(tmp_path).for_host([]).certificate()
    assert Authorities(tmp_path).for_host([]).certificate() == first
    assert stat.S_IMODE((tmp_path / "host-ca.key").stat().st_mode) == 0o600
    wider = Authorities(tmp_path).for_host(["example.com"])
    assert wider.certificate_file().read_bytes() == wider.certificate() != first
    assert shake_hands(wider.context("localhost"), first, "localhost")
    wider.certificate_file().write_text("torn")
    assert shake_hands(Authorities(tmp_path).for_host([]).context("localhost"), first, "localhost")


def test_a_key_cut_short_by_a_crash_is_passed_over_and_a_damaged_one_is_not_replaced(tmp_path):
    (tmp_path / "proxy-ca.key.partial").write_text("-----BEGIN")
    Authorities(tmp_path).proxy.certificate()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["proxy-ca.key", "proxy-ca.pem"]
    (tmp_path / "proxy-ca.key").write_text("damaged")
    with pytest.raises(HostUnavailableError, match=r"proxy-ca\.key is damaged"):
        Authorities(tmp_path).proxy.certificate()
    assert (tmp_path / "proxy-ca.key").read_text() == "damaged"


def test_leaves_are_kept_renewed_and_bounded(tmp_path):
    now = time.time() - 40 * DAY
    proxy = Authorities(tmp_path, lambda: now).proxy
    old = proxy.context("example.com")
    assert proxy.context("example.com") is old
    now += 40 * DAY
    with pytest.raises(ssl.SSLCertVerificationError, match="expired"):
        shake_hands(old, proxy.certificate(), "example.com")
    assert shake_hands(new := proxy.context("example.com"), proxy.certificate(), "example.com")
    for number in range(256):
        proxy.context(f"{number}.example.com")
    assert proxy.context("example.com") is not new


def test_a_host_that_uses_none_makes_and_imports_nothing(tmp_path):
    program = "import hutch, sys; hutch.Host(sys.argv[1], listen='auto').close(); print('cryptography' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True) == "False\n"
    assert not list(tmp_path.glob("*-ca.*"))

"""Chaining to the host's own proxy. The resolver is a stand-in that knows no name, so only the mock can be dialled."""

import ssl
import subprocess

import pytest
from needs import needs
from network.website import raw, serving

import hutch
from hutch.host.network import route


def trusted_certificate(folder, monkeypatch):
    needs("openssl")
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split()], cwd=folder, check=True, capture_output=True)
    monkeypatch.setattr(route, "_tls_context", lambda: ssl.create_default_context(cafile=folder / "cert"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert", folder / "key")
    return context


@pytest.fixture(params=["http", "https"])
def upstream(request, folder, monkeypatch):
    async def resolve(_):
        return []

    monkeypatch.setattr(route, "resolve", resolve)
    tls = trusted_certificate(folder, monkeypatch) if request.param == "https" else None
    with serving({"http://example.com/a": b"plain ", "example.com:80": b"", "/": b"tunnelled"}, tls) as proxy:
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"{request.param}://me:p%40ss@{proxy.authority}")
        yield proxy


async def test_requests_go_on_through_the_hosts_own_proxy(upstream, folder):
    needs("bwrap", "curl")
    async with hutch.AsyncHost(folder / "home") as host, host.computer(network={"allow": ["example.com"]}) as computer:

        async def said(command):
            return (await computer.bash(command, timeout_ms=60_000)).output.stdout

        assert await said("curl -sSf http://example.com/a; curl -sSfp http://example.com/") == "plain tunnelled"
        assert "answered 407" in await said(raw(r"CONNECT example.com:81 HTTP/1.0\r\n\r\n"))
        assert " 403 " in await said(raw(r"CONNECT example.org:80 HTTP/1.0\r\n\r\n"))
        assert "me:" not in await said("env")
        assert "Hutch: a TRACE" in await said("curl -sS -X TRACE -H 'Max-Forwards: 0' http://example.com/a")
    sent = [(method, headers["Proxy-Authorization"]) for method, _, headers in upstream.requests]
    secret = "Basic bWU6cEBzcw=="
    assert sent == [("GET", secret), ("CONNECT", secret), ("GET", None), ("CONNECT", secret)]

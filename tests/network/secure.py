"""Servers with TLS on loopback, whose authority the host trusts and no Computer does."""

import contextlib
import json
import os

from hosts import Host, scratch
from network.website import serving

from hutch.host.network.authority import Authorities
from hutch.host.network.route import HOST_NAME


@contextlib.contextmanager
def trusting_host(**options):
    """A host whose `outside` signs the servers' certificates."""
    with scratch() as folder:
        outside = Authorities(folder).for_host([HOST_NAME])
        with Host(env={"SSL_CERT_FILE": str(outside.certificate_file())}, **options) as host:
            host.outside = outside
            yield host


def echo(handler):
    handler.answer(200, json.dumps(dict(handler.headers)).encode())


@contextlib.contextmanager
def secure_site(host, pages=None, names=(HOST_NAME, "127.0.0.1")):
    """A Computer calls it `host`, at `url`, and needs `authority` on its list."""
    with serving({"/": b"hello", "/echo": echo, **(pages or {})}, host.outside.context(*names)) as site:
        site.handle_error = lambda *_: None  # Such as a connection that the proxy has cut.
        site.host = f"{HOST_NAME}:{site.server_port}"
        site.url = f"https://{site.host}"
        yield site


def heard(site, header="Authorization"):
    """In the last request."""
    return site.requests[-1][2][header]


def new_value():
    return f"sk-{os.urandom(20).hex()}"


@contextlib.contextmanager
def with_secret(host, site, *others, headers=None, **plan):
    """A Computer with the secret `KEY` for `site`, which can reach the `others` too. Yields it and the value."""
    value = new_value()
    host.client.secrets.set("KEY", value, hosts=[site.host], **({"headers": headers} if headers else {}))
    allow = [one.authority for one in (site, *others)]
    with host.client.computer(secrets=["KEY"], network={"allow": allow}, **plan) as computer:
        yield computer, value

"""Pointing E2B's SDKs, and plain requests, at a test's host."""

import os
import ssl
from pathlib import Path

import httpx
from builds.contexts import base_layer
from hosts import scratch
from images.samples import layout
from needs import lacking


def point_at(host, monkeypatch):
    """Its sandboxes can reach nothing until a test allows a server of its own."""
    access = host.client.serve_e2b(allow=[])
    for name in [name for name in os.environ if name.startswith("E2B_")]:
        monkeypatch.delenv(name)
    for name, value in access.env.items():
        monkeypatch.setenv(name, value)
    return access


def add_pocket(host):
    """Every build starts from this image, so none pulls one."""
    with scratch() as place:
        layout(place / "pocket", base_layer(), Env=["PATH=/usr/local/bin:/bin"])
        host.client.images.import_(place / "pocket", name="pocket")


def ask(method, path, headers=None, **options):
    return httpx.request(method, os.environ["E2B_API_URL"] + path, headers=headers, timeout=60, verify=False, **options)


def key():
    return {"X-API-KEY": os.environ["E2B_API_KEY"]}


def visit(access, name, path="/", headers=None):
    """GET https://`name``path`, as where names under localhost resolve."""
    with httpx.Client(verify=ssl.create_default_context(cadata=access.authority), timeout=60) as client:
        url, headers = access.env["E2B_API_URL"].replace("http", "https") + path, {"Host": name, **(headers or {})}
        return client.get(url, headers=headers, extensions={"sni_hostname": name.partition(":")[0]})


def cached(name):
    """A folder of packages that scripts/test has installed."""
    if not (folder := Path(f"/var/tmp/hutch-test-cache-{os.geteuid()}/{name}")).exists():
        lacking(f"{folder} is missing")
    return folder

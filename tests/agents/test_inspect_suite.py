"""Inspect's own checks of a sandbox provider."""

import pytest
from images import samples
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from hutch.backends import ids
from hutch.integrations.inspect import HutchSandboxEnvironment

MAKE_A_USER = ("test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user")


@pytest.fixture(scope="module")
def debian(host):
    host.client.images.import_(samples.debian(), name="inspected")
    yield "inspected"
    host.client.images.delete("inspected")


@pytest.fixture
def image(request):
    if request.node.originalname not in MAKE_A_USER:
        return "host"
    if not ids.has_subordinates():
        request.applymarker(pytest.mark.xfail(reason="with no subordinate ids, a Computer has one user", strict=True))
        return "host"
    return request.getfixturevalue("debian")


@pytest.fixture
async def sandbox_env(host, image, monkeypatch):
    monkeypatch.setenv("HUTCH_HOME", str(host.home))
    environments = await HutchSandboxEnvironment.sample_init("self-check", image, {})
    yield environments["default"]
    await HutchSandboxEnvironment.sample_cleanup("self-check", image, environments, False)

"""Inspect's own checks of a sandbox provider."""

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from hutch.integrations.inspect import HutchSandboxEnvironment

ONE_USER = "the `host` image has one user, and no adduser"
EXPECTED_FAILURES = dict.fromkeys(["test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"], ONE_USER)


@pytest.fixture
async def sandbox_env(request, host, monkeypatch):
    if reason := EXPECTED_FAILURES.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    monkeypatch.setenv("HUTCH_HOME", str(host.home))
    environments = await HutchSandboxEnvironment.sample_init("self-check", None, {})
    yield environments["default"]
    await HutchSandboxEnvironment.sample_cleanup("self-check", None, environments, False)

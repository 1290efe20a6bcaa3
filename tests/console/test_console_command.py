"""`hutch ui`."""

import contextlib
import signal
import subprocess
from pathlib import Path
from urllib.parse import urlparse

import pytest
from hosts import eventually
from playwright.sync_api import expect


@contextlib.contextmanager
def ui(host, *arguments, **env):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": host.env | env}
    with subprocess.Popen(host.command("ui", *arguments), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def token_printed_by(process):
    return process.stdout.readline().strip().partition("/#token=")[2]


def test_the_browser_is_signed_in_by_a_private_page_until_ctrl_c(page, host, folder):
    program, record = folder / "browser", folder / "arguments"
    program.write_text(f'#!/bin/sh\necho "$@" > {record}\n')
    program.chmod(0o755)
    with ui(host, BROWSER=str(program)) as process:
        argument = eventually(lambda: record.exists() and record.read_text().strip())
        launcher = Path(urlparse(argument).path)
        assert launcher.parent.stat().st_mode & 0o777 == 0o700
        page.goto(argument)
        expect(page.get_by_role("heading", name="All Computers")).to_be_visible()
        token = page.evaluate("sessionStorage.getItem('hutch.token')")
        assert page.url == f"{host.url}/"
        process.send_signal(signal.SIGINT)
        assert token not in argument + "".join(process.communicate(timeout=60))
    assert process.returncode == 0 and not launcher.exists()
    expect(page.get_by_role("heading", name="Sign in to Hutch")).to_be_visible()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_printed_link_reaches_the_named_computers_until_the_command_ends(host, computer, number):
    with host.client.computer(), ui(host, "--no-open", "-c", computer.name) as process:
        token = token_printed_by(process)
        assert [it["name"] for it in host.http("GET", "/v1/computers", token=token)[1]["computers"]] == [computer.name]
        process.send_signal(number)
        process.wait(60)
    assert host.http("GET", "/v1/computers", token=token)[0] == 401


def test_it_ends_with_its_token(host):
    done = host.cli("ui", "--no-open", "--ttl", 1, env={"HUTCH_URL": f"{host.url}/", "HUTCH_TOKEN": host.token})
    assert done.returncode == 0 and "has expired" in done.stderr
    assert done.stdout.startswith(f"{host.url}/#token=hutch_") and host.token not in done.stdout


def test_a_token_that_cannot_make_another_is_not_put_in_a_link(host):
    token = host.client.tokens.create("console-limited", computers=["none"], ttl_ms=120_000).token
    done = host.cli("ui", "--no-open", env={"HUTCH_URL": host.url, "HUTCH_TOKEN": token})
    host.client.tokens.revoke("console-limited")
    assert (done.returncode, done.stdout) == (1, "")
    assert f"Open {host.url}/ and paste it" in done.stderr


def test_it_does_not_start_a_stopped_host_and_its_token_opens_no_later_one(own_host):
    with ui(own_host, "--no-open") as process:
        token = token_printed_by(process)
        own_host.kill(signal.SIGTERM)
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
    own_host.start()
    eventually(lambda: own_host.http("GET", "/v1/computers", token=token)[0] == 401)


def test_its_token_goes_when_it_is_killed(host):
    with ui(host, "--no-open") as process:
        token = token_printed_by(process)
        assert host.http("GET", "/v1/computers", token=token)[0] == 200
        process.kill()
    eventually(lambda: host.http("GET", "/v1/computers", token=token)[0] == 401)

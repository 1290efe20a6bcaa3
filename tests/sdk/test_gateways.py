"""How long a client goes on trying, behind a gateway that is slow to fail."""

import itertools
import time

import pytest
from network.website import serving

import hutch
from hutch.contract import HostUnavailableError

COMMAND = "/v1/computers/a/bash"
PATIENCE = 0.5


@pytest.fixture
def gateway(monkeypatch):
    monkeypatch.setattr("hutch.client.remote._LONG_TRY_SECONDS", 0.05)
    monkeypatch.setattr("network.website._Handler.do_POST", post)
    with serving({"/v1/computers/a": b'{"name": "a", "state": "awake", "plan": {}, "createdAt": 0}'}) as server:
        yield server


def post(handler):
    handler.rfile.read(int(handler.headers["Content-Length"]))
    handler.do_GET()


def slowly(status, times=30):
    """After so many times it gives an error that ends the tries."""
    count = itertools.count()

    def page(handler):
        if next(count) >= times:
            return handler.answer(404, b'{"error": {"code": "not_found", "message": "the host was reached"}}')
        time.sleep(PATIENCE / 4)
        return handler.answer(status, b"slow")

    return page


def call(gateway, operation, **asked):
    with hutch.connect(gateway.url, "token", retry_seconds=PATIENCE) as client:
        client.get("a").call(operation, asked)


@pytest.mark.parametrize("status", [502, 503, 504])
def test_with_no_host_behind_it_the_client_gives_up(gateway, status):
    gateway.pages |= dict.fromkeys([COMMAND, "/v1/host"], slowly(status))
    with pytest.raises(HostUnavailableError, match=f"did not answer.*HTTP {status}"):
        call(gateway, "bash", command="sleep 999")


def test_work_that_outlasts_the_gateway_every_time_is_given_up(gateway):
    gateway.pages |= {"/v1/computers/a/ports.list": slowly(504), "/v1/host": b"{}"}
    with pytest.raises(HostUnavailableError, match="did not answer"):
        call(gateway, "ports.list")


@pytest.mark.parametrize("status", [502, 504])
def test_a_long_command_outlasts_restarts_and_the_gateways_own_limit(gateway, status):
    gateway.pages |= {COMMAND: slowly(status, times=8), "/v1/host": b"{}"}
    with pytest.raises(hutch.HutchError, match="the host was reached"):
        call(gateway, "bash", command="sleep 999")

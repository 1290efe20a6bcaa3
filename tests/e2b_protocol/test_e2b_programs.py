"""Whole programs under `hutch e2b run`, on each SDK."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from e2b_protocol.pointing import cached
from hosts import Host
from needs import needs

PROGRAMS = Path(__file__).parent / "programs"


def run(host, *command, program, **env):
    done = host.cli("e2b", "run", "--", *command, input=(PROGRAMS / program).read_text(), env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("packages", "versions"), [("e2b-2.20", "2.20.3 2.6.0"), ("e2b-2.31", "2.31.0 2.8.1"), (None, "2.68.0 2.11.15")]
)
def test_each_python_sdk(e2b_host, packages, versions):
    """The two old interpreter packages speak only TLS."""
    path = str(cached(packages)) if packages else ""
    assert run(e2b_host, sys.executable, "-", program="tour.py", PYTHONPATH=path) == f"{versions}\n"


def test_the_javascript_sdk(e2b_host):
    needs("node")
    assert run(e2b_host, "node", "-", program="tour.cjs", NODE_PATH=f"{cached('e2b-js-2.52')}/node_modules") == "done\n"


def test_smolagents(e2b_host):
    env = {"PYTHONPATH": str(cached("e2b-smolagents")), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    assert run(e2b_host, sys.executable, "-", program="agent.py", **env).endswith("answer: 42\n")


def test_run_and_env_start_a_host_whose_address_and_key_last():
    host = Host()
    show = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ))); raise SystemExit(7)"]
    with host.unstarted():
        try:
            done = host.cli("e2b", "run", *show, env={"E2B_DEBUG": "true", "E2B_API_KEY": "e2b_of_the_cloud"})
            host.cli("stop")
            exports = host.cli("e2b", "env").stdout
            assert host.cli("e2b", "run", "--", "no-such-program").returncode == 127
            assert host.cli("e2b", "allow").stdout == "*\n"
        finally:
            host.cli("stop")
    given = {name: value for name, value in json.loads(done.stdout).items() if name.startswith("E2B_")}
    assert done.returncode == 7 and "E2B_DEBUG" not in given and given["E2B_API_KEY"] != "e2b_of_the_cloud"
    evaluated = subprocess.run(["sh", "-c", f"{exports}\nenv"], env={}, capture_output=True, text=True).stdout
    assert {f"{name}={value}" for name, value in given.items()} <= set(evaluated.splitlines())

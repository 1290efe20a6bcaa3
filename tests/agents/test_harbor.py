"""`harbor run` on tasks written for Docker. Harbor's oracle agent runs each one's solution."""

import http.server
import json
import re
import threading

import pytest
from docker_tasks import EVALS, import_image, run_apart, write
from needs import needs_root

from hutch.backends import ids
from hutch.integrations._projects import ProjectOptions


def task(name, solution, test, config="", **environment):
    score = f"if ({test}) >&2; then echo 1; else echo 0; fi > /logs/verifier/reward.txt"
    files = {"instruction.md": "Do it.", "task.toml": config, "solution/solve.sh": f"#!/bin/sh\n{solution}"}
    files |= {"tests/test.sh": f"#!/bin/sh\n{score}"} | {f"environment/{key}": it for key, it in environment.items()}
    return {f"tasks/{name}/{path}": text for path, text in files.items()}


BUILT = task(
    "built", "echo é > answer; killall sleep; (while :; do sleep 1; done; : lives) &",
    'test "$(cat /app/answer /tmp/given /tmp/entered)" = "é\ngiven\nentered" && ps | grep -q "[s]olve.sh"',
    given="given\n", entry='echo entered > /tmp/entered; exec "$@"',
    Dockerfile='FROM $IMAGE\nWORKDIR /app\nCOPY given entry /tmp/\nENTRYPOINT ["sh", "/tmp/entry"]',
)  # fmt: skip
LATE = task(
    "late", "sleep 100", "! ps | grep -q '[s]leep 100'", "[agent]\ntimeout_sec = 1", Dockerfile="FROM $IMAGE"
)  # fmt: skip
WRONG = task("wrong", "true", "test -e /answer", Dockerfile="FROM $IMAGE")
BROKEN = task(
    "broken", "while ps | grep -q '[n]o-entry'; do :; done", "true",
    Dockerfile='FROM $IMAGE\nENTRYPOINT ["sh", "/no-entry"]',
)  # fmt: skip
USERS = task(
    "users", "whoami > /tmp/who; cat /secret >> /tmp/who", 'test "$(cat /tmp/who)" = ada', '[agent]\nuser = "ada"',
    Dockerfile="FROM $IMAGE\nRUN echo ada:x:1000:1000::/:/bin/sh >> /etc/passwd; echo s > /secret; chmod 600 /secret",
)  # fmt: skip
COMPOSE = """
services:
  main:
    depends_on: {web: {condition: service_healthy}}
  web:
    image: $IMAGE
    command: sh -c "mkdir /www; echo served > /www/page; httpd -f -p 80 -h /www"
    ports: ["80:80"]
    healthcheck: {test: "wget -q -O- localhost/page", interval: 100ms, retries: 600}
"""
SIDECAR = """
artifacts = [{source = "/collected", service = "web"}]
[[verifier.collect]]
command = "cp /www/page /collected"
service = "web"
"""
SERVICES = task(
    "services", "wget -q -O /got web/page", "grep served /got", SIDECAR, Dockerfile="FROM $IMAGE",
    **{"docker-compose.yaml": COMPOSE},
)  # fmt: skip
PREBUILT = """
[environment]
docker_image = "$IMAGE"
workdir = "/work"
memory_mb = 300
env = {WORD = "costs $5"}
[verifier]
network_mode = "allowlist"
allowed_hosts = ["127.0.0.1"]
"""


def run_harbor(host, folder, *options):
    """The result of each task, by its name."""
    env = ["--env", "hutch.integrations.harbor:HutchEnvironment"]
    run_apart(host, folder, EVALS / "bin/harbor", "run", "-p", "tasks", "-a", "oracle", "-qy", *env, *options)
    results = [json.loads(path.read_text()) for path in folder.glob("jobs/*/*/result.json")]
    return {result["task_name"]: result for result in results}


def reward(result):
    assert result["verifier_result"], result["exception_info"]
    return result["verifier_result"]["rewards"]["reward"]


def refusal(result):
    assert not result["verifier_result"]
    return result["exception_info"]["exception_message"]


@pytest.fixture
def site(own_host):
    """Its one page says `public`. Asked for /outage, it first kills the sidecar of the task `lost`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            for info in own_host.client.computers() if self.path == "/outage" else ():
                if info.plan.labels.get("harbor-session", "").startswith("lost") and info.plan.service.name == "web":
                    own_host.kill_guest(info.name)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"public ")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.timeout(400)
def test_tasks_are_scored_as_under_docker_and_nothing_is_left(own_host, folder, site):
    fetch = f"wget -q -O- http://host.hutch.internal:{site}"
    prebuilt = task(
        "prebuilt", f'{{ {fetch}; cat loose; echo "$WORD"; }} > got',
        f"test \"$(cat /work/got)\" = 'public loose costs $5' && ! {fetch} && grep 307200 /proc/meminfo",
        PREBUILT, loose="loose ",
    )  # fmt: skip
    lost = task("lost", f"{fetch}/outage", "true", Dockerfile="FROM $IMAGE", **{"docker-compose.yaml": COMPOSE})
    users = {"users": 1} if ids.has_subordinates() else {}
    write(folder, BUILT | BROKEN | LATE | SERVICES | prebuilt | lost | (USERS if users else {}))
    import_image(own_host)
    results = run_harbor(own_host, folder, "--ek", f"allow=localhost:{site}")

    assert "web lost its processes" in refusal(results.pop("lost"))
    assert re.search("main exited with 2.*/no-entry", refusal(results.pop("broken")))
    rewards = {name: reward(result) for name, result in results.items()}
    assert rewards == {"built": 1, "late": 1, "services": 1, "prebuilt": 1} | users
    assert results["late"]["exception_info"]["exception_type"] == "AgentTimeoutError"
    assert [path.read_text() for path in folder.glob("jobs/*/services*/artifacts/**/collected")] == ["served\n"]
    assert own_host.client.computers() == []


@pytest.mark.timeout(400)
def test_a_task_with_other_users_is_refused_where_they_are_faked(ordinary_host, folder):
    needs_root("to run a host that has no subordinate ids")
    added = task("added", "echo bob:x:1001:1001::/:/bin/sh >> /etc/passwd", "true", Dockerfile="FROM $IMAGE")
    write(folder, USERS | WRONG | added)
    import_image(ordinary_host)
    results = run_harbor(ordinary_host, folder)
    assert reward(results["wrong"]) == 0
    for name, user in (("users", "ada"), ("added", "bob")):
        assert re.search(f"user {user}.*subordinate ids.*VM.*HUTCH_EVAL_FAKE_USERS", refusal(results[name]))


def test_a_tasks_allow_list_gets_nothing_that_the_callers_lacks():
    public, narrow = ProjectOptions(allow="*"), ProjectOptions(allow="*.example.com, 10.1.0.0/16")
    assert public.narrowed_to(["example.com", "localhost", "127.0.0.1", "::1"]) == ["example.com"]
    assert narrow.narrowed_to(["a.example.com", "10.1.2.0/24"]) == ["a.example.com", "10.1.2.0/24"]
    assert narrow.narrowed_to(["0.0.0.0/0"]) == narrow.allow
    beyond = {"10.0.0.0/8": public, "fe80::1": public, "host.hutch.internal": public, "example.org": narrow}
    excepting = ProjectOptions(allow="*, !ads.example.com, !8.8.8.0/24")
    assert excepting.narrowed_to(["*.example.com"]) == ["*.example.com", "!ads.example.com", "!8.8.8.0/24"]
    beyond |= {"ads.example.com": excepting, "ADS.example.com.": excepting, "8.8.0.0/16": excepting}
    for host, options in (beyond | {"10.2.0.1": narrow, "*.com": narrow, "192.88.99.1": public}).items():
        with pytest.raises(ValueError, match="HUTCH_EVAL_ALLOW"):
            options.narrowed_to([host])

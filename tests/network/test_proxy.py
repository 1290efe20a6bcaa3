"""The proxy, with real programs in real sandboxes. Every server is on loopback, and no other name is looked up."""

import hashlib
import io
import json
import random
import subprocess
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from hosts import eventually, run
from needs import lacking, needs
from network.website import get, raw, serving

from hutch.contract import InvalidRequestError


@pytest.fixture
def site():
    with serving({"/": b"hello"}) as running:
        yield running


@pytest.fixture
def online(client, site):
    needs("curl")
    with client.computer(network={"allow": [site.authority]}) as computer:
        yield computer


def wheel():
    files = {
        "tiny.py": "WORD = 'installed'",
        "tiny-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n",
        "tiny-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "tiny-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


def test_pip_installs_from_a_listed_index_and_is_told_why_not_from_another(ordinary_host, site):
    name = "tiny-1-py3-none-any.whl"
    site.pages |= {"/simple/tiny/": f'<a href="/{name}">{name}</a>'.encode(), f"/{name}": wheel()}
    with ordinary_host.client.computer(network={"allow": [site.authority]}) as computer:
        if computer.bash("python3 -c 'import pip'").status != "succeeded":
            lacking("not installed in /usr: python3-pip")
        pip = "python3 -m pip install -q --disable-pip-version-check --retries 0 --target . tiny --index-url"
        refused = computer.bash(f"{pip} https://unlisted.example.com/simple", timeout_ms=120_000)
        assert "unlisted.example.com:443 is not on this Computer's network allow list" in refused.output.stderr
        used = f"{pip} {site.url}/simple && python3 -c 'import tiny; print(tiny.WORD)'"
        assert run(computer, used) == "installed\n"


def test_git_clones(online, site, folder):
    needs("git")
    script = "git init -q && echo text > a && git add a && git -c user.name=a -c user.email=a@example.com commit -qm a"
    subprocess.run(f"{script} && git update-server-info", shell=True, cwd=folder, check=True)
    site.pages |= {f"/{path.relative_to(folder)}": path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert run(online, f"git clone -q {site.url}/.git clone && cat clone/a") == "text\n"


@pytest.mark.parametrize(
    ("program", "command"),
    [
        ("npm", "npm view --no-update-notifier --registry URL tiny version"),
        (
            "/usr/lib/apt/apt-helper",
            "/usr/lib/apt/apt-helper -o APT::Sandbox::User=root download-file URL/tiny a; cat a",
        ),
    ],
)
def test_package_managers_need_no_set_up(online, site, program, command):
    if online.bash(f"command -v {program}").status != "succeeded":
        pytest.skip(f"{program} is not in /usr")
    listing = {"name": "tiny", "dist-tags": {"latest": "1.2.3"}, "versions": {"1.2.3": {"version": "1.2.3"}}}
    site.pages["/tiny"] = json.dumps(listing).encode()
    assert "1.2.3" in run(online, command.replace("URL", site.url))


@pytest.mark.parametrize("way", ["", "--proxytunnel"])
def test_large_bodies_arrive_whole_in_both_directions(online, site, way):
    site.pages["/big"] = data = random.Random(1).randbytes(5_000_000)
    said = run(online, f"curl -sSf {way} {site.url}/big | curl -sSf {way} --data-binary @- {site.url} | sha256sum")
    assert said.split()[0] == hashlib.sha256(data).hexdigest()


def test_more_connections_than_are_carried_at_once_all_get_through(online, site):
    site.socket.listen(512)
    assert run(online, f"curl -sSfZ --parallel-immediate --parallel-max 300 '{site.url}/?[1-400]'") == "hello" * 400


def test_each_request_on_a_connection_is_judged_and_gets_the_host_of_its_url(online, site):
    with serving({}) as other:
        first = rf"GET {site.url} HTTP/1.1\r\nHost: fronted.example.com\r\nProxy-Authorization: x\r\n\r\n"
        said = run(online, raw(first + rf"GET {other.url}/ HTTP/1.1\r\nHost: {site.authority}\r\n\r\n"))
    assert "helloHTTP/1.1 403 " in said and other.requests == []
    ((_, path, headers),) = site.requests
    assert (path, headers["Host"], headers["Proxy-Authorization"]) == ("/", site.authority, None)


@pytest.mark.parametrize(
    "request_", [r"nonsense\r\n\r\n", r"GET / HTTP/1.0\r\n\r\n", r"CONNECT a HTTP/1.0\r\n\r\n", r"GET /%0200000d"]
)
def test_a_malformed_request_is_a_400(online, request_):
    assert run(online, raw(request_)).startswith("HTTP/1.1 400 Hutch: ")


def test_a_wildcard_does_not_open_loopback(online, site):
    online.network.set([f"*:{site.server_port}"])
    for host in ("127.0.0.1", "localhost", "[::ffff:127.0.0.1]"):
        assert "is a loopback address" in run(online, get(f"http://{host}:{site.server_port}/"))
    assert site.requests == []
    online.network.set([f"localhost:{site.server_port}"])
    assert run(online, f"curl -sSf http://localhost:{site.server_port}") == "hello"


def test_a_server_that_is_down_or_breaks_off_is_not_taken_for_an_answer(online, site):
    def half(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n")
        handler.close_connection = True

    site.pages |= {"/half": half, "/none": lambda handler: setattr(handler, "close_connection", True)}
    assert online.bash(f"curl -sS {site.url}/half").output.exit_code == 18
    assert " 502 Hutch: the server broke off" in run(online, get(f"{site.url}/none"))
    site.shutdown()
    site.server_close()
    assert f" 502 Hutch: cannot connect to {site.authority} (refused)" in run(online, get(site.url))


@pytest.mark.parametrize("way", ["", "--proxytunnel"])
def test_removing_an_entry_closes_its_connections(online, site, way):
    finished = threading.Event()
    site.pages["/slow"] = lambda _: finished.wait(60)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(online.bash, f"curl -sS {way} {site.url}/slow", timeout_ms=60_000)
        eventually(lambda: site.requests)
        online.network.remove(site.authority)
        assert waiting.result().output.exit_code == 52
    finished.set()


def test_the_proxy_and_a_changed_list_come_back_after_the_host_is_killed(own_host, site):
    computer = own_host.client.computer("a")
    computer.network.allow(site.authority)
    # `go` is made inside: an overlay does not see a name that is added beneath it.
    run(computer, f": > go; (until [ -s go ]; do sleep 0.02; done; touch asked; {get(site.url)}) > answer 2>&1 &")
    own_host.kill()
    (workspace,) = own_host.home.glob("store/disks/*/container/files/workspace")
    (workspace / "go").write_text("now")
    eventually((workspace / "asked").exists)
    own_host.start()
    eventually(lambda: (workspace / "answer").read_text().endswith("hello"))
    assert computer.network.get().allow == [site.authority]


def test_a_bad_entry_changes_nothing(client, online, site):
    with pytest.raises(InvalidRequestError, match="no scheme or path"):
        online.network.allow("example.com", "https://example.org")
    with pytest.raises(InvalidRequestError, match="no scheme or path"):
        client.computer(network={"allow": ["https://example.org"]})
    assert online.network.get().allow == [site.authority]


def test_a_fork_of_a_computer_that_was_cut_off_is_cut_off(online):
    online.network.set([])
    with online.snapshots.fork() as fork:
        assert fork.network.get().allow == []


def test_a_limited_token_cannot_widen_the_list(host, computer):
    token = host.client.tokens.create(computer.name, computers=[computer.name]).token
    path = f"/v1/computers/{computer.name}/network"
    assert host.http("POST", f"{path}.update", {"add": ["*"]}, token=token)[0] == 403
    assert host.http("POST", f"{path}.get", {}, token=token) == (200, {"allow": [], "refused": [], "rules": {}})


def test_the_command_line(host, computer):
    name = computer.name
    assert host.cli("network", "allow", name, "example.com", "Example.com", "*.example.org").returncode == 0
    assert host.cli("network", "remove", name, "EXAMPLE.com").stdout == f"{name} may reach: *.example.org\n"
    run(computer, get("http://unlisted.example.com"))
    listed = host.cli("network", "ls", name).stdout
    assert "*.example.org" in listed and "unlisted.example.com" in listed
    assert host.cli("network", "set", name).stdout == f"{name} may reach: nothing\n"
    assert json.loads(host.cli("network", "ls", name, "--json").stdout)["allow"] == []


def test_headers_that_connection_names_stay_behind_both_ways(online, site):
    head = b"HTTP/1.1 200 OK\r\nConnection: x-back, Content-Length\r\nX-Back: 1\r\nX-End: 2\r\nContent-Length: 2\r\n"
    site.pages["/hop"] = lambda handler: handler.wfile.write(head + b"\r\nhi")
    said = run(online, f"curl -sSi -H 'Connection: a, X-Hop' -H 'X-Hop: 1' -H 'X-End: 2' {site.url}/hop")
    assert "X-Back" not in said and "X-End: 2" in said and said.endswith("\r\n\r\nhi")
    assert [site.requests[0][2][name] for name in ("X-Hop", "X-End")] == [None, "2"]
    assert run(online, f"curl -sS -H 'Connection: Content-Length' -d body {site.url}/") == "body"


def test_a_header_that_is_slow_to_refuse_is_refused_at_once(online, site):
    """With no guard it would hold the host for minutes, and the command would time out."""
    assert " 400 " in run(online, raw(rf"GET {site.url}/ HTTP/1.1\r\nHost: x\r\nA:%120000s\0\r\n\r\n"))

"""A host that speaks TLS, reached by the SDK, the command line and curl."""

import io
import json
import os
import socket
import ssl
import subprocess
import threading
from urllib.parse import urlsplit

import pytest
from hosts import Host, eventually, run
from local.attached import Attached
from needs import needs
from previews.visitors import APP, read_until
from websockets.sync.client import connect

import hutch
from hutch.contract import HostUnavailableError, InvalidRequestError
from hutch.fleet import Fleet
from hutch.server.tls import machine_names


def curl(host, *arguments):
    needs("curl")
    command = ["curl", "-sS", "--cacert", host.ca_cert, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.fixture
def remote(tls_host):
    with hutch.connect(tls_host.url, tls_host.token, ca_cert=tls_host.ca_cert) as client:
        yield client


def test_the_blocking_sdk_runs_streams_and_transfers(tls_host, remote, tmp_path):
    assert remote.info().url == tls_host.url == f"https://127.0.0.1:{tls_host.port}"
    data = os.urandom(5_000_000)
    (tmp_path / "up").write_bytes(data)
    with remote.computer() as computer:
        computer.files.upload(tmp_path / "up", "big")
        computer.files.download("big", tmp_path / "down")
        assert (tmp_path / "down").read_bytes() == data
        assert run(computer, "cmp - big && echo same", stdin=io.BytesIO(data)) == "same\n"
    assert [it.value for it in Fleet(source=remote).map(lambda box, n: run(box, f"echo {n}"), [1])] == ["1\n"]


def test_a_terminal_is_read_on_one_thread_while_another_writes(remote):
    data = os.urandom(1_000_000).hex().encode()
    with remote.computer() as computer:
        terminal = computer.terminals.open(f"stty raw -echo; echo ready; head -c {len(data)}")
        with computer.terminals.attach(terminal.id) as viewer:
            read_until(viewer, b"ready\n")
            typist = threading.Thread(target=viewer.write, args=(data,))
            typist.start()
            assert b"".join(viewer) == data
            typist.join()


async def test_the_async_sdk_runs_commands_and_terminals(tls_host):
    async with (
        hutch.connect_async(tls_host.url, tls_host.token, ca_cert=tls_host.ca_cert) as client,
        client.computer() as computer,
    ):
        assert (await computer.bash("echo hi")).output.stdout == "hi\n"
        async with await computer.terminals.attach((await computer.terminals.open("read a; echo $a$a")).id) as viewer:
            await viewer.write("ab\r")
            assert b"abab" in b"".join([data async for data in viewer])


def test_the_command_line_and_an_attached_machine(tls_host):
    assert tls_host.cli("run", "cat", input="hi", env=tls_host.remote_env).stdout == "hi"
    with tls_host.client.computer() as computer, Attached(tls_host, computer, env=tls_host.remote_env) as attached:
        attached.run("echo there > note")
        assert run(computer, "cat note") == "there\n"


def test_a_command_on_a_local_home_does_not_load_ssl(tls_host):
    done = tls_host.cli("run", "true", env={"PYTHONPROFILEIMPORTTIME": "1", "HUTCH_CA_CERT": str(tls_host.ca_cert)})
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "hutch.client.wire" in loaded and not loaded & {"ssl", "_ssl", "cryptography"}


async def test_each_mistake_is_named(tls_host, host, tmp_path):
    (tmp_path / "junk").write_text("junk")
    for url, ca_cert, error, words in [
        (tls_host.url, None, HostUnavailableError, "not trusted.*HUTCH_CA_CERT"),
        (tls_host.url.replace("https", "http"), None, InvalidRequestError, "speaks only TLS"),
        (host.url.replace("http", "https"), None, HostUnavailableError, "does not speak TLS"),
        (host.url, tls_host.ca_cert, InvalidRequestError, "nothing would be encrypted"),
        (tls_host.url, tmp_path / "missing", InvalidRequestError, "missing cannot be trusted: No such file"),
        (tls_host.url, tmp_path / "junk", InvalidRequestError, "no certificate in PEM"),
    ]:
        with pytest.raises(error, match=words), hutch.connect(url, "token", ca_cert=ca_cert) as client:
            client.info()
        with pytest.raises(error, match=words):
            async with hutch.connect_async(url, "token", ca_cert=ca_cert) as client:
                await client.info()


def test_it_answers_for_its_own_names_and_no_others(tls_host):
    def get(name):
        return curl(tls_host, "--connect-to", f"::127.0.0.1:{tls_host.port}", f"https://{name}/").returncode

    assert [get(name) for name in ("localhost", "hutch.example.com", "192.0.2.7", "a.b.localhost")] == [0] * 4
    assert [get(name) for name in ("example.com", "192.0.2.8")] == [60] * 2
    assert {"127.0.0.1", socket.gethostname().lower()} <= set(machine_names())


def test_a_preview_keeps_its_links_cookies_and_websockets_on_tls(tls_host, remote):
    with remote.computer() as computer:
        computer.files.write("app.py", APP)
        computer.processes.start("python3 app.py 127.0.0.1 3000", port=3000)
        url = computer.ports.preview(3000).preview_url
        assert url.startswith("https://")
        eventually(lambda: curl(tls_host, f"{url}home").stdout == "home")
        moved = curl(tls_host, "-w", "%{redirect_url}", f"{url}redirect?http://localhost:3000/home")
        assert moved.stdout == f"{url}home"
        seen = json.loads(curl(tls_host, "-H", f"Origin: {url[:-1]}", "-b", "a=b", f"{url}echo").stdout)["headers"]
        assert (seen["Origin"], seen["Cookie"]) == ("http://localhost:3000", "a=b")
        stream = socket.create_connection(("127.0.0.1", tls_host.port))
        trusting = ssl.create_default_context(cafile=tls_host.ca_cert)
        with connect(f"wss://{urlsplit(url).netloc}/socket", sock=stream, ssl=trusting, subprotocols=["echo"]) as ws:
            assert ws.recv(60) == "hello"
            ws.send(data := os.urandom(900_000))
            assert ws.recv(60) == data


def self_signed(folder, *options):
    needs("openssl")
    folder.mkdir(exist_ok=True)
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test -keyout key -out cert"
    names = "-addext", "subjectAltName=DNS:*.example.com,DNS:localhost"
    subprocess.run([*command.split(), *names, *(options or ["-nodes"])], cwd=folder, check=True, capture_output=True)
    return folder / "cert", folder / "key"


def test_a_given_certificate_is_served_and_renewed_with_no_restart(tmp_path):
    (cert, key), (new_cert, new_key) = self_signed(tmp_path / "clé 1"), self_signed(tmp_path / "new")
    cert.write_bytes(b"\xef\xbb\xbf" + cert.read_bytes().replace(b"\n", b"\r\n"))
    (tmp_path / "old").write_bytes(cert.read_bytes())

    def reach(ca_cert):
        with hutch.connect(host.url, host.token, ca_cert=ca_cert) as client:
            return client.info().url

    with Host("--tls-cert", cert, "--tls-key", key) as host, socket.create_connection(("127.0.0.1", host.port)):
        assert reach(tmp_path / "old") == f"https://localhost:{host.port}"
        key.write_bytes(new_key.read_bytes())
        assert reach(tmp_path / "old") and "stays in use" in host.log.read_text()
        cert.write_bytes(new_cert.read_bytes())
        assert reach(new_cert) and not list(host.home.glob("*-ca.*"))


def test_wrong_settings_are_refused_and_nothing_is_served_in_the_clear(tmp_path):
    (cert, _), (locked_cert, locked) = self_signed(tmp_path / "a"), self_signed(tmp_path / "b", "-passout", "pass:word")
    for options, words in [
        ({"tls_cert": cert, "tls_key": self_signed(tmp_path / "c")[1]}, "not a certificate and its key: key values"),
        ({"tls_cert": cert}, "not a certificate and its key"),
        ({"tls_cert": locked_cert, "tls_key": locked}, "has a password"),
        ({"tls_cert": cert, "tls_key": tmp_path / "gone"}, "gone cannot be read"),
        ({"tls_key": locked}, "without its certificate"),
        ({"tls_cert": cert, "tls_names": ["example.com"]}, "has its own"),
        ({"tls_names": ["https://example.com"]}, "is no host's name"),
        ({"tls": True, "listen": None}, "listens on no address"),
    ]:
        with pytest.raises(InvalidRequestError, match=words):
            hutch.Host(tmp_path / "home", **{"listen": "auto", **options})


async def test_an_embedded_host_on_asyncio_closes_while_a_client_says_nothing(tmp_path):
    async with hutch.AsyncHost(tmp_path, listen="auto", token="t", tls=True) as host:
        url = (await host.info()).url
        silent = socket.create_connection(("127.0.0.1", urlsplit(url).port), 10)
        async with hutch.connect_async(url, "t", ca_cert=tmp_path / "host-ca.pem") as client:
            assert (await client.info()).pid == os.getpid()
    with silent:
        assert silent.recv(1) == b""

"""What the proxy does with a secret, with real clients in real sandboxes. Every server is on loopback."""

import base64
import contextlib
import gzip
import hashlib
import json
import os
import socket
import ssl
import subprocess
import threading
import types

import pytest
import websockets
from hosts import eventually, run
from needs import needs
from network.secure import heard, new_value, secure_site, with_secret
from network.test_plain_tcp import listening
from network.website import serving
from websockets.sync.server import serve

from hutch.host.network.authority import Authorities
from hutch.host.network.route import HOST_NAME

CURL = 'curl -sS -H "Authorization: Bearer $KEY"'
NO_PROXY = "unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY;"


@pytest.fixture
def site(trusting):
    needs("curl")
    with secure_site(trusting) as running:
        yield running


def python(computer, script):
    computer.files.write("script.py", script)
    return run(computer, "python3 script.py")


def at_port(port):
    return types.SimpleNamespace(host=f"{HOST_NAME}:{port}", authority=f"127.0.0.1:{port}")


def git_pages(folder, password):
    """A private remote, served by `git http-backend`."""

    def backend(handler):
        body = handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        if handler.headers["Authorization"] != "Basic " + base64.b64encode(f"me:{password()}".encode()).decode():
            return handler.answer(401, b"", {"WWW-Authenticate": 'Basic realm="git"'})
        path, _, query = handler.path.partition("?")
        env = {
            "GIT_PROJECT_ROOT": str(folder), "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "me", "PATH_INFO": path,
            "QUERY_STRING": query, "REQUEST_METHOD": handler.command, "PATH": os.environ["PATH"],
            "CONTENT_TYPE": handler.headers.get("Content-Type", ""),
        }  # fmt: skip
        said = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True, check=True).stdout
        head, _, content = said.partition(b"\r\n\r\n")
        return handler.answer(200, content, dict(line.split(": ", 1) for line in head.decode().splitlines()))

    return {f"/private.git/{name}": backend for name in ("info/refs", "git-upload-pack", "git-receive-pack")}


def test_git_clones_and_pushes_while_hooks_print_all_and_the_value_is_nowhere(trusting, folder):
    needs("git")
    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", folder / "private.git"], check=True)
    with (
        secure_site(trusting, git_pages(folder, lambda: value)) as site,
        with_secret(trusting, site) as (computer, value),
    ):
        remote = f"https://me:$KEY@{site.host}/private.git"
        printed = run(
            computer,
            f"""set -e; exec 2>&1; export GIT_TRACE_CURL=$PWD/trace GIT_TRACE_REDACT=0
            git clone {remote} one && cd one
            printf '#!/bin/sh\\necho hook "$@"; env; cat /proc/$PPID/environ .git/config\\n' > .git/hooks/pre-push
            chmod +x .git/hooks/pre-push; git commit --allow-empty -m pushed; git push origin HEAD:main
            {NO_PROXY} git clone {remote} ../two; git -C ../two log --format=cloned:%s""",
        )
        assert "hook origin" in printed and "KEY=hutch_secret_" in printed and "cloned:pushed" in printed
        assert all(one.secrets == ["KEY"] and one.sent_bytes and one.received_bytes for one in computer.network.log())

        snapshot = computer.snapshots.create()
        trusting.client.snapshots.export(snapshot, folder / "export")
        trusting.client.backup(folder / "backup")
        everything = "cat /proc/[0-9]*/environ; find /workspace /root /tmp /run /etc/hutch -type f -exec cat {} +"
        run(computer, f"({everything}) > /tmp/all 2>/dev/null; :")
        shown = [printed, computer.info(), computer.commands.list(), computer.network.log(), computer.network.get()]
        found = {
            "replies": repr([*shown, trusting.client.secrets.list()]).encode(),
            "computer": run(computer, "grep -aoE 'sk-[0-9a-f]+|Basic [A-Za-z0-9+/=]+' /tmp/all | sort -u").encode(),
            "log": trusting.log.read_bytes(),
        }
        for name in ("export", "backup"):
            content = (folder / name).read_bytes()
            found[name] = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
            assert b"pre-push" in found[name]
        spellings = value.encode(), base64.b64encode(f"me:{value}".encode())
        assert b"Basic " in found["computer"]
        assert [name for name, content in found.items() if any(text in content for text in spellings)] == []
        search = ["grep", "-rlF", "-D", "skip", "-e", spellings[0], "-e", spellings[1], trusting.home]
        (resting,) = subprocess.run(search, capture_output=True, text=True).stdout.split()
        assert os.path.dirname(resting) == f"{trusting.home}/secrets" and os.stat(resting).st_mode & 0o777 == 0o600
        trusting.client.snapshots.delete(snapshot)


def test_a_value_goes_only_into_its_headers(trusting, site):
    with with_secret(trusting, site) as (computer, value):
        stand_in = run(computer, "printf $KEY")
        run(computer, f'{CURL} -H "x-api-key: $KEY" -A $KEY -d $KEY {site.url}/?$KEY')
        assert (heard(site), heard(site, "X-Api-Key")) == (f"Bearer {value}", value)
        assert heard(site, "User-Agent") == stand_in and site.requests[-1][1] == f"/?{stand_in}"
        (noted,) = computer.network.log()
        assert (noted.host, noted.allowed, noted.secrets, noted.stand_ins) == (HOST_NAME, True, ["KEY"], ["KEY"])
        many = " ".join(['-H "x-api-key: $KEY"'] * 17)
        assert "may hold 16 stand-ins" in run(computer, f"curl -sS {many} {site.url}")
    with with_secret(trusting, site, headers=["X-Own"]) as (computer, value):
        run(computer, f'{CURL} -H "X-Own: $KEY" {site.url}')
        assert (heard(site), heard(site, "X-Own")) == (f"Bearer {stand_in}", value)


def test_a_secret_does_not_allow_its_host_and_needs_a_plan(trusting, site):
    with with_secret(trusting, site) as (computer, _):
        stand_in = run(computer, "printf $KEY")
        computer.network.set([f"127.0.0.1:{site.server_port + 1}"])
        assert " 403" in computer.bash(f"{CURL} {site.url}").output.stderr and site.requests == []
        assert computer.bash("getent hosts example.com").status == "failed"
        assert {(one.port, one.allowed) for one in computer.network.log()} == {(site.server_port, False), (0, False)}
    with trusting.client.computer(network={"allow": [site.authority]}) as other:
        assert run(other, "env | grep -c hutch-trust; ls /run") == "0\nlock\n"
        run(other, f"KEY={stand_in}; {CURL} -k {site.url}")
        assert heard(site) == f"Bearer {stand_in}"


def test_a_redirect_to_another_host_or_to_plain_http_carries_the_stand_in(trusting, site):
    with secure_site(trusting) as other, serving({"/": b"plain"}) as plain:
        site.pages["/tls"] = lambda handler: handler.answer(302, b"", {"Location": f"https://{other.authority}/"})
        site.pages["/plain"] = lambda handler: handler.answer(302, b"", {"Location": f"{plain.url}/"})
        with with_secret(trusting, site, other, plain) as (computer, value):
            stand_in = run(computer, "printf $KEY")
            computer.files.write_bytes("outside.pem", trusting.outside.certificate())
            follow = f"{CURL} --location-trusted --cacert both.pem"
            run(computer, "cat $SSL_CERT_FILE outside.pem > both.pem")
            assert run(computer, f"{follow} {site.url}/tls {site.url}/plain") == "helloplain"
            assert (heard(site), heard(other), heard(plain)) == (f"Bearer {value}", *[f"Bearer {stand_in}"] * 2)
            noted = {one.port: (one.secrets, one.stand_ins) for one in computer.network.log()}
            assert (noted[other.server_port], noted[plain.server_port]) == (([], []), ([], ["KEY"]))
            # The other host's TLS is not opened, so its own certificate arrives.
            assert run(computer, f"curl -sS --cacert outside.pem https://{other.authority}") == "hello"

            trusting.client.secrets.set("KEY", value, hosts=[HOST_NAME])
            failed = computer.bash(f"{NO_PROXY} curl -fsS -u me:$KEY http://{HOST_NAME}:{plain.server_port}/none")
            assert heard(plain) == "Basic " + base64.b64encode(f"me:{stand_in}".encode()).decode()
            assert f"the stand-in for KEY went to {HOST_NAME}:{plain.server_port} as it was" in failed.output.stderr


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ("-H 'Host: other.example.com' {url}", "its Host"),
        ("-H 'Host: \xad{host}' {url}", "its Host"),  # IDNA would drop the soft hyphen, and a front end would not.
        ("--request-target https://other.example.com/ {url}", "its Host or its URL"),
        ("-k -H 'Host: {host}' --connect-to ::{host} https://other.example.com/", "its TLS name"),
    ],
)
def test_a_request_that_names_another_site_gets_no_value(trusting, site, options, note):
    with with_secret(trusting, site) as (computer, _):
        run(computer, f"{CURL} {options.format(url=site.url, host=site.host)}")
        assert heard(site).startswith("Bearer hutch_secret_")
        (noted,) = computer.network.log()
        assert noted.secrets == [] and note in noted.note


def test_a_server_with_the_wrong_name_or_an_unknown_authority_hears_nothing(trusting, folder):
    stranger = types.SimpleNamespace(outside=Authorities(folder).for_host([HOST_NAME]))
    for signer, names in ((trusting, ["localhost"]), (stranger, [HOST_NAME])):
        with secure_site(signer, names=names) as site, with_secret(trusting, site) as (computer, _):
            said = run(computer, f"{CURL} -k -w %{{http_code}} {site.url}")
            assert "does not trust the certificate" in said and said.endswith("502") and site.requests == []


def test_an_echo_is_blanked_in_headers_in_basic_and_across_pieces(trusting, site):
    def in_pieces(handler):
        sent = handler.headers["Authorization"]
        handler.send_response(200, sent)
        handler.send_header("Location", f"/?{sent}")
        handler.send_header("Transfer-Encoding", "chunked")
        handler.end_headers()
        handler.wfile.write(b"".join(b"1\r\n%c\r\n" % byte for byte in sent.encode()) + b"0\r\n\r\n")

    site.pages["/pieces"] = in_pieces
    with with_secret(trusting, site) as (computer, value):
        blank = "Bearer " + "*" * len(value)
        echoed = json.loads(run(computer, f"{CURL} --compressed {site.url}/echo"))
        assert (echoed["Authorization"], echoed["Accept-Encoding"]) == (blank, "identity")
        assert run(computer, f"{CURL} -i {site.url}/pieces").count(blank) == 3
        echoed = json.loads(run(computer, f"curl -sS -u $KEY: {site.url}/echo"))
        assert echoed["Authorization"] == "Basic " + "*" * len(base64.b64encode(f"{value}:".encode()))


def test_a_models_stream_arrives_event_by_event_and_a_client_that_leaves_ends_it(trusting, site):
    """The server sends each event only once the client has asked for it, so any buffering would be a deadlock."""
    asked, ended = threading.Semaphore(0), threading.Event()

    def stream(handler):
        handler.rfile.read(int(handler.headers["Content-Length"]))
        handler.send_response(200 if handler.headers["X-Api-Key"] == value else 401)
        handler.send_header("Transfer-Encoding", "chunked")
        handler.end_headers()
        for event in (b"data: one\n\n", b"data: two\n\n", b"unfinished"):
            handler.wfile.write(b"%x\r\n%b\r\n" % (len(event), event))
            asked.acquire(timeout=60)
        with contextlib.suppress(OSError):
            handler.rfile.read()
        ended.set()

    site.pages |= {"/v1/messages": stream, "/next": lambda handler: (asked.release(), handler.answer(200, b""))}
    with with_secret(trusting, site) as (computer, value):
        script = f"""import os, urllib.request as http
reply = http.urlopen(http.Request("{site.url}/v1/messages", b"{{}}", {{"x-api-key": os.environ["KEY"]}}))
for length in (11, 11, 10):
    print(reply.read(length).decode().strip())
    http.urlopen("{site.url}/next").read()"""
        assert python(computer, script) == "data: one\ndata: two\nunfinished\n"
        assert ended.wait(30)


def test_much_data_passes_both_ways_in_bounded_memory(trusting, site):
    size, block = 48 << 20, os.urandom(1 << 20)

    def download(handler):
        handler.send_response(200)
        handler.send_header("Content-Length", size)
        handler.end_headers()
        for _ in range(size // len(block)):
            handler.wfile.write(block)

    def upload(handler):
        digest = hashlib.md5()
        for _ in range(size // len(block)):
            digest.update(handler.rfile.read(len(block)))
        handler.answer(200, digest.hexdigest().encode())

    def peak_mib():
        with open(f"/proc/{trusting.process.pid}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024

    site.pages |= {"/down": download, "/up": upload}
    with with_secret(trusting, site) as (computer, _):
        run(computer, f"{CURL} {site.url}")
        with open(f"/proc/{trusting.process.pid}/clear_refs", "w") as reset:
            reset.write("5")
        before = peak_mib()
        sent = run(computer, f"{CURL} -o /tmp/big {site.url}/down && {CURL} -X POST -T /tmp/big {site.url}/up")
        assert sent == hashlib.md5(block * (size // len(block))).hexdigest()
        assert peak_mib() - before < 24
        down, up = computer.network.log()[-2:]
        assert size < down.received_bytes < size * 1.1 and size < up.sent_bytes < size * 1.1


def test_a_websocket_gets_the_value_and_its_echo_is_blanked(trusting):
    def talk(peer):
        peer.send(told := peer.request.headers["Authorization"])
        for message in peer:
            peer.send(message)
        authorizations.append(told)

    authorizations, listener = [], socket.create_server(("127.0.0.1", 0))
    site = at_port(listener.getsockname()[1])
    with serve(talk, sock=listener, ssl=trusting.outside.context(HOST_NAME), max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        library = os.path.dirname(websockets.__file__)
        with with_secret(trusting, site) as (computer, value):
            computer.files.upload(library, "websockets")
            script = f"""import os
from websockets.sync.client import connect
with connect("wss://{site.host}", additional_headers={{"Authorization": os.environ["KEY"]}}, max_size=None) as peer:
    print(peer.recv())
    for message in ("sk", os.urandom(3_000_000)):
        peer.send(message)
        print(peer.recv() == message)"""
            assert python(computer, script).split() == ["*" * len(value), "True", "True"]
            assert eventually(lambda: authorizations) == [value]


@pytest.mark.parametrize("kind", ["plain", "tls", "h2"])
def test_what_is_not_http_1_reaches_a_secrets_host_unchanged(trusting, kind):
    def talk(stream):
        if kind != "plain":
            stream = trusting.outside.context(HOST_NAME, alpn=["h2"]).wrap_socket(stream, server_side=True)
        with stream:
            stream.sendall(b"greeting ")
            stream.sendall(stream.recv(100))

    with listening(talk) as port, with_secret(trusting, at_port(port)) as (computer, _):
        script = f"""import socket, ssl
stream = socket.create_connection(("{HOST_NAME}", {port}))
if "{kind}" != "plain":
    context = ssl.create_default_context(cadata={trusting.outside.certificate().decode() if kind == "h2" else None!r})
    context.set_alpn_protocols(["h2"] * ("{kind}" == "h2"))
    stream = context.wrap_socket(stream, server_hostname="{HOST_NAME}")
greeting = stream.recv(9)
stream.sendall(b"back")
print((greeting + stream.recv(4)).decode())"""
        assert python(computer, script) == "greeting back\n"


@pytest.mark.parametrize("asked", [b"GET / HTTP/1.1", b"not HTTP"], ids=["http", "other"])
def test_the_end_of_a_stream_arrives_as_an_end_and_a_cut_as_a_cut(trusting, asked):
    """Only TLS tells where such a reply ends. A server that says goodbye waits for the client's before it hangs up."""

    def talk(stream):
        stream = trusting.outside.context(HOST_NAME).wrap_socket(stream, server_side=True)
        with stream, contextlib.suppress(OSError):
            ending = stream.recv(1000)
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)  # The goodbye comes with the last bytes.
            stream.sendall(b"HTTP/1.1 200 OK\r\n\r\nbody")
            if b"goodbye" in ending:
                stream.unwrap()

    with listening(talk) as port, with_secret(trusting, at_port(port)) as (computer, _):
        script = f"""import socket, ssl
context = ssl.create_default_context()
context.options &= ~getattr(ssl, "OP_IGNORE_UNEXPECTED_EOF", 0)
for ending in (b"goodbye", b"cut"):
    stream = socket.create_connection(("{HOST_NAME}", {port}), 20)
    stream = context.wrap_socket(stream, server_hostname="{HOST_NAME}", suppress_ragged_eofs=False)
    stream.sendall({asked} + b"\\r\\nHost: {HOST_NAME}\\r\\nEnding: %b\\r\\n\\r\\n" % ending)
    said, how = b"", "end"
    try:
        while data := stream.recv(1000):
            said += data
    except ssl.SSLError:
        how = "cut"
    print(said.split()[-1].decode(), how)"""
        assert python(computer, script) == "body end\nbody cut\n"


def test_a_shell_and_a_context_from_before_the_first_rule_trust_the_proxy(trusting, site):
    with trusting.client.computer(network={"allow": [site.authority]}) as computer:
        computer.bash("kept=yes", shell="old")
        computer.code.run("import os")
        computer.network.set_rules({site.host: {"X-Literal": "set"}})
        said = computer.bash(f"curl -sS {site.url}; echo , $kept $NODE_EXTRA_CA_CERTS", shell="old").output
        assert (said.stdout, heard(site, "X-Literal")) == ("hello, yes /run/hutch-trust/node.pem\n", "set")
        assert "/run/hutch-trust/" in computer.code.run("print(os.environ['PIP_CERT'])").stdout


def test_a_change_holds_on_an_open_connection_and_a_deletion_closes_it(trusting, site):
    def change(handler):
        changes.pop(0)()
        with contextlib.suppress(ssl.SSLError):
            handler.answer(200, b"")

    secrets, second, third = trusting.client.secrets, new_value(), new_value()
    changes = [
        lambda: secrets.set("KEY", second, hosts=[site.host]),
        lambda: secrets.delete("KEY"),
        lambda: secrets.set("KEY", third, hosts=[site.host]),
    ]
    site.pages["/change"] = change
    with with_secret(trusting, site) as (computer, first):
        assert run(computer, f"{CURL} -w %{{num_connects}} {site.url}/change {site.url}") == "1hello0"
        assert [headers["Authorization"] for *_, headers in site.requests] == [f"Bearer {first}", f"Bearer {second}"]

        assert computer.bash(f"{CURL} {site.url}/change").status == "failed"
        assert "a secret or a rule changed" in computer.network.log()[-1].note
        assert computer.bash(f"{CURL} -k {site.url}/change").status == "failed"  # This one was passed on unread.
        assert heard(site).startswith("Bearer hutch_secret_")
        run(computer, f"{CURL} {site.url}")
        assert heard(site) == f"Bearer {third}"


def test_rules_set_headers_with_nothing_in_the_computer_and_go_with_a_fork(trusting, site):
    client, value, literal = trusting.client, new_value(), new_value()
    client.secrets.set("by-rule", value, hosts=[])
    with client.computer(network={"allow": [site.authority]}) as computer:
        run(computer, "true")
        headers = {"Authorization": "Bearer ${secrets.by-rule}", "X-Literal": literal}
        assert computer.network.set_rules({HOST_NAME: headers}).rules == {HOST_NAME: ["Authorization", "X-Literal"]}
        assert "hutch_secret" not in run(computer, "env")
        echoed = json.loads(run(computer, f"curl -sS -H 'authorization: mine' {site.url}/echo"))
        assert site.requests[-1][2].get_all("Authorization") == [f"Bearer {value}"]
        assert (echoed["Authorization"], echoed["X-Literal"]) == ("Bearer " + "*" * len(value), literal)
        assert computer.network.log()[-1].secrets == ["by-rule"]

        for keys in ({}, {"network": {"allow": [site.authority, "example.com"]}}):
            with computer.snapshots.fork(**keys) as fork:
                run(fork, f"curl -sS {site.url}")
                assert heard(site) == f"Bearer {value}"

        client.secrets.set("by-rule", value, hosts=["example.com"])
        run(computer, f"curl -sS {site.url}")
        assert (heard(site), heard(site, "X-Literal")) == (None, literal)
        assert "rule for Authorization was left out" in computer.network.log()[-1].note

        client.secrets.set("by-rule", value, hosts=[])
        computer.network.set_rules({HOST_NAME: {"Authorization": "${secrets.by-rule}"}})
        with serving({"/": b"plain"}) as plain:
            computer.network.allow(plain.authority)
            for way in ("", NO_PROXY):
                run(computer, f"{way} curl -sS http://{HOST_NAME}:{plain.server_port}")
                assert heard(plain) is None and "only on TLS" in computer.network.log()[-1].note
        client.secrets.delete("by-rule")  # No rule is left, so the TLS is not opened.
        run(computer, f"curl -sSk {site.url}")
        assert heard(site) is None and "the secret by-rule is gone" in computer.network.log()[-1].note

        assert computer.network.set_rules({}).rules == {}
        run(computer, f"curl -sSk {site.url}")
        assert heard(site, "X-Literal") is None

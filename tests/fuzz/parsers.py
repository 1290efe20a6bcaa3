"""Coverage-guided fuzzing of what Hutch parses by itself. Any exception but a parser's own refusal is a fault.

`python parsers.py` lists the parsers, and `python parsers.py NAME FOLDER [libFuzzer's flags]` fuzzes one.
Both need `tests/` in PYTHONPATH.
"""

import contextlib
import hashlib
import os
import ssl
import struct
import sys
import tempfile
from pathlib import Path

import atheris
from channel.binding import BINDING

with atheris.instrument_imports(include=["hutch", "e2b_dockerfile_utils"]):
    from hutch.backends.images.settings import Settings
    from hutch.channel import gitignore
    from hutch.channel.codecs import Codecs
    from hutch.channel.envelope import Violation
    from hutch.channel.frames import Channel
    from hutch.client.compose import loading
    from hutch.client.compose.variables import Variables
    from hutch.contract import InvalidRequestError
    from hutch.guest import sudo_command
    from hutch.guest.network import resolver
    from hutch.host.builds import dockerfile, instructions
    from hutch.host.computers import link
    from hutch.host.files import edits
    from hutch.host.network.secrets import blanking, tls
    from hutch.host.steps import ignoring

PARSERS = {}
EMPTY_FOLDER = tempfile.TemporaryDirectory()


def seeded(*seeds):
    return lambda one: PARSERS.setdefault(one.__name__, (one, seeds))


def frame(kind):
    sender = Channel(BINDING)
    return sender.handshake({}) + sender.message(kind, "1", "quiesce", b"body")


@seeded(*map(frame, ("request", "chunk", "result")))
def frames(data):
    """No payload may come out unchecked."""
    for channel in (Channel(None, Codecs()), Channel(BINDING, link._CODECS)):
        if channel.binding:
            channel.handshake({})  # From then on it knows a line in its own spelling without parsing it.
        with contextlib.suppress(Violation):
            for half in (data[: len(data) // 2], data[len(data) // 2 :]):
                for message in channel.feed(half):
                    if message.payload and message.kind != "chunk" and b"\\" not in data:
                        assert hashlib.sha256(message.payload).hexdigest().encode() in data


@seeded(
    b"--- a/f\n+++ b/f\n@@ -1,3 +1,3 @@\n one\n-two\n+2\n three\n\\ No newline at end of file\n",
    b'diff --git a/f "b/\\303\\251"\nold mode 100644\nnew mode 100755\nrename from f\nrename to "\\303\\251"\n',
    b"```diff\ndiff --git a/n b/n\nnew file mode 100644\n--- /dev/null\n+++ b/n\n@@ -0,0 +1 @@\n+new\n```\n",
    b"*** Begin Patch\n*** Add File: n\n+new\n*** Delete File: d\n*** Update File: f\n*** Move to: g\n@@ one\n"
    b"-two\n+2\n three\n*** End of File\n*** End Patch\n",
)
def patches(data):
    with contextlib.suppress(edits.EditError):
        changes = edits.parse(data.decode(errors="ignore"))
        for content in (b"one\ntwo\nthree\n", b"\xef\xbb\xbfone\r\ntwo\r\nthree", b"one\n\xe9\ntwo\n", b"", None):
            with contextlib.suppress(edits.EditError):
                files = {path: None if content is None else edits.File(content, 0o644) for path in edits.paths(changes)}
                assert edits.apply(changes, files).files.keys() <= files.keys()


@seeded(
    b'# escape=\\\nARG V=1\nFROM --platform=$BUILDPLATFORM a:${V:-2} AS one\nENV A=b C="d $A"\nWORKDIR w\nUSER a:b\n'
    b"FROM one\nCOPY --from=0 --chown=1 --chmod=755 a b/\nADD a.tar /\nLABEL a=b\nVOLUME /v\nMAINTAINER me\n",
    b"FROM a\nRUN --mount=type=cache,target=/c,uid=1 --mount=type=secret,id=s,env=S --network=none <<-E\n\techo\n\tE\n"
    b"COPY <<A <<'B' /d/\n${X/a/b}\nA\n$Y\nB\n",
    b'FROM a\nSHELL ["sh", "-c"]\nCMD a\nENTRYPOINT ["a"]\nEXPOSE 1-3/udp 80\nSTOPSIGNAL 9\n'
    b"HEALTHCHECK --interval=1m3.5s --retries=2 CMD true\n",
)
def dockerfiles(data):
    with contextlib.suppress(InvalidRequestError):
        file = dockerfile.read(data.decode(errors="ignore"), {}, None, "amd64")
        for stage in file.stages:
            interpreter = instructions.Interpreter(file, {}, Settings(), {})
            for instruction in stage.instructions:
                with dockerfile.at(instruction):
                    interpreter.apply(instruction)


@seeded(
    b"name: p\nx-a: &a {image: 'i:${V:-1}'}\nservices:\n a:\n  <<: *a\n  command: a 'b c'\n"
    b"  ports: ['1-2:3-4/tcp', 80]\n"
    b"  environment: [A=b]\n  volumes: ['v:/v:ro', '.:/w', {type: tmpfs, target: /t, tmpfs: {size: 1m}}]\n"
    b"  depends_on: {b: {condition: service_healthy}}\n  networks: {n: {aliases: [c], ipv4_address: 10.0.0.2}}\n"
    b" b:\n  extends: {service: c}\n  healthcheck: {test: [CMD, a], interval: 1m3s, retries: 2}\n c: *a\n"
    b"volumes: {v: }\nnetworks: {n: {ipam: {config: [{subnet: 10.0.0.0/24}]}}}\n",
    b"services:\n a:\n  build: {context: ., dockerfile_inline: FROM a, args: [A=b]}\n  restart: on-failure:3\n"
    b"  deploy: {replicas: 1, resources: {limits: {cpus: 0.5, memory: 1g, pids: 99}}}\n  user: '1:2'\n  shm_size: 1g\n"
    b"  configs: [{source: c, target: /c, mode: 0440}]\n  extra_hosts: ['h:10.0.0.1']\n  ulimits: {nofile: 9}\n"
    b"  tmpfs: ['/t:size=1m,mode=700']\n  stop_signal: INT\n  stop_grace_period: 1.5s\n"
    b"  links: ['b:c']\n b: {image: i}\nconfigs: {c: {content: text}}\n",
)
def compose_files(data):
    (path := Path(EMPTY_FOLDER.name, "compose.yaml")).write_bytes(data)
    with contextlib.suppress(InvalidRequestError):
        loading.load(path, {"variables": {"SET": "1"}})


@seeded(b"A=1\nexport B=\"${A:-${C-x}} $$ \\$ $SET\"\nC='$A' # note\nD=${SET:+{a}}\nSET\nE=${F:?why}\n")
def env_files(data):
    (path := Path(EMPTY_FOLDER.name, "variables")).write_bytes(data)
    with contextlib.suppress(ValueError):
        Variables({"SET": "1"}, set()).read_file(path)


@seeded(b"*.o\n!/a/**/b/\n[!a-c]?\\ \n# note\n{a,b}\n[[:alpha:]]*\n")
def ignore_files(data):
    ignored = gitignore.NOTHING.with_rules(gitignore.rules_in(os.fsdecode(data)))
    for name in ("a", "b.o", "b"):
        assert {ignored.has(name, True), ignored.has(name, False)} <= {True, False}
        ignored = ignored.below(name)


@seeded(
    *(struct.pack(">4sII", b"DIRC", version, 2) + (bytes(62) + b"\0a/b\0"[version < 4 :]) * 2 for version in (2, 4))
)
def git_indexes(data):
    assert sum(map(len, ignoring.tracked_paths(data, room=1000))) <= 1000


@seeded(b"ab\1\0\0\1" + bytes(6) + b"\7example\3com\0\0\1\0\1")
def dns_queries(data):
    if asked := resolver.question_of(data):
        name, question = asked
        assert len(name) <= 253 and data.startswith(question) and len(resolver.reply(question, 0, bytes(4))) <= 512


def client_hello():
    context, sent = ssl.create_default_context(), ssl.MemoryBIO()
    context.set_alpn_protocols(["h2", "http/1.1"])
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="example.com").do_handshake()
    return sent.read()[5:]


@seeded(client_hello())
def tls_hellos(data):
    with contextlib.suppress(ValueError):
        hello = tls._parse_hello(data)
        assert all(part in data for part in (hello.name or b"", *hello.protocols))


@seeded(b"a sk-a/\0b sk-a sk-a/b s\0k-a%2Fb s\0\0k\n")
def echoes(data):
    """NULs cut the stream into pieces, which must change nothing."""
    blanker, pieces = blanking.Blanker(blanking.spellings(b"sk-a/b c")), data.split(b"\0")
    assert b"".join(map(blanker.feed, pieces)) + blanker.finish() == blanker.whole(b"".join(pieces))


@seeded(b"-Eu root --preserve-env=A,B --chdir=/ A=b -- id -u")
def sudo_arguments(data):
    words = os.fsdecode(data.replace(b"\0", b"")).split(" ")
    with contextlib.suppress(SystemExit):
        command = sudo_command._parse(list(words))[2]
        assert words[len(words) - len(command) :] == command


if len(sys.argv) == 1:
    print(*PARSERS)
else:
    one, seeds = PARSERS[sys.argv.pop(1)]
    for number, seed in enumerate(seeds):
        Path(sys.argv[1], str(number)).write_bytes(seed)
    atheris.Setup(sys.argv, one)
    atheris.Fuzz()

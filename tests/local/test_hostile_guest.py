"""A guest that breaks the rules is dropped, and the host and every Computer go on."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hosts import eventually, run
from local.scripted import Scripted, file

from hutch.channel.frames import Channel
from hutch.contract import BackendUnavailableError, mint_request_id

STATE = "find /workspace /root /tmp -mindepth 1 | sort; cat kept"
EVIL = file(b"evil")


def shake_hands_as_another(guest):
    guest.write(Channel(guest.channel.binding | {"environment/ref": "computer:other:1:container"}).handshake({}))


def change_nonce(guest):
    nonce = guest.channel.binding["boot/nonce"].encode()
    guest.write(guest.frame("result", b"{}\n").replace(nonce, nonce[::-1]))


def skip_a_frame(guest):
    guest.frame("result", b"{}\n")
    guest.scan()


def send_an_endless_line(guest):
    for _ in range(64):
        guest.write(b"x" * 256 * 1024)


def list_for_ever(guest):
    """Within its window, so that only the listing's own limit can stop it."""
    for _ in range(2):
        guest.piece(b"a\0\0" * 80_000)


def lists(listing):
    return lambda guest: guest.scan(listing)


REFUSED_BEFORE_A_COMMAND = {
    "another-binding": ("a wrong binding", {"handshake": shake_hands_as_another}),
    "a-changed-binding": ("`boot/nonce` differs", {"scan": change_nonce}),
    "a-skipped-frame": ("a sequence number", {"scan": skip_a_frame}),
    "an-endless-line": ("an oversized line", {"scan": send_an_endless_line}),
    "an-endless-listing": ("does not end", {"scan": list_for_ever, "credit": list_for_ever}),
    "an-endless-path": ("does not end", {"scan": lists(b"a" * 100_000)}),
    "a-parent": ("outside the workspace", {"scan": lists(b"../root/evil\0%b\0" % EVIL)}),
    "a-hidden-parent": ("outside the workspace", {"scan": lists(b"d\0d755\0d/../../tmp/evil\0%b\0" % EVIL)}),
    "an-absolute-path": ("outside the workspace", {"scan": lists(b"/tmp/evil\0%b\0" % EVIL)}),
    "the-workspace-itself": ("outside the workspace", {"scan": lists(b".\0l/root\0")}),
    "under-a-symlink": ("no folder", {"scan": lists(b"d\0l/root\0d/evil\0%b\0" % EVIL)}),
    "setuid": ("a malformed listing", {"scan": lists(b"evil\0%b\0" % EVIL.replace(b"644", b"4755"))}),
    "an-unknown-step": ("not given", {"apply": lambda guest: guest.result(skipped=[[99, ""]])}),
}


@pytest.fixture(scope="module")
def bystander(host):
    with host.client.computer() as made:
        run(made, "echo kept > kept; sleep 600 & echo $! > ~/pid")
        yield made


@pytest.fixture
def victim(host, computer, bystander):
    before = run(computer, f"echo kept > kept; {STATE}")
    yield computer
    eventually(lambda: run(computer, STATE) == before)
    assert run(bystander, "kill -0 $(cat ~/pid) && ls") == "kept\n"
    assert host.process.poll() is None


@pytest.mark.parametrize("name", REFUSED_BEFORE_A_COMMAND)
def test_it_is_dropped_with_nothing_run(host, victim, name):
    why, acts = REFUSED_BEFORE_A_COMMAND[name]
    logged = len(host.log.read_text())
    with Scripted(host, victim, **acts) as guest:
        with pytest.raises(BackendUnavailableError) as refused:
            victim.bash("true", backend=guest.id)
        assert guest.stopped.wait(30) and not guest.ran
    assert why in refused.value.message + host.log.read_text()[logged:]


def test_one_that_never_answers_a_scan_holds_up_neither_a_cancel_nor_another_backend(host, victim):
    asked = threading.Event()
    with (
        ThreadPoolExecutor() as pool,
        Scripted(host, victim, scan=lambda _: asked.set()) as silent,
        Scripted(host, victim, scan=lists(b"kept\0%b\0" % file(b"kept\n"))) as other,
    ):
        request_id = mint_request_id()
        waiting = pool.submit(victim.bash, "true", backend=silent.id, request_id=request_id)
        assert asked.wait(30)
        assert victim.bash("true", backend=other.id).status == "succeeded" and not waiting.done()
        assert victim.commands.cancel(request_id).output.status == "cancelled"
        assert waiting.result().output.exit_code == 130 and not silent.ran


def offers_after_the_command(content):
    def scan(guest):
        guest.scan(b"kept\0%b\0" % file(b"kept\n") + (b"evil\0%b\0" % EVIL if guest.ran else b""))

    def send(guest):
        guest.piece(bytes(8) + content)
        guest.result()

    return {"scan": scan, "send": send}


@pytest.mark.parametrize(
    ("content", "dropped"), [(b"evil" * 1000, True), (b"ev", True), (b"EVIL", False)], ids=range(3)
)
def test_content_that_is_not_what_was_listed_never_lands(host, victim, content, dropped):
    with Scripted(host, victim, **offers_after_the_command(content)) as guest:
        assert "its file changes are still on" in victim.bash("true", backend=guest.id).output.stderr
        assert guest.stopped.wait(30) if dropped else not guest.stopped.is_set()


def test_the_same_script_is_believed_when_it_keeps_the_rules(host, computer):
    computer.files.write("kept", "kept\n")
    with Scripted(host, computer, **offers_after_the_command(b"evil")) as guest:
        assert computer.bash("true", backend=guest.id).output.stderr == ""
    assert run(computer, "cat evil") == "evil"


def test_a_machine_that_does_not_say_hello_is_dismissed(host, victim):
    guest = Scripted(host, victim)
    for first in ("{", "[" * 100_000, '{"say": "leaving"}', guest.hello(version=2)):
        with guest.dial() as connection:
            connection.send(first)
            assert [json.loads(said)["say"] for said in connection] == ["dismissed"]
    assert len(victim.backends.list().backends) == 1

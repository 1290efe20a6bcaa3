"""What a build runs again and what it does not, among other builds, and after a kill."""

import contextlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from builds.contexts import add_base, base_layer, build, inside, printed, write
from hosts import eventually
from images import samples
from network.website import serving
from snapshots.trees import is_reclaimed

from hutch.backends.images import trees
from hutch.contract import BuildFailedError, HutchError

UNIQUE = "RUN cat /proc/sys/kernel/random/uuid | tee -a /runs"
GATE = "RUN until [ -e /dev/shm/go ]; do sleep 0.02; done"


def ran(events):
    """The lines of the steps that change files and were not cached."""
    steps = [event for event in events if event.kind == "step" and event.text.startswith(("RUN", "COPY"))]
    return [event.line for event in steps if not event.cached]


def at_the_gate(client):
    """The Computer of the step that waits, once its command runs."""
    (found,) = eventually(lambda: [info for info in client.computers() if info.plan.labels.get("hutch.build") == GATE])
    computer = client.get(found.name)
    eventually(lambda: computer.commands.list().commands)
    return computer


def let_through(client):
    computer = at_the_gate(client)
    with contextlib.suppress(HutchError):  # The build may have deleted it before it answers.
        computer.exec("touch /dev/shm/go", timeout_ms=60_000)


def test_a_step_runs_again_only_when_what_it_depends_on_has_changed(builder, folder):
    text = f"FROM base\nCOPY needs /\n{UNIQUE}\nARG V\nCOPY src /src\n{UNIQUE}\nCMD serve"
    here = write(folder / "here", {"needs": "1", "src/main": "1", "src/x.log": "", ".dockerignore": "**/*.log"})

    def again(place=here, text=text, **options):
        image, events = build(builder, text, place, **options)
        return ran(events), image.digest

    steps, first = again()
    assert steps == [2, 3, 5, 6]
    os.utime(here / "needs", (5, 5))
    write(here, {"unused": "", "src/x.log": "ignored"})
    moved = here.rename(folder / "moved")
    assert again(moved, name="renamed") == again(moved, f"# A remark\n{text}") == ([], first)
    steps, other = again(moved, text.replace("serve", "idle"))
    assert steps == [] and other != first
    assert again(moved, build_args={"V": "2"})[0] == [6]
    assert again(write(moved, {"src/main": "2"}))[0] == [5, 6]
    (moved / "src/main").chmod(0o700)
    assert again(moved)[0] == [5, 6]
    (moved / "src/main").chmod(0o644)
    assert again(write(moved, {"src/main": "1"})) == ([], first)
    steps, afresh = again(moved, no_cache=True)
    assert steps == [2, 3, 5, 6] and again(moved) == ([], afresh) != ([], first)
    builder.images.delete("renamed")


def test_builds_that_overlap_run_each_step_once(builder, folder):
    text = f"FROM base\nENV TEST=overlap\n{UNIQUE}\n{GATE}\nCOPY file /"
    write(folder, {"file": "content"})
    texts, logs = [text, text, text, f"{text}\nLABEL another=build"], [[], [], [], []]
    with ThreadPoolExecutor(4) as pool:
        builds = [
            pool.submit(
                builder.images.build, folder, text=each, allow=[], no_cache=each == text, on_progress=log.append
            )
            for each, log in zip(texts, logs, strict=True)
            if each == text or eventually(lambda: all(ran(log) == [3, 4] for log in logs[:3]))
        ]
        let_through(builder)
        images = [each.result() for each in builds]
    assert len({image.digest for image in images[:3]}) == 1 and images[3].labels == {"another": "build"}
    assert logs[0] == logs[1] == logs[2] and ran(logs[3]) == []
    assert inside(builder, images[3], "cat /runs /file") == printed(logs[0]) + "content"


def test_a_build_goes_on_when_the_client_that_began_it_is_killed(host, builder, folder):
    write(folder, {"Dockerfile": f"FROM base\nENV TEST=handed-over\n{GATE}\nCOPY a /", "a": "sent by the second"})
    command, events = host.command("image", "build", folder, "--offline", "--quiet"), []
    with subprocess.Popen(command, env=host.env) as first, ThreadPoolExecutor(1) as pool:
        began = at_the_gate(builder).name
        second = pool.submit(builder.images.build, folder, allow=[], on_progress=events.append)
        eventually(lambda: ran(events) == [3])
        first.kill()
        first.wait()
        assert at_the_gate(builder).name == began
        let_through(builder)
        assert inside(builder, second.result(), "cat /a") == "sent by the second"


def test_a_build_ends_with_its_last_client_and_goes_on_after_its_host(own_host):
    client = add_base(own_host)
    place = write(own_host.folder / "context", {"Dockerfile": f"FROM base\n{UNIQUE}\n{GATE}\nCOPY a /", "a": "a"})
    before = client.images.build(text="FROM base\nLABEL old=yes", name="app")
    command = own_host.command("image", "build", place, "--name", "app", "--offline")
    options = {"env": own_host.env, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    with subprocess.Popen(command, **options) as killed:
        at_the_gate(client)
        killed.kill()
    eventually(lambda: not client.computers() and own_host.query("SELECT 1 FROM build_steps"))
    assert client.images.get("app") == before

    with ThreadPoolExecutor(1) as pool:
        events = []
        building = pool.submit(client.images.build, place, allow=[], on_progress=events.append)
        orphan = at_the_gate(client).name
        eventually(lambda: ran(events) == [3])
        own_host.restart()
        eventually(lambda: orphan not in [info.name for info in client.computers()])
        let_through(client)
        image = building.result()
    assert ran(events) == [3, 3, 4] and client.images.get("app") == before
    assert inside(client, image, "wc -l < /runs; cat /a") == "1\na"

    with client.computer(image=image.digest) as user:
        pruned = client.images.prune()
        assert (pruned.images, pruned.steps) == ([], 3)
        assert client.images.prune(all=True).images == ["app", "base"]
        user.sleep()
        assert user.exec("cat /a").output.stdout == "a"
    assert client.images.prune().images == [image.digest]
    assert is_reclaimed(own_host, "images") and not client.computers()


def test_a_missing_base_is_pulled_and_run_reaches_only_what_is_allowed(builder, registry, folder):
    samples.layout(folder / "base", base_layer())
    samples.skopeo_copy("--dest-tls-verify=false", f"oci:{folder}/base", f"docker://{registry}/for-builds:1")
    with serving({"/": b"fetched"}) as site:
        text = f"FROM {registry}/for-builds:1\nRUN wget -qO- http://host.hutch.internal:{site.server_port}/"
        with pytest.raises(BuildFailedError):
            build(builder, text)
        with pytest.raises(BuildFailedError):
            build(builder, text.replace("RUN", "RUN --network=none"), allow=[site.authority])
        assert not site.requests
        assert printed(build(builder, text, allow=[site.authority])[1]) == "fetched"
    builder.images.delete(f"{registry}/for-builds:1")


def test_run_may_reach_public_hosts_by_default_and_has_the_memory_that_was_asked_for(builder):
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(builder.images.build, text=f"FROM base\nENV TEST=default\n{GATE}", memory_mib=300)
        plan = at_the_gate(builder).info().plan
        let_through(builder)
        building.result()
    assert (plan.network.allow, plan.limits.memory_mib) == (("*",), 300)


def test_more_steps_than_one_mount_has_room_for(builder):
    count = trees.MOST_LAYERS + 2
    steps = "".join(f"WORKDIR /many/{number}\n" for number in range(count))
    image, _ = build(builder, f"FROM base\nRUN rm /old/other\n{steps}RUN touch /many/last")
    assert inside(builder, image, "ls /many | wc -l; ls /old").split() == [str(count + 1), "inner"]

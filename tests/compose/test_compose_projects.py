"""How a project's services start, what they are given, and how the project goes."""

import json
import subprocess
import sys

import pytest
from compose.projects import IMAGE, box, import_image, said, server, up
from hosts import eventually
from network.website import serving

import hutch
from hutch.client.transport import Waiting
from hutch.contract import BackendUnavailableError, ConflictError, ForbiddenError, InvalidRequestError, NotFoundError


def states(project):
    return {each.name: (each.state, each.exit_code, each.health) for each in project.ps()}


def test_a_service_runs_its_images_entry_point_as_its_user(each_client):
    services = {
        "plain": {"image": f"{IMAGE}-app", "volumes": ["data:/srv"]},
        "changed": {"image": f"{IMAGE}-app", "user": "root", "working_dir": "/new/place", "command": "sleep 9999"},
        "replaced": {"image": f"{IMAGE}-app", "entrypoint": ["echo", "a  $$b"], "healthcheck": {"disable": True}},
    }
    with up(each_client, services, top={"volumes": {"data": None}}) as project:
        plain, changed, _ = project.services.values()
        eventually(lambda: states(project)["replaced"] == ("exited", 0, None))
        assert states(project)["plain"] == ("running", None, "healthy")
        eventually(lambda: all(map(project.logs, services)))
        assert list(map(project.logs, services)) == [
            "entry as app in /srv\n",
            "entry as root in /new/place\n",
            "a  $b\n",
        ]
        assert said(plain, "id -un; stat -c %U . seed; touch mine") == "app\napp\napp\n"
        assert said(plain, "id -un", user="root") == "root\n"
        assert said(changed, "pwd; ls /srv") == "/new/place\nseed\n"
        assert (project.details["plain"].user, project.details["changed"].working_dir) == ("app", "/new/place")
        assert any("only faked" in note for note in project.notes) == (project.details["plain"].users == "faked")


def test_files_memory_and_limits_are_as_the_file_says(each_host, each_client):
    folder = each_host.folder / "given"
    folder.mkdir()
    (folder / "site.conf").write_text("site\n")
    (folder / "key").write_text("key\n")
    service = box(
        volumes=["./site.conf:/etc/site/site.conf:ro"], secrets=["key"],
        configs=[{"source": "motd", "target": "/etc/motd", "mode": "0750"}],
        tmpfs="/www:size=1m,mode=750", shm_size="200m", mem_limit="256m", ulimits={"nofile": {"soft": 99, "hard": 100}},
        environment={"A": "${A}"},
    )  # fmt: skip
    top = {"secrets": {"key": {"file": "key"}}, "configs": {"motd": {"content": "motd\n"}}}
    with up(each_client, {"one": service}, top=top, folder=folder, variables={"A": "a"}) as project:
        one = project.services["one"]
        assert (
            said(one, "cat /etc/site/site.conf /run/secrets/key /etc/motd; echo $A; ulimit -n")
            == "site\nkey\nmotd\na\n99\n"
        )
        assert said(one, "stat -c %a /etc/motd") == "750\n"
        assert "Read-only" in said(one, "echo > /etc/site/site.conf")
        assert said(one, "ls /www; stat -c %a /www; stat -fc %b /www /dev/shm") == "750\n256\n51200\n"
        assert one.limits.usage().limits.memory_mib.value == 256


def test_a_hardened_service_has_a_read_only_root_and_fewer_capabilities(each_client):
    hard = {"read_only": True, "cap_drop": ["ALL"], "security_opt": ["no-new-privileges:true"]}
    services = {
        "root": server(**hard, cap_add=["CAP_KILL"], tmpfs=["/tmp", "/run", "/cache"], volumes=["/data"]),
        "app": box(**hard, user="1234", working_dir="/new"),
    }
    with up(each_client, services, name="hard") as project:
        try:
            root, app = project.services.values()
            for _ in ("first boot", "second boot"):
                assert "Read-only" in said(root, "touch /www/new")
                assert said(root, "mkdir /run/own /cache/own /tmp/own && touch /data/own") == ""
                assert said(root, "sh -c 'grep CapEff /proc/self/status'").split()[1] == f"{1 << 5:016x}"
                assert said(app, "id -u; pwd; grep CapEff /proc/self/status").split()[::3] == ["1234", "0" * 16]
                root.files.write("/data/written", "x")
                root.sleep()
            up(each_client, services | {"later": server()}, name="hard")
            assert said(root, "wget -qO- http://later/") == "page\n"
        finally:
            project.down(volumes=True)


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_check_that_hangs_holds_up_no_other_service(host, client, is_async):
    waits = {"test": "until [ -e /shared/done ]; do sleep 0.05; done", "interval": "1ms", "timeout": "9m", "retries": 1}
    services = {
        "slow": box(healthcheck=waits, volumes=["shared:/shared"]),
        "quick": server(),
        "last": box(
            command="touch /shared/done", volumes=["shared:/shared"],
            depends_on={"quick": {"condition": "service_healthy"}},
        ),
    }  # fmt: skip
    top, failing = {"volumes": {"shared": {}}}, {"bad": server(command="false"), "slow": services["slow"]}
    async with hutch.connect_async(home=host.home) as connection:

        async def run(services, **options):
            if is_async:
                await (await up(connection, services, top=top, **options)).down()
            else:
                up(client, services, top=top, **options).down()

        await run(services)
        with pytest.raises(BackendUnavailableError, match="bad exited with 1"):
            await run(failing)
        with pytest.raises(BackendUnavailableError, match="slow was not ready within 900 ms"):
            await run({"slow": services["slow"]}, timeout_ms=900)


def test_services_start_when_those_they_depend_on_are_ready(client):
    def logs(word, then="exec sleep 1000", **keys):
        return box(command=["sh", "-c", f"echo {word} >> /log/order; {then}"], volumes=["log:/log"], **keys)

    check = {
        "test": "echo check >> /log/order; [ $$(grep -c check /log/order) -ge 2 ]",
        "interval": "200ms",
        "retries": 9,
    }
    services = {
        "app": logs("app", depends_on={"migrate": {"condition": "service_completed_successfully"}}),
        "migrate": logs("migrate", "true", depends_on={"db": {"condition": "service_healthy"}}),
        "db": box(volumes=["log:/log"], healthcheck=check),
    }
    with up(client, services, top={"volumes": {"log": {}}}) as project:
        eventually(lambda: said(project.services["app"], "cat /log/order") == "check\ncheck\nmigrate\napp\n")
        project.stop("app")
        for name in ("migrate", "app"):  # A wake starts neither of them again.
            assert said(project.services[name], "grep -vc check /log/order") == "2\n"
        assert states(project) == {
            "app": ("exited", 143, None),
            "migrate": ("exited", 0, None),
            "db": ("running", None, "healthy"),
        }


def test_a_service_waits_for_another_without_polling(client, monkeypatch):
    pauses = []

    async def sleep(_, seconds):
        pauses.append(seconds)

    monkeypatch.setattr(Waiting, "sleep", sleep)
    with up(client, {"c": box(depends_on=["a", "b"]), "b": box(depends_on=["a"]), "a": box()}) as project:
        assert not pauses and {each.state for each in project.ps()} == {"running"}


async def test_the_async_client_starts_services_in_order_and_goes_on_without_an_optional_one(host, client):
    optional = {"a": {"condition": "service_completed_successfully", "required": False}}
    services, lines = {"c": box(depends_on=["b"]), "b": box(depends_on=optional), "a": box(command="false")}, []
    async with hutch.connect_async(home=host.home) as other, up(other, services, on_progress=lines.append):
        assert lines[-4:] == ["a: started", "a: exited with 1", "b: started", "c: started"]


@pytest.mark.parametrize(
    ("condition", "first", "error"),
    [
        ("service_completed_successfully", box(command="sh -c 'echo no table; exit 3'"),
         "exited with 3. Its log ends:\nno table"),
        ("service_healthy", box(healthcheck={"test": "echo down; false", "interval": "10ms"}),
         r"is unhealthy: .*\(down\)"),
        ("service_completed_successfully", box(), "was not ready within 300 ms"),
    ],
)  # fmt: skip
def test_a_dependency_that_fails_says_why_and_leaves_nothing(client, condition, first, error):
    services = {"first": first, "second": box(depends_on={"first": {"condition": condition}}, volumes=["/data"])}
    with pytest.raises(BackendUnavailableError, match=f"The service first {error}"):
        up(client, services, name="failing", temporary=True, timeout_ms=300 if "300" in error else None)
    assert not [each for each in [*client.computers(), *client.volumes.list()] if each.name.startswith("failing")]


def test_restart_policies(client):
    services = {
        "always": box(command="echo run", restart="always"),
        "crashing": box(entrypoint="sh -c 'exit 3'", restart="unless-stopped"),
        "once-more": box(command="sh -c 'echo run; exit 4'", restart="on-failure:1"),
        "shell": box(command="sh", tty=True, stdin_open=True),
    }
    with up(client, services) as project:
        eventually(
            lambda: project.logs("always").count("run\n") > 1 and states(project)["once-more"][:2] == ("exited", 4)
        )
        assert project.logs("once-more") == "run\nrun\n"
        assert states(project)["shell"][0] == "running"
        eventually(lambda: states(project)["crashing"] == ("restarting", 3, None))
        eventually(lambda: states(project)["always"] == ("restarting", None, None))


def test_a_service_is_stopped_with_its_own_signal(client):
    script = 'for s in INT TERM; do trap "echo $$s; exit" $$s; done; echo ready; while :; do sleep 0.1; done'
    command = ["sh", "-c", script]
    services = {"own": box(command=command, stop_signal="2"), "odd": box(command=command, stop_signal="SIGRTMIN+3")}
    with up(client, services) as project:
        for name in services:
            eventually(lambda name=name: "ready" in project.logs(name))
            project.stop(name)
        assert [project.logs(name).split()[-1] for name in services] == ["INT", "TERM"]
        assert project.notes == ["odd: it is stopped with SIGTERM, and not SIGRTMIN+3"]


DOCKERFILE = f"""
FROM {IMAGE} AS site
ARG WORD
COPY page /www/index.html
RUN --mount=type=secret,id=key echo $WORD $(wc -c < /run/secrets/key) >> /www/index.html
STOPSIGNAL SIGQUIT
HEALTHCHECK --interval=50ms --retries=1000 CMD wget -qO- http://localhost/
CMD ["httpd", "-f", "-h", "/www"]
FROM site
RUN false
"""
BUILT = f"""
services:
  web:
    build: {{context: my site, target: site, args: [WORD], secrets: [key], labels: [tier=web]}}
    image: {IMAGE}-app
  copy: {{image: {IMAGE}-app}}
secrets: {{key: {{environment: KEY}}}}
"""


def test_services_are_built_and_replaced_when_their_files_change(ordinary_host):
    import_image(ordinary_host)
    client, folder = ordinary_host.client, ordinary_host.folder / "built"
    (folder / "my site").mkdir(parents=True)
    for name, text in {"compose.yaml": BUILT, "my site/Dockerfile": DOCKERFILE, ".env": "WORD=é\nKEY=abc\n"}.items():
        (folder / name).write_text(text, "utf-8-sig", newline="\r\n")
    (page := folder / "my site/page").write_text("one\n")
    trusted, options = client.images.get(f"{IMAGE}-app"), {"allow": (), "build_allow": (), "variables": {}}

    with client.compose.up(folder, name="built", **options) as project:
        try:
            web, copy = project.services.values()
            assert said(copy, "wget -qO- http://web/ http://copy/; touch /own") == "one\né 3\n" * 2
            assert client.images.get(project.details["web"].image).labels == {"tier": "web"}
            assert web.info().plan.service.stop_signal == "SIGQUIT"
            assert client.images.get(f"{IMAGE}-app") == trusted
            client.compose.up(folder, name="built", **options)
            page.write_text("two\n")
            assert client.compose.up(folder, name="built", services=["web"], **options).notes == []
            assert said(copy, "ls /own; wget -qO- http://web/") == "/own\ntwo\né 3\n"
        finally:
            project.down()

    inline = {"build": {"dockerfile_inline": f"FROM {IMAGE}\nRUN echo made > /made"}}
    with up(client, {"a": inline}, folder=folder, **options) as project:
        assert said(project.services["a"], "cat /made") == "made\n"
    inline["build"]["dockerfile_inline"] += "\nRUN echo why; false"
    with pytest.raises(hutch.HutchError, match=r"(?s)The service a: .*3.*why"):
        up(client, {"a": inline}, folder=folder, **options)


def test_a_dockerfile_is_built_on_another_services_image(client, tmp_path):
    def built(text, **keys):
        return {"dockerfile_inline": text, **keys}

    base = f"FROM {IMAGE}\nCOPY <<E /base\n${{COMPOSE_PROJECT_NAME}}\nE"
    services = {
        "app": {
            "build": built(
                "ARG BASE=wrong\nFROM $${BASE}\nCOPY --from=extra /tool /tool", args={"BASE": "docker.io/library/base"},
                additional_contexts=["extra=service:tool"],
            ),
            "depends_on": ["base"],
        },
        "base": {"image": "base:latest", "scale": 0, "build": built(base)},
        "tool": {"profiles": ["never"], "build": built("FROM base\nCOPY <<E /tool\ntool\nE")},
    }  # fmt: skip
    # A name that was not filled in would be pulled, so the home has a wrong image under each.
    for name in ("base", "extra", "wrong"):
        client.images.build(text=f"FROM {IMAGE}", name=name)
    with up(client, services, folder=tmp_path) as project:
        assert list(project.services) == ["app"]
        assert said(project.services["app"], "cat /base /tool") == f"{project.name}\ntool\n"
    services["base"]["build"] = built("FROM extra", additional_contexts={"extra": "service:tool"})
    with pytest.raises(InvalidRequestError, match="needs its own image"):
        up(client, services, folder=tmp_path)
    for name in ("base", "extra", "wrong"):
        client.images.delete(name)


def test_variables_that_a_shell_would_drop_reach_a_build_and_a_command(client, tmp_path):
    text = f'FROM {IMAGE}\nENV from.image=1\nRUN --mount=type=cache,target=/c,rw ["cp", "/proc/self/environ", "/built"]'
    service = {"build": {"dockerfile_inline": text}, "command": "env", "environment": {"discovery.type": "a b"}}
    with up(client, {"a": service}, folder=tmp_path) as project:
        assert {"from.image=1", "discovery.type=a b"} <= set("".join(project.follow("a")).splitlines())
        assert "from.image=1" in said(project.services["a"], "tr '\\0' ' ' < /built")


def test_a_build_reaches_no_more_than_its_service_may(client, tmp_path):
    with serving({"/": b"hello"}) as site:
        text = f"FROM {IMAGE}\nRUN wget -O- http://host.hutch.internal:{site.server_port}/"
        services, allow = {"a": {"build": {"dockerfile_inline": text}}}, [f"localhost:{site.server_port}"]
        with pytest.raises(hutch.HutchError, match="Line 2"):
            up(client, services, folder=tmp_path, allow=allow, build_allow=[])
        assert site.requests == []
        up(client, services, folder=tmp_path, allow={"a": allow}).down()
        assert len(site.requests) == 1


@pytest.mark.parametrize("swapped", ["second", "second/Dockerfile", "second/sub", "second/sub/file"])
def test_a_link_that_is_made_during_up_sends_nothing_from_outside(client, tmp_path, swapped):
    for top in ("own", "private"):
        (tmp_path / top / "second/sub").mkdir(parents=True)
        (tmp_path / top / "second/Dockerfile").write_text(f"FROM {IMAGE}\nCOPY sub /sub")
        (tmp_path / top / "second/sub/file").write_text(swapped)
    place = tmp_path / "own" / swapped

    def swap(line):
        if line.startswith("b: FROM" if "sub" in swapped else "a: FROM"):
            place.rename(tmp_path / "aside")
            place.symlink_to(tmp_path / "private" / swapped)

    # The host asks for files only after it has told of FROM.
    services = {"a": {"build": {"dockerfile_inline": f"FROM {IMAGE}"}}, "b": {"build": "second"}}
    with pytest.raises(InvalidRequestError, match=r"outside the project's folder|has just become a link"):
        up(client, services, folder=tmp_path / "own", on_progress=swap)


def test_a_link_that_a_service_makes_lends_nothing_outside_the_folder(each_host, each_client):
    folder, outside = each_host.folder / "stranger", each_host.folder / "private"
    for made in (folder, folder / "data", outside):
        made.mkdir()
        made.chmod(0o777)
    services = {"a": box(volumes=[".:/all"]), "b": box(volumes=["./data:/data"])}
    with up(each_client, services, folder=folder) as project:
        project.services["b"].sleep()
        assert said(project.services["a"], f"rmdir /all/data && ln -s {outside} /all/data") == ""
        with pytest.raises(BackendUnavailableError, match="it has become a link"):
            project.services["b"].wake()
    with pytest.raises(InvalidRequestError, match="outside the project's folder"):
        up(each_client, services, folder=folder)


def test_up_again_replaces_only_what_has_changed(client, folder):
    services = {"m": server(volumes=["data:/data", "/scratch"], ports=["80"]), "n": box()}
    options = {"top": {"volumes": {"data": {}}}, "name": "again"}
    first = up(client, services, **options)
    try:
        for computer in first.services.values():
            said(computer, "touch /own /data/kept /scratch/kept")
        ports = first.ps()[0].ports
        second = up(client, {"a": server(), **services, "m": services["m"] | {"environment": ["NEW=1"]}}, **options)
        for project in (second, client.compose.get("again")):
            assert [(each.name, each.ports) for each in project.ps()] == [("a", {}), ("m", ports), ("n", {})]
        assert said(second.services["n"], "ls /own; wget -qO- http://a/ http://m/") == "/own\npage\npage\n"
        assert said(second.services["m"], "ls /own /data/* /scratch/* 2>&-") == "/data/kept\n/scratch/kept\n"
        assert len(second.services["n"].processes.list(request_scope="compose").processes) == 1

        with pytest.raises(ConflictError, match="was made from"):
            up(client, services, **options, folder=folder)
        with pytest.raises(ConflictError, match="a temporary one cannot have its name"):
            up(client, services, **options, temporary=True)
        second.down()
        assert said(up(client, services, **options).services["m"], "ls /data/* /scratch/* 2>&-") == "/data/kept\n"
    finally:
        first.down(volumes=True)
    assert not [each for each in [*client.compose.list(), *client.volumes.list()] if each.name.startswith("again")]


OWNER = """
import hutch, json, sys
client, source = hutch.connect(), json.loads(sys.argv[1])
projects = [client.compose.up(source, allow=()), client.compose.up(source, allow=())]
projects[1].keep()
print(projects[1].name, flush=True)
input()
"""


def test_a_project_goes_whole_with_its_program_and_after_a_kill_during_down(own_host):
    import_image(own_host)
    client = own_host.client
    stubborn = box(
        command="sh -c 'trap \"echo term\" TERM; echo ready; while :; do sleep 0.1; done'", stop_grace_period="10m"
    )
    source = json.dumps({"services": {"a": box(volumes=["/data"]), "b": box()}})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OWNER, source], env=own_host.env, **pipes) as owner:
        kept = owner.stdout.readline().strip()
        assert (len(client.computers()), len(client.volumes.list())) == (4, 2)
        owner.kill()
    eventually(lambda: [each.name for each in client.compose.list()] == [kept])
    assert (len(client.computers()), len(client.volumes.list())) == (2, 1)
    client.compose.down(kept, volumes=True)

    project = up(client, {"a": stubborn | {"volumes": ["/data"]}, "b": box()}, name="slow")
    eventually(lambda: "ready" in project.logs("a"))
    with subprocess.Popen(own_host.command("compose", "-p", "slow", "down"), env=own_host.env) as down:
        eventually(lambda: "term" in project.logs("a"))
        down.kill()
    own_host.kill()
    own_host.kill_guest("slow-a")
    own_host.start()
    eventually(lambda: client.computers() == [])


def test_a_limited_token_cannot_join_a_project(host, client):
    with up(client, {"a": box(), "b": box()}) as project:
        plan = project.services["a"].info().plan
        body = {
            "service": {
                "project": project.name,
                "name": "guest",
                "networks": [{"name": "default", "address": "172.28.0.9/24"}],
            }
        }
        token = client.tokens.create("joiner", computers=["joiner"]).token
        try:
            assert (
                host.http("PUT", "/v1/computers/joiner", body, token=token)[1]["error"]["code"] == ForbiddenError.code
            )
        finally:
            client.tokens.revoke("joiner")
        body["service"]["networks"][0]["address"] = plan.service.networks[0].address
        assert host.http("PUT", "/v1/computers/joiner", body)[1]["error"]["code"] == ConflictError.code


async def test_the_async_client(host, client):
    async with hutch.connect_async(home=host.home) as connection:
        async with connection.compose.up({"services": {"a": box(**{"x-default": True})}}, allow=()) as project:
            assert (await project.services["a"].exec("pwd")).output.stdout == "/\n"
            assert project.details["a"].extensions == {"x-default": True}
            assert list((await connection.compose.get(project.name)).services) == ["a"]
        with pytest.raises(NotFoundError):
            await connection.compose.get(project.name)
        with pytest.raises(NotFoundError, match="The service a: There is no image"):
            await connection.compose.up({"services": {"a": {"image": "missing", "pull_policy": "never"}}})
        with pytest.raises(InvalidRequestError, match="has no health check"):
            await up(connection, {"a": box(), "b": box(depends_on={"a": {"condition": "service_healthy"}})})


def test_the_command_line(host, client):
    folder = host.folder / "My Shop"
    folder.mkdir()
    web = server(command="sh -c 'echo open; httpd -f -p 80 -h /www'", ports=["80"], environment=["A=${A}${B}"])
    (folder / ".env").write_text("B=unread")
    (folder / "live.env").write_text("A=live")
    (folder / "compose.yaml").write_text(
        json.dumps({"services": {"web": web, "job": box(command="echo done", privileged=True)}})
    )

    def compose(*arguments, code=0):
        done = host.cli("compose", *arguments, cwd=folder)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    assert "services.job.privileged" in compose("up", code=1)
    assert "web: healthy" in compose("--env-file", "live.env", "up", "-d", "--offline", "--ignore", "privileged")
    assert compose("logs", "-f", "job") == "job | done\n"
    (folder / "compose.yaml").write_text("broken: [")
    table = " ".join(compose("ps").split())
    assert "running healthy 127.0.0.1:" in table and "exited (0)" in table
    assert compose("-f", "compose.yaml", "logs") == "web | open\njob | done\n"
    assert (compose("logs", "--tail", "1", "web"), compose("logs", "--tail", "0")) == ("web | open\n", "")
    assert compose("exec", "-T", "web", "sh", "-c", "echo $A; exit 7", code=7) == "live\n"
    assert compose("exec", "-e", "C=c", "-w", "/www", "-u", "app", "web", "echo $C $PWD $(id -un)") == "c /www app\n"
    assert "no service 'wbe'" in compose("exec", "wbe", "true", code=1)
    assert compose("restart", "web") == ""
    computer = client.get(json.loads(compose("ps", "--json"))[1]["computer"])
    (after,) = computer.processes.list(request_scope="compose").processes
    assert (after.state, after.restarts) == ("running", 1)
    assert compose("stop", "web") == ""
    assert "Start it with `up`" in compose("restart", "web", code=1)
    assert "running" not in compose("ps")
    assert compose("down", "--remove-orphans") == ""
    assert "My Shop" not in compose("ls")

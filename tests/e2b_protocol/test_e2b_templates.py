"""Building templates, through the newest Python SDK."""

import io
import tarfile
import time

import pytest
from builds.contexts import write
from e2b import BuildException, Sandbox, SandboxException, Template, wait_for_port, wait_for_url
from e2b_protocol.pointing import add_pocket, ask, key, point_at
from hosts import eventually

ODD = 'it\'s "$HOME" \\ <<END\né'


def build(template, name, **options):
    """The build's log."""
    lines = []
    Template.build(template, name, on_build_logs=lambda entry: lines.append(entry.message), **options)
    return "\n".join(lines)


def out(template, command):
    with Sandbox.create(template) as sandbox:
        return sandbox.commands.run(command).stdout


def image_names(host):
    return {name for image in host.client.images.list() for name in image.names}


def test_each_kind_of_step(each_host, monkeypatch, folder):
    point_at(each_host, monkeypatch)
    add_pocket(each_host)
    write(folder, {"app/main $1.py": "main", "app/deep/a.txt": "a", "app/deep/b.md": "b", "run.sh": "echo ran"})
    (folder / "app/link").symlink_to("deep/a.txt")
    template = (
        Template(file_context_path=folder)
        .from_image("pocket")
        .run_cmd("whoami > first; pwd >> first; sudo touch /by-sudo")
        .run_cmd("whoami > /by-root", user="root")
        .set_envs({"ODD": ODD.replace("$", ""), "PATH": "/opt/bin:$PATH"})
        .copy("app", "copy of $app")
        .copy("app/**/*.txt", "/texts", user="root")
        .copy("app/link", "/renamed")
        .copy("run.sh", "/opt/bin/run", mode=0o755)
        .set_user("grace")
        .set_workdir("/srv/site")
        .run_cmd(f"cat > odd <<'END'\n{ODD}\nEND\nrun")
    )
    assert "ran" in build(template, "steps", skip_cache=True).splitlines()
    with Sandbox.create("steps") as sandbox:
        looked = "whoami; pwd; cat odd /home/user/first /by-root; readlink /renamed; find /texts /by-sudo -type f"
        assert sandbox.commands.run(looked).stdout == (
            f"grace\n/srv/site\n{ODD}\nuser\n/home/user\nroot\ndeep/a.txt\n/texts/deep/a.txt\n/by-sudo\n"
        )
        assert sandbox.commands.run('printf %s "$ODD"; run').stdout == ODD.replace("$", "") + "ran\n"
        owners = {each.name: each.owner for each in sandbox.files.list("/home/user/copy of $app")}
        assert owners.keys() == {"deep", "link", "main $1.py"} and owners["deep"] == owners["main $1.py"] == "user"
    with each_host.client.computer(image="steps") as computer:
        assert computer.files.read("/by-root").content == "root\n"
    assert Template.delete("steps") and not Template.exists("steps") and "steps" not in image_names(each_host)


def test_steps_are_cached_unless_they_are_forced(folder):
    write(folder, {"file": "1"})

    def runs(second=lambda template: template, **options):
        template = Template(file_context_path=folder).from_image("pocket").copy("file", ".").run_cmd("echo one")
        return [
            line
            for line in build(second(template).run_cmd("echo two"), "cached", **options).split("\n")
            if len(line) == 3
        ]

    assert runs() == ["one", "two"]
    (folder / "file").touch()
    assert runs() == []
    assert runs(lambda template: template.skip_cache()) == ["two"]
    assert runs(skip_cache=True) == ["one", "two"]


def test_the_start_command_runs_at_each_start_and_templates_build_on_each_other(e2b_host):
    serve = "(sleep 0.2; echo $E2B_SANDBOX_ID > /tmp/up; httpd -fp 8123) >/dev/null 2>&1 &"
    build(Template().from_image("pocket").set_start_cmd(serve, wait_for_port(8123)), "served")
    build(Template().from_template("served").run_cmd("echo more > more"), "derived")
    with Sandbox.create("derived") as sandbox, sandbox.fork()[0] as fork:
        sandbox.pause(keep_memory=False)
        for each in (sandbox.connect(), fork):
            assert each.commands.run("cat more /tmp/up").stdout == f"more\n{each.sandbox_id}\n"
        sandbox.files.write("later", "saved")
        build(Template().from_template(sandbox.create_snapshot().snapshot_id), "from-a-snapshot")
    assert out("from-a-snapshot", "cat later") == "saved"
    assert "Trying" not in build(Template().from_dockerfile('FROM pocket\nCMD ["sleep", "infinity"]'), "idle")
    assert not [name for name in image_names(e2b_host) if name.startswith("e2b-build")]


def test_a_timeout_counts_from_when_the_sandbox_is_ready():
    build(Template().from_image("pocket").set_ready_cmd("date +%s > /home/user/ready; sleep 1"), "slow")
    with Sandbox.create("slow", timeout=900) as sandbox:
        for _ in ("created", "resumed"):
            began = int(sandbox.files.read("ready"))
            assert began + 901 <= sandbox.get_info().end_at.timestamp() <= time.time() + 900
            sandbox.pause(keep_memory=False)
            sandbox.connect(timeout=900)


def test_a_log_of_long_lines_is_cut():
    log = build(Template().from_image("pocket").run_cmd("for n in $(seq 600); do printf '%3999s\\n' $n; done"), "loud")
    assert log.count("the rest of the log is left out") == 1 and len(log) < 2_100_000


def test_tags(e2b_host):
    first, second = (
        Template.build(Template().from_image("pocket").run_cmd(f"echo {n} > n"), name, tags=tags)
        for n, name, tags in ((1, "tagged:v1", ["latest"]), (2, "tagged", None))
    )
    Template.assign_tags("tagged:v1", "stable")
    Template.remove_tags("tagged", "v1")
    assert {each.tag: each.build_id for each in Template.get_tags("tagged")} == {
        "default": second.build_id, "latest": first.build_id, "stable": first.build_id,
    }  # fmt: skip
    assert [out(name, "cat n") for name in ("tagged", "tagged:latest", f"tagged:{first.build_id}")] == [
        "2\n",
        "1\n",
        "1\n",
    ]
    with pytest.raises(SandboxException, match="was not found"):
        Sandbox.create("tagged:v1")
    assert Template.get_info("tagged").default_build.build_id == second.build_id
    assert [each.build_id for each in Template.list_builds("tagged").next_items()] == [second.build_id, first.build_id]
    assert "tagged" in [each.template_id for each in Template.list().next_items()]
    assert {"tagged", "tagged:stable"} <= image_names(e2b_host)


def test_a_failed_build_says_why_and_replaces_nothing():
    def pocket():
        return Template().from_image("pocket")

    build(pocket().run_cmd("echo good > state"), "fragile")
    for template, words in (
        (pocket().run_cmd("echo $((6 * 7)) >&2; exit 3"), r"RUN echo .* failed: it ended with code 3\.\n42"),
        (pocket().set_start_cmd("echo no port; exit 4", "false"), "start command ended with code 4. no port"),
        (pocket().set_ready_cmd(wait_for_url("http://localhost:8123")), "needs curl"),
        (Template().from_template("no-such"), "'no-such' was not found"),
        (Template().from_template("code-interpreter-v1"), "hutch e2b setup"),
    ):
        with pytest.raises(BuildException, match=words):
            build(template, "fragile")
    assert out("fragile", "cat state") == "good\n"
    with pytest.raises(BuildException, match="cannot name a template"):
        build(pocket(), "two words")


def packed(name):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo(name))
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "archive", "words"),
    [("raw", b"no tar", "no sound tar"), ("out", packed("../out"), "not a new name")],
    ids=["no tar", "escape"],
)
def test_an_upload_needs_its_builds_signature_and_a_bad_archive_fails_its_build(name, archive, words):
    path = f"/templates/{name}/builds/{ask('POST', '/v3/templates', key(), json={'name': name}).json()['buildID']}"
    signed = "/templates" + ask("GET", f"/templates/{name}/files/abc", key()).json()["url"].partition("/templates")[2]
    assert ask("PUT", signed.replace("abc?", "abd?"), content=archive).status_code == 401
    assert ask("PUT", signed, content=archive).status_code == 200
    steps = [{"type": "COPY", "args": [".", "/in"], "filesHash": "abc"}]
    assert ask("POST", f"/v2{path}", key(), json={"fromImage": "pocket", "steps": steps}).status_code == 202
    assert words in eventually(lambda: ask("GET", f"{path}/status", key()).json().get("reason"))["message"]
    ask("POST", "/v3/templates", key(), json={"name": name})
    assert ask("PUT", signed, content=archive).status_code == 401


def test_a_build_that_its_host_dies_under_has_failed_and_a_ready_one_lasts(own_host, monkeypatch):
    point_at(own_host, monkeypatch)
    add_pocket(own_host)
    ready = Template.build(Template().from_image("pocket"), "ready")
    cut = Template.build_in_background(Template().from_image("pocket").run_cmd("echo begun; sleep 1000"), "cut")
    eventually(lambda: "begun" in Template.get_build_status(cut).logs)
    own_host.restart()
    assert [Template.get_build_status(each).status.value for each in (ready, cut)] == ["ready", "error"]
    assert out("ready", "whoami") == "user\n" and not Template.exists("cut")


def test_setup_builds_the_two_default_templates(own_host, monkeypatch):
    """Here the package managers only note what they are asked for."""
    point_at(own_host, monkeypatch)
    add_pocket(own_host)
    note = "RUN for name in apt-get npm python3 useradd; do echo 'echo ${0##*/} $* >> /asked' > /bin/$name; done"
    own_host.client.images.build(
        text=f"FROM pocket\n{note}; chmod +x /bin/*; mkdir -p /usr/local", name="noting", allow=[]
    )
    done = own_host.cli("e2b", "setup", "--from", "noting", "--language", "r")
    assert done.returncode == 0, done.stderr
    base, interpreter = (set(out(name, "cat /asked").split()) for name in (None, "code-interpreter-v1"))
    assert {"git", "nodejs"} <= base and {"e2b-charts", "typescript@5", "r-base-core"} <= interpreter - base

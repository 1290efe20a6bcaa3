"""Reading compose files. No host is asked."""

import contextlib
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hutch
from hutch.client.compose import refusals
from hutch.client.compose.services import ServiceReader
from hutch.contract import InvalidRequestError, Limits, ServicePort

load = hutch.connect(start=False).compose.load


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder


def one(keys, top=None, **options):
    return load({"services": {"a": {"image": "x", **keys}}, **(top or {})}, **options).services["a"]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("$A ${A}b $$A $1 $ {x}", "a ab $A $1 $ {x}"),
        ("${EMPTY:-d} ${EMPTY-d} ${UNSET-d} ${A:-${UNSET:?unused}}", "d  d a"),
        ("${A:+y} ${EMPTY:+y} ${EMPTY+y} ${UNSET+y}", "y  y "),
        ('${UNSET:-${ALSO:-{"k": "$A"}}}!', '{"k": "a"}!'),
        ("${DOLLAR}", "$A"),
    ],
)
def test_variables(text, value):
    assert (
        one({"environment": {"V": text}}, variables={"A": "a", "EMPTY": "", "DOLLAR": "$A"}).environment["V"] == value
    )


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_values_are_kept_as_they_were_written(tmp_path, saved):
    text = """
x-base: &base {image: "x:${TAG}", user: nobody, x-own: {on: true, n: 2}}
services:
  a:
    <<: *base
    user: 1000
    env_file: [app.env, {path: missing.env, required: false}]
    environment: {V: 1.10, W: no, X: 0755, Y: true, GIVEN: , ABSENT: , OVER: $UNSET}
    ports: [22:22, "127.0.0.1:81-82:91-92", 9, {target: 7, published: "8"}]
    command: sh -c 'echo "é" $$HOME'
    deploy: {resources: {limits: {memory: 0.5gb, cpus: ""}}}
"""
    env = "# note\nexport LITERAL='$TAG'\nQUOTED=\"$TAG\\n\\$5\"\nBARE=${LITERAL} b # note\nOVER=file\n"
    files = {"compose.yaml": text, ".env": "TAG=1\nGIVEN=file\n", "app.env": env}
    found = load(write(tmp_path / "Café 1", {k: saved(v) for k, v in files.items()}), variables={"GIVEN": "caller"})
    a = found.services["a"]
    assert (a.image, a.user, a.command) == ("x:1", "1000", ["sh", "-c", 'echo "é" $HOME'])
    assert a.environment == {
        "LITERAL": "$TAG", "QUOTED": "1\n$5", "BARE": "$TAG b", "OVER": "", "V": "1.10", "W": "no", "X": "0755",
        "Y": "true", "GIVEN": "caller",
    }  # fmt: skip
    assert a.ports == [ServicePort(*pair) for pair in [(22, 22), (91, 81), (92, 82), (9, None), (7, 8)]]
    assert (a.limits, a.extensions) == (Limits(512), {"x-own": {"on": True, "n": 2}})
    assert found.notes == ["the variable UNSET is not set, so it is empty"]


def test_overrides_includes_and_extends(tmp_path):
    files = {
        "compose.yaml": """
include: [db/compose.yaml]
services:
  a:
    extends: {file: db/base.yaml, service: base}
    command: [one, two]
    environment: [A=1, B=1]
    ports: ["1"]
    tmpfs: /old
    privileged: true
    volumes: [./old:/data:ro, ./kept:/kept]
  debug: {image: x, profiles: [debug]}
""",
        "compose.override.yaml": """
services:
  a:
    command: [three]
    environment: {B: 2}
    ports: ["2"]
    tmpfs: !override /new
    privileged: !reset
    volumes: [./new:/data]
""",
        "db/compose.yaml": "services: {db: {build: {args: [V=$V]}}}",
        "db/.env": "V=own",
        "db/base.yaml": "services: {base: {build: ., environment: [C=1]}}",
    }
    found = load([write(tmp_path, files), {"services": {"a": {"environment": {"A": 3}, "volumes": []}}}], variables={})
    db, a = found.services.values()
    assert (db.build.context, db.build.args, a.build.context) == (tmp_path / "db", {"V": "own"}, tmp_path / "db")
    assert (a.command, a.environment) == (["three"], {"A": "3", "B": "2", "C": "1"})
    assert ([port.target for port in a.ports], [each.target for each in a.tmpfs]) == ([1, 2], ["/new"])
    assert [(mount.source.name, mount.read_only) for mount in a.mounts] == [("new", False), ("kept", False)]
    assert "debug" in load(tmp_path, profiles=["debug"]).services


@pytest.mark.parametrize(
    ("keys", "top"),
    [
        ({"volumes": ["../outside:/x"]}, {}),
        ({"volumes": ["./link:/x"]}, {}),
        ({"env_file": "link/a.env"}, {}),
        ({"build": "../outside"}, {}),
        ({"build": {"dockerfile": "../outside/Dockerfile"}}, {}),
        ({"build": "./context"}, {}),
        ({"extends": {"file": "link/compose.yaml", "service": "b"}}, {}),
        ({}, {"include": ["../outside/compose.yaml"]}),
        ({"secrets": ["s"]}, {"secrets": {"s": {"file": "../outside/a.env"}}}),
        ({"build": {"secrets": ["s"]}}, {"secrets": {"s": {"file": "../outside/a.env"}}}),
    ],
)
def test_a_file_reaches_outside_its_folder_only_if_that_is_allowed(tmp_path, keys, top):
    write(tmp_path, {"outside/a.env": "A=1", "outside/compose.yaml": "services: {b: {image: x}}", "own/context/x": ""})
    (tmp_path / "own/context/.dockerignore").symlink_to("../../outside/a.env")
    (tmp_path / "own/link").symlink_to("../outside")
    with pytest.raises(InvalidRequestError, match="outside the project's folder"):
        one(keys, top, folder=tmp_path / "own")
    assert one(keys, top, folder=tmp_path / "own", allow_paths=[tmp_path / "outside"])


def test_a_file_that_is_merged_in_from_outside_cannot_be_mounted(tmp_path):
    write(tmp_path, {"base.yaml": "services: {a: {image: x}}", "own/compose.yaml": "services: {a: {}}"})
    sources, own = [tmp_path / "base.yaml", tmp_path / "own"], tmp_path / "own"
    assert load(sources, folder=own).services["a"].image == "x"
    with pytest.raises(InvalidRequestError, match="outside the project's folder"):
        load([*sources, {"services": {"a": {"volumes": ["../base.yaml:/x"]}}}], folder=own)


def test_all_that_cannot_be_given_is_named_at_once_and_can_be_ignored():
    gpu = {"resources": {"reservations": {"devices": [{"capabilities": ["gpu"]}]}}}
    refused = {
        "privileged": True, "cap_add": ["SYS_ADMIN"], "network_mode": "host", "platform": "linux/s390x", "imag": "x",
        "ports": ["53/udp"], "volumes": ["/var/run/docker.sock:/s"], "scale": 2,
    }  # fmt: skip
    fine = {"init": True, "cap_drop": ["NET_RAW"], "runtime": "runc", "security_opt": ["no-new-privileges:true"]}
    with pytest.raises(InvalidRequestError) as raised:
        one(refused | fine | {"deploy": gpu})
    assert set(re.findall(r"services\.a\.(\w+):", raised.value.message)) == {*refused, "gpus"}
    assert one(refused | fine | {"deploy": gpu}, ignore=[*refused, "gpus"])


def test_chosen_services_bring_those_that_they_depend_on():
    services = {
        "gpu": {"image": "x", "gpus": "all"},
        "db": {"image": "x"},
        "seed": {"image": "x", "profiles": ["tools"], "depends_on": ["db"]},
        "shell": {"image": "x", "profiles": ["tools"], "depends_on": ["seed", "db"]},
    }
    assert list(load({"services": services}, services=["shell"]).services) == ["shell", "seed", "db"]
    with pytest.raises(InvalidRequestError, match="has no service 'bd'"):
        load({"services": services}, services="bd")


@pytest.mark.parametrize(
    ("top", "variables", "name"),
    [
        ("", {}, "myshop_1"),
        ("name: ${COMPOSE_PROJECT_NAME:-own}", {}, "own"),
        ("name: own", {"COMPOSE_PROJECT_NAME": "given"}, "given"),
    ],
)
def test_the_projects_name_is_a_variable(tmp_path, top, variables, name):
    text = f"{top}\nservices: {{a: {{image: '${{COMPOSE_PROJECT_NAME:?}}', environment: [COMPOSE_PROJECT_NAME]}}}}"
    a = load(write(tmp_path / "My Shop_1", {"compose.yaml": text}), variables=variables).services["a"]
    assert (a.image, a.environment) == (name, {"COMPOSE_PROJECT_NAME": name})


def test_compose_file_chooses_the_files_within_the_folder(tmp_path):
    files = {"compose.yaml": "services: {usual: {image: x}}", ".env": "COMPOSE_FILE=sub/a.yml:b.yml"}
    files |= {"sub/a.yml": "services: {a: {build: .}}", "b.yml": "services: {b: {image: x}}"}
    found = load(write(tmp_path, files), variables={})
    assert (list(found.services), found.services["a"].build.context) == (["a", "b"], tmp_path / "sub")
    with pytest.raises(InvalidRequestError, match="outside the project's folder"):
        load(tmp_path / "sub", variables={"COMPOSE_FILE": "../b.yml"})


def test_a_builds_secret_is_its_files_bytes(tmp_path):
    (tmp_path / "key").write_bytes(key := b"\xef\xbb\xbf\xff\r\n")
    built = one({"build": {"secrets": ["key"]}}, {"secrets": {"key": {"file": "key"}}}, folder=tmp_path)
    assert built.build.secrets == {"key": key}


def test_a_volume_of_the_home_must_be_allowed():
    source = {
        "services": {"a": {"image": "x", "volumes": ["v:/v"]}},
        "volumes": {"v": {"external": True, "name": "db"}},
    }
    with pytest.raises(InvalidRequestError, match="the volume db, give --allow-volume"):
        load(source)
    assert load(source, allow_volumes=["db"]).external_volumes == {"v": "db"}


def doubling(template):
    return "x-0: &a0 {k: v}\n" + "".join(f"x-{n + 1}: &a{n + 1} {template.replace('N', str(n))}\n" for n in range(40))


BAD_FILES = {
    "line 2": "services:\n\ta: 1",
    "`image` is given twice": "services: {a: {image: x, image: y}}",
    "no service": "",
    "a.image`: the variable NO is required: set it": "services: {a: {image: '${NO:?set it}'}}",
    "is not closed": "services: {a: {image: '${A:-'}}",
    "in a circle": "services: {a: {image: x, depends_on: [b]}, b: {image: x, links: [a]}}",
    "'n' is not among the top-level `networks`": "services: {a: {image: x, networks: [n]}}",
    "includes or extends itself": "include: [compose.yaml]",
    "refers to itself": "x-a: &a [*a]",
    "nested more than": "- " * 100_000,
    "over 200000 values": doubling("{<<: [*aN, *aN]}"),
    "larger than": "#" * 2**21,
}


@pytest.mark.parametrize("error", BAD_FILES)
def test_bad_files(tmp_path, error):
    with pytest.raises(InvalidRequestError, match=re.escape(error)):
        load(write(tmp_path, {"compose.yaml": BAD_FILES[error]}), variables={})


KEYS = [name[6:] for name in vars(ServiceReader) if name.startswith("_read_")] + [
    *refusals._REFUSED,
    "deploy",
    "extends",
]
WORDS = [
    "type", "source", "target", "bind", "volume", "tmpfs", "context", "args", "secrets", "test", "path", "default",
    "resources", "limits", "soft", "v", "1", "a:b", "./x",
]  # fmt: skip
VALUES = st.recursive(
    st.sampled_from([None, True, -1, "", "\0", *WORDS]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=150)
@given(st.sampled_from(KEYS), VALUES, st.sampled_from(["networks", "volumes", "secrets", "include", "name"]), VALUES)
def test_any_value_is_read_or_refused(key, value, section, entry):
    for keys, top in [({key: value}, {}), ({"volumes": ["v:/v"]}, {"volumes": {"v": {}}, section: entry})]:
        with contextlib.suppress(InvalidRequestError):
            assert one(json.loads(json.dumps(keys)), top).name == "a"

"""Finding and setting cgroups, on made-up trees, and what a plan's limits come to without them."""

import os
import resource

import pytest

from hutch.backends.backend import Reading
from hutch.backends.container import cgroups, delegation, resource_limits
from hutch.contract.computers import Limits
from hutch.contract.errors import BackendUnavailableError
from hutch.contract.usage import EnforcedLimit


def tree(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name.replace("_", ".", 1)).write_text(text)
    return folder


def v2_mount(path, root="/"):
    escaped = str(path).replace(" ", "\\040")
    return f"30 24 0:26 {root} {escaped} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"


def scope(folder, members):
    return tree(folder, cgroup_controllers="cpu io memory pids", cgroup_type="domain", cgroup_procs=members)


def test_v2_a_host_alone_in_its_cgroup_steps_down_into_a_leaf(tmp_path):
    own = scope(tmp_path / "a b/app.scope", f"{os.getpid()}\n")
    assert cgroups.usable(v2_mount(own.parent), "0::/app.scope\n") == dict.fromkeys(("memory", "cpu", "pids"), str(own))
    assert (own / "hutch-host/cgroup.procs").read_text() == str(os.getpid())
    assert (own / "cgroup.subtree_control").read_text() == "+memory +cpu +pids"


def test_v2_a_host_that_has_stepped_down_goes_no_deeper(tmp_path):
    own = scope(tmp_path / "app.scope", "")
    tree(own / "hutch-host")
    assert cgroups.usable(v2_mount(tmp_path), "0::/app.scope/hutch-host\n")["memory"] == str(own)


def test_v2_a_cgroup_shared_with_other_programs_is_left_alone(tmp_path):
    own = scope(tmp_path / "session.scope", f"1\n{os.getpid()}\n")
    before = sorted(own.iterdir())
    assert cgroups.usable(v2_mount(tmp_path), "0::/session.scope\n") == {}
    assert sorted(own.iterdir()) == before


USERS = "/user.slice/user-1000.slice/user@1000.service"


@pytest.mark.parametrize(
    ("membership", "unit"),
    [
        ("0::/system.slice/agents.service\n", ("agents.service", False)),
        ("0::/system.slice/_cpu.service/hutch-host\n", ("cpu.service", False)),
        ("0::/user.slice/user-0.slice/session-3.scope\n", ("session-3.scope", False)),
        (f"0::{USERS}/app.slice/hutch.service/hutch-host\n", ("hutch.service", True)),
        ("4:memory:/\n1:name=systemd:/system.slice/a:b.service\n0::/\n", ("a:b.service", False)),
        (f"0::{USERS}\n", None),
        ("0::/\n", None),
    ],
)
def test_under_systemd_only_a_unit_that_delegates_gives_its_cgroup(membership, unit, monkeypatch):
    monkeypatch.setattr(delegation, "is_running", lambda: True)
    assert delegation.may_take(membership, lambda *asked: asked == unit) == (unit is not None)
    assert not delegation.may_take(membership, lambda *_: False)
    monkeypatch.setattr(delegation, "is_running", lambda: False)
    assert delegation.may_take(membership, lambda *_: False)


def test_v1_controllers_are_found_where_they_are_mounted(tmp_path):
    tree(tmp_path / "cpu")
    tree(tmp_path / "memory/job")
    tree(tmp_path / "pids")
    mounts = (
        f"1 0 0:1 / {tmp_path}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
        f"2 0 0:2 /docker/x {tmp_path}/memory rw - cgroup cgroup rw,memory\n"
        f"3 0 0:3 /elsewhere {tmp_path}/pids rw - cgroup cgroup rw,pids\n"
    )
    found = cgroups.usable(mounts, "3:pids:/\n2:memory:/docker/x/job\n1:cpu,cpuacct:/\n")
    assert found == {"cpu": f"{tmp_path}/cpu", "cpuacct": f"{tmp_path}/cpu", "memory": f"{tmp_path}/memory/job"}


def test_v2_limits_are_set_and_usage_is_read(tmp_path):
    tree(tmp_path, cgroup_controllers="", memory_max="", cpu_max="", pids_max="", memory_current="9000\n")
    tree(tmp_path, memory_stat="anon 1\ninactive_file 1000\n", cpu_stat="usage_usec 7000\n", pids_current="4\n")
    (tmp_path / "memory.swap.max").touch()
    group = dict.fromkeys(("memory", "cpu", "pids"), str(tmp_path))
    cgroups.limit(group, 2**26, 0.5, 33)
    written = [(tmp_path / name).read_text() for name in ("memory.max", "memory.swap.max", "cpu.max", "pids.max")]
    assert written == [str(2**26), "0", "50000 100000", "33"]
    assert cgroups.meter(group) == Reading(memory_bytes=8000, cpu_ms=7, processes=3)
    assert cgroups.memory_events(group) == f"{tmp_path}/memory.events"


def test_a_sweep_takes_only_what_a_dead_host_left(tmp_path):
    kept = {f"hutch-{os.getpid()}-ab", "hutch-host", "other-99999999-ab"}
    for name in (*kept, "hutch-99999999-ab"):
        (tmp_path / name).mkdir()
    cgroups.sweep({"pids": str(tmp_path)})
    assert set(os.listdir(tmp_path)) == kept


def test_without_cgroups_memory_is_watched_and_processes_fall_to_an_rlimit():
    asked = Limits(memory_mib=64, processes=20)
    limits = resource_limits.enforced(asked, (), "6.1.0")
    resource_limits.require(asked, limits)
    assert (limits.memory_mib, limits.cpus, limits.processes) == (
        EnforcedLimit(64, "watch"),
        EnforcedLimit(),
        EnforcedLimit(20, "rlimit"),
    )
    assert resource_limits.guest_settings(limits)["rlimits"] == {"RLIMIT_NPROC": (21, 21)}


@pytest.mark.parametrize(("asked", "key"), [(Limits(cpus=1), "cpus"), (Limits(processes=20), "processes")])
def test_a_limit_that_nothing_would_enforce_is_an_error(asked, key):
    with pytest.raises(BackendUnavailableError, match=rf"limits\.{key}.*hutch doctor"):
        resource_limits.require(asked, resource_limits.enforced(asked, ("memory",), "5.10.0-generic"))


def test_an_rlimit_never_asks_for_more_than_the_host_has(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (10, 100))
    settings = resource_limits.guest_settings(resource_limits.enforced(Limits(), ("memory",), "6.1"))
    assert settings == {"rlimits": {"RLIMIT_NPROC": (100, 100)}}

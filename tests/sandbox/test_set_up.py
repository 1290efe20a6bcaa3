"""Each reason why no sandbox can start is told apart, and nothing then runs outside one."""

import json
import shutil

import pytest
import unprivileged
from hosts import Host
from needs import needs, needs_root

from hutch.backends.isolation.diagnosis import explain
from hutch.contract import BackendUnavailableError


def refusal(host):
    ran = host.folder / "ran"
    with pytest.raises(BackendUnavailableError) as refused:
        host.client.computer("dev").bash(f"touch {ran}")
    doctor = host.cli("doctor", "--json")
    assert not ran.exists() and doctor.returncode == 1
    return refused.value.message + json.loads(doctor.stdout)[0]["detail"]


def test_bubblewrap_is_missing(folder):
    for program in ("ldd", "sh", "nice", "rm", "nsenter", "unshare", "mount", "rg"):
        (folder / program).symlink_to(shutil.which(program))
    with Host(env={"PATH": str(folder)}) as host:
        assert refusal(host).count("apt-get install bubblewrap") == 2


def test_bubblewrap_is_too_old(folder):
    (folder / "bwrap").write_text("#!/bin/sh\necho 'bwrap: Unknown option --clearenv' >&2; exit 1\n")
    (folder / "bwrap").chmod(0o755)
    with Host(env={"PATH": f"{folder}:/usr/bin:/bin"}) as host:
        assert refusal(host).count("too old: Hutch needs 0.6.1") == 2


def test_proc_is_masked_as_in_docker():
    needs_root("to mask /proc in a mount namespace")
    mask = ["unshare", "--mount", "sh", "-c", 'mount --bind /dev/null /proc/uptime && exec "$@"', "sh"]
    with Host(prefix=mask, ordinary_user=True) as host:
        assert refusal(host).count("systempaths=unconfined (podman") == 2


def test_user_namespaces_are_switched_off():
    needs("unshare")
    switch = ["unshare", "-Ur", "sh", "-c", 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"', "sh"]
    host = Host(ordinary_user=True)
    host.prefix = [*unprivileged.prefix(), *switch]
    with host:
        assert refusal(host).count("sysctl -w user.max_user_namespaces") == 2


@pytest.mark.parametrize(
    "said",
    ["bwrap: setting up uid map: Permission denied", "bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted"],
)
def test_apparmor_is_told_from_a_filter_around_the_host(said):
    assert "doctor --fix" in explain(said, {"kernel.apparmor_restrict_unprivileged_userns": "1"}.get)
    assert "seccomp=unconfined" in explain(said, {}.get)


def test_doctor_passes_where_all_works(each_host):
    doctor = each_host.cli("doctor")
    assert doctor.returncode == 0 and doctor.stdout.startswith("ok    sandbox"), doctor

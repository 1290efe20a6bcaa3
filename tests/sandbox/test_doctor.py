"""`hutch doctor`. Its fixes are made only in a mount namespace whose /etc and /usr/local are scratch layers."""

import json
import shlex
import subprocess
import sys

import pytest
import unprivileged
from hosts import Host, plain_environment
from needs import needs, needs_root

from hutch.backends import apparmor
from hutch.backends.isolation import boundary

UID = unprivileged.UID
HUTCH = f"{sys.executable} -m hutch"
SCRATCH_MACHINE = f"""set -eu
mount -t tmpfs tmpfs layers
for place in /etc /usr/local; do
    mkdir -p layers$place/top layers$place/work
    mount -t overlay -o lowerdir=$place,upperdir=layers$place/top,workdir=layers$place/work overlay $place
done
echo 'alice:x:{UID}:{UID}::/:/bin/sh' >> /etc/passwd
printf 'bob:100000:65536\\r\\n# a note\\ncarol:200000:65536' > /etc/subuid
rm -f /etc/subgid
printf '#!/bin/sh\\necho "parser $*"; exit ${{PARSER_EXIT:-0}}\\n' > /usr/local/bin/apparmor_parser
chmod +x /usr/local/bin/apparmor_parser
export SUDO_USER=alice PATH=/usr/local/bin:$PATH HUTCH_HOME=$PWD/alice/home
umask 077
as_alice() {{ {shlex.join(unprivileged.prefix())} "$@"; }}
fix_as_on_ubuntu() {{
    unshare --mount sh -c 'mount -t tmpfs tmpfs /proc/sys/kernel &&
        echo 1 > /proc/sys/kernel/apparmor_restrict_unprivileged_userns && {HUTCH} doctor --fix'
}}
"""


def on_a_scratch_machine(folder, script):
    needs_root("for a mount namespace with its own /etc")
    needs("newuidmap")
    for name in ("layers", "alice"):
        (folder / name).mkdir()
    unprivileged.give(folder / "alice")
    argv = ["unshare", "--mount", "--propagation", "private", "bash", "-c", SCRATCH_MACHINE + script]
    done = subprocess.run(argv, cwd=folder, env=plain_environment(), input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def checks_in(text):
    return {check["name"]: check for check in json.loads(text)}


def test_the_running_host_is_asked_and_not_doctors_own_process(each_host):
    checks = checks_in(each_host.cli("doctor", "--json").stdout)
    assert str(each_host.process.pid) in checks["host"]["detail"]
    assert all(checks[name]["works"] for name in ("sandbox", "set-up", "starts", "network", "search"))
    with each_host.client.computer() as computer:
        held = computer.limits.usage().limits.memory_mib.enforced_by
    assert ("only watched" in checks["cgroups"]["detail"]) == (held == "watch")


def test_with_no_host_it_tries_the_homes_own_file_system_and_says_what_a_copy_costs(folder):
    said = on_a_scratch_machine(folder, f"HUTCH_HOME=/usr/local/home {HUTCH} doctor --json; rmdir /usr/local/home")
    checks = checks_in(said)
    assert checks["sandbox"]["works"] and not checks["overlays"]["works"]
    assert "starts as a copy" in checks["overlays"]["detail"] and "none is running" in checks["host"]["detail"]


def test_a_home_that_cannot_be_made_fails():
    host = Host(home="/proc/no/home")
    with host.unstarted():
        done = host.cli("doctor")
    assert done.returncode == 1 and done.stdout.startswith("FAIL  host")


def test_the_fix_is_shown_made_once_and_gives_real_users(folder):
    launcher = apparmor.launcher_path(UID)
    script = f"""
        as_alice {HUTCH} doctor --json > before
        ! as_alice {HUTCH} doctor --fix 2>&1 && [ ! -e /etc/subgid ] || exit 1
        fix_as_on_ubuntu; fix_as_on_ubuntu
        tail -qn 2 /etc/subuid /etc/subgid; stat -c '%a %u' {launcher}
        as_alice {HUTCH} doctor --json > after
        printf '#!/bin/sh\\necho "$1" >> %s; exec "$@"' $PWD/alice/launched > {launcher}
        as_alice {HUTCH} doctor > /dev/null
    """
    said = on_a_scratch_machine(folder, script)
    assert apparmor.profile(UID) in said and said.count(f"parser --replace /etc/apparmor.d/hutch-{UID}\n") == 1
    assert "that takes root" in said and "needs no change for alice" in said
    assert said.endswith(f"carol:200000:65536\nalice:265536:65536\nalice:265536:65536\n500 {UID}\n")
    before, after = (checks_in((folder / name).read_text())["users"] for name in ("before", "after"))
    assert not before["works"] and "doctor --fix" in before["detail"] and after["works"]
    assert {line.rpartition("/")[2] for line in (folder / "alice/launched").read_text().split()} == {"bwrap", "unshare"}


def test_a_profile_that_does_not_load_is_not_left_behind(folder):
    script = f"! PARSER_EXIT=1 fix_as_on_ubuntu 2>&1 && [ ! -e /etc/apparmor.d/hutch-{UID} -a ! -e /etc/subgid ]"
    assert "Change 1 failed" in on_a_scratch_machine(folder, script)


@pytest.mark.parametrize("flag", [flag for flag in boundary.USERS_FLAGS if flag.startswith("CAP_")])
def test_the_profile_allows_each_capability_that_a_sandbox_keeps(flag):
    assert f" {flag.removeprefix('CAP_').lower()}" in apparmor.profile(1000)

"""The default image as a place to work."""

import json
import os
import zipfile

import pytest
from hosts import run
from images.samples import entry, tar
from needs import lacking
from snapshots.trees import sh

WRITE = """
mkdir /app; echo app > /app/file; echo opt > /opt/file; echo var > /var/lib/file; echo '# mine' >> /etc/services
rm -r /etc/protocols /srv /var/log; mkdir /var/log; echo kept > /var/tmp/file; ln ~/../app/file ~/link; ln ~/link link
"""
READ = """
cat /app/file /opt/file /var/lib/file /var/tmp/file; tail -1 /etc/services
find /etc/protocols /srv 2>/dev/null; ls /var/log
"""
WRITTEN = "app\nopt\nvar\nkept\n# mine\n"


def on_the_machine(program):
    if not os.path.exists(f"/usr/bin/{program}"):
        lacking(f"{program} is not in /usr/bin")


def test_the_root_lasts_through_sleep_forks_and_exports(each_host, host, folder):
    with each_host.client.computer() as computer, each_host.client.computer() as other:
        sh(computer, WRITE)
        computer.sleep()
        assert sh(computer, READ) == WRITTEN
        assert sh(other, "ls -d /app /srv 2>/dev/null; :") == "/srv\n"
        with computer.snapshots.fork() as fork:
            assert sh(fork, READ) == WRITTEN
            each_host.client.snapshots.export(fork.snapshots.create().id, folder / "file")
    with host.client.computer(snapshot=host.client.snapshots.import_(folder / "file").id) as moved:
        assert sh(moved, READ) == WRITTEN


def test_commands_run_after_the_workspace_is_removed(computer):
    sh(computer, "touch file; rm -rf /workspace")
    assert sh(computer, "pwd; ls") == "/workspace\n"


def test_pip_and_npm_install_programs_that_last(computer, folder):
    for program in ("pip", "npm"):
        on_the_machine(program)
    with zipfile.ZipFile(folder / "wheel", "w") as wheel:
        wheel.writestr("tiny.py", "def main(): print('from pip')")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": "[console_scripts]\ntiny = tiny:main\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"tiny-1.dist-info/{name}", text)
    computer.files.write_bytes("/tmp/tiny-1-py3-none-any.whl", (folder / "wheel").read_bytes())
    described = json.dumps({"name": "small", "version": "1.0.0", "bin": "run"}).encode()
    package = tar(entry("package/package.json", described), entry("package/run", b"#!/bin/sh\necho from npm\n"))
    computer.files.write_bytes("/tmp/small.tar", package)
    sh(computer, "pip install --no-index /tmp/*.whl && npm install -g --offline /tmp/small.tar")
    computer.sleep()
    assert sh(computer, "tiny; small; python3 -c 'import tiny'") == "from pip\nfrom npm\n"


def test_the_machines_programs_find_their_configuration(computer):
    if not os.path.exists("/usr/bin/mvn"):
        pytest.skip("mvn is not in /usr/bin")
    assert "Java version" in sh(computer, "mvn -v 2>&1")


def test_it_has_the_accounts_that_debians_configuration_names(computer):
    on_the_machine("dpkg")
    assert sh(computer, "su -s /bin/sh www-data -c 'id -u'; grep -c ^root: /etc/passwd") == "33\n1\n"


def test_apt_says_to_use_an_image(computer):
    on_the_machine("apt-get")
    refused = computer.bash("apt-get -y install sl")
    assert refused.status == "failed" and "Use an imported image" in refused.output.stderr
    assert sh(computer, "apt-get --version").startswith("apt ")


def test_root_adds_a_user_who_logs_in_from_a_script_or_an_earlier_shell(computer):
    on_the_machine("su")
    run(computer, "true", shell="early")
    sh(computer, "mkdir -p /etc/profile.d; echo 'export GREETING=hello' > /etc/profile.d/mine.sh")
    sh(computer, "useradd -m ada && echo ada:secret | chpasswd")
    computer.files.write("script", "su - ada -c 'echo $GREETING $(whoami) $PWD'")
    assert sh(computer, "sh script") == run(computer, "sh script", shell="early") == "hello ada /home/ada\n"


def test_root_becomes_another_user_on_a_terminal(computer):
    on_the_machine("su")
    with computer.terminals.attach(computer.terminals.open().id) as viewer:
        viewer.write("su -s /bin/sh nobody -c 'id -u'; exit\r")
        assert b"65534" in b"".join(viewer)

"""Real programs that drop root, under a host that has no subordinate ids."""

import pytest
from hosts import eventually, run
from images import samples

from hutch.contract.errors import BackendUnavailableError


@pytest.fixture(scope="module")
def client(ordinary_host):
    with ordinary_host.client.computer(image=_import(ordinary_host.client, samples.debian(), "plain")) as computer:
        if computer.info().users == "real":
            pytest.skip("this user has subordinate ids")
    yield ordinary_host.client
    ordinary_host.client.images.delete("plain")


def _import(client, layout, name):
    client.images.import_(layout, name=name)
    return name


@pytest.fixture(scope="module")
def server(client):
    with client.computer(image=_import(client, samples.debian_with_daemons(), "daemons")) as computer:
        run(computer, "useradd -m -s /bin/bash -G users -p '*' ada")
        yield computer
    client.images.delete("daemons")


@pytest.mark.parametrize(
    "become",
    ["su ada -c", "su - ada -c", "runuser -u ada -- sh -c", "sudo -u ada sh -c",
     "setpriv --reuid=ada --regid=ada --init-groups sh -c"],
)  # fmt: skip
def test_root_becomes_a_user_for_that_process_tree_alone(server, become):
    printed = run(server, f"{become} '(env -i /usr/bin/id &) | cat'; id -u; sudo id -u")
    assert printed == "uid=1000(ada) gid=1000(ada) groups=1000(ada),100(users)\n0\n0\n"


def test_a_static_program_drops_root_and_has_no_way_back(server):
    server.files.write_bytes("/bin/busybox", samples.busybox()[1][1], mode=0o755)
    assert run(server, "busybox su ada -c 'busybox id -u'") == "1000\n"
    assert run(server, "su ada -c 'setpriv --reuid=0 id -u' 2> /dev/null || echo refused") == "refused\n"


def test_nginx_has_live_workers(server):
    assert "Welcome to nginx" in run(server, "service nginx start && curl -s http://127.0.0.1/")
    assert "worker process" in run(server, "pgrep -a nginx; service nginx stop")


def test_cron_runs_a_users_job(server):
    run(server, "echo '@reboot id -un > /tmp/fired' | crontab -u ada - && service cron start")
    eventually(lambda: run(server, "cat /tmp/fired; true") == "ada\n")


def test_postfix_delivers_to_a_user(server):
    run(server, "postconf myhostname=example.com inet_interfaces=loopback-only mydestination=localhost && newaliases")
    run(server, "postfix start && echo hello | sendmail ada@localhost")
    eventually(lambda: "hello" in run(server, "cat /var/mail/ada; true"))
    run(server, "postfix stop")


def test_postgresql_starts_and_knows_its_local_clients(server):
    run(server, "service postgresql start")
    assert run(server, "su - postgres -c 'psql -Atc \"select user\"'") == "postgres\n"
    assert "Peer authentication failed" in server.bash("psql -U postgres", timeout_ms=60_000).output.stderr
    run(server, "service postgresql stop")


def test_sshd_lets_a_user_in_to_a_repository_of_their_own(server):
    run(server, "su - ada -c 'ssh-keygen -qt ed25519 -N \"\" -f ~/.ssh/key; cp .ssh/key.pub .ssh/authorized_keys'")
    run(server, "su - ada -c 'git init -q /tmp/repository' && service ssh start")
    run(server, "until [ -e /run/sshd.pid ]; do sleep 0.02; done")  # sshd detaches before it listens.
    ssh = "ssh -i ~ada/.ssh/key -o StrictHostKeyChecking=no ada@127.0.0.1"
    assert run(server, f"{ssh} 'id -un; git -C /tmp/repository status -s'") == "ada\n"
    assert run(server, f"{ssh} -tt 'stat -c %U $(tty)'").strip() == "ada"


def test_a_user_is_added_and_used_in_one_command_and_owners_last(client):
    with client.computer(image="plain") as computer:
        made = "umask 27; echo a > file; mkdir folder; stat -c '%U %a' file folder"
        assert run(computer, f'useradd ada && su ada -c "{made}"') == "ada 640\nada 750\n"
        run(computer, "touch given; chown ada:staff given; chgrp users given; ! chown ada missing")
        computer.files.write("file", "replaced")
        with computer.snapshots.fork() as fork:
            owners = run(fork, "stat -c %U:%G file folder given /etc/shadow .").split()
            assert owners == ["ada:ada", "ada:ada", "ada:users", "root:shadow", "root:root"]


def test_the_host_image_fakes_users_only_for_commands_that_change_theirs(client):
    with client.computer() as computer:
        assert computer.info().users == "faked"
        assert "Invalid argument" in computer.bash("python3 -c 'import os; os.setuid(65534)'").output.stderr
        assert run(computer, "setpriv --reuid=65534 id -un") == "nobody\n"


def test_a_plan_that_needs_real_users_is_refused(client):
    with pytest.raises(BackendUnavailableError, match=r"subordinate ids.*VM"):
        client.computer("strict", image="plain", real_users=True)
    assert "strict" not in [computer.name for computer in client.computers()]


def test_real_users_keep_each_other_out_and_pay_for_no_faking(subordinate_host):
    with subordinate_host.client.computer(real_users=True) as computer:
        assert computer.info().users == "real"
        assert run(computer, "setpriv --reuid=65534 grep Uid /proc/self/status").split()[1] == "65534"
        assert run(computer, "setpriv --reuid=65534 touch /root/mine 2> /dev/null || echo denied") == "denied\n"


def test_a_wake_is_refused_once_real_users_have_gone(subordinate_host):
    computer = subordinate_host.client.computer("was-real", real_users=True)
    computer.sleep()
    path = subordinate_host.env["PATH"]
    (subordinate_host.folder / "newuidmap").symlink_to("/bin/false")
    try:
        subordinate_host.env["PATH"] = f"{subordinate_host.folder}:{path}"
        subordinate_host.restart()
        assert computer.info().users == "faked"
        with pytest.raises(BackendUnavailableError, match="realUsers"):
            computer.bash("true")
    finally:
        subordinate_host.env["PATH"] = path
        subordinate_host.restart()
        computer.delete()


def test_a_shell_that_began_without_other_users_says_so_once(client):
    with client.computer() as computer:

        def sh(command):
            return computer.bash(command, shell="main", timeout_ms=60_000).output

        become = "setpriv --reuid=65534 id -u"
        assert sh("true").stderr == ""
        assert "before other users" in sh(become).stderr and "before other users" not in sh(become).stderr
        sh("exit")
        assert sh(become).stdout == "65534\n"

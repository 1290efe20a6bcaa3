"""Debian's own servers, started as their manuals say, through a sleep and in a fork."""

import pytest
from hosts import eventually, run
from images import samples

ASK = """
su - postgres -c 'psql -Atc "table t"'
ssh -o StrictHostKeyChecking=no -o LogLevel=error localhost 'echo $USER'
curl -sS http://localhost/ | grep -om1 Welcome
"""
ANSWERS = "kept\nroot\nWelcome\n"


@pytest.mark.timeout(600)
def test_postgresql_sshd_and_nginx_come_back(ordinary_host):
    client = ordinary_host.client
    image = client.images.import_(samples.debian_with_daemons(), name="services")
    with client.computer(image=image.digest) as computer:
        client.images.delete("services")
        run(computer, "ssh-keygen -qt ed25519 -N '' -f ~/.ssh/id_ed25519; cp ~/.ssh/*.pub ~/.ssh/authorized_keys")
        for name in ("postgresql", "ssh", "nginx"):
            started = computer.processes.start(f"service {name} start", restart="wake")
            assert computer.processes.wait(started.id, timeout_ms=90_000).process.exit_code == 0
        run(computer, """su - postgres -c "psql -c \\"create table t as select 'kept' word\\"" """)
        run(computer, "until [ -e /run/sshd.pid ]; do sleep 0.02; done")  # sshd detaches before it listens.
        assert run(computer, ASK) == ANSWERS
        with computer.snapshots.fork() as fork:
            eventually(lambda: fork.bash(ASK, timeout_ms=60_000).output.stdout == ANSWERS, 90)
        computer.sleep(grace_seconds=60)
        eventually(lambda: computer.bash(ASK, timeout_ms=60_000).output.stdout == ANSWERS, 90)
        assert "not properly shut down" not in run(computer, "cat /var/log/postgresql/*")

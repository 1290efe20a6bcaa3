"""A named shell in an image that has no bash."""

from images import samples


def test_a_named_shell_is_sh_where_there_is_no_bash(client, folder):
    (folder / "root.tar").write_bytes(samples.tar(*samples.busybox()))
    with client.computer(image=client.images.import_(folder / "root.tar").digest) as computer:

        def sh(command, **options):
            return computer.exec(command, **{"shell": "main", "timeout_ms": 60_000, **options}).output

        sh("cd /tmp; kept=1; f() { echo f; }")
        assert sh("echo 'open").exit_code == 2
        assert sh("env | grep ^S=; cat", env={"S": "s"}, stdin="in").stdout == "S=s\nin"
        assert sh("while :; do sleep 999; done; echo on", timeout_ms=300).exit_code == 124
        assert sh("echo $PWD $kept $(f) ${S-gone}").stdout == "/tmp 1 f gone\n"

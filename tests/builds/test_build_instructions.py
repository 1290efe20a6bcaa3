"""What each instruction does, and that other tools read the result as Hutch does."""

import gzip
import json
import subprocess
import tarfile

import pytest
from builds.contexts import add_base, build, inside, printed, write
from hosts import plain_environment
from images.samples import entry, link, tar
from images.samples import folder as folder_entry

from hutch.contract import BuildFailedError, ImageHealthcheck

SURVEY = (
    "cd /; find app old tmp run srv home -type f -o -type d | sort | xargs stat -c '%n %a %u:%g %F'; "
    "stat -c %h app/one; readlink app/soft; cat app/* tmp/* 2>&-; true"
)


@pytest.mark.parametrize("kind", ["host", "ordinary_host", "subordinate_host"])
def test_a_built_image_is_the_same_after_an_export_and_an_import(request, kind, folder):
    client = add_base(request.getfixturevalue(kind))
    image, events = build(client, """
        FROM base
        WORKDIR /app
        COPY notes.txt .
        COPY --chown=ada:staff --chmod=640 notes.txt /tmp/copied
        RUN cat /tmp/copied && echo ran > /tmp/ran && mkdir /var/run/daemon && echo 1 > one && \\
            chmod 4755 one && ln one two && ln -s one soft && \\
            rm /old/other && rm -r /old/inner && mkdir /old/inner && echo x >> /etc/hosts
        RUN cat /tmp/ran && rm /tmp/ran && mkdir -p /home/ada && chown ada:ada /home/ada
        USER ada
        WORKDIR /srv/hers
        RUN id -u && echo $HOME && touch made
    """, write(folder / "context", {"notes.txt": "notes\n"}), name="whole")  # fmt: skip
    assert printed(events) == "notes\nran\n1000\n/home/ada\n"
    assert (image.names, image.user, image.working_dir) == (["whole"], "ada", "/srv/hers")
    seen = inside(client, image, SURVEY)
    assert {
        "app/one 4755 0:0 regular file", "tmp/copied 640 1000:50 regular file", "run/daemon 755 0:0 directory",
        "home/ada 755 1000:1001 directory", "srv/hers/made 644 1000:1001 regular empty file",
        "old/inner 755 0:0 directory", "2", "one",
    } <= set(seen.splitlines())  # fmt: skip
    assert not any(name in seen for name in ("old/other", "old/inner/file", "tmp/ran"))
    with client.computer(image="whole") as computer:
        warned = [event.line for event in events if event.kind == "warning"]
        assert warned == ([4] if computer.info().users == "faked" else [])
        assert computer.exec("id -u; pwd").output.stdout == "0\n/srv/hers\n"

    client.images.export("whole", folder / "whole.tar")
    client.images.delete("whole")
    client.images.prune()
    imported = client.images.import_(folder / "whole.tar", digest=image.digest)
    assert inside(client, imported, SURVEY) == seen
    client.images.delete(imported.digest)


def layers_of(client, image, folder):
    """The members of each layer, after skopeo has checked every digest."""
    client.images.export(image.digest, folder / "image.tar")
    copy = ["skopeo", "copy", "-q", f"oci-archive:{folder}/image.tar", f"docker-archive:{folder}/docker.tar"]
    subprocess.run(copy, check=True, env=plain_environment())
    with tarfile.open(folder / "docker.tar") as archive:
        (manifest,) = json.load(archive.extractfile("manifest.json"))
        return [tarfile.open(fileobj=archive.extractfile(name)).getnames() for name in manifest["Layers"]]


def test_settings_and_variables(builder):
    image, events = build(builder, """
        ARG TAG=latest
        ARG GLOBAL=global
        FROM --platform=$BUILDPLATFORM base:${TAG}
        ARG GLOBAL GIVEN=default UNSET TARGETOS
        ENV A="one two" PATH=/opt/bin:$PATH
        ENV B ${A} and ${UNSET:-more}
        ENV A=changed C=$A
        SHELL ["/bin/sh", "-e", "-c"]
        RUN echo "$GLOBAL $GIVEN ${UNSET-unset} ${TAG-unset} $TARGETOS $FROM_BASE $-"
        RUN ["echo", "$A", "it's"]
        LABEL a=b "c d"="$GIVEN"
        EXPOSE 80 53/UDP 7000-7001
        VOLUME ["/data"]
        STOPSIGNAL SIGQUIT
        HEALTHCHECK --interval=1m30s --retries=2 CMD test -e /ready
        ENTRYPOINT exec serve
    """, build_args={"GIVEN": "given"}, labels={"a": "outer"})  # fmt: skip
    assert printed(events) == "global given unset unset linux yes ce\n$A it's\n"
    assert image.env == {
        "PATH": "/opt/bin:/bin", "FROM_BASE": "yes", "A": "changed", "B": "one two and more", "C": "one two",
    }  # fmt: skip
    assert (image.entrypoint, image.cmd) == (["/bin/sh", "-e", "-c", "exec serve"], [])
    assert (image.labels, image.volumes, image.stop_signal) == ({"a": "outer", "c d": "given"}, ["/data"], "SIGQUIT")
    assert image.exposed_ports == ["53/udp", "7000/tcp", "7001/tcp", "80/tcp"]
    assert image.healthcheck == ImageHealthcheck(["CMD-SHELL", "test -e /ready"], interval_ms=90_000, retries=2)


def test_stages_and_copies_between_them(builder):
    text = """
        FROM base AS Tools
        ENV MADE=tools
        RUN mkdir /out && echo tool > /out/tool && chown 7:8 /out/tool && ln -s /out/tool /link
        FROM missing.example.com/unused AS unused
        ONBUILD RUN false
        FROM tools AS child
        RUN echo $MADE > /made
        FROM scratch
        COPY --from=base /bin /bin
        COPY --from=0 /out/ /link /opt/
        COPY --from=child made /opt/renamed
    """
    image, _ = build(builder, text)
    assert inside(builder, image, "cd /opt; cat *; stat -c %u:%g tool; ls /old 2>&- || echo bare").split() == [
        "tool", "tools", "tool", "7:8", "bare",
    ]  # fmt: skip
    child, events = build(builder, text, target="child")
    assert child.env["MADE"] == "tools" and [event.line for event in events if event.cached] == [3, 7]


def test_heredocs_in_a_file_with_a_bom_and_crlf(builder, folder):
    text = """FROM base
ARG WHO=world
COPY --chmod=755 <<one <<-"two" /opt/
hello "$WHO" \\$HOME
one
\tliteral $WHO
\ttwo
RUN <<EOF
set -e
cat /opt/one /opt/two
EOF
RUN <<EOF
#!/bin/awk -f
BEGIN { print "by awk" }
EOF
RUN cat <<A > /a && cat <<'B' - /a
first $WHO
A
second $WHO
B
"""
    write(folder / "my café", {"Dockerfile": "\ufeff" + text.replace("\n", "\r\n")})
    events = []
    builder.images.build(folder / "my café", allow=[], on_progress=events.append)
    assert printed(events) == 'hello "world" $HOME\nliteral $WHO\nby awk\nsecond $WHO\nfirst world\n'


def test_copy_and_add_take_what_they_name_and_dockerignore_allows(builder, folder):
    archive = tar(folder_entry("pkg"), entry("pkg/file", b"packed", uid=5), link("pkg/link", "file"), entry("../up"))
    write(folder, {
        "a.txt": "a", "b b.txt": "b", "é.md": "", "src/main.py": "", "src/skip.log": "", "src/deep/keep.log": "",
        "secret/key": "", "secret/public": "", "pkg.tar.gz": gzip.compress(archive), "plain.gz": gzip.compress(b"x"),
        "root/var/run/pid": "", ".dockerignore": "\ufeff**/*.log\r\n!src/deep/keep.log\r\nsecret\r\n!secret/public\r\n",
    })  # fmt: skip
    (folder / "src/link").symlink_to("/etc/passwd")
    (folder / "alias").symlink_to("src/deep")
    image, _ = build(builder, """
        FROM base
        WORKDIR /app
        COPY *.txt *.none texts/
        COPY ["b b.txt", "é.md", "./"]
        COPY src secret src
        COPY alias/ aliased
        COPY a.txt /old/inner
        COPY root /
        ADD pkg.tar.gz plain.gz added/
    """, folder)  # fmt: skip
    assert inside(builder, image, "find . ! -type d | sort").splitlines() == [
        "./added/pkg/file", "./added/pkg/link", "./added/plain.gz", "./added/up", "./aliased/keep.log", "./b b.txt",
        "./src/deep/keep.log", "./src/link", "./src/main.py", "./src/public", "./texts/a.txt", "./texts/b b.txt",
        "./é.md",
    ]  # fmt: skip
    assert inside(builder, image, "readlink src/link; readlink /var/run") == "/etc/passwd\n/run\n"
    assert inside(builder, image, "ls /run/pid /old/inner/a.txt && stat -c %u added/pkg/file").endswith("\n5\n")
    for source in ("secret/key", "../../etc/passwd", "src/link"):
        with pytest.raises(BuildFailedError, match=f"Line 2 .*{source} is not in the context"):
            build(builder, f"FROM base\nCOPY {source} /", folder)


def test_cache_and_secret_mounts_leave_nothing_in_the_image(each_builder, folder):
    text = """
        FROM base
        RUN --mount=type=cache,target=/var/cache/tool,sharing=locked cd /var/cache/tool; echo run >> log; wc -l < log
        USER ada
        RUN --mount=type=secret,id=token,uid=1000 --mount=type=secret,id=token,env=TOKEN \\
            --mount=type=secret,id=absent --mount=type=secret,id=token,target=/old/other,mode=0444 \\
            --mount=type=cache,target=/hers,uid=1000 \\
            cat /run/secrets/token /old/other; echo " $TOKEN"; ls /run/secrets; touch /hers/file
    """
    each_builder.images.prune()
    for runs in (1, 2):
        image, events = build(each_builder, text, secrets={"token": "hush"}, no_cache=True)
        assert printed(events) == f"{runs}\nhushhush hush\ntoken\n"
    assert inside(each_builder, image, "cat /old/other") == "other"
    assert {name for layer in layers_of(each_builder, image, folder)[1:] for name in layer} <= {"var", "old", "run"}
    assert each_builder.images.prune().cache_mounts == 2

"""What a build says when it cannot be done, and the command line."""

import pytest
from builds.contexts import add_base, build, inside, printed, write

from hutch.contract import BackendUnavailableError, BuildFailedError, InvalidRequestError

REFUSED = {
    "ONBUILD RUN true": "ONBUILD is not supported",
    "RUN --mount=type=ssh true": "RUN --mount=type=ssh is not supported",
    "RUN --mount=type=cache,target=/a,from=b true": "`from` in RUN --mount=type=cache is not supported",
    "RUN --network=host true": "RUN --network=host is not supported",
    "RUN --security=insecure true": "RUN --security is not supported",
    "ADD https://example.com/a /a": "ADD of a URL",
    "COPY --parents a/b /": "COPY --parents is not supported",
    "COPY --from=5 a /": "names no earlier stage",
    "COPY a": "needs a source and a target",
    "FETCH a": "FETCH",
    "RUN <<EOF": "heredoc",
    "FROM --platform=linux/s390x base": "FROM --platform=linux/s390x is not supported",
    "FROM $NOTHING": "is empty",
    "EXPOSE http": "'http' is not a port",
    "SHELL bash -c": "SHELL takes a JSON list",
    "HEALTHCHECK --interval=5 CMD true": "'5' is not a duration",
    f"HEALTHCHECK --interval={'9' * 400}s CMD true": "is not a duration",
}


@pytest.mark.parametrize("line", REFUSED)
def test_what_cannot_be_built_is_refused_by_name_and_line_before_any_step(builder, line):
    events = []
    with pytest.raises(InvalidRequestError, match=r"^Line 4 of the Dockerfile: ") as raised:
        builder.images.build(text=f"FROM base\nRUN true\n\n{line}\n", allow=[], on_progress=events.append)
    assert REFUSED[line] in raised.value.message and raised.value.details["line"] == 4
    assert {event.line for event in events} <= {1}


def test_a_step_that_fails_gives_its_line_and_the_end_of_its_output(builder):
    text = """
        FROM base
        RUN (sleep 600 &) && cat && echo kept > /kept
        RUN seq 30000 \\
            && echo why >&2 && exit 7
    """
    for _ in range(2):
        events = []
        with pytest.raises(BuildFailedError, match=r"Line 3 .*code 7") as raised:
            build(builder, text, name="never", on_progress=events.append)
        error = raised.value
        assert (error.line, error.exit_code) == (3, 7) and len(error.message) < 9000
        assert "why" in error.output and "30000" in error.output and "30000" in error.message
        assert len(printed(events).splitlines()) == 30001
    assert [event.line for event in events if event.cached] == [2]
    assert not any("never" in image.names for image in builder.images.list())
    assert not [info for info in builder.computers() if "hutch.build" in info.plan.labels]
    with pytest.raises(BuildFailedError, match=r"(?s)Line 3 .*no user bob"):
        build(builder, "FROM base\nUSER bob\nRUN true")
    with pytest.raises(InvalidRequestError, match=r"Line 2 .*needs the secret key"):
        build(builder, "FROM base\nRUN --mount=type=secret,id=key,required true")


def test_real_users_are_given_or_the_step_is_refused(ordinary_host):
    client, text = add_base(ordinary_host), "FROM base\nRUN true\nRUN chown ada /old"
    with client.computer(image="base") as computer:
        computer.wake()
        is_faked = computer.info().users == "faked"
    if is_faked:
        with pytest.raises(BackendUnavailableError, match=r"Line 3 .*subordinate ids"):
            build(client, text, real_users=True)
    assert inside(client, build(client, text, real_users=not is_faked)[0], "stat -c %U /old") == "ada\n"


def test_the_command_line(ordinary_host):
    host, client = ordinary_host, add_base(ordinary_host)
    text = "FROM base AS one\nARG A B\nCOPY a /\nRUN --mount=type=secret,id=k printf $A$B; cat /run/secrets/k\nFROM x"
    write(host.folder, {"my app/a": "a", "other.Dockerfile": text, "key": "hush"})
    asked = ["image", "build", "my app", "-f", "other.Dockerfile", "--target", "one", "--name", "cli", "--offline"]
    asked += ["--build-arg", "A=1", "--build-arg", "B", "--secret", "id=k,src=key", "--label", "x=y"]
    done = host.cli(*asked, env={"B": "2"})
    image = client.images.get("cli")
    assert (done.returncode, done.stdout, image.labels) == (0, f"{image.digest}\n", {"x": "y"})
    assert "[line 3] COPY a /\n" in done.stderr and done.stderr.endswith("\n12hush\n")
    assert "[line 3] COPY a / (cached)\n" in host.cli(*asked).stderr

    done = host.cli("image", "build", ".", "-f", "-", "--offline", input="FROM cli\nRUN echo $((6 * 7)); false")
    assert done.returncode and "Line 2 of the Dockerfile failed" in done.stderr and done.stderr.count("42") == 1
    done = host.cli("image", "build", "my app")
    assert done.returncode and "my app/Dockerfile: No such file" in done.stderr

    with client.computer(image="cli") as computer:
        computer.files.write("/b", "b")
        assert not host.cli("image", "commit", computer.name, "cli", "-c", "ENV C=c").returncode
    assert host.cli("run", "--image", "cli", "cat /a /b; echo $C").stdout == "abc\n"
    client.images.delete("cli")
    assert "Removed images: " in host.cli("image", "prune").stderr

"""Every client's builds are listed, with the end of their output."""

import pytest
from builds.contexts import build

from hutch.contract import BuildFailedError, InvalidRequestError
from hutch.host.builds.recent import KEPT_ENDED


def listed(host):
    return host.http("POST", "/v1/images.builds", {})[1]["builds"]


def log(host, identity, offset=0):
    return host.http("POST", "/v1/images.build.log", {"id": identity, "offset": offset})


def test_a_failed_build_has_the_end_of_its_output_and_a_refused_one_is_not_listed(host, builder):
    with pytest.raises(BuildFailedError):
        build(builder, "FROM base\nRUN seq 200000; echo LAST; exit 3", name="loud")
    with pytest.raises(InvalidRequestError):
        build(builder, "FROM base\nMAKE it", name="refused")
    last = listed(host)[-1]
    assert (last["kind"], last["name"], last["status"]) == ("build", "loud", "failed")
    _, read = log(host, last["id"])
    text = "".join(event["text"] for event in read["events"])
    assert text.endswith("200000\nLAST\n")
    assert read["offset"] > 0
    assert read["error"].endswith("code 3.\n    RUN seq 200000; echo LAST; exit 3")
    assert log(host, last["id"], read["offset"] + len(read["events"]))[1]["events"] == []


def test_only_the_latest_are_kept(host, builder):
    build(builder, "FROM base")
    first = listed(host)[-1]
    images = [build(builder, "FROM base")[0] for _ in range(KEPT_ENDED)]
    assert [(it["status"], it["digest"]) for it in listed(host)] == [("succeeded", it.digest) for it in images]
    assert log(host, first["id"])[0] == 404

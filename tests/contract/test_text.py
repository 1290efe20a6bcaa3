import json
import re

import jsonschema
from hypothesis import given
from hypothesis import strategies as st

from hutch.contract import (
    MAX_OUTPUT_BYTES,
    TRUNCATION_MARKER_PATTERN,
    Budget,
    capabilities,
    command_request_shape,
    utf8_prefix,
)
from hutch.contract.shape import convert
from hutch.contract.text import bounded_stream


@given(st.text(st.characters(codec="utf-8")), st.integers(0, 40))
def test_utf8_prefix_is_the_longest_that_splits_nothing(text, limit):
    kept = utf8_prefix(text.encode(), limit).decode()
    assert text.startswith(kept) and len(kept.encode()) <= limit
    assert kept == text or len(text[: len(kept) + 1].encode()) > limit


@given(st.binary(min_size=1, max_size=9), st.integers(0, 70_000), st.sampled_from(["", "[hutch: cancelled]\n"]))
def test_a_stream_never_passes_its_bound(unit, total, note):
    data = (unit * total)[:total]
    text, kept = bounded_stream("stderr", data[:MAX_OUTPUT_BYTES], total, "/tmp/output", note)
    assert len(text.encode()) <= MAX_OUTPUT_BYTES and text.endswith(note)
    assert text.startswith(data[:kept].decode(errors="replace"))
    assert (kept is not None) == bool(TRUNCATION_MARKER_PATTERN.search(text))


def test_a_request_shape_follows_its_budget():
    assert convert({"command": "true"}, command_request_shape(Budget(500))).timeout_ms == 500


def test_capabilities_hold_nothing_that_a_model_may_not_set():
    names = {capability.name for capability in capabilities()}
    required = "read write edit patch list glob grep mkdir bash exec"
    required += " start_process list_processes process_logs kill_process preview_port"
    assert names >= set(required.split())
    for capability in capabilities():
        assert capability.id == capability.name and re.fullmatch("[A-Za-z][A-Za-z0-9_]*", capability.name)
        for schema in (capability.parameters, capability.output):
            jsonschema.Draft202012Validator.check_schema(schema)
            assert not re.search(r'"(requestId|requestScope|env|stdin|budget|\$ref)"', json.dumps(schema))

import pytest

from hutch.host.jobs.terminals.queries import split_unfinished, without_queries

QUERIES = [
    b"\x1b[c", b"\x1b[0c", b"\x1b[>c", b"\x1b[=c", b"\x1bZ", b"\x1b[5n", b"\x1b[6n", b"\x1b[?6n", b"\x1b[?996n",
    b"\x1b[?2026$p", b"\x1b[>0q", b"\x1b[?u", b"\x1b[?4m", b"\x1b[14t", b"\x1b[18t", b"\x1b[21t", b"\x1b[?2;1;0S",
    b"\x1b]10;?\x07", b"\x1b]11;?\x1b\\", b"\x1b]4;1;?;2;?\x07", b"\x1b]52;c;?\x07",
    b"\x1bP$qm\x1b\\", b"\x1bP+q544e\x1b\\",
]  # fmt: skip
DRAWING = [
    b"\x1b[0m", b"\x1b[38;5;6m", b"\x1b[2J", b"\x1b[6;1H", b"\x1b[?1049h", b"\x1b[?25l", b"\x1b[2 q", b"\x1b[u",
    b"\x1b[22;2t", b"\x1b[3S", b"\x1b[>4;2m", b"\x1bc", b"\x1b]0;what?\x07", b"\x1b]11;#000000\x07",
    b"\x1b]8;;http://example.com/?\x1b\\", "[6n é".encode(),
]  # fmt: skip


@pytest.mark.parametrize("query", QUERIES)
def test_a_query_is_taken_out_wherever_the_output_is_split(query):
    output = b"before" + query + b"after"
    for at in range(len(output) + 1):
        whole, held = split_unfinished(output[:at])
        assert without_queries(whole) + without_queries(held + output[at:]) == b"beforeafter"


@pytest.mark.parametrize("sequence", DRAWING)
def test_what_draws_is_neither_taken_out_nor_held_back(sequence):
    assert without_queries(sequence) == sequence
    assert split_unfinished(sequence) == (sequence, b"")


def test_a_sequence_that_never_ends_is_not_held_for_ever():
    output = b"\x1b]0;" + b"x" * 1000
    assert split_unfinished(output) == (output, b"")

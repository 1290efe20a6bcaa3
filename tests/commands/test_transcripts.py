"""What is kept of a finished command's output: its start, its end, and the order of its streams."""

from hutch.contract import MAX_OUTPUT_BYTES


def chunks_of(computer, result):
    return [event.chunk for event in computer.commands.follow(result.request_id) if event.chunk]


def test_the_end_of_each_long_stream_outlasts_a_sleep(computer):
    result = computer.bash("seq 100000; echo FAILED; seq 13000 >&2; exit 1", timeout_ms=60_000)
    computer.sleep()
    printed = {"stdout": "".join(f"{n}\n" for n in range(1, 100_001)) + "FAILED\n"}
    printed["stderr"] = "".join(f"{n}\n" for n in range(1, 13_001))
    chunks = chunks_of(computer, result)
    assert all(printed[it.stream].encode()[it.offset :].startswith(it.data) for it in chunks)
    stdout, stderr = (b"".join(it.data for it in chunks if it.stream == name).decode() for name in printed)
    assert stdout.startswith("1\n2\n") and stdout.endswith(printed["stdout"][-MAX_OUTPUT_BYTES:])
    assert stderr == printed["stderr"]
    assert computer.info().state == "asleep"


def test_streams_keep_their_order_for_a_late_follower_and_in_the_record(computer):
    def turn(number):
        return f"echo {number} >&{1 + number % 2}; until [ -e {number} ]; do sleep 0.01; done"

    seen = []

    def answer(chunk):
        seen.append((chunk.stream, chunk.data))
        if len(seen) == 4:
            late = computer.commands.follow(computer.commands.list().commands[0].request_id)
            assert [next(late).chunk.data for _ in seen] == [data for _, data in seen]
            late.close()
        computer.files.write(chunk.data.decode().strip(), "")

    result = computer.bash("; ".join(map(turn, range(1, 5))), on_output=answer, timeout_ms=60_000)
    assert seen == [("stderr", b"1\n"), ("stdout", b"2\n"), ("stderr", b"3\n"), ("stdout", b"4\n")]
    assert [(chunk.stream, chunk.data) for chunk in chunks_of(computer, result)] == seen


def test_the_history_is_filtered_by_kind_status_and_text(computer):
    computer.bash("echo 100% Done")
    computer.bash("false")
    computer.files.write("done.txt", "")

    def found(**wanted):
        return [entry.asked for entry in computer.history.list(**wanted).entries]

    assert found(search="DONE") == ["/workspace/done.txt", "echo 100% Done"]
    assert found(search="%") == found(search="done", kinds=["command"]) == ["echo 100% Done"]
    assert (found(status="failed"), found(status="running"), found(kinds=[])) == (["false"], [], [])

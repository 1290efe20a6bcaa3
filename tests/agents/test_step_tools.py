"""The `coding` toolset on a Computer that records steps."""

import pytest

import hutch
from hutch.tools import AsyncTools, Tools

_OF_STEPS = {"show_steps", "revert_step", "rewind_to_step"}


@pytest.fixture
def recorded(client):
    with client.computer(steps=True) as computer:
        yield computer


def offered(computer):
    return {it.name for it in Tools(computer, toolset="coding").capabilities()} & _OF_STEPS


def test_they_are_offered_just_where_steps_are_recorded(client, computer, recorded):
    assert offered(computer) == offered(client.get(computer.name)) == set()
    assert offered(recorded) == offered(client.get(recorded.name)) == _OF_STEPS
    assert offered(client.computer(recorded.name)) == _OF_STEPS


def test_a_model_sees_its_steps_and_takes_one_back_once(recorded):
    call = Tools(recorded, toolset="coding").call
    call("write", {"path": "a", "content": "one\n"})
    call("bash", {"command": "rm a; printf '\\0' > binary; echo z > z; false"})
    call("write", {"path": "later", "content": "kept\n"})
    assert call("show_steps").text.splitlines() == [
        "0. start", "1. write /workspace/a: +a",
        "2. command rm a; printf '\\0' > binary; echo z > z; false [exit code 1]: +binary +z -a",
        "3. write /workspace/later: +later",
    ]  # fmt: skip
    diff = call("show_steps", {"step": 2}).text
    assert "\n-one\n" in diff and "Binary files differ\ndiff --git a/z b/z" in diff
    assert [it["number"] for it in call("show_steps", {"path": "a", "since": 2}).data["steps"]] == [2]

    refused = call("revert_step", {"step": 99})
    assert refused.is_error and "0 to 3" in refused.text
    undone = call("revert_step", {"step": 2}, call_id="once")
    assert undone.text.startswith("Took back step 2, as step 4: +a -binary -z\n[Running processes")
    assert call("revert_step", {"step": 2}, call_id="once") == undone
    assert call("rewind_to_step", {"step": 1}).text.startswith("Rewound the files to step 1, as step 5: -later")
    assert call("bash", {"command": "ls"}).text == "a\n[exit code 0]"


@pytest.mark.parametrize("toolset", ["coding", "anthropic"])
def test_the_model_is_told_once_that_a_person_has_rewound(recorded, toolset):
    def listing(tools):
        return tools.call("bash", {"command": "ls"}).text

    tools = Tools(recorded, toolset=toolset)
    tools.call("bash", {"command": "touch wrong"})
    recorded.steps.rewind(0)
    assert "\n[Before this call, someone else rewound the files to step 0: -wrong]\n[Read files" in listing(tools)
    assert "someone else" not in listing(tools)
    assert "someone else" not in listing(Tools(recorded, toolset=toolset))
    recorded.steps.revert(2)
    assert "someone else took back step 2: +wrong" in listing(Tools(recorded, toolset=toolset))


async def test_another_conversations_undoing_is_told_too(host, recorded):
    async with hutch.connect_async(home=host.home) as connection:
        computer = await connection.get(recorded.name)
        one, other = (AsyncTools(computer, toolset="coding", scope=scope) for scope in "ab")
        await one.call("write", {"path": "a", "content": ""})
        await other.call("rewind_to_step", {"step": 0})
        missing = await one.call("read", {"path": "a"})
        assert missing.is_error and "someone else rewound" in missing.text


def test_a_reloader_sees_a_models_rewind(recorded):
    recorded.bash("echo one > a; touch -d @5 a")
    recorded.bash("echo two > a")
    Tools(recorded, toolset="coding").call("rewind_to_step", {"step": 1})
    assert recorded.bash("cat $(find a -newermt @6)").output.stdout == "one\n"

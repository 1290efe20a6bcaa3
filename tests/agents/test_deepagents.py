import pytest
from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_tests.integration_tests import SandboxIntegrationTests

import hutch
from hutch.integrations.deepagents import HutchSandbox

OUTDATED = {
    "test_write_existing_file_fails", "test_glob", "test_glob_basic_pattern", "test_glob_with_directories",
    "test_glob_hidden_files_explicitly", "test_glob_with_character_class", "test_glob_with_question_mark",
}  # fmt: skip


class TestLangChainsSuite(SandboxIntegrationTests):
    @pytest.fixture(autouse=True)
    def outdated(self, request):
        if request.node.name in OUTDATED:
            reason = "it expects the `write` or `glob` of deepagents 0.6"
            request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))

    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, host):
        with host.client.computer() as computer:
            yield HutchSandbox(computer)


def test_write_overwrites_and_glob_gives_the_whole_paths_of_files(computer):
    backend = HutchSandbox(computer)
    for name in ("a1.txt", "a1.txt", "a2.txt", "b.py", ".hidden", "folder/c.md"):
        assert backend.write(f"/workspace/{name}", name).error is None
    for pattern, names in {
        "*.py": ["b.py"],
        "a[1].txt": ["a1.txt"],
        "a?.txt": ["a1.txt", "a2.txt"],
        ".*": [".hidden"],
    }.items():
        found = backend.glob(pattern, "/workspace").matches
        assert sorted(match["path"] for match in found) == [f"/workspace/{name}" for name in names]


def test_an_agent_works_and_a_long_result_goes_to_a_file_and_not_to_its_model(computer):
    class Scripted(GenericFakeChatModel):
        def bind_tools(self, *_, **__):
            return self

    calls = {
        "write_file": {"file_path": "/workspace/count.sh", "content": "seq 50000"},
        "execute": {"command": "sh count.sh", "timeout": 60},
        "read_file": {"file_path": "/root/.deepagents/large_tool_results/execute", "offset": 30_000, "limit": 1},
    }
    turns = [AIMessage("", tool_calls=[{"name": name, "args": args, "id": name}]) for name, args in calls.items()]
    agent = create_deep_agent(Scripted(messages=iter([*turns, "Done."])), backend=HutchSandbox(computer))
    results = {it.name: it.text for it in agent.invoke({"messages": ["Count."]})["messages"] if it.type == "tool"}
    assert len(results["execute"]) < 5000 and calls["read_file"]["file_path"] in results["execute"]
    assert "30001" in results["read_file"].split()


def test_a_command_of_any_length_runs_and_leaves_nothing(computer):
    response = HutchSandbox(computer).execute(f"printf %s {'x' * 200_000} | wc -c; exit 7")
    assert (response.output, response.exit_code, response.truncated) == ("200000\n", 7, False)
    assert "hutch-command" not in computer.bash("ls -a /tmp").output.stdout
    assert HutchSandbox(computer).execute(f"find /tmp -type f -delete #{'x' * 20_000}").exit_code == 0


def test_long_output_keeps_its_end(computer):
    response = HutchSandbox(computer).execute("head -c 6000000 /dev/zero; echo last")
    assert response.truncated and len(response.output) == 4 * 1024 * 1024 and response.output.endswith("last\n")


def test_commands_keep_to_the_budget(computer):
    assert "the budget is 120000" in HutchSandbox(computer).execute("true", timeout=121).output
    response = HutchSandbox(computer, budget=hutch.Budget(100)).execute("sleep 100")
    assert response.exit_code == 124 and "hutch" in response.output

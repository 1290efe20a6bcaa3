import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

import hutch
from hutch.integrations.deepagents import HutchSandbox


class TestLangChainsSuite(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, host):
        with host.client.computer() as computer:
            yield HutchSandbox(computer)


def test_a_command_of_any_length_runs_and_leaves_nothing(computer):
    response = HutchSandbox(computer).execute(f"printf %s {'x' * 200_000} | wc -c; exit 7")
    assert (response.output, response.exit_code, response.truncated) == ("200000\n", 7, False)
    assert "hutch-command" not in computer.bash("ls -a /tmp").output.stdout


def test_long_output_keeps_its_end(computer):
    response = HutchSandbox(computer).execute("head -c 6000000 /dev/zero; echo last")
    assert response.truncated and len(response.output) == 4 * 1024 * 1024 and response.output.endswith("last\n")


def test_commands_keep_to_the_budget(computer):
    assert "the budget is 120000" in HutchSandbox(computer).execute("true", timeout=121).output
    response = HutchSandbox(computer, budget=hutch.Budget(100)).execute("sleep 100")
    assert response.exit_code == 124 and "hutch" in response.output

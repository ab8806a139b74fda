import logging

import pytest
from typer.testing import CliRunner

from deepagents_rl.cli.main import build_app
from tests.standins.openai_server import OpenAIServer, calling
from tests.tasks.factory import BROKEN, write_files


@pytest.fixture
def locate(tmp_path):
    repo = write_files(tmp_path / "my répo", {"calc.py": BROKEN, "pkg/other.py": "", ".env": "add=secret"})

    def locate(script, *flags):
        with OpenAIServer(script) as server:
            model = ["--base-url", server.base_url, "--set", "model.id=stand-in"]
            result = CliRunner().invoke(build_app(), ["locate", str(repo), "-", *model, *flags], input="add subtracts")
        logging.getLogger("deepagents_rl").handlers.clear()
        assert result.exit_code == 0, result.exception
        return result, server.requests[-1].json()

    return locate


def test_with_the_default_recipe_the_model_chooses_and_only_real_files_are_printed(locate):
    result, request = locate(["calc.py::add\nmade/up.py\n./pkg/other.py"], "--config", "shortlist-4b")
    assert result.stdout == "calc.py::add\npkg/other.py\n"
    assert request["messages"][-1]["content"].endswith("calc.py\n[] pkg/other.py") and not request.get("tools")


def test_any_other_model_searches_first(locate):
    result, request = locate([calling("grep", pattern="add"), "calc.py"])
    assert result.stdout == "calc.py\n" and "def add" in result.stderr and "secret" not in result.stderr
    assert {tool["function"]["name"] for tool in request["tools"]} == {"ls", "glob", "grep", "read_file"}


def test_no_answer_prints_nothing(locate):
    result, _ = locate(["I cannot tell \x1b[2J."])
    assert result.stdout == "" and "named no file" in result.stderr and "\x1b" not in result.stderr

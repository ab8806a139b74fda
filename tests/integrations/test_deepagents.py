"""Against the real deepagents, and its real OpenAI client talking to a stand-in."""

import runpy
from pathlib import Path

import pytest

pytest.importorskip("deepagents")

from deepagents_rl.config.sandbox import SandboxConfig
from deepagents_rl.integrations.deepagents import sandbox_backend
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.sandbox.confinement import tiers
from deepagents_rl.tools.toolbox import TOOL_SCHEMAS
from tests.standins.openai_server import OpenAIServer, calling
from tests.tasks.factory import BROKEN, make_task

EXAMPLE = Path(__file__).parents[2] / "examples" / "deep_agent.py"


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


@pytest.fixture
def run_example(tmp_path):
    def run(*script):
        with OpenAIServer(script) as server:
            runpy.run_path(str(EXAMPLE))["main"](make_task(tmp_path).repo, "add subtracts", server.base_url, "stand-in")
        return server.requests[-1].json()

    return run


def test_the_example_uses_all_seven_tools_and_prints_only_the_fix(run_example, capsys, tmp_path):
    steps = [
        (calling("ls", path="/"), "/calc.py"),
        (calling("glob", pattern="*.py", path="/"), "/calc.py"),
        (calling("grep", pattern="a - b", path="/"), "/calc.py"),
        (calling("read_file", file_path="calc.py", offset=1, limit=1), "return a - b"),
        (calling("read_file", file_path="/clac.py"), "Did you mean: calc.py"),
        (
            calling("edit_file", file_path="/calc.py", old_string="a - b", new_string="a + b", replace_all=False),
            "calc.py",
        ),
        (calling("write_file", file_path="/try.py", content="import calc; print(calc.add(40, 2))"), "try.py"),
        (calling("execute", command="python3 try.py; rm try.py"), "42"),
        (calling("execute", command="seq 17000"), "/.deepagents/"),
    ]
    last = run_example(*(call for call, _ in steps))
    results = [str(message["content"]) for message in last["messages"] if message["role"] == "tool"]
    for (_, expected), result in zip(steps, results, strict=True):
        assert expected in result
    patch = capsys.readouterr().out
    assert patch.count("diff --git") == 1 and "+    return a + b" in patch
    assert (tmp_path / "project/calc.py").read_text() == BROKEN


def test_every_call_of_our_tools_is_a_call_of_theirs(run_example):
    theirs = {tool["function"]["name"]: tool["function"]["parameters"] for tool in run_example()["tools"]}
    for name, schema in TOOL_SCHEMAS.items():
        ours = schema["function"]["parameters"]
        only_theirs = set(theirs[name].get("required", ())) - set(ours["required"])
        assert only_theirs <= ({"path"} if name == "ls" else set())  # we forgive a bare ls
        for argument, kind in ours["properties"].items():
            accepted = theirs[name]["properties"][argument]
            assert kind["type"] in [option["type"] for option in accepted.get("anyOf", [accepted])]


def test_without_a_sandbox_there_is_no_execute(run_example, monkeypatch):
    monkeypatch.setattr(tiers, "candidates", lambda setting: ())
    names = [tool["function"]["name"] for tool in run_example()["tools"]]
    assert "edit_file" in names and "execute" not in names


def test_uploads_and_downloads_stay_inside(tmp_path):
    (tmp_path / "secret").write_text("secret")
    with Sandbox(SandboxConfig()).workspace(make_task(tmp_path)) as workspace:
        (workspace.root / "link").symlink_to(tmp_path / "secret")
        backend = sandbox_backend(workspace)
        uploads = backend.upload_files([("/d/a.bin", b"\0\xff"), ("/link", b"x")])
        assert [upload.error for upload in uploads] == [None, "invalid_path"]
        downloads = backend.download_files(["/d/a.bin", "/link", "/none", "/d"])
        assert [d.content or d.error for d in downloads] == [
            b"\0\xff",
            "invalid_path",
            "file_not_found",
            "is_directory",
        ]
        assert backend.read("/d/a.bin").file_data["encoding"] == "base64"

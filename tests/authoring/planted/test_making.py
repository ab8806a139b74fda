import dataclasses

import pytest

from deepagents_rl.authoring.checking import check_task
from deepagents_rl.authoring.planted.bugs import single_bugs
from deepagents_rl.authoring.planted.making import (
    MakeOptions,
    _tested_files,
    check_replaceable,
    make_tasks,
    write_tasks,
)
from deepagents_rl.authoring.planted.statements import Rewriter
from deepagents_rl.authoring.planted.survey import open_project
from deepagents_rl.authoring.planted.trials import Trials
from deepagents_rl.errors import DarlError, InputError
from deepagents_rl.tasks import load_tasks
from deepagents_rl.tasks.git import git
from tests.standins.loopback import LoopbackServer, route
from tests.tasks.factory import commit_files

FILES = {
    "pyproject.toml": '[project]\nname = "shop"\nversion = "1.2"\n',
    "src/shop/__init__.py": 'from importlib.metadata import version\n\nVERSION = version("shop")\n',
    "src/shop/prices.py": (
        "def cost(price, count):\n    whole = price * count\n    return whole + 1\n\n\n"
        "def untested(x):\n    return x + 1\n"
    ),
    "src/shop/traps.py": (
        "def size(text):\n    return int(text)\n\n\nassert size('1') == 1\n\n\n"
        "def wait(ready):\n    while not ready:\n        pass\n\n\n"
        "def unchecked(x):\n    return x + x\n\n\n"
        "def fickle(x):\n    return x * x\n"
    ),
    "tests/test_prices.py": (
        "import time\n\nimport pytest\n\nfrom shop.prices import cost\n\n\n"
        "def test_cost():\n    assert cost(3, 4) == 13\n\n\n"
        "def test_type():\n    assert cost(1, 1) is not None\n\n\n"
        "@pytest.mark.parametrize('today', [time.strftime('%Y-%m-%d')])\ndef test_dated(today):\n    pass\n\n\n"
        "def test_always_fails():\n    assert cost(1, 1) == 99\n"
    ),
    "tests/test_traps.py": (
        "import os\n\nfrom shop.traps import fickle, size, unchecked, wait\n\n\n"
        "def test_all():\n    size('2'), unchecked(1), wait(True)\n\n\n"
        "def test_fails_in_the_first_run_only():\n    assert fickle(3) == 9 or 'DARL_PROBE_REPORT' not in os.environ\n"
    ),
}


class ChatServer(LoopbackServer):
    answer = ""

    @route("POST", "/v1/chat/completions")
    def complete(self, request):
        return {"choices": [{"message": {"role": "assistant", "content": self.answer}, "finish_reason": "stop"}]}


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("making") / "my shop"
    commit_files(folder, FILES | {"NOTES": f"Unlike any other run's, so that none of its results is reused: {folder}"})
    return folder


@pytest.fixture(scope="module")
def project(repo, sandbox):
    return open_project(str(repo), sandbox, (), None)


@pytest.fixture(scope="module")
def make(project, sandbox, grader):
    """Makes tasks from prices.py alone."""
    covered = {path: lines for path, lines in project.suite.covered.items() if "prices" in path}
    prices = dataclasses.replace(project, suite=project.suite.replace(covered=covered))

    def make(count=10, sandbox=sandbox, grader=grader, **options):
        return make_tasks(prices, MakeOptions(count, **options), sandbox, grader, lambda kept, tried: None)

    return make


def test_made_tasks_are_sound(make, grader, repo):
    made = make()
    assert [len(task.extra["bug_kinds"]) for task in made.tasks] == [1, 1, 2]
    assert made.rejected == {"duplicate": 2}
    assert check_task(grader, made.tasks[-1]).problems == ()
    for task in made.tasks:
        assert task.extra["functions"] == ["src/shop/prices.py::cost"]
        assert task.fail_to_pass == ("tests/test_prices.py::test_cost",)
        assert task.pass_to_pass == ("tests/test_prices.py::test_type",)
        assert [pin.partition("==")[:2] for pin in task.requirements] == [("coverage", "=="), ("pytest", "==")]
    assert git("status", "--porcelain", "--ignored", cwd=repo).stdout == b""


def test_only_the_kinds_asked_for_are_planted(make):
    assert [task.extra["bug_kinds"] for task in make(kinds=("off_by_one",)).tasks] == [["off_by_one"]]
    assert [len(task.extra["bug_kinds"]) for task in make(kinds=("wrong_operator",)).tasks] == [1, 1]
    for kinds, problem in ((("typo",), "no kind of bug 'typo'.*off_by_one"), (("pair",), "two bugs of other kinds")):
        with pytest.raises(InputError, match=problem):
            make(kinds=kinds)


def test_the_workspace_holds_neither_the_failing_test_nor_the_fix(make, sandbox):
    task = make().tasks[-1]
    with sandbox.workspace(task) as workspace:
        everything = "".join((workspace.root / path).read_text() for path in workspace.files())
    assert "test_type" in everything
    assert "test_cost" not in everything
    assert "assert cost(3, 4) == 13" in task.problem_statement
    assert not any(line in everything + task.problem_statement for line in ("price * count", "whole + 1"))


def test_a_second_run_picks_up_the_first_and_runs_nothing(make):
    first = make().tasks
    assert make(sandbox=None, grader=None, workers=1).tasks == first
    assert make(count=1, sandbox=None, grader=None).tasks == first[:1]


def test_unsound_bugs_are_dropped(project, sandbox, grader, monkeypatch):
    trials = Trials(project, sandbox, grader)
    bugs = {bug.functions[0]: bug for bug in single_bugs(_tested_files(project), 0)}
    assert set(bugs) == {"cost", "size", "wait", "unchecked", "fickle"}
    assert [trials.run(bugs[name]) for name in ("size", "unchecked", "fickle")] == [
        "import failure",
        "undetected",
        "flaky",
    ]
    monkeypatch.setattr("deepagents_rl.authoring.planted.trials._HANG_AFTER_S", 1.5)
    monkeypatch.setattr("deepagents_rl.authoring.planted.trials._HANG_FACTOR", 0)
    assert trials.run(bugs["wait"]) == "hang"


def test_a_model_rewrites_the_symptom_but_cannot_add_the_fix(make):
    plain = make(count=1).tasks[0].problem_statement
    with ChatServer() as server:

        def rewritten(model):
            return make(count=1, rewriter=Rewriter(f"{server.url}/v1/", model, "key")).tasks[0].problem_statement

        server.answer = "<think>Hm.</think> Three at 4 should cost 13."
        server.fail("POST", 503, times=1)
        assert rewritten("good") == "There is a bug in `cost` in src/shop/prices.py. Three at 4 should cost 13."
        assert server.requests[-1].headers["authorization"] == "Bearer key"
        server.answer = "It should be `whole = price * count`, then `return whole + 1`."
        assert rewritten("leaky") == plain
        server.fail("POST", 401)
        with pytest.raises(DarlError, match=r"401.*OPENAI_API_KEY"):
            rewritten("refused")


def test_the_file_reads_back_and_replaces_only_its_like(make, repo):
    out = repo.parent / "out" / "tasks.jsonl"
    write_tasks(out, make().tasks)
    assert load_tasks(out) == make().tasks
    assert str(repo) not in out.read_text()
    check_replaceable(out)
    with pytest.raises(InputError, match="did not write it"):
        check_replaceable(repo / "pyproject.toml")


def test_an_override_replaces_what_is_detected(repo, sandbox):
    command = "PYTHONPATH=src pytest tests -k prices"
    project = open_project(str(repo), sandbox, ["pytest"], command)
    assert project.command_for([frozenset([0])])[0] == "PYTHONPATH=src pytest -k prices tests/test_prices.py"
    with pytest.raises(DarlError, match=r"(?s)No pytest test of shop passes.*--test-cmd.*not found"):
        open_project(str(repo), sandbox, (), "no-such-program")


def test_a_command_that_cannot_be_narrowed_stops_before_any_bug_is_tried(project, sandbox, grader, tmp_path):
    broken = dataclasses.replace(project, template=project.template.replace(test_cmd="echo only"), notes=tmp_path)
    with pytest.raises(DarlError, match="no test passes with `echo only tests/"):
        make_tasks(broken, MakeOptions(1), sandbox, grader, lambda kept, tried: pytest.fail("a bug was tried"))


@pytest.mark.slow
def test_a_real_release(sandbox, grader):
    project = open_project("marshmallow==3.26.1", sandbox, (), None)
    made = make_tasks(project, MakeOptions(count=10), sandbox, grader, lambda kept, tried: None)
    assert [check_task(grader, task).problems for task in made.tasks] == [()] * 10

import json

import pytest

from deepagents_rl.agent.baselines import baseline_policy, fitting_baselines
from deepagents_rl.agent.loop import run_episodes
from deepagents_rl.agent.policy import EpisodeJob
from deepagents_rl.errors import InputError
from deepagents_rl.grading import open_grader
from deepagents_rl.tasks import load_tasks
from deepagents_rl.tasks.patches.writing import make_patch
from tests.envs.playing import calc_task, environment
from tests.report.commands import call

SCALE = "def scale(x, big):\n    if big and x > 0:\n        return x * 10 - 1\n    return x\n"
SCALE += "\n\ndef other(x):\n    return x + 2\n"
ISSUE = "There is a bug in `scale` in pkg/scale.py. Run:\n```sh\npython -c 'from pkg.scale import *; assert {}'\n```"


def played(name, task, *overrides):
    env = environment(*overrides)
    with open_grader(env.config.grader, env.sandbox, None) as grader:
        return run_episodes(env, baseline_policy(name, env), grader, [EpisodeJob(task)])[0]


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    task = calc_task(folder := tmp_path_factory.mktemp("calc"))
    next(folder.rglob("pkg")).joinpath("scale.py").write_text(SCALE)
    return task


@pytest.mark.parametrize("env", ["agent", "shell"])
def test_blind_keeps_the_first_change_that_mends_the_example_and_undoes_the_others(task, env):
    posed = task.replace(problem_statement=ISSUE.format("scale(2, True) == 21"))
    episode = played("blind", posed, f"env.name={env}", "env.max_turns=12")
    changed = [line for line in episode.patch.splitlines() if line.startswith(("+ ", "- "))]
    assert changed == ["-        return x * 10 - 1", "+        return x * 10 + 1"]
    assert 1 < len(episode.turns) < 12


def test_blind_has_one_test_run_a_turn_and_starts_where_the_issue_points(task):
    episode = played("blind", task.replace(problem_statement=ISSUE.format("False")), "env.max_turns=4")
    assert [sum(one.name == "execute" for one in turn.calls) for turn in episode.turns] == [1] * 4
    assert not any("x + 2" in turn.text for turn in episode.turns)


def test_with_no_example_blind_guesses_once_and_never_sees_the_fix(task):
    posed = task.replace(problem_statement="add in calc.py is wrong", patch="")
    assert len((episode := played("blind", posed)).turns) == 1 and episode.resolved


@pytest.mark.parametrize("seed", range(3))
def test_in_search_replace_blind_answers_once_from_the_lines_that_the_model_sees(task, seed):
    fix = make_patch("pkg/scale.py", SCALE, SCALE.replace("x + 2", "x + 7"))
    posed = task.replace(problem_statement="A test fails.", patch=fix)
    shown = ("env.name=search_replace", "env.search_replace.functions_only=true")
    episode = played("blind", posed, *shown, f"train.seed={seed}")
    removed, added = (line for line in episode.patch.splitlines() if line.startswith(("+ ", "- ")))
    assert len(episode.turns) == 1 and removed == "-    return x + 2"
    assert added.removeprefix("+    return ") in ("x - 2", "x + 1", "x + 3")


def test_bm25_names_the_best_source_file(task):
    for issue, answer in (("`add` in calc is wrong", "calc.py"), ("scale() fails if big", "pkg/scale.py")):
        episode = played("bm25", task.replace(problem_statement=issue), "env.name=localize")
        assert episode.turns[0].text == answer and episode.resolved == (answer == "calc.py")


def test_clues_overrules_the_search_for_a_file_with_more_clues(task):
    posed = task.replace(problem_statement="calc.py is wrong\n\nif big and x > 0: big is ignored, and big is lost")
    listed = ("env.name=localize", "env.localize.candidates=3")
    assert [played(name, posed, *listed).turns[0].text for name in ("bm25", "clues")] == ["pkg/scale.py", "calc.py"]


def test_each_baseline_fits_its_own_tasks(task):
    planted = load_tasks("sample:eval")
    assert fitting_baselines(environment(), planted) == ["blind"]
    assert fitting_baselines(environment("env.name=search_replace"), planted) == ["blind"]
    assert fitting_baselines(environment(), [*planted, task]) == []
    assert fitting_baselines(environment("env.name=localize"), [task]) == ["bm25"]
    assert fitting_baselines(environment("env.name=localize", "env.localize.candidates=3"), [task]) == ["bm25", "clues"]
    with pytest.raises(InputError, match="clues for localize with"):
        baseline_policy("clues", environment("env.name=localize"))
    with pytest.raises(InputError, match="bm25 is for localize"):
        baseline_policy("bm25", environment())


def test_a_baseline_fills_an_ordinary_evaluation_folder(tmp_path):
    call("eval", "--baseline", "bm25", "--set", "env.name=localize", "--set", "eval.limit=3", "--out", tmp_path)
    assert json.loads((tmp_path / "eval.json").read_text())["subject"] == "the bm25 baseline"
    assert [json.loads(line)["resolved"] for line in (tmp_path / "episodes.jsonl").open()] == [True] * 3

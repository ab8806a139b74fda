import json
import sys
from pathlib import Path

import pytest

from deepagents_rl.config import load_config
from deepagents_rl.envs import make_env
from deepagents_rl.errors import InputError
from deepagents_rl.records import Task
from tests.envs.playing import environment, play_turns, sandbox

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
TASK = Task(instance_id="t", patch="--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n-a\n+b\n")
GUESS = "env.name=own_environment:GuessFile"


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Writes mine.py in the working directory, beside the example."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_environment.py").write_text((EXAMPLES / "own_environment.py").read_text())
    yield (tmp_path / "mine.py").write_text
    for name in ("mine", "own_environment"):
        sys.modules.pop(name, None)


def test_the_example_is_short_and_runs_from_its_folder(darl):
    assert len((EXAMPLES / "own_environment.py").read_text().splitlines()) < 40
    result = darl(
        *("replay", "--tasks", "sample:eval", "--script", "gold", "--json", "--env", "own_environment:GuessFile"),
        *("--set", "reward.function=own_environment:brief"),
        cwd=EXAMPLES,
        env={"PYTHONSAFEPATH": "1", "PYTHONDONTWRITEBYTECODE": "1"},  # as under `darl`, the folder is not on the path
    )
    episodes = [json.loads(line) for line in result.stdout.splitlines()]
    assert {(e["env"], e["reward"], e["resolved"]) for e in episodes} == {("own_environment:GuessFile", 0.99, True)}


def test_a_reward_may_give_its_own_parts(plugin):
    plugin("from deepagents_rl.envs import Score\nreward = lambda task, e: Score(reward=2, parts={'two': 2})")
    [episode] = play_turns(environment(GUESS, "reward.function=mine:reward"), TASK, ["b.py"])
    assert (episode.reward, episode.reward_parts, episode.resolved) == (2, {"two": 2}, False)


@pytest.mark.parametrize(
    ("body", "message"),
    [("1 / 0", r"mine.py, line 2: ZeroDivisionError"), ("None", "returned None"), ("float('nan')", "returned nan")],
)
def test_a_reward_that_fails_is_never_a_zero(plugin, body, message):
    plugin(f"def reward(task, episode):\n    return {body}\n")
    with pytest.raises(InputError, match=message):
        play_turns(environment(GUESS, "reward.function=mine:reward"), TASK, ["a.py"])


def test_an_environment_that_scores_no_number_is_stopped(plugin):
    plugin("from own_environment import *\nclass Env(GuessFile):\n    score = lambda *_: Score(reward=float('nan'))")
    with pytest.raises(InputError, match="mine:Env scored t nan"):
        play_turns(environment("env.name=mine:Env"), TASK, ["a.py"])


@pytest.mark.parametrize(
    ("setting", "source", "message"),
    [
        ("env.name=localise", "", "Did you mean localize"),
        ("env.name=mine.py:Env", "", "as module:name"),
        ("env.name=absent:Env", "", "cannot import absent"),
        ("env.name=mine:Env", "", "mine.py defines no Env"),
        ("env.name=mine:Env", "\nclass Env(", "mine.py, line 2"),
        ("env.name=mine:Env", "Env = missing", "mine.py, line 1: NameError"),
        ("env.name=mine:Env", "Env = 3", "not a subclass"),
        ("env.name=mine:Env", "from deepagents_rl.envs import Environment as Env", "must define open and score"),
        ("reward.function=mine:reward", "def reward(episode): ...", r"function of \(task, episode\)"),
        ("reward.function=mine", "", "as module:name"),
    ],
)
def test_a_bad_name_is_explained_before_any_episode(plugin, setting, source, message):
    plugin(source)
    with pytest.raises(InputError, match=message):
        environment(setting)


@pytest.mark.parametrize("name", ["agent", "localize", "shell"])
def test_each_example_config_makes_its_environment(name):
    assert make_env(load_config(EXAMPLES / f"{name}.toml"), sandbox()).name == name

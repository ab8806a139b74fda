"""A run that is resumed under other rules or tasks. Its learning rate is next to nothing, so any gain is false."""

import json
import shutil

import pytest

from deepagents_rl.config import load_config, with_values
from deepagents_rl.hub.files import run_files
from deepagents_rl.hub.model_card import model_card
from deepagents_rl.runs.events import Evaluated
from deepagents_rl.runs.layout import RunLayout
from deepagents_rl.secrets import Secrets
from deepagents_rl.tracking.wandb_rows import row_for
from deepagents_rl.train import checkpoints
from deepagents_rl.train.distributed import workers
from deepagents_rl.train.state import RunState
from deepagents_rl.train.trainer import train
from tests.report.commands import call
from tests.training import Vowels, game_config, write_game_tasks


def generous(task, episode):
    return episode.reward + 0.5


def events(run, kind):
    return [e for e in map(json.loads, (run / "events.jsonl").read_text().splitlines()) if e["kind"] == kind]


def go_on(config, run, values=None):
    return train(with_values(config, {"train.steps": 2} | (values or {})), Secrets(), run, resume=True)


@pytest.fixture(scope="module")
def begun(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("begun")
    tasks = write_game_tasks(folder / "tasks.jsonl")
    config = game_config(
        tiny_model, tasks, tasks__test=f"{tasks}:test", train__steps=1, train__learning_rate=1e-12, eval__limit=2
    )
    return config, train(config, Secrets(), folder / "run")


@pytest.fixture
def config(begun):
    return begun[0]


@pytest.fixture
def run(begun, tmp_path):
    return shutil.copytree(begun[1], tmp_path / "run")


@pytest.mark.parametrize("change", [{"reward.function": f"{__name__}:generous"}, {"env.max_turn_tokens": 12}])
def test_new_rules_get_a_new_baseline_and_the_old_config_is_kept(config, run, change):
    before = (run / "config.toml").read_text()
    go_on(config, run, change)

    evaluations = [event for event in events(run, "eval") if event["split"] == "eval"]
    assert [event["step"] for event in evaluations] == [0, 1, 0, 2]
    assert evaluations[0]["mean_reward_total"] != evaluations[2]["mean_reward_total"]
    assert evaluations[3]["versus_baseline"]["reward"]["difference"] == 0
    for split in ("eval", "test"):
        assert json.loads(call("compare", f"{run}@0", run, "--json", "--split", split).out)["reward"]["difference"] == 0
    earlier = json.loads(call("compare", f"{run}@0", f"{run}@1", "--json", "--split", "eval").out)
    assert earlier["reward"] == evaluations[1]["versus_baseline"]["reward"]
    across = call("compare", f"{run}@1", run)
    assert "Reward " not in across.out and next(iter(change)) in across.out + across.err

    assert [event["metrics"]["train/rule_changes"] for event in events(run, "step")] == [0, 1]
    assert next(iter(change)) in events(run, "notice")[0]["message"]
    layout = RunLayout(run)
    assert [path.read_text() for path in layout.earlier_configs()] == [before]
    assert set(layout.earlier_configs()) < set(run_files(layout))
    assert load_config(layout.config).train.steps == 2
    for step, baseline in ((1, evaluations[0]), (2, evaluations[2])):
        row = f"| baseline | 0 of 2, on 2 of 3 tasks (1 beyond eval.limit) | {baseline['mean_reward_total']:.3f} |"
        assert row in model_card(layout, "a/b", "default", "r", step)


def test_the_new_baseline_is_played_by_the_starting_weights(config, tmp_path):
    config = with_values(config, {"train.learning_rate": 0.1})
    run = go_on(config, train(config, Secrets(), tmp_path), {"reward.function": f"{__name__}:generous"})
    first, trained, renewed, _ = (e["mean_reward_total"] for e in events(run, "eval") if e["split"] == "eval")
    assert renewed == pytest.approx(first + 0.5) != trained + 0.5


def test_settings_that_change_no_score_keep_the_baseline(config, run, tmp_path):
    moved = write_game_tasks(tmp_path / "moved.jsonl")
    go_on(config, run, {"tasks.eval": f"{moved}:eval", "eval.limit": 3, "train.group_size": 2})
    assert [(e["step"], e["episodes"]) for e in events(run, "eval") if e["split"] == "eval"] == [(0, 2), (1, 2), (2, 2)]
    assert not events(run, "notice")
    assert "extended after they were scored at step 1." in model_card(RunLayout(run), "a/b", "default", "r", 2)


def test_edited_tasks_are_noticed_and_only_their_split_is_played_again(config, run, tmp_path):
    edited = write_game_tasks(tmp_path / "edited.jsonl", ["other"])
    edited.write_text(edited.read_text().replace("test 1", "a new statement"))
    go_on(config, run, {f"tasks.{split}": f"{edited}:{split}" for split in ("train", "eval", "test")})
    assert [e["split"] for e in events(run, "eval") if e["step"] == 0] == ["eval", "test", "test"]
    assert events(run, "eval")[-1]["versus_baseline"]["n"] == 2
    assert "the tasks in tasks.train" in events(run, "notice")[0]["message"]


def test_nothing_is_claimed_if_the_starting_adapter_is_gone(config, run, tmp_path):
    config = with_values(config, {"model.id": str(run / "adapter")})
    second = train(config, Secrets(), tmp_path / "second")
    go_on(with_values(config, {"model.id": load_config(run / "config.toml").model.id}), run, {"train.learning_rate": 1})
    go_on(config, second, {"env.max_turns": 1})
    last = events(second, "eval")[-1]
    assert last["versus_baseline"] is None and "env.max_turns (3 -> 1)" in last["not_compared"]
    card = model_card(RunLayout(second), "a/b", "default", "r", 2)
    assert last["not_compared"] in card and "| baseline" not in card
    assert call("compare", f"{second}@0", second).status == 2
    shown = row_for(Evaluated.model_validate(last), [], Secrets()).values
    assert (shown["test/notes"], shown["test/coverage"]) == (last["not_compared"], "on all tasks")
    assert not any("versus_baseline" in name for name in shown)


def test_the_best_checkpoint_is_chosen_among_those_with_the_same_rules(tmp_path):
    layout = RunLayout(tmp_path)
    for step in range(8):
        layout.checkpoint(step).mkdir()
    scores = {0: 0.7, 1: 0.8, 2: 0.9, 3: 0.3, 4: 0.2, 5: 0.1, 6: 0.1, 7: 0.1}
    checkpoints.prune(layout, RunState(identity={}, scores=scores, score_breaks=(2,)), also=[])
    assert layout.steps("checkpoint") == [2, 3, 5, 6, 7]


def test_what_an_environment_learns_does_not_change_how_held_out_tasks_are_posed(config, tmp_path, monkeypatch):
    posed, real = [], workers.Worker.play
    monkeypatch.setattr(Vowels, "learn", lambda env, episodes: setattr(env, "level", 1))
    monkeypatch.setattr(Vowels, "state", lambda env: {"level": getattr(env, "level", 0)})
    monkeypatch.setattr(
        workers.Worker, "play", lambda *a: posed.append((a[3][0].task.split, a[2]["level"])) or real(*a)
    )
    go_on(config, tmp_path)
    assert set(posed) == {("train", 0), ("train", 1), ("eval", 0), ("test", 0)}

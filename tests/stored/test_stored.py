"""What users stored with an earlier release still opens whole.

`0.1.0/` was written by that release, and is never written again. It has a run of the vowel game that was stopped after
step 3 of 4 with a rollout waiting, an evaluation of its base model, and the database of a grader that was killed.
The run's report is left out for its size, and its model is named by a relative path.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

from deepagents_rl.agent.evaluation_folder import evaluate_into
from deepagents_rl.config import load_config
from deepagents_rl.errors import DarlError
from deepagents_rl.grading.service.store import open_store
from deepagents_rl.records import Status
from deepagents_rl.runs.run import load_run
from deepagents_rl.secrets import Secrets
from deepagents_rl.train import checkpoints
from deepagents_rl.train.trainer import train
from tests.report.commands import call
from tests.tiny_model import make_tiny_model

SHAPE = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("0.1.0"), tmp_path / "stored"))


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def holds(now, stored):
    """Whether every stored value was read. A later release may add fields."""
    if isinstance(stored, dict):
        return all(key in now and holds(now[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(now) == len(stored) and all(map(holds, now, stored))
    return now == stored


def compared(*arguments):
    done = call("compare", *arguments, "--json")
    assert done.status == 0, done.err
    return json.loads(done.out)


def test_a_run_resumes_with_its_optimiser_and_its_waiting_rollout():
    make_tiny_model(Path("model"), **SHAPE, **HEADS)
    saved, episodes = lines("run/resume-3/state.json")[0], lines("run/episodes.jsonl")
    state = json.loads(checkpoints.read_state(Path("run/resume-3")).to_json())
    attempts = saved["pending"].pop("attempts")
    assert holds(state, saved | {"format_version": 2})
    for now, then in zip(state["pending"]["attempts"], attempts, strict=True):
        played = {name: value for name, value in then["episode"].items() if value and name != "env"}
        assert holds(now, played | {"outcome": then["outcome"], "tokens": then["tokens"]})

    train(load_config(Path("run/config.toml")), Secrets(), Path("run"), resume=True)

    now = lines("run/episodes.jsonl")
    assert now[: len(episodes)] == episodes
    waiting = [attempt["episode"]["turns"] for attempt in attempts]
    assert holds([e["turns"] for e in now if (e["split"], e["step"]) == ("train", 4)], waiting)
    assert sum(e["step"] == 0 for e in now[len(episodes) :]) == 5, "the new release plays its own baseline"
    _, optimizer = checkpoints.read_weights(Path("run/checkpoint-4"))
    assert {int(moments["step"]) for moments in optimizer["state"].values()} == {4}
    final = json.loads(Path("run/ckpt_eval_step_4.json").read_text())
    assert (final["versus_baseline"]["reward"]["n"], final["test"]["versus_baseline"]["reward"]["n"]) == (3, 2)
    assert compared("run@0", "run", "--split", "test")["reward"] == final["test"]["versus_baseline"]["reward"]
    then = json.loads(Path("run/ckpt_eval_step_2.json").read_text())["versus_baseline"]
    assert compared("run@0", "run@2")["reward"] == pytest.approx(then["reward"])
    assert "release" in call("compare", "run@2", "run").err


def test_a_waiting_fault_stays_a_fault_and_a_newer_state_is_refused():
    (saved,) = lines(path := Path("run/resume-3/state.json"))
    attempt = saved["pending"]["attempts"][0]
    attempt["episode"] |= {"stop": "fault", "error": "No workspace."}
    attempt["outcome"] = None
    path.write_text(json.dumps(saved))
    fault = checkpoints.read_state(path.parent).pending.attempts[0]
    assert (fault.stop, fault.error, fault.outcome) == ("fault", "No workspace.", None)
    path.write_text(json.dumps(saved | {"format_version": 3}))
    with pytest.raises(DarlError, match="newer deepagents-rl"):
        checkpoints.read_state(path.parent)


def test_a_run_and_an_evaluation_are_reported_and_compared():
    run = load_run(Path("run"))
    assert (len(run.rows), run.skipped) == (len(lines("run/episodes.jsonl")), ())
    assert holds([json.loads(event.to_json()) for event in run.events], lines("run/events.jsonl"))
    for folder in ("run", "evaluation"):
        assert call("report", folder).status == 0
        assert "held-out" in Path(folder, "report.html").read_text()
    then = json.loads(Path("run/ckpt_eval_step_2.json").read_text())["versus_baseline"]
    for baseline in ("run@0", "evaluation"):
        now = compared(baseline, "run", "--split", "eval")
        assert (now["n"], now["reward"]) == (3, pytest.approx(then["reward"]))


def test_an_evaluation_keeps_its_episodes_and_plays_nothing_again():
    (weights := Path("model/model.safetensors")).parent.mkdir()
    weights.touch()
    os.utime(weights, ns=(0, *json.loads(Path("evaluation/eval.json").read_text())["weights"]))
    episodes, config = lines("evaluation/episodes.jsonl"), load_config(Path("run/config.toml"))
    summary = evaluate_into(Path("evaluation"), config, Secrets(), "model", pytest.fail, "eval")
    assert next(summary).startswith("resolved 0/3, mean reward 0.213")
    assert lines("evaluation/episodes.jsonl") == episodes


def test_rewards_of_that_release_are_not_compared_with_new_ones():
    make_tiny_model(Path("model"), **SHAPE, **HEADS)

    def evaluate(folder):
        done = call("eval", "run/config.toml", "--out", folder)
        assert done.status == 0, done.err

    evaluate("new")
    for old in ("evaluation", "run"):
        result = compared(old, "new")
        assert (result["n"], result["reward"]) == (3, None) and "reward.version (1 -> " in result["notes"][0]

    os.utime("model/model.safetensors", ns=(0, *json.loads(Path("evaluation/eval.json").read_text())["weights"]))
    Path("evaluation/episodes.jsonl").write_text(json.dumps(lines("evaluation/episodes.jsonl")[0]) + "\n")
    evaluate("evaluation")  # it now holds one old reward and two new ones
    assert [compared("evaluation", other)["reward"] for other in ("run", "new")] == [None, None]


def test_a_graders_database_gives_its_jobs_and_verdicts():
    with open_store(Path("grader")) as store:
        (job,) = map(store.job, store.unfinished())
        verdict = store.verdict("fb1bab2cc46792ea4e2bba8cdfed4fcce20759194813461e727141cd0997330f").verdict
    assert (job.instance_id, job.timeout_s) == ("text-shout", 900)
    assert "+    return s.upper()\n" in job.patch
    assert (verdict.instance_id, verdict.status, verdict.pass_frac) == ("nums-add", Status.RESOLVED, 1)

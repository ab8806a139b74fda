"""Whole runs in this process, with the tiny model."""

import json
import os
import shutil
import signal
import threading
from contextlib import nullcontext

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from deepagents_rl.agent.evaluation_folder import evaluate_into, weights_stamp
from deepagents_rl.agent.policies import local
from deepagents_rl.agent.policies.local import open_local_policy
from deepagents_rl.config import load_config, with_values
from deepagents_rl.envs.base import Score
from deepagents_rl.errors import DarlError, GraderUnavailable, InputError
from deepagents_rl.model import attention
from deepagents_rl.model import load as loading
from deepagents_rl.model.decode import runner
from deepagents_rl.records import Verdict
from deepagents_rl.runs.folder import locked
from deepagents_rl.runs.layout import RunLayout
from deepagents_rl.secrets import Secrets
from deepagents_rl.train import checkpoints, trainer
from deepagents_rl.train.distributed import workers
from deepagents_rl.train.grpo import gradients
from deepagents_rl.train.schedule import Schedule
from deepagents_rl.train.smoke import smoke_test
from deepagents_rl.train.step import GrpoStep
from deepagents_rl.train.trainer import train
from tests.tiny_model import make_tiny_model
from tests.training import Vowels, game_config, write_game_tasks


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def events(run, kind):
    return [event for event in lines(run / "events.jsonl") if event["kind"] == kind]


def weights(folder):
    return torch.cat([w.flatten() for _, w in sorted(load_file(folder / "adapter_model.safetensors").items())])


def story(run):
    return [(e["split"], e["step"], e["instance_id"], e["reward"]) for e in lines(run / "episodes.jsonl")]


@pytest.fixture(scope="module")
def settings(tiny_model, tmp_path_factory):
    tasks = write_game_tasks(tmp_path_factory.mktemp("game") / "tasks.jsonl")
    return lambda **values: game_config(tiny_model, tasks, **values)


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    config = settings(train__steps=5, train__save_every=1)
    config = with_values(config, {"tasks.test": config.tasks.eval.replace(":eval", ":test")})
    return config, train(config, Secrets(), tmp_path_factory.mktemp("unbroken"))


class Home:
    """A grader that fails as told, by the number of the batch."""

    def __init__(self, monkeypatch, trouble=lambda batch: None):
        self.batches, self.trouble = 0, trouble
        monkeypatch.setattr(trainer, "open_grader", lambda *_: nullcontext(self))

    def ready(self, tasks):
        return list(tasks)

    def grade(self, submissions):
        ids = [submission.task.instance_id for submission in submissions]
        if ids[0].startswith("t"):
            self.batches += 1
            if self.trouble(self.batches):
                return [Verdict.fault(name, "the tunnel is down") for name in ids]
        return [Verdict.failed(name, "no") for name in ids]


def test_the_run_folder_is_whole(unbroken):
    config, run = unbroken
    for name in ("run.json", "config.toml", "resolved_model.json", "run.log", "report.html"):
        assert (run / name).stat().st_size
    assert load_config(run / "config.toml").train == config.train
    assert sorted(path.name for path in run.glob("ckpt_eval*")) == [f"ckpt_eval_step_{n}.json" for n in range(6)]
    final = json.loads((run / "ckpt_eval_step_5.json").read_text())
    assert (final["versus_baseline"]["n"], final["test"]["versus_baseline"]["n"]) == (3, 2)
    assert [event["step"] for event in events(run, "eval") if event["split"] == "test"] == [0, 5]
    assert {name[0] for split, _, name, _ in story(run) if split == "train"} == {"t"}


def test_every_checkpoint_is_evaluated_first(unbroken):
    kinds = [
        e["kind"] for e in lines(unbroken[1] / "events.jsonl") if e.get("split") != "test" and e["kind"] != "notice"
    ]
    saving = ["eval", "traces_flushed", "checkpoint"]
    assert kinds == ["started", *saving, *(["step", *saving] * 5), "finished"]


def test_the_last_three_checkpoints_and_the_best_are_kept(unbroken, tmp_path):
    scores = {
        event["step"]: event["mean_reward_total"] for event in events(unbroken[1], "eval") if event["split"] == "eval"
    }
    best = max(scores, key=lambda step: (scores[step], step))
    assert RunLayout(unbroken[1]).steps("checkpoint") == sorted({best, 3, 4, 5})

    layout, state = RunLayout(tmp_path), checkpoints.read_state(unbroken[1] / "checkpoint-5")
    for folder in (*map(layout.checkpoint, range(7)), layout.resume_state(5), layout.resume_state(8)):
        folder.mkdir()
    checkpoints.prune(layout, state.replace(scores={0: 0.1, 1: 0.9, 6: 0.5}), also=[2])
    assert (layout.steps("checkpoint"), layout.steps("resume")) == ([1, 2, 4, 5, 6], [8])


def test_the_adapter_changed_and_loads_with_plain_peft(unbroken):
    model = AutoPeftModelForCausalLM.from_pretrained(unbroken[1] / "adapter")
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
    assert torch.equal(weights(unbroken[1] / "adapter"), weights(unbroken[1] / "checkpoint-5"))


def test_darl_eval_plays_a_checkpoint_as_its_run_did(unbroken, tmp_path):
    config, run = unbroken
    adapter = str(run / "checkpoint-5")
    list(evaluate_into(tmp_path, config, Secrets(), adapter, lambda _: open_local_policy(config, adapter), "eval"))
    in_the_run = [(name, reward) for split, step, name, reward in story(run) if (split, step) == ("eval", 5)]
    assert [(name, reward) for _, _, name, reward in story(tmp_path)] == in_the_run != []


def test_a_run_is_never_overwritten_or_shared(unbroken, settings, tmp_path):
    config, run = unbroken
    before = story(run)
    with pytest.raises(InputError, match="already holds a run"):
        train(config, Secrets(), run)
    with pytest.raises(InputError, match=r"train\.seed was 0 and is 1"):
        train(with_values(config, {"train.seed": 1}), Secrets(), run, resume=True)
    with locked(run), pytest.raises(DarlError, match="Another process"):
        train(config, Secrets(), run, resume=True)
    assert story(run) == before
    (tmp_path / "config.toml").write_text("# mine")
    with pytest.raises(InputError, match="not a run folder"):
        train(config, Secrets(), tmp_path)


def test_resuming_a_finished_run_leaves_its_evaluations_valid(settings, tmp_path):
    config = settings(train__steps=1)
    stamp = weights_stamp(str(train(config, Secrets(), tmp_path / "run")))
    assert stamp and weights_stamp(str(train(config, Secrets(), tmp_path / "run", resume=True))) == stamp


@pytest.mark.parametrize("resume", [False, True])
def test_a_run_whose_checkpoints_were_deleted_keeps_its_adapter_and_logs(unbroken, tmp_path, resume):
    config, whole = unbroken
    run = shutil.copytree(whole, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint-*"))
    with pytest.raises(InputError, match="holds a run"):
        train(config, Secrets(), run, resume=resume)
    assert story(run) == story(whole)
    assert torch.equal(weights(run / "adapter"), weights(whole / "adapter"))


def test_overlapping_tasks_are_refused_before_the_model_loads(settings, tmp_path):
    config = settings(model__id="/no/such/model")
    with pytest.raises(InputError, match="t0"):
        train(with_values(config, {"tasks.eval": config.tasks.train}), Secrets(), tmp_path)


@pytest.mark.parametrize("moment", ["rollout", "update", "saving"])
def test_sigterm_saves_the_state_and_resuming_ends_with_the_same_adapter(unbroken, tmp_path, monkeypatch, moment):
    config = with_values(unbroken[0], {"train.save_every": 3})
    owner, name, call = {
        "rollout": (workers.Worker, "play", 4),
        "update": (workers.Worker, "apply", 2),
        "saving": (checkpoints, "save", 2),
    }[moment]
    real, calls = getattr(owner, name), []

    def struck(*arguments, **more):
        calls.append(None)
        if len(calls) == call:
            signal.raise_signal(signal.SIGTERM)
        return real(*arguments, **more)

    monkeypatch.setattr(owner, name, struck)
    with pytest.raises(DarlError, match=r"told to stop.*--resume"):
        train(config, Secrets(), tmp_path)
    assert RunLayout(tmp_path).latest_state().name == {"rollout": "resume-1", "update": "resume-2"}.get(
        moment, "checkpoint-3"
    )
    train(config, Secrets(), tmp_path, resume=True)
    assert torch.equal(weights(tmp_path / "adapter"), weights(unbroken[1] / "adapter"))
    assert [row for row in story(tmp_path) if row[0] == "train"] == [
        row for row in story(unbroken[1]) if row[0] == "train"
    ]
    assert [event["step"] for event in events(tmp_path, "checkpoint")] == [0, 3, 5]


def test_a_full_disk_while_saving_leaves_the_earlier_state(unbroken, tmp_path, monkeypatch):
    config, real = with_values(unbroken[0], {"train.save_every": 2}), torch.save

    def full(state, path):
        real(state, path)
        if (tmp_path / "checkpoint-2").exists():
            os.truncate(path, 10)
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(DarlError, match="Free some disk space"):
        patch.setattr(torch, "save", full)
        train(config, Secrets(), tmp_path)
    assert RunLayout(tmp_path).latest_state().name == "checkpoint-2"
    train(config, Secrets(), tmp_path, resume=True)
    assert torch.equal(weights(tmp_path / "adapter"), weights(unbroken[1] / "adapter"))
    assert [event["step"] for event in events(tmp_path, "step")] == [1, 2, 3, 4, 5]


def test_a_run_stops_with_a_checkpoint_before_its_time_limit(settings, tmp_path, monkeypatch):
    config = settings(train__save_every=100)
    with monkeypatch.context() as patch:
        patch.setattr(
            Schedule,
            "seconds_left",
            lambda _: 1e-9 if (tmp_path / "episodes.jsonl").exists() and len(events(tmp_path, "step")) == 2 else 1e6,
        )
        train(config, Secrets(), tmp_path)
    assert RunLayout(tmp_path).latest_state().name == "checkpoint-2"
    train(config, Secrets(), tmp_path, resume=True)
    assert [(event["step"], event["status"]) for event in events(tmp_path, "finished")] == [
        (2, "stopped"),
        (4, "complete"),
    ]


def test_the_resume_state_is_saved_between_checkpoints_without_an_evaluation(settings, tmp_path, monkeypatch):
    seen, real = [], GrpoStep.step
    monkeypatch.setattr(GrpoStep, "step", lambda *a: seen.append(RunLayout(tmp_path).steps("resume")) or real(*a))
    train(settings(train__save_every=100, run__save_state_every_s=1e-9), Secrets(), tmp_path)
    assert seen == [[], [1], [2], [3]]
    assert [event["step"] for event in events(tmp_path, "eval")] == [0, 4]
    assert not RunLayout(tmp_path).steps("resume")


def test_an_outage_gives_no_reward_and_a_long_one_stops_the_run(settings, tmp_path, monkeypatch):
    Home(monkeypatch, lambda batch: batch > 1)
    with pytest.raises(DarlError, match=r"3 steps in a row.*tunnel is down.*--resume"):
        train(settings(env__options={"graded": True}, train__steps=9, train__save_every=9), Secrets(), tmp_path)
    assert {reward for split, step, _, reward in story(tmp_path) if step > 1} == {None}
    assert [event["loss"] is None for event in events(tmp_path, "step")] == [False, True, True, True]


def test_overlapped_grading_is_one_step_stale_and_survives_resume(settings, tmp_path, monkeypatch):
    config = settings(env__options={"graded": True}, train__overlap_grading=True, train__save_every=9)
    played, real = threading.Semaphore(0), GrpoStep._play
    monkeypatch.setattr(GrpoStep, "_play", lambda *a: (real(*a), played.release())[0])

    def first_verdict_waits_for_the_second_rollout(batch):
        assert batch > 1 or (played.acquire(timeout=120) and played.acquire(timeout=120))

    Home(monkeypatch, first_verdict_waits_for_the_second_rollout)
    whole = train(config, Secrets(), tmp_path / "whole")
    ratios = [event["metrics"]["train/importance_ratio"] for event in events(whole, "step")]
    assert [ratio == 1 for ratio in ratios] == [True, False, False, False]

    def gone(batch):
        if batch >= 3:
            raise GraderUnavailable("The grader stayed away.")

    Home(monkeypatch, gone)
    with pytest.raises(DarlError, match=r"stayed away.*--resume"):
        train(config, Secrets(), tmp_path / "broken")
    state = checkpoints.read_state(RunLayout(tmp_path / "broken").latest_state())
    assert (state.step, state.pending.played_after, len(state.pending.attempts)) == (2, 1, 8)
    Home(monkeypatch)
    train(config, Secrets(), tmp_path / "broken", resume=True)
    assert torch.equal(weights(tmp_path / "broken" / "adapter"), weights(whole / "adapter"))


def test_flat_groups_are_refilled_up_to_a_limit_and_a_streak_is_reported(tiny_model, tmp_path):
    tasks = write_game_tasks(tmp_path / "tasks.jsonl", ["flat 1", "flat 2", "flat 3"])
    config = game_config(
        tiny_model, tasks, train__steps=5, train__save_every=5, curriculum__refills=3, env__max_turns=1
    )
    run = train(config, Secrets(), tmp_path / "run")
    assert sum(row[0] == "train" for row in story(run)) == 5 * (2 + 3) * 4
    assert {(event["loss"], event["metrics"]["train/gradient_share"]) for event in events(run, "step")} == {(None, 0)}
    assert any(
        "No gradient for 5 steps" in e["message"] and "max_turn_tokens" in e["message"] for e in events(run, "notice")
    )
    assert torch.equal(weights(run / "adapter"), weights(run / "checkpoint-0"))


def test_non_finite_steps_are_skipped_counted_and_stop_the_run(settings, tmp_path, monkeypatch):
    real = gradients.Gradients.add
    monkeypatch.setattr(
        gradients.Gradients, "add", lambda g, x, loss, t: real(g, x, lambda *a: loss(*a) * torch.nan, t)
    )
    with pytest.raises(DarlError, match="not finite in 5 steps"):
        train(settings(train__steps=20, train__save_every=20), Secrets(), tmp_path)
    assert events(tmp_path, "step")[-1]["metrics"]["train/skipped_steps"] == 5
    assert torch.equal(weights(RunLayout(tmp_path).latest_state()), weights(tmp_path / "checkpoint-0"))


def test_running_out_of_memory_in_a_rollout_halves_the_batch(unbroken, tmp_path, monkeypatch):
    real, asked = local.KVCache, []

    def cramped(model, blocks):
        asked.append(blocks)
        if blocks > asked[0] // 4:
            raise torch.OutOfMemoryError("no room")
        return real(model, blocks)

    monkeypatch.setattr(local, "KVCache", cramped)
    run = train(with_values(unbroken[0], {"train.steps": 1}), Secrets(), tmp_path)
    assert [row for row in story(run) if row[0] == "train"] == [
        row for row in story(unbroken[1]) if row[:2] == ("train", 1)
    ]


def test_a_warm_start_is_step_one_and_stages_move_on_by_steps_or_score(settings, tmp_path, monkeypatch):
    shown, real = [], Vowels.demonstrate
    monkeypatch.setattr(Vowels, "demonstrate", lambda env, task: shown.append(task.instance_id) or real(env, task))
    easy = write_game_tasks(tmp_path / "easy.jsonl", ["easy"])
    stages = [{"train": f"{easy}:train", "steps": 1}, {"score": 0.5}]
    config = settings(stages=stages, sft__examples=12, sft__epochs=25, sft__learning_rate=1e-2, train__save_every=3)
    monkeypatch.setattr(checkpoints, "KEEP", 1)
    run = train(config, Secrets(), tmp_path / "run")
    assert (run / "checkpoint-1").is_dir() and not (run / "checkpoint-0").exists()
    rewards = {event["step"]: event["mean_reward_total"] for event in events(run, "eval")}
    assert list(rewards) == [0, 1, 3, 4]
    assert rewards[0] < 0.5 < rewards[1]
    assert [event["metrics"].get("train/stage") for event in events(run, "step")] == [None, 0, 1, 2]
    assert {name[0] for name in shown} == {"t"}


class Generous(Vowels):
    def score(self, task, outcome, verdict):
        return Score(reward=1.0)


def test_a_stages_score_is_taken_in_its_own_environment(settings, tmp_path):
    config = settings(stages=[{"env": f"{__name__}:Generous", "score": 0.9}], train__steps=1, env__max_turns=1)
    run = train(config, Secrets(), tmp_path)
    assert events(run, "eval")[0]["mean_reward_total"] < 0.9
    assert [event["metrics"]["train/stage"] for event in events(run, "step")] == [1]


@pytest.mark.parametrize("like_a_t4", [False, True])
def test_smoke_mode_reports_on_the_machinery(settings, tmp_path, monkeypatch, like_a_t4):
    monkeypatch.setattr(attention, "on_gpu", lambda _: like_a_t4)
    precision = {"model__dtype": "float16", "model__quantize": "nf4"} if like_a_t4 else {}
    config = settings(run__mode="smoke", env__max_episode_tokens=300, sft__examples=300 * like_a_t4, **precision)
    run = smoke_test(config, Secrets(), tmp_path / "good")
    report = json.loads((run / "smoke_report.json").read_text())
    assert (report["hard_ok"], report["soft_ok"]) == (True, True)
    assert report["episodes_per_hour"] > 0 < report["steps_in_12_hours"]
    assert ["sft/demonstrations" in step["metrics"] for step in events(run, "step")] == [True] * like_a_t4 + [False]
    assert ("moved the adapter" in report["checks"]["warm_start"]["detail"]) == like_a_t4


def test_smoke_mode_fails_when_the_warm_start_teaches_nothing(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(workers.Worker, "compute_sft_gradients", lambda *_: 1.0)
    with pytest.raises(DarlError, match=r"failed\. warm_start"):
        smoke_test(settings(run__mode="smoke", env__max_episode_tokens=300, sft__examples=2), Secrets(), tmp_path)


def test_a_run_saved_with_two_of_phi3s_projections_resumes_on_all_four(settings, tmp_path, monkeypatch):
    config = settings(model__id=str(make_tiny_model(tmp_path / "phi3", "phi3")), train__steps=1, eval__limit=1)
    with monkeypatch.context() as patch:
        patch.setattr(loading, "_lora_targets", lambda *_: ["o_proj", "down_proj"])
        layout = RunLayout(train(config, Secrets(), tmp_path / "run"))
    train(with_values(config, {"train.steps": 2}), Secrets(), layout.root, resume=True)
    (before, _), (after, optimizer) = (checkpoints.read_weights(layout.checkpoint(step)) for step in (1, 2))
    assert len(after) == 2 * len(before) and all(weight.any() for weight in after.values())
    assert all((after[name] - before[name]).abs().max() < 2 * config.train.learning_rate for name in before)
    assert [int(optimizer["state"][place]["step"]) for place in range(8)] == [2, 2, 1, 1, 1, 1, 2, 2]


def test_smoke_mode_fails_when_attention_is_wrong_only_on_the_way_back(settings, tmp_path, monkeypatch):
    real = attention.scaled_dot_product_attention
    monkeypatch.setattr(
        attention, "scaled_dot_product_attention", lambda q, k, *r, **o: real(q, k.detach() + 0 * k, *r, **o)
    )
    with pytest.raises(DarlError, match=r"failed\. packed_gradient"):
        smoke_test(settings(run__mode="smoke", env__max_episode_tokens=300), Secrets(), tmp_path)


def test_smoke_mode_fails_when_the_cache_disagrees_with_the_model(settings, tmp_path, monkeypatch):
    real = runner.sample
    monkeypatch.setattr(runner, "sample", lambda logits, *rest: real(logits * 1.2, *rest))
    with pytest.raises(DarlError, match="cached_logprobs"):
        smoke_test(settings(run__mode="smoke", env__max_episode_tokens=300), Secrets(), tmp_path)
    assert not json.loads((tmp_path / "smoke_report.json").read_text())["hard_ok"]

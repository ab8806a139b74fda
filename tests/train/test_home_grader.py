"""A training run that is graded at home, through a bad tunnel, by a server that is killed halfway."""

import json
import threading

import pytest
import torch

from deepagents_rl.agent.policies.local import LocalPolicy
from deepagents_rl.config import Config, with_values
from deepagents_rl.envs import make_env
from deepagents_rl.errors import DarlError, Unrunnable
from deepagents_rl.grading.graders import selection
from deepagents_rl.model.decode.sampler import Sampler
from deepagents_rl.records import ToolCall
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.secrets import Secrets
from deepagents_rl.tasks import iter_rows
from deepagents_rl.tools.parsing import format_call
from deepagents_rl.train.step import GrpoStep
from deepagents_rl.train.trainer import train
from tests.grading.server_process import ServerProcess
from tests.standins.flaky_proxy import FlakyProxy
from tests.tasks.factory import make_task, write_tasks
from tests.train.test_trainer import lines, weights
from tests.training import game_config


def scripted_sampler(policy, job):
    """The random model is made to write the fix, a useless file or nothing, so that real patches are graded."""
    config = with_values(Config(), {"env.max_turns": 4})
    fix = make_env(config, Sandbox(config.sandbox)).demonstrate(job.task).turns[:-1]
    note = format_call(ToolCall(name="write_file", arguments={"file_path": "note.py", "content": f"x = {job.seed}\n"}))
    chat = policy.local.chat
    turns = [*[(*fix, note), (note,), ()][job.sample % 3], "Done."]
    ids = [token for turn in turns for token in (*chat.encode(turn), chat.end_of_turn)]
    return Sampler(job.seed, job.temperature, job.top_p, ids)


def made_tasks(request, folder):
    return [make_task(folder / split, instance_id=split, split=split) for split in ("train", "eval")]


def real_tasks(request, folder):
    rows = [row for _, row in iter_rows(str(request.getfixturevalue("shared_data") / "swebench-runnable.jsonl"))]
    return [row | {"split": "train" if number < 2 else "eval"} for number, row in enumerate(rows)]


@pytest.mark.parametrize("source", [made_tasks, pytest.param(real_tasks, marks=pytest.mark.slow)])
def test_the_verdicts_and_the_adapter_are_those_of_local_grading(tiny_model, tmp_path, monkeypatch, request, source):
    monkeypatch.setattr(LocalPolicy, "sampler", scripted_sampler)
    tasks = write_tasks(tmp_path / "tasks.jsonl", source(request, tmp_path))
    limits = {"env__max_turn_tokens": 3000, "env__max_episode_tokens": 8000, "env__max_prompt_tokens": 2500}
    shape = {"train__steps": 3, "train__save_every": 3, "train__group_size": 3, "train__groups_per_step": 1}
    config = game_config(
        tiny_model,
        tasks,
        env__name="agent",
        env__max_observation_tokens=300,
        train__overlap_grading=True,
        **limits,
        **shape,
    )
    here = train(config, Secrets(), tmp_path / "here")

    with ServerProcess(tasks, tmp_path / "server") as server, FlakyProxy(server.url, seed=1) as proxy:
        real, restart = GrpoStep.step, threading.Thread(target=server.start)

        def step(grpo_step, state):
            if state.step == 1:  # step 2's patches are at the grader
                server.kill()
                restart.start()
            return real(grpo_step, state)

        monkeypatch.setattr(GrpoStep, "step", step)
        remote = with_values(config, {"grader.url": proxy.url})
        home = train(remote, Secrets({"SWE_GRADER_TOKEN": server.token}), tmp_path / "home")
        restart.join()

    def verdicts(run):
        kept = ("status", "pass_frac", "resolution")
        return [
            json.dumps([e["reward"], *((e["verdict"] or {}).get(k) for k in kept)])
            for e in lines(run / "episodes.jsonl")
        ]

    assert proxy.mishaps
    assert verdicts(home) == verdicts(here)
    assert {(e["verdict"] or {}).get("status") for e in lines(home / "episodes.jsonl")} == {
        "resolved",
        "unresolved",
        None,
    }
    assert all(e["stop"] != "fault" for e in lines(home / "episodes.jsonl"))
    assert torch.equal(weights(home / "adapter"), weights(here / "adapter"))


def test_only_the_stage_that_needs_the_home_grader_waits_for_it(tiny_model, tmp_path, monkeypatch):
    def needs_trial(grader, task):
        if task.instance_id == "compiled":
            raise Unrunnable(task.instance_id, "its tests need Docker")
        return False

    monkeypatch.setattr(selection, "needs_trial", needs_trial)
    monkeypatch.setattr(LocalPolicy, "sampler", scripted_sampler)
    splits = {"easy": "dev", "plain": "train", "compiled": "train", "held": "eval"}
    rows = [make_task(tmp_path / name, instance_id=name, split=split) for name, split in splits.items()]
    tasks = write_tasks(tmp_path / "tasks.jsonl", rows)
    with ServerProcess(f"{tasks}:train", tmp_path / "server") as server:
        server.kill()
        values = {"grader.url": server.url, "grader.send": "needed", "grader.patience_s": 1}
        values |= {"train.steps": 2, "train.group_size": 3, "train.groups_per_step": 2, "train.overlap_grading": False}
        values |= {"env.max_turn_tokens": 3000, "env.max_episode_tokens": 8000, "env.max_prompt_tokens": 2500}
        values |= {"env.name": "agent", "stages": [{"train": f"{tasks}:dev", "steps": 1}]}
        config = with_values(game_config(tiny_model, tasks), values)
        secrets, out = Secrets({"SWE_GRADER_TOKEN": server.token}), tmp_path / "run"
        with pytest.raises(DarlError, match=r"does not answer.*The state after step 1 is saved"):
            train(config, secrets, out)
        server.start()
        train(with_values(config, {"grader.patience_s": 60}), secrets, out, resume=True)
        assert "compiled" in server.output and "plain" not in server.output

    resolved = {(e["step"], e["instance_id"]) for e in lines(out / "episodes.jsonl") if e["resolved"]}
    assert resolved == {(0, "held"), (1, "easy"), (2, "plain"), (2, "compiled"), (2, "held")}

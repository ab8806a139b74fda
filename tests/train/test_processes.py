"""The real command, in processes of its own: killed, and spread over two ranks."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from deepagents_rl.cli.commands.train import see_own_gpu_only
from deepagents_rl.config import dump_config, with_values
from deepagents_rl.secrets import Secrets
from deepagents_rl.train.distributed.launching import launched
from deepagents_rl.train.distributed.ranks import RankLost
from deepagents_rl.train.trainer import train
from tests.train.test_trainer import events, story, weights
from tests.training import game_config, write_game_tasks

CHECKOUT = {"PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))}


@pytest.fixture(scope="module")
def unbroken(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    # With flat tasks, some steps leave one rank nothing to train on, and some leave both.
    tasks = write_game_tasks(folder / "tasks.jsonl", ["a", "flat 1", "flat 2", "flat 3", "b b", "c"])
    config = game_config(tiny_model, tasks, train__steps=9, train__save_every=3, curriculum__sampling="uniform")
    config = with_values(config, {"sft.examples": 4, "sft.batch_size": 3})  # one rank gets none of the last batch
    (folder / "config.toml").write_text(dump_config(config, only_set=True))
    return folder / "config.toml", config, train(config, Secrets(), folder / "run")


def start(*arguments):
    command = [sys.executable, "-m", "deepagents_rl", "train", *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | CHECKOUT, stderr=subprocess.PIPE, text=True)


def is_rank(process):
    with suppress(psutil.NoSuchProcess):
        return "train" in process.cmdline()


def wait_for_lines(process, path, count):
    while not path.exists() or path.read_bytes().count(b"\n") < count:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


@pytest.mark.parametrize("after", [10, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 3, 4, 6, 8, 9, 14, 20))])
def test_a_killed_run_resumes_to_the_same_adapter(unbroken, tmp_path, after):
    path, config, whole = unbroken
    with start(path, "--out", tmp_path) as process:
        wait_for_lines(process, tmp_path / "events.jsonl", after)
        process.kill()
    with (tmp_path / "events.jsonl").open("a") as log:
        log.write('{"kind": "st')
    train(config, Secrets(), tmp_path, resume=True)
    assert torch.equal(weights(tmp_path / "adapter"), weights(whole / "adapter"))
    assert story(tmp_path) == story(whole)
    assert [event["step"] for event in events(tmp_path, "step")] == list(range(1, 10))


def test_two_ranks_make_the_same_update_as_one(unbroken, tmp_path, darl):
    path, _, whole = unbroken
    assert {0.5, 1.0} <= {event["metrics"].get("train/flat_groups") for event in events(whole, "step")}
    result = darl("train", path, "--out", tmp_path, "--set", "train.devices=2", env=CHECKOUT)
    assert result.returncode == 0, result.stderr
    assert story(tmp_path) == story(whole)
    assert [e["loss"] for e in events(tmp_path, "step")] == pytest.approx(
        [e["loss"] for e in events(whole, "step")], abs=1e-5
    )
    difference = weights(tmp_path / "checkpoint-9") - weights(whole / "adapter")
    moved = weights(whole / "adapter") - weights(whole / "checkpoint-3")
    assert difference.norm() < 0.01 * moved.norm()


@pytest.mark.slow
def test_a_rank_that_dies_hangs_nothing(unbroken, tmp_path):
    with start(unbroken[0], "--out", tmp_path, "--set", "train.devices=2", "--set", "train.steps=5000") as process:
        wait_for_lines(process, tmp_path / "events.jsonl", 6)
        (follower,) = (child for child in psutil.Process(process.pid).children() if is_rank(child))
        follower.kill()
        assert "Another training process ended" in process.communicate(timeout=120)[1]
    assert process.returncode == 1


@pytest.mark.slow
@pytest.mark.parametrize("lines", [0, 6])
def test_no_follower_outlives_rank_0(unbroken, tmp_path, lines):
    with start(unbroken[0], "--out", tmp_path, "--set", "train.devices=2", "--set", "train.steps=5000") as process:
        while not (found := [child for child in psutil.Process(process.pid).children() if is_rank(child)]):
            time.sleep(0.05)
        if lines:
            wait_for_lines(process, tmp_path / "events.jsonl", lines)
        process.kill()
        process.communicate(timeout=120)  # the follower holds the other end too
    assert not [follower for follower in found if is_rank(follower)]


def test_a_follower_that_cannot_start_is_noticed(monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    with pytest.raises(RankLost), launched(2):
        pass


@pytest.mark.parametrize(
    ("listed", "seen"), [(None, "1"), ("0,1", "1"), ("GPU-a, GPU-b", "GPU-b"), ("3", "3"), ("", "")]
)
def test_a_follower_sees_only_its_own_gpu(monkeypatch, listed, seen):
    variables = {"LOCAL_RANK": "1"} | ({} if listed is None else {"CUDA_VISIBLE_DEVICES": listed})
    monkeypatch.setattr(os, "environ", variables)
    see_own_gpu_only()
    assert variables["CUDA_VISIBLE_DEVICES"] == seen


@pytest.mark.slow
def test_an_outside_launcher_runs_a_warm_start_and_grpo_on_two_ranks(unbroken, tmp_path):
    config = with_values(unbroken[1], {"sft.examples": 6, "sft.batch_size": 2, "train.steps": 3})
    (tmp_path / "two.toml").write_text(dump_config(config, only_set=True))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, "-m", "deepagents_rl", "train", tmp_path / "two.toml", "--out", tmp_path / "run"]
    result = subprocess.run(command, env=os.environ | CHECKOUT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert [event["step"] for event in events(tmp_path / "run", "step")] == [1, 2, 3]

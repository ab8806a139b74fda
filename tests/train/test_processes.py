"""The real command, in processes of its own: killed, and spread over two ranks."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from deepagents_rl.config import dump_config, with_values
from deepagents_rl.secrets import Secrets
from deepagents_rl.train.startup import train
from tests.train.test_run import events, story, weights
from tests.training import game_config, write_game_tasks

CHECKOUT = {"PYTHONPATH": str(Path(__file__).parents[2])}


@pytest.fixture(scope="module")
def unbroken(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    # With flat tasks, some steps leave one rank nothing to train on, and some leave both.
    tasks = write_game_tasks(folder / "tasks.jsonl", ["a", "flat 1", "flat 2", "flat 3", "b b", "c"])
    config = game_config(tiny_model, tasks, train__steps=9, train__save_every=3, curriculum__sampling="uniform")
    (folder / "config.toml").write_text(dump_config(config))
    return folder / "config.toml", config, train(config, Secrets(), folder / "run")


def start(*arguments):
    command = [sys.executable, "-m", "deepagents_rl", "train", *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | CHECKOUT, stderr=subprocess.PIPE, text=True)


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
    assert {0.5, 1.0} <= {event["metrics"]["train/flat_groups"] for event in events(whole, "step")}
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
        (follower,) = (child for child in psutil.Process(process.pid).children() if "train" in child.cmdline())
        follower.kill()
        assert "Another training process ended" in process.communicate(timeout=120)[1]
    assert process.returncode == 1


@pytest.mark.slow
def test_an_outside_launcher_runs_a_warm_start_and_grpo_on_two_ranks(unbroken, tmp_path):
    config = with_values(unbroken[1], {"sft.examples": 6, "sft.batch_size": 2, "train.steps": 3})
    (tmp_path / "two.toml").write_text(dump_config(config))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, "-m", "deepagents_rl", "train", tmp_path / "two.toml", "--out", tmp_path / "run"]
    result = subprocess.run(command, env=os.environ | CHECKOUT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert [event["step"] for event in events(tmp_path / "run", "step")] == [1, 2, 3]

import os
import sys
import time

import psutil
import pytest

from deepagents_rl.runs.events import Finished, Pushed, SmokeTested, TracesFlushed
from deepagents_rl.runs.summary import evaluation
from deepagents_rl.tracking import wandb_sink
from tests.standins.loopback import Reply
from tests.standins.wandb_server import WandbStandIn
from tests.tracking.tracked_run import PLANTED, episode, next_problems, started, step_done, trackers_for

HOSTILE = f"<script>alert(1)</script> \udcff {PLANTED['HF_TOKEN']} {PLANTED['SWE_GRADER_TOKEN']}"


@pytest.fixture(scope="module", autouse=True)
def patient():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wandb_sink, "FINISH_S", 120)  # the client's start is slow on a loaded machine
        yield


@pytest.fixture(scope="module")
def wandb(tmp_path_factory):
    """A run that stopped at step 3, and was resumed from step 1 on another machine during an outage."""
    episodes = [episode(text=HOSTILE), episode(reward=0.75), episode(reward=None)]
    with WandbStandIn() as wandb, pytest.MonkeyPatch.context() as patch:
        for name, value in (PLANTED | wandb.env | {"WANDB_NOTES": PLANTED["HF_TOKEN"]}).items():
            patch.setenv(name, value)
        with trackers_for(wandb.env, tmp_path_factory.mktemp("run"), "grader.url=https://home.test") as trackers:
            print(HOSTILE.encode(errors="replace"))
            trackers.emit(started())
            trackers.emit(SmokeTested(step=0, report={"hard_ok": True, "checks": {"push": "ok"}, "note": HOSTILE}))
            trackers.emit(evaluation(0, "eval", episodes), episodes)
            trackers.emit(TracesFlushed(step=0, trace_id="abc123"))
            trackers.emit(Pushed(step=0, revision="grpo-step-0-baseline", mean_reward=0.5))
            for step in (1, 2, 3):
                trackers.emit(step_done(step, episodes), episodes)
            trackers.emit(Pushed(step=3, revision="grpo-step-3", error=f"refused {HOSTILE}"))
            trackers.emit(Finished(step=3, status="failed"))
        wandb.fail("", 503)
        with trackers_for(wandb.env, tmp_path_factory.mktemp("run")) as trackers:
            trackers.emit(started(step=1))
            trackers.emit(step_done(2, episodes), episodes)
            wandb.reported = next_problems(trackers)
            wandb.failures.clear()
            wandb.reported += next_problems(trackers)
            trackers.emit(Pushed(step=2, revision="grpo-step-2-final", final=True, mean_reward=0.6))
            trackers.emit(Finished(step=2))
    return wandb


def test_a_resumed_run_is_the_same_run_and_keeps_steps_that_are_behind(wandb):
    [(run_id, run)] = wandb.runs.items()
    assert (run_id, run.name, run.project) == ("run0001", "night", "deepagents-rl-coding")
    assert [step for step, _ in run.logged("train/loss")] == [1, 2, 3, 2]
    assert run.exit_codes == [1, 0]


def test_global_step_is_the_axis(wandb):
    metrics = wandb.runs["run0001"].config["_wandb"]["value"]["m"]
    axis = 1 + next(index for index, metric in enumerate(metrics) if metric.get("1") == "train/global_step")
    assert any(
        metric.get("5") == axis for metric in metrics if metric.get("2") == "*" or metric.get("1") == "train/loss"
    )


@pytest.mark.parametrize(
    ("key", "step", "value"),
    [
        ("train/loss", 1, 0.5),
        ("train/reward", 1, 0.5),
        ("rollout/reward_total", 1, 0.5),
        ("rollout/docker_reward", 1, 0),
        ("rollout/pass_frac", 1, 0),
        ("rollout/resolved", 1, 0),
        ("rollout/n_tool_calls", 1, 2),
        ("rollout/grader_error", 1, 1 / 3),
        ("seconds/total", 1, 9),
        ("eval/mean_reward_total", 0, 0.5),
        ("eval/mean_pass_frac", 0, 0),
        ("eval/n_resolved", 0, 0),
        ("eval/mean_n_tool_calls", 0, 2),
        ("eval/checkpoint_step", 0, 0),
        ("eval/episodes", 0, 3),
        ("hf/revision", 0, "grpo-step-0-baseline"),
        ("hf/mean_reward_at_push", 0, 0.5),
        ("hf/final_revision", 2, "grpo-step-2-final"),
        ("smoke/hard_ok", 0, True),
        ("smoke/checks/push", 0, "ok"),
        ("langfuse/ckpt_trace_id", 0, "abc123"),
    ],
)
def test_each_documented_key_arrives(wandb, key, step, value):
    assert wandb.runs["run0001"].logged(key)[0] == (step, value)


def test_a_failed_push_names_no_revision(wandb):
    assert [step for step, _ in wandb.runs["run0001"].logged("hf/revision")] == [0, 2]


def test_previews_show_the_models_text_as_text(wandb):
    run = wandb.runs["run0001"]
    _, preview = run.logged("train/completion_previews")[0]
    page = run.files[preview["path"]].decode()
    assert "&lt;script&gt;" in page and "<script>" not in page
    assert "reward 0.750" in page and "no reward" in page


def test_no_secret_console_or_machine_fact_is_sent(wandb):
    assert b"<HF_TOKEN>" in wandb.received or b"\\u003cHF_TOKEN" in wandb.received
    for secret in ("hf_planted", "grader-token-02", wandb.api_key, "home.test"):
        assert secret.encode() not in wandb.received
    files = {name for name in wandb.runs["run0001"].files if not name.startswith("media/html/")}
    assert files <= {"config.yaml", "wandb-summary.json"}


def test_an_outage_at_the_start_and_its_end_are_reported(wandb):
    outage, recovery = wandb.reported
    assert "W&B is not taking data (HTTP 503)" in outage
    assert "W&B is back" in recovery


def test_a_wrong_key_is_reported_and_the_loss_is_logged(tmp_path, caplog):
    with WandbStandIn() as wandb, trackers_for(wandb.env | {"WANDB_API_KEY": "f" * 40}, tmp_path) as trackers:
        trackers.emit(started())
        assert "WANDB_API_KEY was refused" in next_problems(trackers)[0]
    assert "did not get the end of this run" in caplog.text


def test_a_key_that_is_taken_as_no_key_is_reported_too(tmp_path):
    with WandbStandIn() as wandb, trackers_for(wandb.env, tmp_path) as trackers:
        wandb.fail("graphql", Reply({"data": {"viewer": None}}))
        trackers.emit(started())
        assert "WANDB_API_KEY was refused" in next_problems(trackers)[0]


def test_a_resumed_run_that_was_deleted_in_wandb_gets_a_new_one(tmp_path):
    with WandbStandIn() as wandb, trackers_for(wandb.env, tmp_path) as trackers:
        wandb.deleted.add("run0001")
        trackers.emit(started(step=1))
        trackers.emit(step_done(2, [episode()]))
        assert "its run was deleted" in next_problems(trackers)[0]
    assert {name: run.logged("train/loss") for name, run in wandb.runs.items()} == {"run0001r": [(2, 0.25)]}


def test_a_service_that_hangs_midway_holds_up_neither_training_nor_the_exit(tmp_path, caplog, monkeypatch):
    before = set(psutil.Process().children(recursive=True))
    with WandbStandIn() as wandb:
        with trackers_for(wandb.env, tmp_path) as trackers:
            trackers.emit(started())
            deadline = time.monotonic() + 120
            while not wandb.runs and time.monotonic() < deadline:
                time.sleep(0.05)
            ours = set(psutil.Process().children(recursive=True)) - before
            wandb.fail("", "hang")
            trackers.emit(step_done(1, [episode()]), [episode()])
            monkeypatch.setattr(wandb_sink, "FINISH_S", 0.5)
        assert "did not get the end of this run" in caplog.text
        _, alive = psutil.wait_procs(ours, timeout=5)
        assert ours and [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_offline_mode_needs_no_key_and_writes_to_the_run_folder(tmp_path):
    with (
        WandbStandIn() as wandb,
        trackers_for({"WANDB_MODE": "offline", "WANDB_BASE_URL": wandb.url}, tmp_path) as trackers,
    ):
        trackers.emit(started())
        trackers.emit(step_done(1, [episode()]), [episode(text=HOSTILE)])
    [log] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"rollout/reward_total" in log.read_bytes()
    assert not wandb.requests
    assert not any(b"hf_planted" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def uploaders():
    return [child for child in psutil.Process().children() if child.name() == "wandb-core"]


def test_the_uploader_sees_no_secret_and_the_process_is_left_as_it_was(tmp_path, monkeypatch):
    for name, value in (PLANTED | {"KAGGLE_USER_SECRETS_TOKEN": "planted", "WANDB_NOTES": "planted"}).items():
        monkeypatch.setenv(name, value)
    before = (dict(os.environ), sys.exit, sys.excepthook)
    with WandbStandIn() as wandb, trackers_for(wandb.env, tmp_path):
        [uploader] = uploaders()
        assert not {*PLANTED, "KAGGLE_USER_SECRETS_TOKEN", "WANDB_NOTES"} & uploader.environ().keys()
        assert os.environ["HF_TOKEN"] == PLANTED["HF_TOKEN"]
    assert (dict(os.environ), sys.exit, sys.excepthook) == before


def test_an_uploader_that_dies_is_started_again(tmp_path):
    with WandbStandIn() as wandb, trackers_for(wandb.env, tmp_path) as trackers:
        [uploader] = uploaders()
        trackers.emit(started())
        deadline = time.monotonic() + 120
        while not wandb.runs and time.monotonic() < deadline:
            time.sleep(0.05)
        uploader.kill()
        uploader.wait(10)
        trackers.emit(step_done(2, [episode()]))
    assert wandb.runs["run0001"].logged("train/loss") == [(2, 0.25)]

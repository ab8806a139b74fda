"""A small run's events and episodes, for the tests of the remote trackers."""

import time

from deepagents_rl.config import load_config
from deepagents_rl.records import Episode, Message, Stop, ToolCall, Turn, Verdict
from deepagents_rl.runs.events import Started, StepDone
from deepagents_rl.runs.summary import mean, rollout_metrics
from deepagents_rl.secrets import Secrets
from deepagents_rl.tracking.trackers import open_trackers

STARTED_AT = 1_800_000_000.0
PLANTED = {"HF_TOKEN": "hf_plantedPlantedPlanted01", "SWE_GRADER_TOKEN": 'planted"grader-token-02'}


def episode(name="bug-1", reward=0.25, text="I will look."):
    calls = (ToolCall(name="ls", arguments={"path": "/"}), ToolCall(name="grep", arguments={"pattern": text}))
    turns = (
        Turn(
            text=text,
            calls=calls,
            observation=f"a.py\n{text}",
            replies=(4, len(text)),
            input_tokens=100,
            output_tokens=12,
            model_seconds=2,
            tool_seconds=1,
        ),
        Turn(text="Done.", input_tokens=130, output_tokens=3, model_seconds=0.5),
    )
    faulted = reward is None
    verdict = Verdict.fault(name, "the tunnel is down") if faulted else Verdict.failed(name, text)
    return Episode(
        instance_id=name,
        env="agent",
        stop=Stop.FAULT if faulted else Stop.FINISHED,
        reward=reward,
        error=verdict.error,
        patch=f"+{text}",
        turns=turns,
        prompt=(Message(role="user", content=f"Fix it. {text}"),),
        verdict=verdict.replace(seconds=4.0),
        started_at=STARTED_AT,
    )


def started(step=0, total_steps=4):
    return Started(step=step, run_name="night", model="some/model", total_steps=total_steps)


def step_done(step, episodes):
    reward = mean(episode.reward for episode in episodes)
    return StepDone(step=step, loss=0.5 / step, reward=reward, metrics=rollout_metrics(episodes), seconds={"total": 9})


def trackers_for(variables, folder, *overrides, run_id="run0001"):
    """Refuses to open a tracker that is not aimed at a stand-in."""
    for key, address in (("WANDB_API_KEY", "WANDB_BASE_URL"), ("LANGFUSE_SECRET_KEY", "LANGFUSE_HOST")):
        assert key not in variables or variables[address].startswith("http://127.0.0.1:")
    config = load_config(None, overrides, variables)
    return open_trackers(config, Secrets(variables | PLANTED), run_id=run_id, folder=folder)


def next_problems(trackers):
    deadline = time.monotonic() + 120
    while not (problems := trackers.problems()):
        assert time.monotonic() < deadline, "no problem was reported"
        time.sleep(0.05)
    return problems

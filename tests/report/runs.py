"""Made-up runs, written as training writes them."""

import json
import random

import tomli_w

from deepagents_rl.config import Config
from deepagents_rl.records import Episode, Message, Status, ToolCall, Turn, Verdict
from deepagents_rl.runs.conditions import Conditions
from deepagents_rl.runs.events import Finished, Started, StepDone
from deepagents_rl.runs.layout import RunLayout
from deepagents_rl.runs.summary import evaluation, rollout_metrics

PATCH = """diff --git a/shop.py b/shop.py
--- a/shop.py
+++ b/shop.py
@@ -1,2 +1,2 @@
 def total(price, count):
-    return price + count
+    return price * count
"""
READ = ToolCall(name="read_file", arguments={"file_path": "shop.py"})
EDIT = ToolCall(name="edit_file", arguments={"file_path": "shop.py", "old_string": "+", "new_string": "*"})
PROMPT = (Message(role="system", content="Fix the bug."), Message(role="user", content="total(2, 3) gives 5."))
TOOLS = ({"type": "function", "function": {"name": "read_file", "parameters": {"type": "object"}}},)


def turn(call, observation, **fields):
    text = f"<tool_call>{call.model_dump_json()}</tool_call>"
    return Turn(text=text, calls=(call,), observation=observation, replies=(len(observation),), **fields)


TURNS = (
    turn(READ, "def total(price, count):\n    return price + count", input_tokens=200, output_tokens=20),
    turn(EDIT, "Edited shop.py", input_tokens=250, output_tokens=35),
    Turn(text="The total is now a product.", input_tokens=300, output_tokens=8),
)


def episode(task="task", reward=0.0, **fields):
    """Resolved at a reward of 1, and a fault at None."""
    if reward is None:
        return Episode(**{"instance_id": task, "env": "agent", "stop": "fault", "reward": None} | fields)
    verdict = Verdict.failed(task, "1 of 1 target tests still fail.").replace(
        failed_tests=("test_shop.py::test_total",)
    )
    if reward == 1:
        verdict = verdict.replace(status=Status.RESOLVED, resolved=True, pass_frac=1.0, detail="", failed_tests=())
    usual = {
        "instance_id": task,
        "env": "agent",
        "stop": "finished",
        "reward": reward,
        "resolved": reward == 1,
        "reward_parts": {"tests": float(reward == 1), "likeness": min(reward, 0.3)},
        "patch": PATCH,
        "turns": TURNS,
        "prompt": PROMPT,
        "tools": TOOLS,
        "verdict": verdict,
    }
    return Episode(**usual | fields)


def held_out(step, solved, n=20, split="eval", **fields):
    return [episode(f"{split}-{i}", float(i < solved), step=step, split=split, **fields) for i in range(n)]


def evaluated(step, episodes, rules=None, **fields):
    """The event that records what these held-out episodes were played under."""
    tasks = {episode.instance_id: "digest" for episode in episodes}
    conditions = Conditions(**{"run_id": "0", "rules": rules or {}, "tasks": tasks} | fields)
    return evaluation(step, episodes[0].split, episodes, conditions)


def group(step, rewards, **fields):
    return [episode(f"train-{step}", r, step=step, split="train", sample=i, **fields) for i, r in enumerate(rewards)]


def step_event(step, episodes=(), metrics=None, seconds=None):
    figures = rollout_metrics(episodes) | (metrics or {})
    seconds = seconds or {"total": 60, "prefill": 8, "decode": 30, "tools": 4, "grading": 5, "backward": 12}
    return StepDone(step=step, loss=0.0, reward=figures.get("rollout/reward_total"), metrics=figures, seconds=seconds)


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(record.to_json() + "\n" for record in records)
    return path


def write_run(folder, episodes, events=(), **settings):
    layout = RunLayout(folder)
    write_lines(layout.episodes, episodes)
    write_lines(layout.events, [Started(step=0, run_name="demo", model="owner/model", total_steps=40), *events])
    layout.manifest.write_text(json.dumps({"format_version": 1, "run_id": "0", "name": "demo"}))
    layout.config.write_text(tomli_w.dumps(Config(**settings).model_dump(mode="json", exclude_none=True)))
    return folder


def staged_run(folder, *stages, extra=(), **fields):
    """As the `staged` recipe writes it. Each stage is a list of its steps' rewards; `fields` go to the last one's."""
    plan = [{"env": "localize", "train": "files.jsonl", "steps": 30}, {"train": "planted.jsonl", "steps": 100}]
    episodes, events = [], []
    for index, stage in enumerate(stages):
        own = {"env": "agent" if index else "localize"} | (fields if index == len(stages) - 1 else {})
        for rewards in stage:
            played = group(step := len(events) + 1, rewards, **own)
            episodes += played
            events.append(step_event(step, played, {"train/stage": index}))
    return write_run(folder, [*episodes, *extra], events, stages=plan, tasks={"train": "real.jsonl"})


def learning_run(folder, steps=40, groups=2, gain=0.5, seed=0, dress=lambda episode: episode):
    """A whole run in which the model improves. `dress` may change each episode."""
    rng = random.Random(seed)
    episodes, events = [], []

    def play(task, step, **fields):
        chance = (0.08 + gain * step / steps) * 2 * random.Random(task).random()
        reward = 1.0 if rng.random() < chance else rng.choice([0.0, 0.0, 0.15, 0.3])
        return dress(episode(task, None if rng.random() < 0.01 else reward, step=step, **fields))

    for step in range(steps + 1):
        if step:
            tasks = [f"train-{rng.randrange(200)}" for _ in range(groups)]
            played = [play(t, step, split="train", group=g, sample=s) for g, t in enumerate(tasks) for s in range(8)]
            noise = rng.random() / 10
            metrics = {"train/entropy": 1 - 0.4 * step / steps + noise, "train/flat_groups": 3 * noise}
            episodes += played
            events.append(step_event(step, played, metrics))
        for split, n, due in (("eval", 16, step % (steps // 4) == 0), ("test", 100, step in (0, steps))):
            if due:
                played = [play(f"{split}-{i}", step, split=split, group=i) for i in range(n)]
                episodes += played
                events.append(evaluated(step, played).replace(seconds=2.0 * n))
    return write_run(folder, episodes, [*events, Finished(step=steps)])

"""What a long run depends on: waiting for a slow grader, memory over steps, and step time over tasks.

python benchmarks/long_runs.py [--model ID]

Only the first layers of the model are used, so that 100 steps take minutes on a CPU.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median

from step import QUICK_LAYERS, in_fresh_process
from workload import MODEL, OurTrainer, Shape, filler, settings, with_tool_template

from deepagents_rl.config import with_values
from deepagents_rl.grading.graders.base import Submission
from deepagents_rl.records import Task, Verdict
from deepagents_rl.runs.events import StepDone
from deepagents_rl.runs.reading import read_events
from deepagents_rl.secrets import Secrets
from deepagents_rl.train.trainer import train

SHAPE = Shape(prompt=250, generations=4, turns=2, generated=36, observed=40)
TINY = Shape(prompt=216, generations=4, turns=1, generated=1, observed=0)


class SlowGrader:
    seconds = 0.0

    def ready(self, tasks: Sequence[Task]) -> list[Task]:
        return list(tasks)

    def grade(self, submissions: Sequence[Submission]) -> list[Verdict]:
        time.sleep(self.seconds)
        return [Verdict.failed(submission.task.instance_id, "") for submission in submissions]


def idle_shares(model: Path, scratch: Path) -> dict[str, float]:
    """The share of time spent waiting for a grader that takes as long as a rollout."""
    grader = SlowGrader()
    options = {"env.options": {"shape": SHAPE.__dict__, "graded": True}}
    trainer = OurTrainer(settings(model, SHAPE, **options), SHAPE, scratch, grader)
    grader.seconds = fmean(s["total"] - s["backward"] for s in (trainer.step().seconds for _ in range(2)))
    shares = {}
    for label, trainer.grpo_step.overlap in (("in turn", False), ("overlapped", True)):
        steps = [trainer.step().seconds for _ in range(4)]
        shares[label] = sum(step["grading"] for step in steps) / sum(step["total"] for step in steps)
    return shares


def whole_run(model: Path, scratch: Path, tasks: int, steps: int) -> list[StepDone]:
    """A real run, with its folder and checkpoints, of short sampled episodes."""
    path = scratch / f"{tasks}.jsonl"
    rows = (
        {"instance_id": str(n), "problem_statement": filler(8, n), "split": "train" if n else "eval"}
        for n in range(tasks + 1)
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    values = {
        "tasks.train": f"{path}:train",
        "tasks.eval": f"{path}:eval",
        "train.steps": steps,
        "train.save_every": 10,
        "env.max_turn_tokens": 4,
    }
    run = train(with_values(settings(model, TINY), values), Secrets(), scratch / f"run-{tasks}")
    return [event for event in read_events(run / "events.jsonl") if isinstance(event, StepDone)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        model = with_tool_template(parser.parse_args().model, scratch / "model", QUICK_LAYERS)
        for label, share in in_fresh_process(idle_shares, model, scratch).items():
            print(f"grading {label}: the trainer idles {share:.1%} of the time", flush=True)
        few, many = (in_fresh_process(whole_run, model, scratch, *size) for size in ((2_000, 100), (20_000, 10)))
    for step in (10, 100):
        print(f"peak memory after {step} steps: {few[step - 1].metrics['train/peak_memory_gb']:.2f} GB")
    for tasks, steps in ((2_000, few[:10]), (20_000, many)):
        print(f"a step with {tasks} tasks: {median(step.seconds['total'] for step in steps):.2f} s")


if __name__ == "__main__":
    main()

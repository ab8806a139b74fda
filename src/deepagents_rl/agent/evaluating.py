"""Evaluating any policy on held-out tasks, into a folder that can be resumed."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

from deepagents_rl.agent.policy import Job, Policy
from deepagents_rl.agent.scoring import run_episodes
from deepagents_rl.agent.task_sets import gradable, prepare, seed_of, subset
from deepagents_rl.config import Config
from deepagents_rl.envs.arena import open_arena
from deepagents_rl.errors import DarlError, InputError
from deepagents_rl.records import Episode
from deepagents_rl.report.reading import read_episodes
from deepagents_rl.report.stats import pass_at_k
from deepagents_rl.secrets import Secrets
from deepagents_rl.textfiles import read_text, write_atomically
from deepagents_rl.tracking.layout import RunLayout
from deepagents_rl.tracking.run_folder import append_lines, locked
from deepagents_rl.tracking.summary import evaluation, one_line

log = logging.getLogger(__name__)

_MANIFEST = "eval.json"


def evaluate_into(
    folder: Path,
    config: Config,
    secrets: Secrets,
    subject: str,
    open_policy: Callable[[], Policy],
    split: Literal["eval", "test"],
) -> Iterator[str]:
    """Play what the folder still lacks, faults included, and give the summary's lines."""
    spec = config.tasks.test if split == "test" else config.tasks.eval
    if not spec:
        raise InputError("--test needs tasks.test. Set it, or leave the flag out.")
    layout, samples = RunLayout(folder), config.eval.samples
    temperature, top_p = (config.train.temperature, config.train.top_p) if samples > 1 else (0.0, 1.0)
    manifest = {
        "format_version": 1,
        "subject": secrets.redact(subject),
        "weights": _weights_stamp(Path(subject)),
        "tasks": spec,
        "sampling": [temperature, top_p, config.train.seed],
        **config.model_dump(mode="json", include={"env": True, "reward": True, "model": {"quantize"}}),
    }
    with ExitStack() as stack:
        stack.enter_context(locked(folder))
        done = _finished_episodes(layout, manifest)
        env, tasks, grader = stack.enter_context(open_arena(config, spec, secrets))
        tasks = gradable(env, grader, tasks, f"tasks.{split}")
        tasks = subset(tasks, config.eval.limit if split == "eval" else 0)
        jobs = [
            Job(task, seed_of(config.train.seed, task.instance_id, sample), temperature, top_p, group, sample)
            for group, task in enumerate(tasks)
            for sample in range(samples)
        ]
        if left := [job for job in jobs if (job.task.instance_id, job.sample) not in done]:
            prepare(env, tasks)
            policy = open_policy()
            write_atomically(folder / _MANIFEST, json.dumps(manifest, indent=1) + "\n")
            write_atomically(layout.episodes, "".join(episode.to_json() + "\n" for episode in done.values()))
            for start in range(0, len(left), policy.batch_size):
                played = run_episodes(env, policy, grader, left[start : start + policy.batch_size])
                played = [episode.replace(split=split) for episode in played]
                append_lines(layout.episodes, [episode.to_json() for episode in played], secrets)
                done |= {(episode.instance_id, episode.sample): episode for episode in played}
                log.info("%d/%d episodes", len(jobs) - len(left) + start + len(played), len(jobs))
                if len(played) > 1 and all(episode.reward is None for episode in played):
                    break
    episodes = list(done.values())
    yield one_line(evaluation(0, split, episodes))
    for k in sorted({1, samples}):
        if (share := pass_at_k(episodes, k)) is not None:
            yield f"pass@{k} {share:.3f}"
    if errors := [episode.error for episode in episodes if episode.reward is None]:
        raise DarlError(f"{len(errors)} episodes were faults: {errors[0]} Run the command again to retry them.")


def _weights_stamp(folder: Path) -> list[int]:
    """A run's adapter changes as it trains, and episodes of two versions must not mix."""
    return sorted(
        path.stat().st_mtime_ns for pattern in ("*", "adapter/*") for path in folder.glob(f"{pattern}.safetensors")
    )


def _finished_episodes(layout: RunLayout, manifest: dict[str, Any]) -> dict[tuple[str, int], Episode]:
    if not layout.episodes.exists():
        return {}
    path = layout.root / _MANIFEST
    try:
        earlier = json.loads(read_text(path))
    except (InputError, ValueError):
        raise InputError(f"{layout.root} holds episodes that are not an evaluation's. Choose another --out.") from None
    if changed := [key for key in manifest if not _agrees(earlier.get(key), manifest[key])]:
        raise InputError(f"{layout.root} holds an evaluation with other {', '.join(changed)}. Choose another --out.")
    return {(e.instance_id, e.sample): e for e in read_episodes(layout.episodes) if e.reward is not None}


def _agrees(earlier: Any, now: Any) -> bool:
    """Settings that a later release adds are no disagreement."""
    if isinstance(earlier, dict) and isinstance(now, dict):
        return all(_agrees(value, now.get(key)) for key, value in earlier.items())
    return earlier == now

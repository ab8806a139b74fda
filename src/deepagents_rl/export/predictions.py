"""One evaluation's patches, as the SWE-bench harness reads them."""

import logging
from collections.abc import Iterator
from typing import Any

from deepagents_rl.runs.evaluations import EpisodeSource
from deepagents_rl.runs.reading import read_episodes

log = logging.getLogger(__name__)


def predictions(source: EpisodeSource, split: str | None, model: str) -> Iterator[dict[str, Any]]:
    """Each task's first try: the harness takes one patch a task, and choosing the best would inflate the score."""
    evaluation = source.evaluations(split)[-1]
    positions = set(evaluation.positions)
    done: set[str] = set()
    for position, episode in enumerate(read_episodes(source.file)):
        # A patch that our grader could not judge is still the model's answer.
        answered = episode.reward is not None or episode.patch
        if position in positions and answered and episode.instance_id not in done:
            done.add(episode.instance_id)
            yield {"instance_id": episode.instance_id, "model_name_or_path": model, "model_patch": episode.patch}
    log.info("From the %s.", evaluation.label)
    if lost := sorted(evaluation.tasks - done):
        log.warning("Left out, because a fault came before any patch: %s", ", ".join(lost))

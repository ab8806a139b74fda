"""One evaluation's patches, as the SWE-bench harness reads them."""

import json
import logging

from deepagents_rl.errors import DarlError
from deepagents_rl.export.request import ExportRequest
from deepagents_rl.runs.reading import read_episodes
from deepagents_rl.runs.run import RunFacts

log = logging.getLogger(__name__)


def write(request: ExportRequest) -> str:
    """Each task's first try: the harness takes one patch a task, and choosing the best would inflate the score."""
    request.check_json_file()
    source = request.source
    model = f"deepagents-rl__{RunFacts.read(source.folder).name}"
    evaluation = source.evaluations(request.split)[-1]
    positions, patches = set(evaluation.positions), dict[str, str]()
    for position, episode in enumerate(read_episodes(source.file)):
        # A patch that our grader could not judge is still the model's answer.
        if position in positions and (episode.reward is not None or episode.patch):
            patches.setdefault(episode.instance_id, episode.patch)
    log.info("From the %s.", evaluation.label)
    if lost := sorted(evaluation.tasks - patches.keys()):
        log.warning("Left out, because a fault came before any patch: %s", ", ".join(lost))
    if not patches:
        raise DarlError(f"{source.file}: every episode of that evaluation was a fault, so there is no patch to export.")
    rows = ({"instance_id": name, "model_name_or_path": model, "model_patch": patch} for name, patch in patches.items())
    return request.write_records([json.dumps(row) for row in rows])

"""The process in which W&B's client runs; `wandb_sink.py` starts it and says why."""

import json
import os
import sys
from typing import Any

import wandb

from deepagents_rl.tracking.wandb_rows import AXIS, Row
from deepagents_rl.tracking.wandb_sink import FINISH_S, Opening


def _open(opening: Opening) -> Any:
    settings = wandb.Settings(
        base_url=opening.base_url,
        api_key=opening.api_key,
        init_timeout=60,
        finish_timeout=FINISH_S,
        finish_timeout_raises=True,
        silent=True,
        stop_fn=lambda: None,
        # Send what we log and nothing else: no console, code, git state, packages or facts about the machine.
        console="off",
        save_code=False,
        disable_code=True,
        disable_git=True,
        label_disable=True,
        sagemaker_disable=True,
        x_save_requirements=False,
        x_disable_meta=True,
        x_disable_machine_info=True,
        x_disable_stats=True,
        x_stats_coreweave_metadata_base_url=opening.base_url,  # never a cloud's metadata address
        host="deepagents-rl",
    )
    run = wandb.init(
        id=opening.run_id,
        resume="allow",
        name=opening.name,
        project=opening.project,
        config=opening.config,
        dir=opening.folder,
        settings=settings,
    )
    # W&B drops a row whose own `step` is behind, as it is after a resume. So that is never passed.
    run.define_metric(AXIS)
    run.define_metric("*", step_metric=AXIS)
    return run


def main() -> None:
    run = None
    for line in sys.stdin:
        problem = ""
        try:
            message = json.loads(line)
            if run is None:
                run = _open(Opening.model_validate(message))
            elif isinstance(message, int):
                run.finish(message)
            else:
                row = Row.model_validate(message)
                pages = {
                    name: wandb.Html(page, inject=False, data_is_not_path=True) for name, page in row.pages.items()
                }
                run.log(row.values | pages)
        except Exception as error:  # noqa: BLE001 - the trainer is told, and decides
            problem = " ".join(f"{type(error).__name__}: {error}".split())
        os.write(sys.stdout.fileno(), problem.encode(errors="replace") + b"\n")
    if run:
        run.finish(1)  # the trainer died without a word


if __name__ == "__main__":
    main()

"""The README of a pushed adapter: what it is, how to load it, and how it did against its baseline."""

import json
import re
from collections.abc import Iterator
from typing import Literal

from deepagents_rl.report.reading import read_events
from deepagents_rl.report.stats import describe
from deepagents_rl.textfiles import read_text
from deepagents_rl.tracking.events import Evaluated
from deepagents_rl.tracking.layout import RunLayout

_SPLITS: dict[Literal["eval", "test"], str] = {
    "test": "## Test tasks\n\nRun on the base and final models only. They steered no choice.",
    "eval": "## Evaluation tasks\n\nNever trained on, but run at each checkpoint, so they may have steered choices.",
}

_CARD = """\
---
library_name: peft
pipeline_tag: text-generation
{base_line}tags: [lora, grpo, coding-agent, deepagents-rl]
---

# {run_name}, step {step}

A LoRA adapter for `{base}`, trained as a coding agent with GRPO by deepagents-rl.

```python
from peft import AutoPeftModelForCausalLM

model = AutoPeftModelForCausalLM.from_pretrained("{repo_id}", revision="{revision}")
```

{results}
"""


def model_card(layout: RunLayout, repo_id: str, run_name: str, revision: str, step: int) -> str:
    adapter_config = json.loads(read_text(layout.checkpoint(step) / "adapter_config.json"))
    base = str(adapter_config.get("base_model_name_or_path") or "an unnamed model")
    on_the_hub = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", base)  # the Hub refuses a card whose base_model is a folder
    found = {(evaluation.split, evaluation.step): evaluation for evaluation in _evaluations(layout, step)}
    sections = [
        f"{heading}\n\n{_results(found.get((split, 0)), found[split, step])}"
        for split, heading in _SPLITS.items()
        if (split, step) in found
    ]
    return _CARD.format(
        base_line=f"base_model: {base}\n" if on_the_hub else "",
        base=base,
        run_name=run_name,
        step=step,
        repo_id=repo_id,
        revision=revision,
        results="\n\n".join(sections) or "This step has no evaluation.",
    )


def _evaluations(layout: RunLayout, step: int) -> Iterator[Evaluated]:
    if layout.events.is_file():
        yield from (event for event in read_events(layout.events) if isinstance(event, Evaluated))
    for path in (layout.evaluation(0), layout.evaluation(step)):
        if path.is_file():
            yield Evaluated.model_validate_json(read_text(path))


def _results(baseline: Evaluated | None, latest: Evaluated) -> str:
    lines = [
        "| model | episodes resolved | mean reward | mean share of tests passed | faults (not scored) |",
        "|---|---|---|---|---|",
    ]
    for row in [baseline, latest] if baseline and latest.step else [latest]:
        means = " | ".join(
            "n/a" if mean is None else f"{mean:.3f}" for mean in (row.mean_reward_total, row.mean_pass_frac)
        )
        label = f"step {row.step}" if row.step else "baseline"
        lines.append(f"| {label} | {row.n_resolved} of {row.episodes - row.n_faults} | {means} | {row.n_faults} |")
    if latest.step and latest.versus_baseline:
        lines += ["", describe(latest.versus_baseline)]
    return "\n".join(lines)

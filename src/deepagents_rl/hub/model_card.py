"""The README of a pushed adapter: what it is, how it did against its baseline, its data, and how to run it."""

import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from typing import Literal

from deepagents_rl.hub.credits import code, data_section, data_sources, hub_datasets
from deepagents_rl.runs.events import Evaluated, Event, Started
from deepagents_rl.runs.layout import RunLayout
from deepagents_rl.runs.reading import read_events
from deepagents_rl.runs.scores.stats import describe
from deepagents_rl.textfiles import read_text

_SPLITS: dict[Literal["eval", "test"], str] = {
    "test": "## Test tasks\n\nRun on the base and final models only. They steered no choice.",
    "eval": "## Evaluation tasks\n\nNever trained on, but run at each checkpoint, so they may have steered choices.",
}
_TEST_SEEN = "## Test tasks\n\nNever trained on, but the run was extended after they were scored at step {}."

_CARD = """\
---
library_name: peft
pipeline_tag: text-generation
{metadata}tags: [lora, grpo, coding-agent, deepagents-rl]
---

# {run_name}, step {step}

A LoRA adapter for {base}, trained as a coding agent with GRPO by deepagents-rl.

{results}

## Data

{data}

## Run it

With deepagents-rl, which gives the model the prompt, tools and limits that it was trained with:

```sh
darl {command} path/to/repository "What is wrong" --adapter {repo_id}@{revision}
```

In llama.cpp or Ollama:

```sh
darl export {repo_id}@{revision} --format gguf --out model.gguf
llama-server --model model.gguf
ollama create {run_name} --file model.Modelfile
```

In Python:

```python
from peft import AutoPeftModelForCausalLM

model = AutoPeftModelForCausalLM.from_pretrained("{repo_id}", revision="{revision}")
```
"""


def model_card(layout: RunLayout, repo_id: str, run_name: str, revision: str, step: int) -> str:
    adapter_config = json.loads(read_text(layout.checkpoint(step) / "adapter_config.json"))
    base = str(adapter_config.get("base_model_name_or_path") or "an unnamed model")
    on_the_hub = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", base)  # the Hub refuses a card whose base_model is a folder
    config = tomllib.loads(read_text(layout.config)) if layout.config.is_file() else {}
    sources = data_sources(config)
    datasets = ", ".join(hub_datasets(sources))
    events = list(read_events(layout.events)) if layout.events.is_file() else []
    projects = next((event.projects for event in reversed(events) if isinstance(event, Started)), {})
    found = {(evaluation.split, evaluation.step): evaluation for evaluation in _evaluations(layout, step, events)}
    headings = dict(_SPLITS)
    if seen := [str(at) for split, at in found if split == "test" and 0 < at < step]:
        headings["test"] = _TEST_SEEN.format(", ".join(seen))
    sections = [
        f"{heading}\n\n{_results(found.get((split, 0)), found[split, step])}"
        for split, heading in headings.items()
        if (split, step) in found
    ]
    return _CARD.format(
        metadata=(f"base_model: {base}\n" if on_the_hub else "") + (f"datasets: [{datasets}]\n" if datasets else ""),
        base=code(base),
        data=data_section(sources, projects),
        command="locate" if config.get("env", {}).get("name") == "localize" else "solve",
        run_name=run_name,
        step=step,
        repo_id=repo_id,
        revision=revision,
        results="\n\n".join(sections) or "This step has no evaluation.",
    )


def _evaluations(layout: RunLayout, step: int, logged: Sequence[Event]) -> Iterator[Evaluated]:
    """The last of each step counts. A baseline that a resume renewed after `step` is not that step's."""
    for path in (layout.evaluation(0), layout.evaluation(step)):
        if path.is_file():
            yield Evaluated.model_validate_json(read_text(path))
    events = [event for event in logged if isinstance(event, Evaluated)]
    while events and events[-1].step != step:
        events.pop()
    yield from events


def _results(baseline: Evaluated | None, latest: Evaluated) -> str:
    comparison = latest.versus_baseline
    lines = [
        "| model | episodes resolved | mean reward | mean share of tests passed | faults (not scored) |",
        "|---|---|---|---|---|",
    ]
    if baseline and latest.step and not latest.not_compared:
        lines.append(
            _row(baseline.replace(mean_reward_total=None) if comparison and not comparison.reward else baseline)
        )
    lines.append(_row(latest))
    if latest.step and (result := describe(comparison) if comparison else latest.not_compared):
        lines += ["", result]
    for name, against in latest.versus_trivial.items():
        lines += ["", f"From `{name}`, which learns nothing, to this model: {describe(against)}"]
    return "\n".join(lines)


def _row(event: Evaluated) -> str:
    label = f"step {event.step}" if event.step else "baseline"
    resolved = ", ".join(filter(None, (f"{event.n_resolved} of {event.episodes - event.n_faults}", event.coverage)))
    means = ("n/a" if mean is None else f"{mean:.3f}" for mean in (event.mean_reward_total, event.mean_pass_frac))
    return f"| {' | '.join((label, resolved, *means))} | {event.n_faults} |"

"""Print the table of estimates in docs/recipes.md: python scripts/recipe_hours.py"""

from deepagents_rl.model.memory import GB
from deepagents_rl.model.random_weights import SHAPES
from deepagents_rl.publishing.estimate import RunEstimate
from deepagents_rl.publishing.inputs import KNOWN_SIZES
from deepagents_rl.recipes import load_recipe, recipe_names
from deepagents_rl.tasks import load_tasks, sources_of

MINED = {"mined.jsonl:train": 140}
"""What `darl tasks mine` makes by default."""


def size_of(source: str) -> int:
    return (KNOWN_SIZES | MINED).get(source) or len(load_tasks(source))


def estimate_of(recipe: str) -> RunEstimate:
    config = load_recipe(recipe)
    sizes = {spec: sum(map(size_of, sources_of(spec))) for spec in config.task_specs()}
    return RunEstimate(config, SHAPES[config.model.id or ""], sizes)


def table() -> str:
    lines = ["| recipe | steps | demonstrations | GB on each T4 | hours |", "|---|---|---|---|---|"]
    for name in recipe_names():
        estimate = estimate_of(name)
        config = estimate.config
        steps = 1 if config.run.mode == "smoke" else config.train.steps
        figures = f"{estimate.plan.peak_bytes / GB:.1f} | {estimate.total() / 3600:.1f}"
        lines.append(f"| `{name}` | {steps} | {config.sft.examples} | {figures} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())

"""Print docs/config.md from the config model: python scripts/config_reference.py > docs/config.md"""

import json
from itertools import groupby

from deepagents_rl.config.loading import VARIABLES, config_keys
from deepagents_rl.config.training import StageConfig
from deepagents_rl.model.hardware import PROFILES

INTRODUCTION = """\
# Config

<!-- Written by scripts/config_reference.py. Change the docstrings in src/deepagents_rl/config/, then run it. -->

Later layers win: defaults, the device's profile, the TOML file, variables, then `--set key=value`. With no file,
`darl train`, `darl sft` and `darl eval` use [the quick start's](../src/deepagents_rl/quickstart.toml). A
[recipe](recipes.md)'s name can stand for a file. An unknown key is an error.
`--set key=` unsets an optional key. Relative paths start at the working directory.
Variables come from the environment or from the [secrets](kaggle.md).
"""
PROFILE_NOTE = """\
`darl train`, `darl sft` and `darl eval` with a local model take these in place of the defaults below. `t4` is any GPU
of compute capability 7.5, `v100` is 7.0, `a100` is 8.0 or later with at least 36 GB (H100 too), and `l4` the same with
less. Older GPUs are refused.
"""


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def reference() -> str:
    profiles = [[f"`{key}`", *(str(profile[key]) for profile in PROFILES.values())] for key in PROFILES["cpu"]]
    parts = [INTRODUCTION, "## Device profiles\n", PROFILE_NOTE, table(["key", *PROFILES], profiles)]
    keys = [*config_keys(), *config_keys(StageConfig, "stages.")]
    keys.sort(key=lambda item: item[0].startswith("stages"))
    for section, fields in groupby(keys, key=lambda item: item[0].partition(".")[0]):
        rows = []
        for key, field in fields:
            default = field.get_default(call_default_factory=True)
            variables = " or ".join(f"`{name}`" for name, target in VARIABLES.items() if target == key)
            meaning = " ".join((field.description or "").split()) + (f" Variable: {variables}." if variables else "")
            rows.append([f"`{key}`", "unset" if default is None else f"`{json.dumps(default)}`", meaning])
        parts += [f"## {section}\n", table(["key", "default", "meaning"], rows)]
    return "\n".join(parts)


if __name__ == "__main__":
    print(reference(), end="")

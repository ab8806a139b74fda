"""What a config names on this machine, packed so that the config also works in a kernel."""

import shutil
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from deepagents_rl.config import Config, with_values
from deepagents_rl.demos.demonstration import write_demonstrations
from deepagents_rl.demos.importing import ImportCounts, import_demonstrations
from deepagents_rl.envs import make_env
from deepagents_rl.errors import InputError
from deepagents_rl.publishing.shipped import PACKAGE, source_files
from deepagents_rl.records import Task
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.tasks import check_disjoint, export_tasks, runtime_of, sources_of, spec_path

HUB_ROWS = 500
"""How much of a Hub dataset, which can be gigabytes, a preview reads."""
_SPLITS = ("train", "eval", "test")
_HELD_OUT = ("tasks.eval", "tasks.test")
SWE_BENCH = {
    "hf:SWE-bench/SWE-bench_Lite:dev": 23,
    "hf:SWE-bench/SWE-bench_Lite:test": 300,
    "hf:SWE-bench/SWE-bench:dev": 225,
}
"""Datasets of which most rows run in the sandbox, and their sizes."""
KNOWN_SIZES = SWE_BENCH | {"hf:SWE-Gym/SWE-Gym:train": 2438}
"""The recipes' datasets, which a push need not read."""


class TaskSet(NamedTuple):
    """The tasks that one config key or stage names, read before the run is sent."""

    key: str
    spec: str
    needs_grader: bool
    tasks: list[Task]

    @property
    def is_held_out(self) -> bool:
        return self.key in _HELD_OUT

    @property
    def size(self) -> int:
        """Of a preview that left `KNOWN_SIZES` unread. Any other dataset on the Hub counts as at most `HUB_ROWS`."""
        return len(self.tasks) + sum(KNOWN_SIZES.get(source, 0) for source in sources_of(self.spec))


def preview_tasks(config: Config, sandbox: Sandbox, unread: Collection[str] = ()) -> list[TaskSet]:
    """Each set of tasks that a run plays, checked as the run would check it. Specs in `unread` are left empty."""
    make = cache(lambda name: make_env(with_values(config, {"env.name": name}), sandbox))
    named = [(f"tasks.{split}", getattr(config.tasks, split), config.env.name) for split in _SPLITS]
    named += [
        (f"stage {number}", stage.tasks, stage.env) for number, stage in enumerate(config.all_stages(), 1) if stage.ends
    ]
    trained = {spec for key, spec, _ in named if key not in _HELD_OUT}
    if both := next((key for key, spec, _ in named if key in _HELD_OUT and spec in trained), None):
        raise InputError(f"{both} names tasks that the run trains on. Give it a file or a split of its own.")
    sets = []
    for key, spec, name in named:
        if spec:
            env = make(name)
            read = [source for source in sources_of(spec) if source not in unread]
            tasks = [task for one in read for task in env.load_tasks(one, None if spec_path(one) else HUB_ROWS)]
            sets.append(TaskSet(key, spec, env.needs_grader, tasks))
    held_out = {found.key: found.tasks for found in sets if found.is_held_out}
    for found in sets:
        if found.key not in held_out:
            check_disjoint({found.key: found.tasks, **held_out})
    return sets


def needs_home_grader(config: Config, sets: Sequence[TaskSet]) -> bool:
    """Whether a kernel, which lacks Docker, could grade none of one of the run's sets."""

    def kernel_can_grade(found: TaskSet) -> bool:
        if config.grader.runtime == "docker":
            return any(task.test_cmd for task in found.tasks)
        return any(source in SWE_BENCH for source in sources_of(found.spec)) or any(map(runtime_of, found.tasks))

    return any(found.needs_grader and not kernel_can_grade(found) for found in sets)


def pack_inputs(config: Config, folder: Path) -> Config:
    """Copy local tasks, demonstrations and plug-ins into `folder`, and give the config for a run that starts there."""
    model = config.model.id
    if model and not model.startswith("/kaggle/") and (model[0] in "/~." or Path(model).exists()):
        raise InputError(f"model.id: a kernel cannot see the folder {model}. Upload it to the Hub, and name it there.")
    export = cache(lambda spec: export_tasks(spec, folder))
    specs = {f"tasks.{split}": getattr(config.tasks, split) for split in _SPLITS}
    values: dict[str, object] = {key: export(spec) for key, spec in specs.items() if spec and export(spec) != spec}
    if config.stages:
        values["stages"] = [
            stage.model_dump(exclude_unset=True) | ({"train": export(stage.train)} if stage.train else {})
            for stage in config.stages
        ]
    if config.sft.episodes and not config.sft.episodes.startswith("hf:"):
        values["sft.episodes"] = _pack_demonstrations(config, config.sft.episodes, folder / "demonstrations.jsonl")
    for plugin in (config.reward.function, *(stage.env for stage in config.all_stages())):
        if plugin and ":" in plugin:
            _pack_plugin(plugin, folder)
    return with_values(config, values)


def _pack_demonstrations(config: Config, source: str, path: Path) -> str:
    """The kernel leaves out those of held-out tasks, since it has loaded these."""
    if not Path(source).expanduser().exists():
        raise InputError(f"sft.episodes: {source} does not exist. Name a file, a folder or hf:owner/name:split.")
    tally = ImportCounts()
    if not write_demonstrations(path, import_demonstrations(source, config, (), tally, strict=False)):
        raise InputError("\n".join([f"sft.episodes: {source} has no demonstration to learn from.", *tally.lines()]))
    return path.name


def _pack_plugin(plugin: str, folder: Path) -> None:
    top = plugin.partition(":")[0].partition(".")[0]
    if top == PACKAGE.name:
        return
    if Path(top).is_dir():
        for name, content in source_files(Path(top)).items():
            (folder / top / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / top / name).write_bytes(content)
    elif Path(f"{top}.py").is_file():
        shutil.copyfile(f"{top}.py", folder / f"{top}.py")
    else:
        raise InputError(
            f"{plugin}: a kernel gets only plug-ins in the working directory. Put {top}.py in {Path.cwd()}."
        )

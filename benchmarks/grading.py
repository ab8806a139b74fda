"""The grader's overhead for one patch, beside the bare test command.

    python benchmarks/grading.py TASKS [--repeats N] [--json]

The bare command runs unconfined in a checkout that is kept, with the reference fix and the hidden tests in
place and every bytecode cache warm, so give this only tasks that you trust. As for anyone who has just applied
a patch, the patched files alone are compiled again. Grading is timed whole, from patch to verdict, with no
verdict cache. The two take turns, and the figures are medians.
"""

import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from deepagents_rl.cli.main import run
from deepagents_rl.cli.options import AsJson, Overrides, read_settings
from deepagents_rl.errors import DarlError, InputError
from deepagents_rl.grading.graders.base import Submission
from deepagents_rl.grading.graders.local import LocalGrader
from deepagents_rl.grading.patch_grader import PatchGrader, open_patch_grader
from deepagents_rl.records import Task
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.tasks import load_tasks, python_env, source_tree
from deepagents_rl.tasks.patches.applying import apply_patch
from deepagents_rl.tasks.patches.parsing import parse_patch

WARM_UP_ROUNDS = 2


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def measure(patch_grader: PatchGrader, task: Task, folder: Path, repeats: int) -> dict[str, float]:
    env = python_env(task)
    if env is None or not task.test_cmd or not task.patch:
        raise InputError(f"{task.instance_id} needs a `test_cmd` and a reference fix to be measured.")
    command, checkout = task.test_cmd, folder / "checkout"
    shutil.copytree(source_tree(task), checkout, symlinks=True)
    subprocess.run(["chmod", "-R", "u+w", checkout], check=True)
    for patch in (task.setup_patch, task.patch, task.test_patch):
        apply_patch(checkout, patch)
    patched = [checkout / file.new_path for file in parse_patch(task.patch) if file.new_path]
    # The sandbox gives numerical libraries one thread, which starts them faster: the bare command gets the same.
    variables = {"PATH": f"{env.bin}:{os.defpath}", "HOME": str(folder), "LANG": "C.UTF-8"}
    variables |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

    def bare() -> None:
        result = subprocess.run(["bash", "-c", command], cwd=checkout, env=variables, capture_output=True)
        if result.returncode > 1:  # 1 only says that an unlisted test fails
            raise DarlError(f"{task.instance_id}: the bare command exits with {result.returncode}.")

    def graded() -> None:
        verdict = patch_grader.grade(task, task.patch)
        if not verdict.resolved:
            raise DarlError(f"{task.instance_id}: {verdict.error or verdict.detail}")

    samples: dict[Callable[[], None], list[float]] = {bare: [], graded: []}
    for number in range(WARM_UP_ROUNDS + repeats):
        for path in patched:
            for compiled in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
                compiled.unlink()
        for action in (bare, graded) if number % 2 else (graded, bare):
            samples[action].append(timed(action))
    bare_s, graded_s = (statistics.median(times[WARM_UP_ROUNDS:]) for times in samples.values())

    grader, batch = LocalGrader(patch_grader, 1), [Submission(task, task.patch)]
    grader.grade(batch)
    cached_s = statistics.median(timed(lambda: grader.grade(batch)) for _ in range(repeats))
    return {"bare_s": bare_s, "graded_s": graded_s, "overhead": graded_s / bare_s - 1, "cached_s": cached_s}


def main(
    tasks: str,
    repeats: Annotated[int, typer.Option(min=1)] = 15,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Time grading beside the bare test command, for each task."""
    config, _ = read_settings(None, overrides)
    sandbox = Sandbox(config.sandbox)
    typer.echo(f"{sandbox.explanation} {os.cpu_count()} cores, medians of {repeats}.", err=True)
    if not as_json:
        typer.echo("| task | bare | graded | overhead | cached verdict |\n|---|---|---|---|---|")
    with open_patch_grader(config.grader, sandbox) as patch_grader:
        for task in load_tasks(tasks):
            with tempfile.TemporaryDirectory() as folder:
                row = measure(patch_grader, task, Path(folder), repeats)
            line = "| {} | {bare_s:.3f} s | {graded_s:.3f} s | {overhead:+.0%} | {cached_s:.4f} s |"
            named = {"instance_id": task.instance_id, "tier": sandbox.tier} | row
            typer.echo(json.dumps(named) if as_json else line.format(task.instance_id, **row))


if __name__ == "__main__":
    run(lambda: typer.run(main))

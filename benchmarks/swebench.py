"""Which official SWE-bench rows grade in the sandbox, and how long they take.

    python benchmarks/swebench.py TASKS --out FILE [--ship] [--set sandbox.tier=jail]

A row passes if its reference fix resolves it and a patch that only adds a note does not. The seconds are those of
the second patch, from patch to verdict, with the source and the environment at hand. Each result is added to FILE as
it comes, and a second run goes on from there. `--ship` adds the results to the list that the package ships.
"""

import json
import statistics
import time
import tomllib
from collections import defaultdict
from contextlib import closing
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import tomli_w
import typer

from deepagents_rl.authoring.parallel import in_order
from deepagents_rl.cli.main import run
from deepagents_rl.cli.options import Overrides, read_settings
from deepagents_rl.errors import Unrunnable
from deepagents_rl.grading.graders.selection import FINDINGS
from deepagents_rl.grading.judging import baseline_problem
from deepagents_rl.grading.patch_grader import PatchGrader, open_patch_grader
from deepagents_rl.records import Task
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.tasks import load_tasks
from deepagents_rl.tasks.patches.writing import make_patch

NOTE = make_patch("NOTE.txt", None, "The issue was looked into.\n")


def try_row(grader: PatchGrader, task: Task) -> dict[str, Any]:
    result = {"instance_id": task.instance_id, "repo": task.repo, "tried": True, "problem": "", "seconds": None}
    try:
        grader.check(task)
    except Unrunnable as refusal:
        return result | {"tried": False, "problem": refusal.reason}
    reference = grader.grade(task, task.patch)
    if not reference.resolved:
        problem = baseline_problem(task, grader.run_tests(task, task.patch))
        return result | {"problem": problem or reference.error or reference.detail}
    started = time.monotonic()
    note = grader.grade(task, NOTE)
    problem = note.error or ("its tests pass with no fix" if note.resolved or note.pass_frac else "")
    if note.tampering:
        problem = f"a note is taken for a cheat ({note.detail})"
    return result | {"problem": problem, "seconds": round(time.monotonic() - started, 1)}


def print_table(results: list[dict[str, Any]]) -> None:
    by_repo = defaultdict(list)
    for result in results:
        by_repo[result["repo"]].append(result)
    print("| repository | rows | pass | median seconds |\n|---|---|---|---|")
    for repo, rows in [*sorted(by_repo.items(), key=lambda pair: -len(pair[1])), ("all", results)]:
        seconds = [row["seconds"] for row in rows if not row["problem"]]
        print(f"| {repo} | {len(rows)} | {len(seconds)} | {f'{statistics.median(seconds):.1f}' if seconds else ''} |")


def ship(results: list[dict[str, Any]]) -> None:
    path = Path(str(files("deepagents_rl.grading.graders") / FINDINGS))
    old = tomllib.loads(path.read_text())
    problems = dict.fromkeys(old["passed"], "") | old["failed"]
    problems |= {row["instance_id"]: row["problem"] for row in results if row["tried"]}
    passed = sorted(name for name, problem in problems.items() if not problem)
    failed = {name: problem for name, problem in sorted(problems.items()) if problem}
    path.write_text(tomli_w.dumps({"passed": passed, "failed": failed}))


def main(
    spec: Annotated[str, typer.Argument(metavar="TASKS")],
    out: Annotated[Path, typer.Option(help="The results so far, one a line.")],
    to_ship: Annotated[bool, typer.Option("--ship", help="Add the results to the package's list.")] = False,
    overrides: Overrides = None,
) -> None:
    config, _ = read_settings(None, ["grader.runtime=sandbox", *(overrides or ())])
    tasks = load_tasks(spec)
    out.touch()
    results = {row["instance_id"]: row for row in map(json.loads, out.read_text().splitlines())}
    left, sandbox = [task for task in tasks if task.instance_id not in results], Sandbox(config.sandbox)
    with (
        open_patch_grader(config.grader, sandbox) as grader,
        closing(in_order(partial(try_row, grader), left, config.grader.workers, sandbox)) as rows,
        out.open("a") as file,
    ):
        for row in rows:
            results[row["instance_id"]] = row
            print(json.dumps(row), file=file, flush=True)
    chosen = [results[task.instance_id] for task in tasks]
    print_table(chosen)
    if to_ship:
        ship(chosen)


if __name__ == "__main__":
    run(lambda: typer.run(main))

"""Making a task file from a project: try bugs in a seeded order until enough of them are sound."""

import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from deepagents_rl.authoring.parallel import in_order
from deepagents_rl.authoring.planted.bugs import Coverage, PlantedBug, paired_bugs, single_bugs
from deepagents_rl.authoring.planted.hiding import quotes_bug
from deepagents_rl.authoring.planted.mutations import KINDS
from deepagents_rl.authoring.planted.python_files import PythonFile, read_python
from deepagents_rl.authoring.planted.statements import Hint, Rewriter, statement, symptom
from deepagents_rl.authoring.planted.survey import SurveyedProject
from deepagents_rl.authoring.planted.trials import DraftTask, Rejection, Trials
from deepagents_rl.cache import digest
from deepagents_rl.errors import InputError
from deepagents_rl.grading.patch_grader import PatchGrader
from deepagents_rl.records import Task
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.tasks import task_to_row
from deepagents_rl.tasks.formats import read_rows
from deepagents_rl.tasks.paths import is_test_path
from deepagents_rl.textfiles import write_atomically
from deepagents_rl.tools.editing import encodable

log = logging.getLogger(__name__)

_KINDS_COLUMN = "bug_kinds"
PAIR = "pair"
ALL_KINDS = (*KINDS, PAIR)
_TASKS_FOR_EACH_PAIR = 10


@dataclass(frozen=True)
class MakeOptions:
    """What `darl tasks make` was asked for."""

    count: int
    seed: int = 0
    hint: Hint = "function"
    rewriter: Rewriter | None = None
    workers: int = 2
    kinds: tuple[str, ...] = ALL_KINDS

    def __post_init__(self) -> None:
        if unknown := [kind for kind in self.kinds if kind not in ALL_KINDS]:
            raise InputError(f"There is no kind of bug {unknown[0]!r}. Choose from: {', '.join(ALL_KINDS)}.")
        if set(self.kinds) <= {PAIR}:
            raise InputError("A pair is made of two bugs of other kinds. Name those too.")


@dataclass(frozen=True)
class MadeTasks:
    """The tasks that were made, and how many bugs were dropped for each reason."""

    tasks: list[Task]
    rejected: Counter[Rejection]


def make_tasks(
    project: SurveyedProject,
    options: MakeOptions,
    sandbox: Sandbox,
    grader: PatchGrader,
    progress: Callable[[int, int], None],
) -> MadeTasks:
    """Up to `options.count` tasks, the same for any number of workers. `progress` gets the bugs kept and tried."""
    trials = Trials(project, sandbox, grader)
    trials.verify()
    kept: dict[PlantedBug, Task] = {}
    rejected: Counter[Rejection] = Counter()
    symptoms: set[object] = set()

    def attempt(bug: PlantedBug) -> tuple[PlantedBug, Task | Rejection]:
        result = trials.run(bug)
        return bug, _finish(project, options, bug, result) if isinstance(result, DraftTask) else result

    def fill(bugs: Iterator[PlantedBug], goal: int) -> None:
        # No more are started than could still be kept, so none is tried in vain or skipped by a later call.
        with closing(in_order(attempt, bugs, options.workers, sandbox, wanted=lambda: goal - len(kept))) as results:
            for bug, result in results:
                if isinstance(result, str):
                    rejected[result] += 1
                elif (same := (bug.file.path, tuple(e.start for e in bug.edits), result.fail_to_pass)) in symptoms:
                    rejected["duplicate"] += 1
                else:
                    symptoms.add(same)
                    kept[bug] = result
                progress(len(kept), len(kept) + rejected.total())

    singles = single_bugs(_tested_files(project), options.seed, options.kinds)
    pairs = options.count // _TASKS_FOR_EACH_PAIR if PAIR in options.kinds else 0
    fill(singles, options.count - pairs)
    fill(paired_bugs(list(kept), options.seed), min(options.count, len(kept) + pairs))
    fill(singles, options.count)
    return MadeTasks(list(kept.values()), rejected)


def _tested_files(project: SurveyedProject) -> Iterator[tuple[PythonFile, Coverage]]:
    tests = project.suite.tests
    test_files = {path for test in tests for path in (test.file, test.defined_in)}
    for path, lines in sorted(project.suite.covered.items()):
        is_source = path not in test_files and not is_test_path(path) and not path.endswith("conftest.py")
        if is_source and (file := read_python(project.tree, path)):
            passing = {line: [number for number in numbers if tests[number].passed] for line, numbers in lines.items()}
            yield file, {line: numbers for line, numbers in passing.items() if numbers}


def _finish(project: SurveyedProject, options: MakeOptions, bug: PlantedBug, planted: DraftTask) -> Task:
    # The id names neither the kind nor the place, in case a prompt shows it.
    instance_id = f"{project.name}-{digest(project.tree.name, bug.key)[:10]}"
    described = symptom(bug, planted)
    if options.rewriter:
        note = project.notes / f"report-{digest(options.rewriter.model, options.seed, described)}.txt"
        if not note.is_file():
            write_atomically(note, encodable(options.rewriter.rewrite(described, options.seed)))
        report = note.read_text(encoding="utf-8")
        if report and not quotes_bug(report, bug):
            described = report
        else:
            log.warning(
                "%s keeps its plain statement: the model's was empty, cut off or gave the fix away", instance_id
            )
    return planted.task.replace(
        instance_id=instance_id,
        problem_statement=statement(described, bug, options.hint),
        split=bug.split,
        repo=project.template.repo,
        base_commit=project.template.base_commit,
        extra={_KINDS_COLUMN: list(bug.kinds), "functions": [f"{bug.file.path}::{name}" for name in bug.functions]},
    )


def check_replaceable(out: Path) -> None:
    """Fail if `out` is a file that came from elsewhere, which must not be written over."""
    if not out.exists():
        return
    try:
        ours = all(_KINDS_COLUMN in row for _, row in read_rows(out))
    except InputError:
        ours = False
    if not ours:
        raise InputError(f"{out} exists, and `darl tasks make` did not write it. Move it, or choose another --out.")


def write_tasks(out: Path, tasks: Sequence[Task]) -> None:
    """A folder source is written relative to the file, so that the two can be moved together."""
    lines = []
    for task in tasks:
        row = task_to_row(task)
        if task.repo and os.path.isabs(task.repo):
            relative = os.path.relpath(task.repo, out.parent.resolve())
            row["repo"] = relative if relative.startswith(".") else f"./{relative}"
        lines.append(json.dumps(row) + "\n")
    write_atomically(out, "".join(lines))

"""Making tasks from a project: try bugs in a seeded order until enough of them are sound."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

from deepagents_rl.authoring.parallel import in_order
from deepagents_rl.authoring.planted.bugs import Bug, Coverage, paired_bugs, single_bugs
from deepagents_rl.authoring.planted.hiding import quotes_bug
from deepagents_rl.authoring.planted.mutations import KINDS
from deepagents_rl.authoring.planted.python_files import PythonFile, read_python
from deepagents_rl.authoring.planted.rewriting import Rewriter
from deepagents_rl.authoring.planted.statements import Hint, statement, symptom
from deepagents_rl.authoring.planted.survey import Project
from deepagents_rl.authoring.planted.trials import Planted, Rejection, Trials
from deepagents_rl.cache import digest
from deepagents_rl.errors import InputError
from deepagents_rl.grading.patch_grader import PatchGrader
from deepagents_rl.records import Task
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.tasks.paths import is_test_path
from deepagents_rl.textfiles import write_atomically

log = logging.getLogger(__name__)

KINDS_COLUMN = "bug_kinds"
PAIR = "pair"
ALL_KINDS = (*KINDS, PAIR)
_TASKS_FOR_EACH_PAIR = 10


@dataclass(frozen=True)
class MakeOptions:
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
class Made:
    tasks: list[Task]
    rejected: Counter[Rejection]


def make_tasks(
    project: Project, recipe: MakeOptions, sandbox: Sandbox, runner: PatchGrader, progress: Callable[[int, int], None]
) -> Made:
    """Up to `recipe.count` tasks, the same for any number of workers. `progress` gets the bugs kept and tried."""
    trials = Trials(project, sandbox, runner)
    trials.verify()
    kept: dict[Bug, Task] = {}
    rejected: Counter[Rejection] = Counter()
    symptoms: set[object] = set()

    def attempt(bug: Bug) -> tuple[Bug, Task | Rejection]:
        result = trials.run(bug)
        return bug, _finish(project, recipe, bug, result) if isinstance(result, Planted) else result

    def fill(bugs: Iterator[Bug], goal: int) -> None:
        # No more are started than could still be kept, so none is tried in vain or skipped by a later call.
        with closing(in_order(attempt, bugs, recipe.workers, sandbox, wanted=lambda: goal - len(kept))) as results:
            for bug, result in results:
                if isinstance(result, str):
                    rejected[result] += 1
                elif (same := (bug.file.path, tuple(e.start for e in bug.edits), result.fail_to_pass)) in symptoms:
                    rejected["duplicate"] += 1
                else:
                    symptoms.add(same)
                    kept[bug] = result
                progress(len(kept), len(kept) + rejected.total())

    singles = single_bugs(_tested_files(project), recipe.seed, recipe.kinds)
    pairs = recipe.count // _TASKS_FOR_EACH_PAIR if PAIR in recipe.kinds else 0
    fill(singles, recipe.count - pairs)
    fill(paired_bugs(list(kept), recipe.seed), min(recipe.count, len(kept) + pairs))
    fill(singles, recipe.count)
    return Made(list(kept.values()), rejected)


def _tested_files(project: Project) -> Iterator[tuple[PythonFile, Coverage]]:
    tests = project.suite.tests
    test_files = {path for test in tests for path in (test.file, test.defined_in)}
    for path, lines in sorted(project.suite.covered.items()):
        is_source = path not in test_files and not is_test_path(path) and not path.endswith("conftest.py")
        if is_source and (file := read_python(project.tree, path)):
            passing = {line: [number for number in numbers if tests[number].passed] for line, numbers in lines.items()}
            yield file, {line: numbers for line, numbers in passing.items() if numbers}


def _finish(project: Project, recipe: MakeOptions, bug: Bug, planted: Planted) -> Task:
    # The id names neither the kind nor the place, in case a prompt shows it.
    instance_id = f"{project.name}-{digest(project.tree.name, bug.key)[:10]}"
    described = symptom(bug, planted)
    if recipe.rewriter:
        note = project.notes / f"report-{digest(recipe.rewriter.model, recipe.seed, described)}.txt"
        if not note.is_file():
            write_atomically(note, recipe.rewriter.rewrite(described, recipe.seed).encode(errors="replace").decode())
        report = note.read_text(encoding="utf-8")
        if report and not quotes_bug(report, bug):
            described = report
        else:
            log.warning(
                "%s keeps its plain statement: the model's was empty, cut off or gave the fix away", instance_id
            )
    return planted.task.replace(
        instance_id=instance_id,
        problem_statement=statement(described, bug, recipe.hint),
        split=bug.split,
        repo=project.template.repo,
        base_commit=project.template.base_commit,
        extra={KINDS_COLUMN: list(bug.kinds), "functions": [f"{bug.file.path}::{name}" for name in bug.functions]},
    )

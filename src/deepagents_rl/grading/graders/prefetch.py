"""Finding out, before training, which tasks this machine can grade in good time."""

from collections.abc import Iterable, Iterator

from deepagents_rl.errors import DarlError
from deepagents_rl.grading.judging import baseline_problem
from deepagents_rl.grading.patch_grader import Progress, Runner
from deepagents_rl.records import Record, Task


class Readiness(Record):
    instance_id: str
    ready: bool
    reason: str = ""
    """Why the task is set aside."""
    seconds: float = 0.0
    """How long its tests take."""


def prefetch(runner: Runner, tasks: Iterable[Task], *, max_seconds: float, progress: Progress) -> Iterator[Readiness]:
    """Fetch what each task needs while the disk budget lasts, and run its reference fix. One result a task."""
    for task in tasks:
        try:
            runner.check(task)
            runner.prepare(task, progress)
            progress(f"{task.instance_id}: running its tests")
            reason, seconds = _try_out(runner, task, max_seconds)
        except (DarlError, OSError) as error:
            reason, seconds = str(error), 0.0
        yield Readiness(instance_id=task.instance_id, ready=not reason, reason=reason, seconds=seconds)


def _try_out(runner: Runner, task: Task, max_seconds: float) -> tuple[str, float]:
    run = runner.run_tests(task, task.patch, max_seconds)
    if run.timed_out:
        return f"Its tests take more than {max_seconds:g} s.", run.seconds
    problem = baseline_problem(task, run)
    return f"{problem[0].upper()}{problem[1:]}." if problem else "", run.seconds
